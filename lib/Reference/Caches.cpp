#include "Reference/Ops.h"

using namespace mlir;

namespace raddle::reference {

/// `rope` is `cos`, `sin` and `positions`.
static Array rotate(Array x, ValueRange rope, bool interleaved, Environment &values) {
  const Array &cos = values[rope[0]], &sin = values[rope[1]], &positions = values[rope[2]];
  int64_t pairs = cos.shape[1];
  bool eachOwn = positions.shape.size() == 2 && positions.shape[0] != 1;
  for (int64_t b = 0; b < batchOf(x); ++b) {
    for (int64_t i = 0; i < lengthOf(x); ++i) {
      int64_t position = positions.integers[(eachOwn ? b * lengthOf(x) : 0) + i];
      for (int64_t h = 0; h < x.shape[1]; ++h) {
        MutableArrayRef<double> row = rowOf(x, b, h, i);
        for (int64_t d = 0; d < pairs; ++d) {
          double &first = row[interleaved ? 2 * d : d],
                 &second = row[interleaved ? 2 * d + 1 : d + pairs];
          double c = cos.reals[position * pairs + d], s = sin.reals[position * pairs + d];
          std::tie(first, second) = std::pair(first * c - second * s, first * s + second * c);
        }
      }
    }
  }
  return x;
}

void run(RopeOp op, Environment &values) {
  values[op] =
      rotate(values[op.getX()], op.getOperands().drop_front(), op.getInterleaved(), values);
}

static void append(AppendOp op, Array x, Value cache, Environment &values) {
  Value offsets = op.getQOffsets();
  int64_t batch = offsets ? values[offsets].shape[0] - 1 : batchOf(x),
          pageSize = values[cache].shape[2];
  for (int64_t b = 0; b < batch; ++b) {
    int64_t first = values.entry(offsets, b), start = values.entry(op.getStarts(), b);
    for (int64_t i = first; i < values.entry(offsets, b + 1, lengthOf(x)); ++i) {
      int64_t slot = values.entry(op.getSlots(), b * lengthOf(x) + i);
      for (int64_t h = 0; h < x.shape[1] && start >= 0 && slot >= 0; ++h) {
        ArrayRef<double> to =
            op.getSlots() ? rowOf(values[cache], slot / pageSize, h, slot % pageSize)
                          : slotOf(values, cache, op.getPageTable(), b, h, start + i - first);
        writeRow(cache, (to.data() - values[cache].reals.data()) / std::ssize(to),
                 rowOf(x, b, h, i), values);
      }
    }
  }
}

void run(AppendOp op, Environment &values) {
  auto rotated = [&](Value x) {
    return op.getRope().empty() ? values[x]
                                : rotate(values[x], op.getRope(), op.getInterleaved(), values);
  };
  append(op, rotated(op.getK()), op.getKCache(), values);
  if (op.getV())
    append(op, values[op.getV()], op.getVCache(), values);
  for (auto [x, result] : llvm::zip(op.getAlso(), op.getRotated()))
    values[result] = rotated(x);
}

void run(CopySlotsOp op, Environment &values) {
  Array &cache = values[op.getCache()], before = cache;
  int64_t pageSize = cache.shape[2], each = op.getPages() ? pageSize : 1,
          count = op.getPages() ? cache.shape[0] : cache.shape[0] * pageSize;
  for (auto [from, to] :
       llvm::zip(values[op.getSources()].integers, values[op.getDestinations()].integers)) {
    if (std::min(from, to) < 0 || std::max(from, to) >= count)
      continue;
    for (int64_t i = 0; i < each; ++i) {
      int64_t source = from * each + i, destination = to * each + i, width = cache.shape[3];
      for (int64_t h = 0; h < cache.shape[1]; ++h) {
        int64_t read = rowNumber(cache, source / pageSize, h, source % pageSize) * width,
                written =
                    rowNumber(cache, destination / pageSize, h, destination % pageSize) * width;
        if (cache.integers.empty())
          std::copy_n(before.reals.begin() + read, width, cache.reals.begin() + written);
        else
          std::copy_n(before.integers.begin() + read, width, cache.integers.begin() + written);
      }
    }
  }
}

void run(CopyOp op, Environment &values) {
  Array &past = values[op.getPast()], &present = values[op.getPresent()];
  for (int64_t b = 0; b < past.shape[0]; ++b)
    for (int64_t h = 0; h < past.shape[1]; ++h)
      for (int64_t slot = 0; slot < values.entry(op.getLengths(), b); ++slot)
        writeRow(op.getPresent(), rowNumber(present, b, h, slot), rowOf(past, b, h, slot), values);
}

} // namespace raddle::reference
