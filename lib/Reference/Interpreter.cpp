#include "raddle/Reference/Interpreter.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "raddle/Dialect/Raddle/IR/Ops.h"

#include <cmath>

using namespace mlir;

namespace raddle::reference {
namespace {

using Environment = DenseMap<Value, Array>;
/// Wide enough that no position overflows.
using Position = __int128;

bool sees(Value mask, Position p, Position j) {
  if (!mask)
    return true;
  auto window = mask.getDefiningOp<WindowMaskOp>();
  if (window && window.getSize() < WindowMaskOp::kUnlimited)
    return 0 <= p - j && p - j < window.getSize();
  return j <= p;
}

/// The channels of row `i` of head `h` of sequence `b`.
ArrayRef<double> rowOf(const Array &array, int64_t b, int64_t h, int64_t i) {
  const std::vector<int64_t> &shape = array.shape;
  return ArrayRef(array.reals).slice(((b * shape[1] + h) * shape[2] + i) * shape[3], shape[3]);
}

struct Key {
  double score;
  ArrayRef<double> value;
};

void appendSoftmaxMean(ArrayRef<Key> keys, Array &out, Array &lse) {
  double top = -std::numeric_limits<double>::infinity(), sum = 0;
  for (const Key &key : keys)
    top = std::max(top, key.score);
  for (const Key &key : keys)
    sum += std::exp(key.score - top);
  std::vector<double> mean(out.shape[3], 0.0);
  for (const Key &key : keys) {
    double weight = std::exp(key.score - top) / sum;
    for (size_t d = 0; d < mean.size(); ++d)
      mean[d] += weight * key.value[d];
  }
  llvm::append_range(out.reals, mean);
  lse.reals.push_back(top + std::log(sum));
}

void attend(AttentionOp op, Environment &values) {
  const Array &q = values.at(op.getQ()), &k = values.at(op.getK()), &v = values.at(op.getV());
  int64_t batch = q.shape[0], heads = q.shape[1], lq = q.shape[2];
  double scale = op.getScale() ? values.at(op.getScale()).reals[0]
                               : 1 / std::sqrt(static_cast<double>(q.shape[3]));
  auto entry = [&](Value array, int64_t b, int64_t otherwise) {
    return array ? values.at(array).integers[values.at(array).shape.empty() ? 0 : b] : otherwise;
  };
  auto slotOf = [&](const Array &cache, int64_t b, int64_t h, int64_t slot) {
    if (!op.getPageTable())
      return rowOf(cache, b, h, slot);
    const Array &table = values.at(op.getPageTable());
    return rowOf(cache, table.integers[b * table.shape[1] + slot / cache.shape[2]], h,
                 slot % cache.shape[2]);
  };
  Array out = {{batch, heads, lq, v.shape[3]}, {}, {}}, lse = {{batch, heads, lq}, {}, {}};
  for (int64_t b = 0; b < batch; ++b) {
    int64_t first = entry(op.getKvStarts(), b, 0);
    int64_t lk = std::max<int64_t>(entry(op.getKvLengths(), b, k.shape[2]) - first, 0);
    Position start = entry(op.getQStart(), b, lk - lq);
    for (int64_t h = 0; h < heads; ++h) {
      int64_t kvHead = h / (heads / k.shape[1]);
      for (int64_t i = 0; i < lq; ++i) {
        std::vector<Key> keys;
        for (int64_t j = 0; j < lk; ++j) {
          if (!sees(op.getMask(), start + i, j))
            continue;
          double product = 0;
          for (auto [x, y] : llvm::zip(rowOf(q, b, h, i), slotOf(k, b, kvHead, first + j)))
            product += x * y;
          keys.push_back({scale * product, slotOf(v, b, kvHead, first + j)});
        }
        appendSoftmaxMean(keys, out, lse);
      }
    }
  }
  values[op.getOut()] = std::move(out);
  if (op.getLse())
    values[op.getLse()] = std::move(lse);
}

} // namespace

llvm::Expected<std::vector<Array>> evaluate(func::FuncOp graph, ArrayRef<Array> inputs) {
  Environment values;
  for (auto [argument, input] : llvm::zip(graph.getArguments(), inputs))
    values[argument] = input;
  std::vector<Array> results;
  for (Operation &op : graph.getOps()) {
    if (auto attention = dyn_cast<AttentionOp>(op))
      attend(attention, values);
    else if (auto real = dyn_cast<arith::ConstantFloatOp>(op))
      values[real].reals = {real.value().convertToDouble()};
    else if (auto integer = dyn_cast<arith::ConstantIntOp>(op))
      values[integer].integers = {integer.value()};
    else if (isa<func::ReturnOp>(op))
      for (Value result : op.getOperands())
        results.push_back(values.at(result));
    else if (!isa<CausalMaskOp, WindowMaskOp>(op))
      return llvm::createStringError("the reference interpreter runs graphs of raddle ops, but '" +
                                     graph.getName() + "' holds '" + op.getName().getStringRef() +
                                     "'");
  }
  return results;
}

} // namespace raddle::reference
