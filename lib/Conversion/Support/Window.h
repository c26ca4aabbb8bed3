// The addresses and bounds of a tile's elements in memory.
#pragma once

#include "Conversion/Support/Emitter.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle {

/// How a target touches memory under a condition.
struct Predication {
  /// Gives 0 where the condition does not hold.
  mlir::Value (*load)(Emitter &b, mlir::Value condition, mlir::Type type, mlir::Value address);
  /// Like `load`, but equal reads may be merged, as those of a tile's elements often are.
  mlir::Value (*loadElement)(Emitter &b, mlir::Value condition, mlir::Type type,
                             mlir::Value address);
  void (*store)(Emitter &b, mlir::Value condition, mlir::ValueRange value, mlir::Value address);
  /// Atomically stores an i32, if the word there is 0.
  void (*storeFirst)(Emitter &b, mlir::Value condition, mlir::Value value, mlir::Value address);
};

/// Records a fault where `condition` holds, unless `status` is null, now or at run time.
void emitFault(Emitter &b, const Predication &target, mlir::Value status, tile::Fault kind,
               mlir::Value sequence, mlir::Value condition);

/// One row in memory, from some column on.
struct Line {
  mlir::Value has(Emitter &b, Term i) const {
    return b.bitAnd(present, b.within(b.add(column, i), columns));
  }
  mlir::Value address(Emitter &b, Term i) const {
    return b.offset(start, element, step ? Term(b.mul(b.wide(b.i32(i)), step)) : i);
  }

  mlir::Type element;
  mlir::Value start;
  /// Whether the row is in range.
  mlir::Value present;
  mlir::Value column, columns;
  /// The elements from one column to the next, or null for 1.
  mlir::Value step;
};

/// One sequence's row of a page table.
struct Pages {
  /// Checks entries, and gives them as `i32`. Those that name no page still do not.
  Values forCopyEngine(Emitter &b, mlir::ValueRange entries) const;

  const Predication *target;
  mlir::Type idType;
  mlir::Value table, count, status, sequence;
  /// If not 0, an entry names one row in pages of this many, and `count` counts such rows.
  int64_t slotsEach = 0;
};

/// The matrix in memory that an access touches, and where in it the tile starts.
struct Window {
  /// The line that starts at the tile's element `(r, c)`.
  Line line(Emitter &b, Term r, Term c) const;
  /// Like `line`, for a row in `page`, which `checkPages` gave.
  Line lineIn(Emitter &b, Term r, Term c, mlir::Value page) const;

  /// Whether the rows in memory are whole, aligned runs of `count` elements.
  mlir::Value comesInRuns(Emitter &b, int64_t count) const;
  /// Whether a tile of these extents lies wholly inside.
  mlir::Value holds(Emitter &b, tile::TileType tile) const;
  mlir::Value hasRow(Emitter &b, Term r) const;
  /// Reads the page table's entry for the tile's row `r`, if that row is `wanted`.
  mlir::Value readPage(Emitter &b, Term r, mlir::Value wanted) const;
  /// Turns such entries into pages: -1 for one that was not wanted, and after a fault.
  Values checkPages(Emitter &b, mlir::ValueRange entries, mlir::ValueRange wanted) const;
  /// The address of the entry for row `r`, or for the last row that exists.
  mlir::Value pageEntry(Emitter &b, Term r) const;

  /// Takes the values of `other`, which has the same fields, where `condition` holds.
  void replaceIf(Emitter &b, mlir::Value condition, const Window &other);

  mlir::Type element;
  mlir::Value base, rowStride;
  /// The rows from `firstRow` up to `rows` exist, and `0 <= firstRow <= rows`.
  mlir::Value firstRow, rows, columns;
  mlir::Value row, column;
  /// If given, the rows come in runs of `period`, and the runs are `runStride` apart.
  mlir::Value period = nullptr, runStride = nullptr;
  /// If given, the table says which run is where.
  std::optional<Pages> pages = std::nullopt;
  /// See Line::step.
  mlir::Value step = nullptr;
};

} // namespace raddle
