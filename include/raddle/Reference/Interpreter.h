// The reference interpreter: the meaning of the `raddle` dialect, as plain loops in f64.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/Support/Error.h"

#include <vector>

namespace raddle::reference {

/// A row-major array, or with no axes a scalar. Floats are in `reals`. Others are in `integers`,
/// and so are the bytes of FP8.
struct Array {
  std::vector<int64_t> shape;
  std::vector<double> reals;
  std::vector<int64_t> integers;
};

/// Runs a graph on inputs that satisfy its ops' constraints. Gives its results, then each cache
/// that it writes. Nothing is rounded but what becomes a code, and no two caches overlap.
llvm::Expected<std::vector<Array>> evaluate(mlir::func::FuncOp graph, llvm::ArrayRef<Array> inputs);

} // namespace raddle::reference
