// Sources: where an item's queries, keys and values come from.
#pragma once

#include "Conversion/RaddleToTile/Attention/Walks.h"

namespace raddle {

/// The item's queries if one tile holds all their channels, else null.
mlir::Value loadQueries(const Kernel &kernel, const Item &item);

/// The keys and values of one KV head of one sequence, in place or behind a page table.
class Cache {
public:
  Cache(const Kernel &kernel, const Item &item, const Sequence &sequence, const Walk &walk);

  /// The products `q.k` with the keys from `key` on. `queries` is what `loadQueries` gave.
  mlir::Value multiply(mlir::Value queries, mlir::Value key) const;
  /// The item's channels of the values from `key` on.
  mlir::Value loadValues(mlir::Value key) const;

private:
  mlir::Value load(mlir::Value view, mlir::Value key, mlir::Value channel, int64_t channels) const;

  const Kernel &kernel;
  const Item &item;
  /// Views of what may be read, and the indices in them that come before a key's.
  mlir::Value k, v;
  Values matrix;
};

} // namespace raddle
