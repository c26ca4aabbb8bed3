// Scores: the softcap, the score function, the bias and the mask, in that order.
#pragma once

#include "Conversion/RaddleToTile/Attention/Arrays.h"
#include "Conversion/RaddleToTile/Attention/Walks.h"

namespace raddle {

class Scorer {
public:
  Scorer(const Kernel &kernel, const Item &item, const Sequence &sequence, const Walk &walk);

  /// Turns the products `q.k` of one block into scores, which are -inf for keys that are not seen.
  /// `loadedKey` is the block's first key too, as the loads computed it.
  mlir::Value score(mlir::Value products, const KeyBlock &block, mlir::Value loadedKey) const;
  /// Applies the op's dropout, if it has any, to a block's softmax weights.
  mlir::Value drop(mlir::Value weights, mlir::Value key) const;

private:
  using Value = mlir::Value;

  /// One score and its place. Where keys are gathered, `slot` is a place in the list. `element` is
  /// that of an array's tile, or null.
  struct Pair {
    Value score, row, slot, element;
  };
  using PairFunction = llvm::function_ref<Value(const Pair &)>;

  /// `array` is a tile like `scores`, or null.
  Value mapPairs(Value scores, Value key, Value array, PairFunction body) const;
  /// Hides the scores that `sees` rejects, and multiplies the rest by `times` if that is given.
  Value hide(Value scores, Value key, Value array, Value times, PairFunction sees) const;
  Variables variablesOf(const Pair &pair) const;

  Value change(Value scores, Value key, Value loadedKey) const;
  Value maskEdges(Value scores, Value key) const;
  Value maskCuts(Value scores, const KeyBlock &block, Value loadedKey) const;

  TileBuilder &b;
  const Kernel &kernel;
  const Item &item;
  const Sequence &sequence;
  /// The score function and the bias.
  Formula changes;
  std::optional<ArrayTiles> scoreArray, maskArray;
};

} // namespace raddle
