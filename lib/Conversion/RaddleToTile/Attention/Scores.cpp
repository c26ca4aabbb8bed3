#include "Conversion/RaddleToTile/Attention/Scores.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <limits>

using namespace mlir;

namespace raddle {
namespace {

/// Each method takes the scores of one block, and returns them changed.
struct Scorer {
  /// Applies `body` to each score, with its tile row and its slot.
  Value mapScores(Value scores, function_ref<Value(Value, Value, Value)> body) const;
  Variables variablesOf(Value row, Value slot) const {
    return sequence.variables(b, item.headOf(b, row), item.queryOf(b, row), slot);
  }
  /// If `condition` holds, hides the scores that `sees` rejects and multiplies the rest by `times`.
  Value hideWhen(Value condition, Value scores, Value times,
                 function_ref<Value(Value, Value)> sees) const;

  Value change(Value scores) const;
  Value maskEdges(Value scores) const;
  Value maskCuts(Value scores) const;

  TileBuilder &b;
  const Kernel &kernel;
  const Item &item;
  const Sequence &sequence;
  const KeyBlock &block;
};

Value Scorer::mapScores(Value scores, function_ref<Value(Value, Value, Value)> body) const {
  return b.map({scores, b.named("i", b.iota(kernel.rows, 1, item.row)),
                b.named("j", b.iota(1, kernel.keys, block.key))},
               [&](ValueRange x) { return body(x[0], x[1], x[2]); });
}

Value Scorer::hideWhen(Value condition, Value scores, Value times,
                       function_ref<Value(Value, Value)> sees) const {
  auto hide = [&]() -> Values {
    return {mapScores(scores, [&](Value score, Value row, Value slot) {
      Value seen = sees(row, slot);
      return b.select(seen, times ? b.mul(score, times) : score,
                      -std::numeric_limits<double>::infinity());
    })};
  };
  return b.named("masked", b.choose(condition, hide, [&] { return Values{scores}; })[0]);
}

Value Scorer::change(Value scores) const {
  const Scaling &scaling = kernel.in.scaling;
  if (!scaling.factor)
    return scores;
  AttentionOp op = kernel.op;
  Formula formula = Formula::ofScore(op);
  auto changed = [&](Value score, Value row, Value slot) {
    score = b.mul(score, scaling.factor);
    if (op.getSoftcap())
      score = b.make<math::TanhOp>(score);
    if (!formula.result)
      return score;
    Variables variables = variablesOf(row, slot);
    variables[Formula::kScore] = scaling.softcap ? b.mul(score, scaling.softcap) : score;
    return FormulaEmitter(b, formula, kernel.in.scoreTables).at(formula.result, variables);
  };
  return b.named("changed", mapScores(scores, changed));
}

/// Hides the keys outside each row's run, which the sequence's ends and the mask's band bound.
Value Scorer::maskEdges(Value scores) const {
  Value prescale = kernel.in.scaling.prescale;
  auto first = [&](Value row) { return sequence.firstSeenBy(b, item.queryOf(b, row)); };
  auto last = [&](Value row) { return sequence.lastSeenBy(b, item.queryOf(b, row)); };
  bool boundedBelow = sequence.hidesBehind() || (kernel.in.starts && kernel.problem.pageSize > 1);
  Value edge =
      b.bitOr(b.gt(b.add(block.key, kernel.keys - 1), last(item.row)), b.ne(prescale, 1.0));
  if (boundedBelow)
    edge = b.bitOr(edge, b.lt(block.key, first(b.add(item.row, kernel.rows - 1))));
  return hideWhen(b.named("edge", edge), scores, prescale, [&](Value row, Value slot) {
    Value seen = b.le(slot, last(row));
    return boundedBelow ? b.bitAnd(seen, b.le(first(row), slot)) : seen;
  });
}

/// Hides the keys that the mask's predicate rejects. Most blocks that one of its halves cuts are
/// whole under the other, so each half has its own branch.
Value Scorer::maskCuts(Value scores) const {
  const Formula &mask = sequence.mask;
  for (auto [half, bit] :
       {std::pair(mask.pairwise, kCutPairwise), std::pair(mask.blockwise, kCutBlockwise)})
    if (half)
      scores = hideWhen(
          b.named("cut", b.ne(b.bitAnd(block.entry, bit), 0)), scores, nullptr,
          [&](Value row, Value slot) {
            return FormulaEmitter(b, mask, kernel.in.maskTables).at(half, variablesOf(row, slot));
          });
  return scores;
}

} // namespace

Value score(const Kernel &kernel, const Item &item, const Sequence &sequence, Value products,
            const KeyBlock &block) {
  Scorer scorer = {kernel.b, kernel, item, sequence, block};
  return scorer.maskCuts(scorer.maskEdges(scorer.change(products)));
}

} // namespace raddle
