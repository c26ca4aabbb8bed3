// The page table's entries for the latest tile, and for the one after it. While tiles stream in, a
// read of the table takes about as long as a step, so it is started a step early.
#pragma once

#include "Conversion/Support/Window.h"

#include <map>

namespace raddle::nvidia {

class Lookahead {
public:
  /// Each thread keeps `count` entries of each tile.
  Lookahead(Emitter &b, mlir::Type idType, int64_t count);

  /// `read` gives the entries of the tile that starts some rows after that of `from`.
  Values entries(const Window &from, int64_t height,
                 llvm::function_ref<Values(int64_t)> read) const;

  /// For a tile that is pushed again and again, and has none after it: `read` gives its own
  /// entries.
  Values unchanged(const Window &from, llvm::function_ref<Values()> read) const;

private:
  struct Slot {
    mlir::Type type;
    mlir::Value address;
  };
  Slot zeroedSlot(mlir::Type type);
  Values keyOf(const Window &from) const;
  Values load(llvm::ArrayRef<Slot> slots) const;
  void store(const Values &values, llvm::ArrayRef<Slot> slots) const;

  Emitter &b;
  /// The table, the bounds and the row for which `current` was read.
  llvm::SmallVector<Slot> key, current, next;
};

/// One role's lookaheads. Keys and values share one, since their tiles have the same pages.
class Lookaheads {
public:
  /// For the role's start, where a lookahead is made empty. It keeps `count` entries of a tile.
  void add(Emitter &b, tile::PushOp push, int64_t count);
  /// Null if none was added.
  const Lookahead *find(tile::PushOp push) const;

private:
  /// The table, the page size and the tile's height.
  using Key = std::tuple<const void *, int64_t, int64_t>;
  static Key keyOf(tile::PushOp push);

  std::map<Key, Lookahead> all;
};

} // namespace raddle::nvidia
