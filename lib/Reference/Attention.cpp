#include "Reference/Ops.h"

#include <cmath>
#include <numeric>

using namespace mlir;

namespace raddle::reference {
namespace {

struct Key {
  double score;
  ArrayRef<double> value;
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
        out.reals[row * key.value.size() + d] += std::exp(key.score - top) / sum * x;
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
  Value qOffsets = op.getQOffsets(), kvOffsets = op.getKvOffsets(), table = op.getPageTable();
  int64_t batch = qOffsets ? values[qOffsets].shape[0] - 1 : q.shape[0], heads = q.shape[1];
  double scale = op.getScale() ? values[op.getScale()].reals[0]
                               : 1 / std::sqrt(static_cast<double>(q.shape.back()));
  std::vector<int64_t> shape = q.shape;
  shape.back() = values[op.getV()].shape.back();
  Results results(shape);
  Mask mask(op.getMask());
  for (int64_t b = 0; b < batch; ++b) {
    int64_t firstRow = values.entry(qOffsets, b),
            lq = values.entry(qOffsets, b + 1, lengthOf(q)) - firstRow;
    int64_t first = values.entry(kvOffsets, b, values.entry(op.getKvStarts(), b));
    int64_t end = values.entry(kvOffsets, b + 1, values.entry(op.getKvLengths(), b, lengthOf(k)));
    int64_t lk = std::max<int64_t>(end - first, 0);
    Position start = values.entry(op.getQStart(), b,
                                  op.getExtent().empty() ? lk - lq
                                                         : values.entry(op.getExtent()[1], 0) -
                                                               values.entry(op.getExtent()[0], 0));
    for (int64_t h = 0; h < heads; ++h) {
      int64_t kvHead = h / (heads / k.shape[1]);
      for (int64_t i = 0; i < lq; ++i) {
        ArrayRef<double> query = rowOf(q, b, h, firstRow + i);
        std::vector<Key> keys;
        for (int64_t j = 0; j < lk; ++j) {
          Pair pair = {b, h, start + i, j, i, kvOffsets ? j : first + j, lk - lq};
          if (!mask.sees(pair, values))
            continue;
          ArrayRef<double> key = slotOf(values, op.getK(), table, b, kvHead, first + j);
          double score = changeScore(
              op, scale * std::inner_product(query.begin(), query.end(), key.begin(), 0.0), pair,
              values);
          if (score != kNothing)
            keys.push_back({score, slotOf(values, op.getV(), table, b, kvHead, first + j)});
        }
        results.setSoftmaxMean(rowNumber(q, b, h, firstRow + i), keys);
      }
    }
  }
  if (op.getSinks())
    results.addSinks(values[op.getSinks()].reals);
  values[op.getOut()] = std::move(results.out);
  if (op.getLse())
    values[op.getLse()] = std::move(results.lse);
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
