// The page table's entries for the latest gathered tile, and for the one after it. Reads of global
// memory return in order, so one that came after a tile's copies would wait for them all.
#pragma once

#include "Conversion/Support/Window.h"

namespace raddle::sm90 {

class Lookahead {
public:
  /// Each thread keeps `count` entries of each tile.
  Lookahead(Emitter &b, mlir::Type idType, int64_t count);

  /// `read` gives the entries of the tile that starts some rows after that of `from`.
  Values entries(const Window &from, int64_t height,
                 llvm::function_ref<Values(int64_t)> read) const;

private:
  struct Slot {
    mlir::Type type;
    mlir::Value address;
  };
  Slot zeroedSlot(mlir::Type type);
  Values load(llvm::ArrayRef<Slot> slots) const;
  void store(const Values &values, llvm::ArrayRef<Slot> slots) const;

  Emitter &b;
  /// The table, the bounds and the row for which `current` was read.
  llvm::SmallVector<Slot> key, current, next;
};

} // namespace raddle::sm90
