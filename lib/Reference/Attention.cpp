#include "Reference/Sequence.h"

#include <cmath>

using namespace mlir;

namespace raddle::reference {
namespace {

struct Key {
  double score;
  ArrayRef<double> value;
  /// What dropout multiplies its weight by.
  double kept = 1;
};

/// Results in which no row has seen a key yet.
struct Results {
  explicit Results(std::vector<int64_t> shape) : out{shape, {}, {}} {
    lse.shape.assign(shape.begin(), shape.end() - 1);
    lse.reals.assign(llvm::product_of(lse.shape), kNothing);
    out.reals.assign(llvm::product_of(shape), 0);
  }

  void setSoftmaxMean(int64_t row, ArrayRef<Key> keys) {
    double top = kNothing, sum = 0;
    for (const Key &key : keys)
      top = std::max(top, key.score);
    for (const Key &key : keys)
      sum += std::exp(key.score - top);
    for (const Key &key : keys)
      for (auto [d, x] : llvm::enumerate(key.value))
        out.reals[row * key.value.size() + d] += std::exp(key.score - top) / sum * key.kept * x;
    lse.reals[row] = top + std::log(sum);
  }

  void addSinks(ArrayRef<double> sinks) {
    int64_t channels = out.shape.back(), run = out.shape.size() == 3 ? 1 : out.shape[2];
    for (int64_t row = 0; row < std::ssize(lse.reals); ++row) {
      double own = lse.reals[row], sink = sinks[row / run % std::ssize(sinks)],
             top = std::max(own, sink);
      if (top == kNothing)
        continue;
      lse.reals[row] = top + std::log(std::exp(own - top) + std::exp(sink - top));
      for (double &x : MutableArrayRef(out.reals).slice(row * channels, channels))
        x *= std::exp(own - lse.reals[row]);
    }
  }

  Array out, lse;
};

} // namespace

void run(AttentionOp op, Environment &values) {
  Array &q = values[op.getQ()], &k = values[op.getK()];
  double scale = scaleOf(op.getScale(), q, values);
  std::vector<int64_t> shape = q.shape;
  shape.back() = values[op.getV()].shape.back();
  Results results(shape);
  Mask mask(op.getMask());
  for (int64_t b = 0; b < countSequences(op, values); ++b) {
    Sequence own(op, b, values);
    if (!op.getQStart() && !op.getExtent().empty())
      own.start = values.entry(op.getExtent()[1], 0) - values.entry(op.getExtent()[0], 0);
    for (int64_t h = 0; h < own.heads; ++h) {
      auto slotIn = [&](Value cache, int64_t j) {
        return slotOf(values, cache, op.getPageTable(), b, h / (own.heads / k.shape[1]),
                      own.firstSlot + j);
      };
      for (int64_t i = 0; i < own.lq; ++i) {
        ArrayRef<double> query = rowOf(q, b, h, own.firstRow + i);
        std::vector<Key> keys;
        for (int64_t j = 0; j < own.lk; ++j) {
          Pair pair = own.pairOf(h, i, j);
          if (!mask.sees(pair, values))
            continue;
          double score = changeScore(op, op.getSoftcap(), scale * dot(query, slotIn(op.getK(), j)),
                                     pair, values)
                             .real;
          if (score != kNothing)
            keys.push_back(
                {score, slotIn(op.getV(), j), keptShareOf(op.getDropout(), pair, values)});
        }
        results.setSoftmaxMean(rowNumber(q, b, h, own.firstRow + i), keys);
      }
    }
  }
  if (op.getSinks())
    results.addSinks(values[op.getSinks()].reals);
  values[op.getOut()] = std::move(results.out);
  if (op.getLse())
    values[op.getLse()] = std::move(results.lse);
}

void run(TopKeysOp op, Environment &values) {
  Array &q = values[op.getQ()], &lists = values[op] = {q.shape, {}, {}};
  int64_t count = op.getType().getShape().back();
  lists.shape[1] = 1;
  lists.shape.back() = count;
  lists.integers.assign(llvm::product_of(lists.shape), -1);
  Mask mask(op.getMask());
  for (int64_t b = 0; b < countSequences(op, values); ++b) {
    Sequence own(op, b, values);
    for (int64_t i = 0; i < own.lq; ++i) {
      std::vector<int64_t> seen;
      std::vector<double> scores;
      for (int64_t j = 0; j < own.lk; ++j) {
        if (!mask.sees(own.pairOf(0, i, j), values))
          continue;
        ArrayRef<double> key =
            slotOf(values, op.getK(), op.getPageTable(), b, 0, own.firstSlot + j);
        double score = 0;
        for (int64_t h = 0; h < own.heads; ++h)
          score += values[op.getWeights()].reals[rowNumber(q, b, h, own.firstRow + i)] *
                   std::max(dot(rowOf(q, b, h, own.firstRow + i), key), 0.0);
        seen.push_back(j);
        scores.push_back(static_cast<float>(score));
      }
      std::vector<int64_t> best = ranked(scores);
      best.resize(std::min<size_t>(best.size(), count));
      llvm::sort(best);
      llvm::transform(best,
                      lists.integers.begin() + rowNumber(lists, b, 0, own.firstRow + i) * count,
                      [&](int64_t place) { return seen[place]; });
    }
  }
}

void run(MergeOp op, Environment &values) {
  Results results(values[op.getOuts()[0]].shape);
  int64_t channels = results.out.shape.back();
  for (int64_t row = 0; row < std::ssize(results.lse.reals); ++row) {
    std::vector<Key> parts;
    for (auto [out, lse] : llvm::zip(op.getOuts(), op.getLses()))
      if (!std::isinf(values[lse].reals[row]))
        parts.push_back(
            {values[lse].reals[row], ArrayRef(values[out].reals).slice(row * channels, channels)});
    results.setSoftmaxMean(row, parts);
  }
  values[op.getOut()] = std::move(results.out);
  values[op.getLse()] = std::move(results.lse);
}

} // namespace raddle::reference
