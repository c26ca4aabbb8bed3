// What a grouped matmul shares with the ops that it can absorb: their gather and their activation.
#pragma once

#include "Conversion/RaddleToTile/Host.h"
#include "raddle/Dialect/Raddle/IR/Formula.h"

namespace raddle {

/// A matrix's rows, or if there are `tokens` those that they name.
struct RowSource {
  /// Checks the sizes. `x` is a view, and `tokens` may be null.
  RowSource(Host &host, mlir::Value x, mlir::Value tokens, mlir::ValueRange weigh);
  ArgumentList list();

  /// Launches a kernel that copies the rows to scratch, where `rows` then finds them. If `dealt`,
  /// their terms get the order of a dealt `rtile.unpack`.
  void stage(Host &host, bool dealt);

  /// A view, in which the rows from `end` on may hold anything.
  mlir::Value rows(TileBuilder &b, mlir::Value end) const;
  /// For a tile of row numbers, their weights: 0 where there is none, and unless `wanted`.
  mlir::Value weightsOf(TileBuilder &b, mlir::Value rows, mlir::Value wanted) const;

  mlir::Value x, tokens, weights, choices;
  /// Whether `x` has the rows themselves, although there may be tokens.
  bool staged = false;
};

struct Activation {
  /// `activation` may be null, which changes nothing.
  Activation(Host &host, mlir::Value activation, std::optional<Gate> gate);
  ArgumentList list();

  /// Where each of the tiles starts that give the result's columns from `column` on, of `width`.
  Values firstColumns(TileBuilder &b, mlir::Value column, int64_t width) const;
  /// The columns of each of those tiles, for `columns` of the result.
  int64_t columnsOfEach(int64_t columns) const {
    return gate == Gate::Interleaved ? 2 * columns : columns;
  }
  mlir::Value apply(TileBuilder &b, Values tiles) const;

  std::optional<Formula> formula;
  std::optional<Gate> gate;
  Values tables;
};

} // namespace raddle
