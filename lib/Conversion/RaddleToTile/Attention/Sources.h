// Sources: where an item's queries, keys and values come from.
//
// Codes whose scale is one for a whole head of a token reach the dots as they are, or only widened.
// The scale is applied later, as cheaply as it allows: to the softmax's rate or to the result if it
// holds throughout the item, and else to the rows or columns of the scores or of the weights. Any
// other view is worked out element by element.
#pragma once

#include "Conversion/RaddleToTile/Attention/Walks.h"

namespace raddle {

/// The item's queries if one tile holds all their channels, else null.
mlir::Value loadQueries(const Kernel &kernel, const Item &item);

/// `kernel.scaling`, with those scales of q and k that hold throughout the item.
Scaling scalingOf(const Kernel &kernel, const Item &item);

/// The keys and values of one KV head of one sequence, in place or behind a page table.
class Cache {
public:
  using Value = mlir::Value;

  Cache(const Kernel &kernel, const Item &item, const Sequence &sequence, const Walk &walk);

  /// The products `q.k` with the keys from `key` on. `queries` is what `loadQueries` gave.
  Value multiply(Value queries, Value key) const;
  /// Applies to such products the scales that `scalingOf` leaves out.
  Value scaleProducts(Value products, Value key) const;

  /// What the tiles of `loadValues` hold.
  mlir::Type valueType() const;
  /// The item's channels of the values from `key` on.
  Value loadValues(Value key) const;
  /// Whether those tiles lack a scale for each key, which `scaleWeights` applies.
  bool scalesWeights() const;
  Value scaleWeights(Value weights, Value key) const;
  /// The scale that they lack throughout the item, or null.
  Value valueScale() const;

private:
  /// k or v, and for each part a view of what may be read.
  struct Side {
    const Stored &stored;
    Storage storage;
    Values live = {};
  };

  Value load(const Side &side, mlir::Type type, Value key, Value channel, int64_t channels) const;
  /// The indices of a slot's channel in k or v themselves.
  Values placeOf(Value slot, Value channel) const;
  /// `value` if the slot may be read, else 0.
  Value ifLive(Value slot, Value value) const;
  Value scaleAt(const Side &side, Value slot) const;

  const Kernel &kernel;
  const Item &item;
  Side k, v;
  /// The indices in a live view that come before a key's. It has none if it ends at these slots.
  Values matrix;
  Value firstSlot, endSlot;
};

} // namespace raddle
