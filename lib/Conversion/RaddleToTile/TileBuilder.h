// The vocabulary in which kernels are written.
#pragma once

#include "Conversion/Support/Emitter.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

#include <utility>

namespace raddle {

/// The steps of a scan over `count` things, and how many each takes. A GPU runs 32 steps at once,
/// and a few more things in a step cost it far less than another 32 steps.
std::pair<int64_t, int64_t> cutForScan(int64_t count);

/// The type in which a view's floats are summed: f32, or f64 for that.
mlir::Type sumType(mlir::Value view);

/// The most negative finite number of f32 or f64.
double lowestOf(mlir::Type real);

class TileBuilder : public Emitter {
public:
  using Emitter::Emitter;
  using Elements = mlir::ValueRange;

  tile::TileType tileType(int64_t rows, int64_t columns, Type element);

  /// Takes the fastest coordinate, of `count` values, off a flat index, which keeps the others.
  Value takeCoordinate(Value &index, Term count) {
    return rem(std::exchange(index, div(index, count)), count);
  }

  Value dim(Value view, int64_t axis);
  Value rows(Value view, mlir::ValueRange at, Value begin, Value end, Value table,
             int64_t fold = 1);
  /// Row `r`, if below `end`, is the row of `[n,1,columns]` that `table[index, r]` names, or zeros.
  Value gather(Value view, Value table, Value index, Value end);
  /// Row `r`, if below `end`, is the row that `table[at[0], r]` names; see `slots` in RowsOp.
  Value gatherSlots(Value view, mlir::ValueRange at, Value table, Value end);
  Value slice(Value view, int64_t axis, Value begin, Value end, Term step = 1);
  Value permute(Value view, llvm::ArrayRef<int64_t> axes);
  Value loadTile(Value view, mlir::ValueRange at, int64_t rows, int64_t columns,
                 bool ahead = false);
  /// Converts the tile to the view's type first.
  void storeTile(Value tile, Value view, mlir::ValueRange at, bool column = false);
  /// An element of `source` as an i64, or `source` itself if it is a scalar.
  Value readIndex(Value source, mlir::ValueRange at);
  /// Of f32, unless `element` is given.
  Value splat(int64_t rows, int64_t columns, double value, Type element = nullptr);
  Value iota(int64_t rows, int64_t columns, Value start);
  /// The result has the broadcast shape of `inputs`, and the type that `body` returns.
  Value map(mlir::ValueRange inputs, llvm::function_ref<Value(Elements)> body);
  /// The sum and the product of two tiles, element by element.
  Value plus(Value x, Value y);
  Value times(Value x, Value y);
  /// The tile whose elements `body` gives from their indices. Its first element is at `at`.
  Value mapPlaces(const Values &at, int64_t rows, int64_t columns,
                  llvm::function_ref<Value(const Values &)> body);
  /// Gives `count` values of each row from `first` on, or with a `count` of 0 all.
  Value unpack(tile::CodeFormat format, Value codes, Type element, Value scales = nullptr,
               Value zeros = nullptr, int64_t run = 0, int64_t first = 0, int64_t count = 0,
               bool dealt = false);
  Value pack(tile::CodeFormat format, Value input);
  Value convert(Value input, Type element, bool loose = false);
  Value reduce(tile::Combiner combiner, Value input, int64_t columns, Value init = nullptr);
  Value dot(Value a, Value b, Value init);
  Value dotTransposed(Value a, Value b, Value init = nullptr);
  /// For a dot: `count` columns of a tile, which is itself if that is all.
  Value columns(Value tile, int64_t from, int64_t count, bool halved = false);
  Values lead(llvm::function_ref<Values()> body);
  Values revise(mlir::ValueRange guesses, Value measure, double limit,
                llvm::function_ref<Values()> body);

  void forWork(llvm::function_ref<void(Value item)> body, Value queue = nullptr);
  Values stream(Value steps, mlir::ValueRange inits, LoopBody body);
  Values scan(Value steps, llvm::function_ref<Values(Value step)> body);
  Value prefix(tile::Combiner combiner, Value value);
  /// A `prefix` that includes this step's own value.
  Value soFar(tile::Combiner combiner, Value value);
  /// A scan without results.
  void forSteps(Value steps, llvm::function_ref<void(Value step)> body);
  Value local(llvm::StringRef name, int64_t words);
};

} // namespace raddle
