// Sources: where an item's queries, keys and values come from.
//
// Codes whose scale is one for a whole head of a token reach the dots as they are, or only widened.
// The scale is applied later, as cheaply as it allows: to the softmax's rate or to the result if it
// holds throughout the item, and else to the rows or columns of the scores or of the weights. Any
// other view is loaded a part at a time if the plan has `parts`, and else worked out element by
// element.
#pragma once

#include "Conversion/RaddleToTile/Attention/Slots.h"
#include "Conversion/RaddleToTile/Attention/Walks.h"

namespace raddle {

struct Queries {
  /// The units, if the softmax applies them. It can unless a function changes the scores first.
  mlir::Value lateUnits(const Kernel &kernel) const {
    return kernel.scaling.factor ? nullptr : units;
  }

  Values tiles;
  /// Null, or for each row the number that its elements were divided by.
  mlir::Value units;
};

/// All channels of the item's queries, as one tile, one for each part, or under `paired` one for
/// each code of a pair. There are none if the plan takes some channels at a time.
Queries loadQueries(const Kernel &kernel, const Item &item);

/// `kernel.scaling`, with those scales of q and k that hold throughout the item.
Scaling scalingOf(const Kernel &kernel, const Item &item);

/// The keys and values of one KV head of one sequence, in place or behind a page table.
class Cache {
public:
  using Value = mlir::Value;

  Cache(const Kernel &kernel, const Item &item, const Sequence &sequence, const Walk &walk);

  /// The scales with which the keys from `key` on are widened, or null if they need none.
  Value readScales(Value key) const;
  /// As `loadQueries`, for the keys from `key` on. It calls `readScales` unless given its result.
  Values loadKeys(Value key, Value scales = nullptr) const;
  /// The products `q.k` with those keys, without any `lateUnits`.
  Value multiply(const Queries &queries, const Values &keys, Value key) const;
  /// Applies to such products the scales that `scalingOf` leaves out.
  Value scaleProducts(Value products, Value key) const;

  /// What the tiles of `loadValues` hold.
  mlir::Type valueType() const;
  /// The item's channels of the values from `key` on, for which `loadKeys` gave `keys`.
  Value loadValues(const Values &keys, Value key) const;
  /// Whether those tiles lack a scale for each key, which `scaleWeights` applies.
  bool scalesWeights() const;
  Value scaleWeights(Value weights, Value key) const;
  /// The scale that they lack throughout the item, or null.
  Value valueScale() const;

private:
  Value load(const SlotReader &side, Storage storage, mlir::Type type, Value key, Value channel,
             int64_t channels) const;
  /// The channels of each tile of k.
  llvm::SmallVector<int64_t> keyChannels() const;
  /// One part of k, with all its scales applied.
  Value loadPart(size_t part, Value key, int64_t channels, Value scales) const;

  const Kernel &kernel;
  const Item &item;
  Slots slots;
  SlotReader k, v;
};

} // namespace raddle
