#include "Reference/Sequence.h"

#include <map>

using namespace mlir;

namespace raddle::reference {
namespace {

/// A key that a row sees.
struct Seen {
  Pair pair;
  Scalar score;
};

class Gradients {
public:
  Gradients(AttentionGradOp op, Environment &values) : op(op), values(values), mask(op.getMask()) {
    for (StringRef name : {"q", "k", "v", "bias", "sinks"})
      if (Value operand = op.operandNamed(name))
        sums[name] = {values[operand].shape, std::vector<double>(values[operand].reals.size()), {}};
  }

  void addRow(const Sequence &own, int64_t h, int64_t i);
  /// Ragged rows that no sequence has, whose `lse` is their sink.
  void addRowsOutside(int64_t first, int64_t end);

  std::map<StringRef, Array> sums;

private:
  double &biasAt(const Pair &pair);

  AttentionGradOp op;
  Environment &values;
  Mask mask;
};

void addTimes(MutableArrayRef<double> to, double factor, ArrayRef<double> row) {
  for (auto [sum, x] : llvm::zip(to, row))
    sum += factor * x;
}

double &Gradients::biasAt(const Pair &pair) {
  Array &bias = sums["bias"];
  std::array indices = {pair.b, pair.h, pair.row, pair.slot};
  int64_t flat = 0;
  for (auto [size, index] : llvm::zip(bias.shape, ArrayRef(indices).take_back(bias.shape.size())))
    flat = flat * size + std::min(static_cast<int64_t>(index), size - 1);
  return bias.reals[flat];
}

void Gradients::addRow(const Sequence &own, int64_t h, int64_t i) {
  Array &q = values[op.getQ()], &k = values[op.getK()];
  auto row = [&](Array &array) { return rowOf(array, own.b, h, own.firstRow + i); };
  auto slot = [&](Array &array, Position j) {
    return rowOf(array, own.b, h / (own.heads / k.shape[1]),
                 own.firstSlot + static_cast<int64_t>(j));
  };
  int64_t number = rowNumber(q, own.b, h, own.firstRow + i);
  double scale = scaleOf(op.getScale(), q, values), lse = values[op.getLse()].reals[number];
  if (std::isinf(lse))
    return;
  std::vector<Seen> keys;
  for (int64_t j = 0; j < own.lk; ++j)
    if (Pair pair = own.pairOf(h, i, j); mask.sees(pair, values))
      keys.push_back(
          {pair, changeScore(op, op.getSoftcap(), scale * dot(row(q), slot(k, j)), pair, values)});

  ArrayRef<double> dOut = row(values[op.getDOut()]);
  double delta =
      dot(dOut, row(values[op.getOut()])) - (op.getDLse() ? values[op.getDLse()].reals[number] : 0);
  if (op.getSinks())
    sums["sinks"].reals[h] -= std::exp(values[op.getSinks()].reals[h] - lse) * delta;
  for (const Seen &key : keys) {
    if (key.score.real == kNothing)
      continue;
    Position j = key.pair.j;
    double weight = std::exp(key.score.real - lse),
           kept = keptShareOf(op.getDropout(), key.pair, values);
    double dScore = weight * (kept * dot(dOut, slot(values[op.getV()], j)) - delta);
    double dProduct = weight == 0 ? 0 : dScore * key.score.slope * scale;
    addTimes(slot(sums["v"], j), weight * kept, dOut);
    addTimes(slot(sums["k"], j), dProduct, row(q));
    addTimes(row(sums["q"]), dProduct, slot(k, j));
    if (op.getBias() && !sums["bias"].reals.empty())
      biasAt(key.pair) += dScore;
  }
}

void Gradients::addRowsOutside(int64_t first, int64_t end) {
  ArrayRef<double> sinks = values[op.getSinks()].reals, dLse = values[op.getDLse()].reals;
  for (auto [number, given] : llvm::enumerate(dLse))
    if (auto row = static_cast<int64_t>(number / sinks.size());
        (row < first || row >= end) && sinks[number % sinks.size()] != kNothing)
      sums["sinks"].reals[number % sinks.size()] += given;
}

} // namespace

void run(AttentionGradOp op, Environment &values) {
  Gradients gradients(op, values);
  int64_t first = 0, end = 0;
  for (int64_t b = 0; b < countSequences(op, values); ++b) {
    Sequence own(op, b, values);
    first = b == 0 ? own.firstRow : first;
    end = own.firstRow + own.lq;
    for (int64_t h = 0; h < own.heads; ++h)
      for (int64_t i = 0; i < own.lq; ++i)
        gradients.addRow(own, h, i);
  }
  if (op.getQOffsets() && op.getSinks() && op.getDLse())
    gradients.addRowsOutside(first, end);
  for (auto &[name, sum] : gradients.sums)
    if (Value result = op.gradientOf(name))
      values[result] = std::move(sum);
}

} // namespace raddle::reference
