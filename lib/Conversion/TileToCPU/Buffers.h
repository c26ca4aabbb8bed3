// Tiles on the CPU: row-major buffers, in which 16-bit floats are kept as f32, and bytes as i32.
#pragma once

#include "Conversion/Support/Window.h"

namespace raddle::cpu {

/// The lanes of the widest vector that divides `extent`.
int64_t lanesFor(int64_t extent);

struct Buffer {
  /// Buffers start on cache lines.
  static constexpr int64_t kAlignment = 64;
  /// The bytes that a tile takes, in whole cache lines.
  static int64_t bytesFor(tile::TileType type);

  /// f32, f64 or i32.
  mlir::Type element() const;
  int64_t rows() const { return type.getRows(); }
  int64_t columns() const { return type.getColumns(); }

  mlir::Value load(Emitter &b, Term row, Term column, int64_t lanes) const;
  /// One element, in every lane.
  mlir::Value loadSplat(Emitter &b, Term row, Term column, int64_t lanes) const;
  void store(Emitter &b, mlir::Value vector, Term row, Term column) const;

  tile::TileType type;
  mlir::Value data;
  /// The elements from one row to the next, if that is not `columns()`.
  mlir::Value stride = nullptr;
};

mlir::Value splat(Emitter &b, mlir::Value scalar, int64_t lanes);
/// `first`, `first + 1` and so on.
mlir::Value countFrom(Emitter &b, mlir::Value first, int64_t lanes);

using VectorSource =
    llvm::function_ref<mlir::Value(mlir::Value row, mlir::Value column, int64_t lanes)>;

/// Fills `to` from vectors that run along its rows, or down its only column.
void fill(Emitter &b, const Buffer &to, VectorSource source);
/// The vector of `from` that `fill` of `to` wants at a place, broadcast where needed.
mlir::Value broadcastTo(Emitter &b, const Buffer &from, const Buffer &to, mlir::Value row,
                        mlir::Value column, int64_t lanes);

void copy(Emitter &b, const Buffer &from, const Buffer &to);
/// Gives `body` each run of rows of `each`, which is tile number `which` of the stack `both`, and
/// its place there.
void forStackedRuns(Emitter &b, const Buffer &both, const Buffer &each, int64_t which,
                    llvm::function_ref<void(const Buffer &inBoth, const Buffer &own)> body);
void loadWindow(Emitter &b, const Window &from, const Buffer &to);
void storeWindow(Emitter &b, const Buffer &from, const Window &to);

} // namespace raddle::cpu
