// What each input of a function stands for, so that made-up inputs fit together.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "raddle-c/runtime.h"

#include <map>
#include <vector>

namespace raddle {

/// What an axis counts.
enum class Count : uint8_t {
  Other,
  Sequences,
  /// One more than the sequences.
  Bounds,
  Queries,
  Keys,
  Pages,
  PageSlots,
  SequencePages,
  Positions
};

enum class Contents : uint8_t {
  Any,
  Weights,
  Lengths,
  Starts,
  Pages,
  Slots,
  Positions,
  QueryOffsets,
  KeyOffsets,
  IntegerCodes,
  Fp8Codes,
  Scales
};

/// Models start with weights this small. Larger ones let rounding decide a later softmax.
inline constexpr double kWeightSize = 0.02;

struct Role {
  std::vector<Count> axes;
  Contents contents = Contents::Any;
  /// Its axes may be 1 instead, so they tell nothing about other inputs.
  bool broadcasts = false;
  /// About how large its `Scales` are.
  double scale = 1;
};

struct Roles {
  std::vector<Role> inputs;
  /// The counts that the function's types fix.
  std::map<Count, int64_t> fixed;
};

/// Goes by the ops that use each input. A compiled module has no `graph`, so there it goes by the
/// inputs' names, such as "kv_lengths".
Roles findRoles(const RaddleFunction *function, mlir::func::FuncOp graph);

} // namespace raddle
