#include "Conversion/RaddleToTile/Attention/Scores.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <limits>

using namespace mlir;

namespace raddle {

Scorer::Scorer(const Kernel &kernel, const Item &item, const Sequence &sequence, const Walk &walk)
    : b(kernel.b), kernel(kernel), item(item), sequence(sequence),
      changes(Formula::ofScore(kernel.op)) {
  if (foldsHeads(kernel.kind))
    return;
  const AttentionArguments &in = kernel.in;
  if (LookupOp lookup = changes.matrixIn(changes.result))
    scoreArray.emplace(kernel, item, sequence, changes, lookup, in.scoreTables, in.scoreAligned,
                       walk.firstKey);
  if (LookupOp lookup = sequence.mask.matrixIn(sequence.mask.pairwise))
    maskArray.emplace(kernel, item, sequence, sequence.mask, lookup, in.maskTables, in.maskAligned,
                      walk.firstKey);
}

Value Scorer::mapPairs(Value scores, Value key, Value array, PairFunction body) const {
  Values inputs = {scores, b.named("i", b.iota(kernel.rows, 1, item.row)),
                   b.named("j", b.iota(1, kernel.keys, key))};
  if (array)
    inputs.push_back(array);
  return b.map(inputs,
               [&](ValueRange x) { return body({x[0], x[1], x[2], array ? x[3] : nullptr}); });
}

Value Scorer::hide(Value scores, Value key, Value array, Value times, PairFunction sees) const {
  return mapPairs(scores, key, array, [&](const Pair &pair) {
    Value seen = sees(pair);
    return b.select(seen, times ? b.mul(pair.score, times) : pair.score,
                    -std::numeric_limits<double>::infinity());
  });
}

Variables Scorer::variablesOf(const Pair &pair) const {
  Value slot = pair.slot;
  if (kernel.gathers())
    slot = b.make<tile::ReadOp>(kernel.in.lists.numbers, Values{item.listed->list, slot});
  return sequence.variables(b, item.headOf(b, pair.row), item.queryForMask(b, pair.row), slot);
}

Value Scorer::change(Value scores, Value key, Value loadedKey) const {
  const Scaling &scaling = kernel.scaling;
  if (!scaling.factor)
    return scores;
  AttentionOp op = kernel.op;
  auto changed = [&](const Pair &pair) {
    Value score = b.mul(pair.score, scaling.factor);
    if (op.getSoftcap())
      score = b.make<math::TanhOp>(score);
    if (!changes.result)
      return score;
    Variables variables = variablesOf(pair);
    variables[Formula::kScore] = scaling.softcap ? b.mul(score, scaling.softcap) : score;
    return FormulaEmitter(b, changes, kernel.in.scoreTables)
        .at(changes.result, variables, {pair.element ? scoreArray->lookup : nullptr, pair.element});
  };
  auto apply = [&](Value array) { return mapPairs(scores, key, array, changed); };
  return b.named("changed", scoreArray ? scoreArray->withTile(loadedKey, apply) : apply(nullptr));
}

/// Hides the keys outside each row's run, which the sequence's ends and the mask's band bound.
Value Scorer::maskEdges(Value scores, Value key) const {
  Value prescale = kernel.scaling.prescale;
  auto first = [&](Value row) { return sequence.firstSeenBy(b, item.queryForMask(b, row)); };
  // Gathered keys all lie within that run, so only the list's end is an edge.
  auto last = [&](Value row) {
    return kernel.gathers() ? b.sub(item.listed->length, 1)
                            : sequence.lastSeenBy(b, item.queryForMask(b, row));
  };
  bool boundedBelow = !kernel.gathers() &&
                      (sequence.hidesBehind() || (kernel.in.starts && kernel.problem.pageSize > 1));
  Value edge = b.bitOr(b.gt(b.add(key, kernel.keys - 1), last(item.row)), b.ne(prescale, 1.0));
  if (boundedBelow)
    edge = b.bitOr(edge, b.lt(key, first(b.add(item.row, kernel.rows - 1))));
  auto sees = [&](const Pair &pair) {
    Value seen = b.le(pair.slot, last(pair.row));
    return boundedBelow ? b.bitAnd(seen, b.le(first(pair.row), pair.slot)) : seen;
  };
  auto masked = [&] { return Values{hide(scores, key, nullptr, prescale, sees)}; };
  return b.named("masked",
                 b.choose(b.named("edge", edge), masked, [&] { return Values{scores}; })[0]);
}

/// Hides the keys that the mask's predicate rejects. Most blocks that one of its halves cuts are
/// whole under the other, so each half has its own branch. Only cut blocks load the mask's array.
Value Scorer::maskCuts(Value scores, const KeyBlock &block, Value loadedKey) const {
  const Formula &mask = sequence.mask;
  auto cut = [&](Value half, int64_t bit, const ArrayTiles *array) {
    auto sees = [&](const Pair &pair) {
      return FormulaEmitter(b, mask, kernel.in.maskTables)
          .at(half, variablesOf(pair), {pair.element ? array->lookup : nullptr, pair.element});
    };
    auto apply = [&](Value tile) { return hide(scores, block.key, tile, nullptr, sees); };
    auto masked = [&] {
      return Values{array ? array->withTile(loadedKey, apply) : apply(nullptr)};
    };
    Value isCut = b.named("cut", b.ne(b.bitAnd(block.entry, bit), 0));
    scores = b.named("masked", b.choose(isCut, masked, [&] { return Values{scores}; })[0]);
  };
  if (mask.pairwise)
    cut(mask.pairwise, kCutPairwise, maskArray ? &*maskArray : nullptr);
  if (mask.blockwise)
    cut(mask.blockwise, kCutBlockwise, nullptr);
  return scores;
}

Value Scorer::drop(Value weights, Value key) const {
  const Dropout &dropout = kernel.in.dropout;
  if (!dropout.seed)
    return weights;
  Value seed = dropout.readSeed(b);
  return b.named("kept", mapPairs(weights, key, nullptr, [&](const Pair &pair) {
                   return b.select(dropout.keeps(b, seed, variablesOf(pair)), pair.score, 0.0);
                 }));
}

Value Scorer::score(Value products, const KeyBlock &block, Value loadedKey) const {
  return maskCuts(maskEdges(change(products, block.key, loadedKey), block.key), block, loadedKey);
}

} // namespace raddle
