// Masks, score functions and activations, one element at a time.
#include "Reference/Ops.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

#include "llvm/ADT/TypeSwitch.h"

#include <cmath>

using namespace mlir;

namespace raddle::reference {
namespace {

Scalar elementOf(const Array &table, ArrayRef<Position> indices) {
  if (llvm::is_contained(table.shape, 0))
    return {};
  int64_t flat = 0;
  for (auto [size, index] : llvm::zip(table.shape, indices.take_back(table.shape.size())))
    flat = flat * size + static_cast<int64_t>(std::clamp<Position>(index, 0, size - 1));
  return table.integers.empty() ? Scalar{0, table.reals[flat]} : Scalar{table.integers[flat], 0};
}

Scalar runRegion(Region &region, ArrayRef<double> reals, ArrayRef<Position> indices,
                 Environment &values) {
  auto arguments = llvm::map_to_vector(reals, [](double real) { return Scalar{0, real, 1}; });
  for (Position index : indices)
    arguments.push_back({static_cast<int64_t>(index), 0});
  DenseMap<Value, Scalar> scalars;
  for (auto [argument, given] : llvm::zip(region.getArguments(), arguments))
    scalars[argument] = given;
  auto scalarOf = [&](Value value) -> Scalar {
    if (auto real = value.getDefiningOp<arith::ConstantFloatOp>())
      return {0, real.value().convertToDouble()};
    if (auto integer = value.getDefiningOp<arith::ConstantIntOp>())
      return {value.getType().isInteger(1) ? integer.value() & 1 : integer.value(), 0};
    return scalars.lookup(value);
  };
  for (Operation &op : region.front().without_terminator()) {
    auto in = llvm::map_to_vector(op.getOperands(), scalarOf);
    Scalar &result = scalars[op.getResult(0)];
    if (auto lookup = dyn_cast<LookupOp>(op)) {
      const Array &table = values[lookup.getTable()];
      SmallVector<Position> at;
      for (auto [size, index] : llvm::zip(table.shape, llvm::drop_begin(in)))
        at.push_back(index.integer + (lookup.getWrap() && index.integer < 0 ? size : 0));
      result = elementOf(table, at);
    } else if (!in.empty()) {
      result = compute(&op, in).value_or(Scalar());
      result.slope = slopeOf(&op, in, result.real);
    }
  }
  return scalarOf(region.front().getTerminator()->getOperand(0));
}

/// The positions of a pair's query and key. Under a tree in `mask`, a draft's is its depth.
std::pair<Position, Position> positionsOf(Value mask, const Pair &pair, Environment &values) {
  SmallVector<Value> parts = {mask};
  llvm::SmallDenseSet<Value> seen;
  while (!parts.empty()) {
    Value part = parts.pop_back_val();
    if (!part || !isa<MaskType>(part.getType()) || !seen.insert(part).second)
      continue;
    if (auto tree = part.getDefiningOp<TreeMaskOp>(); tree && tree.getDepths()) {
      auto depthOf = [&](Position draft) {
        return std::clamp<Position>(elementOf(values[tree.getDepths()], {pair.b, draft}).integer, 0,
                                    draft);
      };
      return {pair.p - pair.row + depthOf(pair.row),
              pair.j < pair.past ? pair.j : pair.past + depthOf(pair.j - pair.past)};
    }
    if (Operation *op = part.getDefiningOp())
      llvm::append_range(parts, op->getOperands());
  }
  return {pair.p, pair.j};
}

bool isListed(SelectMaskOp op, const Pair &pair, Environment &values) {
  const Array &lists = values[op.getIndices()];
  int64_t count = lists.shape.back();
  int64_t row = rowNumber(lists, static_cast<int64_t>(pair.b),
                          static_cast<int64_t>(pair.h / (pair.heads / lists.shape[1])),
                          static_cast<int64_t>(pair.firstRow + pair.row));
  return llvm::is_contained(ArrayRef(lists.integers).slice(row * count, count),
                            pair.j / op.getBlock());
}

bool sees(Operation *mask, const Pair &pair, Position p, Position j, Environment &values,
          const DenseMap<Value, bool> &earlier) {
  auto [b, h, rowPosition, key, row, slot, past, heads, firstRow] = pair;
  auto data = [&](ArrayRef<Position> indices) {
    return elementOf(values[mask->getOperand(0)], indices).integer;
  };
  auto input = [&](unsigned i) { return earlier.lookup(mask->getOperand(i)); };
  return llvm::TypeSwitch<Operation *, bool>(mask)
      .Case([&](CausalMaskOp) { return j <= p; })
      .Case([&](WindowMaskOp window) {
        return j <= p && (p - j < window.getSize() || window.getSize() >= WindowMaskOp::kUnlimited);
      })
      .Case([&](BandMaskOp band) {
        return (!band.getLeft() || p - j <= *band.getLeft()) &&
               (!band.getRight() || j - p <= *band.getRight());
      })
      .Case([&](ChunkedMaskOp chunked) {
        return j <= p && j / chunked.getSize() == p / chunked.getSize();
      })
      .Case([&](PrefixMaskOp) { return j < data(b); })
      .Case([&](DocumentMaskOp) { return data({b, p}) == data({b, j}); })
      .Case([&](TreeMaskOp) { return key < past || data({b, row, key - past}) != 0; })
      .Case([&](ArrayMaskOp) { return data({b, h, row, slot}) != 0; })
      .Case([&](SelectMaskOp select) { return isListed(select, pair, values); })
      .Case([&](WhereMaskOp where) {
        return runRegion(where.getRegion(), {}, {b, h, p, j}, values).integer != 0;
      })
      .Case([&](AndMaskOp) { return input(0) && input(1); })
      .Case([&](OrMaskOp) { return input(0) || input(1); })
      .Case([&](NotMaskOp) { return !input(0); })
      .DefaultUnreachable("there is no other mask");
}

} // namespace

Mask::Mask(Value mask) : mask(mask) {
  DenseSet<Value> needed = {mask};
  for (Operation *op = mask ? mask.getDefiningOp() : nullptr; op; op = op->getPrevNode()) {
    if (op->getNumResults() == 1 && isa<MaskType>(op->getResult(0).getType()) &&
        needed.contains(op->getResult(0))) {
      ops.push_back(op);
      needed.insert_range(op->getOperands());
    }
  }
}

bool Mask::sees(const Pair &pair, Environment &values) const {
  DenseMap<Value, bool> seen;
  auto [p, j] = positionsOf(mask, pair, values);
  for (Operation *op : llvm::reverse(ops))
    seen[op->getResult(0)] = reference::sees(op, pair, p, j, values, seen);
  return !mask || seen[mask];
}

Scalar changeScore(const Sequences &op, Value softcap, double score, const Pair &pair,
                   Environment &values) {
  Scalar changed = {0, score, 1};
  if (softcap) {
    double cap = values[softcap].reals[0];
    changed = {0, cap * std::tanh(score / cap), std::pow(std::cosh(score / cap), -2)};
  }
  if (op.score) {
    auto [p, j] = positionsOf(op.mask, pair, values);
    Scalar own = runRegion(op.score.getDefiningOp()->getRegion(0), changed.real,
                           {pair.b, pair.h, p, j}, values);
    changed = {0, own.real, own.slope * changed.slope};
  }
  if (op.bias)
    changed.real += elementOf(values[op.bias], {pair.b, pair.h, pair.row, pair.slot}).real;
  return changed;
}

double applyActivation(Value activation, ArrayRef<double> given, Environment &values) {
  return runRegion(activation.getDefiningOp()->getRegion(0), given, {}, values).real;
}

void run(BlockTableOp op, Environment &values) {
  const Array &first = values[op.getCounts()[0]];
  int64_t rows = std::ssize(first.integers), columns = values.entry(op.getColumns(), 0);
  Array &out = values[op] = {first.shape, {}, {}};
  out.shape.push_back(columns);
  out.integers.resize(rows * columns);
  for (auto [counts, indices] : llvm::zip(op.getCounts(), op.getIndices())) {
    int64_t width = values[indices].shape.back();
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t n = 0; n < std::min(values.entry(counts, row), width); ++n)
        if (int64_t block = values.entry(indices, row * width + n); block >= 0 && block < columns)
          out.integers[row * columns + block] = 1;
  }
}

void run(BuildMaskOp op, Environment &values) {
  int64_t lq = values.entry(op.getLq(), 0), lk = values.entry(op.getLk(), 0);
  Position start = values.entry(op.getQStart(), 0, lk - lq);
  Mask mask(op.getMask());
  Array &out = values[op] = {{lq, lk}, {}, {}};
  for (int64_t i = 0; i < lq; ++i)
    for (int64_t j = 0; j < lk; ++j)
      out.reals.push_back(mask.sees({0, 0, start + i, j, i, j, lk - lq}, values) ? 0 : kNothing);
}

} // namespace raddle::reference
