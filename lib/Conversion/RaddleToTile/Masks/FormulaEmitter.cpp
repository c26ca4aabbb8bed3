#include "Conversion/RaddleToTile/Masks/FormulaEmitter.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using Test = arith::CmpIPredicate;

namespace raddle {

/// The operands of `op` that are scalars.
static OperandRange scalarsOf(Operation *op) {
  return op->getOperands().drop_front(isa<LookupOp>(op) ? 1 : 0);
}

bool FormulaEmitter::fitsNarrow(Value original) const {
  auto [low, high] = formula.rangeOf(original);
  return !original.getType().isInteger(64) || (llvm::isInt<32>(low) && llvm::isInt<32>(high));
}

Value FormulaEmitter::tableOf(LookupOp op) const {
  return tables[cast<BlockArgument>(op.getTable()).getArgNumber() - Formula::kVariables];
}

Values FormulaEmitter::placeOf(LookupOp op, const Variables &variables) const {
  return clampIndices(op, llvm::to_vector_of<Value>(llvm::map_range(
                              op.getIndices(), [&](Value index) { return at(index, variables); })));
}

Values FormulaEmitter::clampIndices(LookupOp op, ValueRange indices) const {
  Value view = tableOf(op);
  Values at;
  for (auto [axis, given] : llvm::enumerate(indices)) {
    Value index = given, size = b.cast(b.dim(view, static_cast<int64_t>(axis)), index.getType());
    if (op.getWrap() && formula.rangeOf(op.getIndices()[axis]).first < 0)
      index = b.select(b.lt(index, 0), b.add(index, size), index);
    at.push_back(b.narrow(b.clamp(index, 0, b.sub(size, 1))));
  }
  return at;
}

Value FormulaEmitter::lookUp(LookupOp op, ValueRange indices) const {
  return asResult(op, b.make<tile::ReadOp>(tableOf(op), clampIndices(op, indices)));
}

Value FormulaEmitter::asResult(LookupOp op, Value element) const {
  // What is finite stays so.
  if (element.getType().isF64() && op.getType().isF32()) {
    Value finite = b.lt(b.make<math::AbsFOp>(element), std::numeric_limits<double>::infinity());
    element = b.select(finite, b.clamp(element, -3e38, 3e38), element);
  }
  return op.getType().isFloat() ? b.cast(element, op.getType()) : element;
}

Value FormulaEmitter::floorMod(Value a, Value divisor) const {
  Value rest = b.createOrFold<arith::RemSIOp>(a, divisor);
  return b.select(b.bitAnd(b.ne(rest, 0), b.lt(b.bitXor(rest, divisor), 0)), b.add(rest, divisor),
                  rest);
}

Value FormulaEmitter::divideByConstant(Operation *op, Value dividend) const {
  if (!isa<arith::FloorDivSIOp, ModOp>(op))
    return nullptr;
  auto [divisor, most] = formula.rangeOf(op->getOperand(1));
  if (divisor != most || divisor < 1)
    return nullptr;
  if (llvm::isPowerOf2_64(divisor))
    return isa<ModOp>(op) ? b.bitAnd(dividend, divisor - 1)
                          : b.createOrFold<arith::ShRSIOp>(
                                dividend, b.constant(dividend.getType(), llvm::Log2_64(divisor)));
  // A multiple of the divisor lifts the dividend to where an unsigned division floors.
  auto [low, high] = formula.rangeOf(op->getOperand(0));
  if (!dividend.getType().isInteger(32))
    return nullptr;
  int64_t lifts = llvm::divideCeilSigned(std::max<int64_t>(-low, 0), divisor);
  if (!llvm::isInt<32>(lifts * divisor) || !llvm::isUInt<32>(high + lifts * divisor))
    return nullptr;
  Value lifted = b.add(dividend, lifts * divisor);
  return isa<ModOp>(op) ? b.createOrFold<arith::RemUIOp>(lifted, b.i32(divisor))
                        : b.sub(b.createOrFold<arith::DivUIOp>(lifted, b.i32(divisor)), lifts);
}

Value FormulaEmitter::apply(Operation *op, Values operands) const {
  Value result = op->getResult(0);
  if (auto lookup = dyn_cast<LookupOp>(op))
    return lookUp(lookup, operands);
  bool narrow =
      fitsNarrow(result) && llvm::all_of(op->getOperands(), [&](Value x) { return fitsNarrow(x); });
  Type integer = b.getIntegerType(narrow ? 32 : 64);
  for (auto [operand, original] : llvm::zip(operands, op->getOperands()))
    if (original.getType().isInteger(64))
      operand = b.cast(operand, integer);
  Type type = result.getType().isInteger(64) ? integer : result.getType();
  if (Value divided = operands.empty() ? nullptr : divideByConstant(op, operands[0]))
    return divided;
  if (isa<ModOp>(op))
    return floorMod(operands[0], operands[1]);
  if (isa<arith::ConstantOp>(op) && type != result.getType())
    return b.constant(type, formula.rangeOf(result).first);
  if (auto sum = dyn_cast<arith::AddFOp>(op);
      sum && sum.getFastmath() == arith::FastMathFlags::contract)
    if (auto product = operands[0].getDefiningOp<arith::MulFOp>())
      return b.fma(product.getLhs(), product.getRhs(), operands[1]);
  if (isa<arith::FPToSIOp>(op))
    operands[0] = b.clamp(operands[0], -0x1p30, 0x1p30);
  Operation *copy = b.clone(*op);
  copy->setLoc(b.getLoc());
  copy->setOperands(operands);
  copy->getResult(0).setType(type);
  Values folded;
  if (isa<arith::ConstantOp>(op) || failed(b.tryFold(copy, folded)) || folded.empty())
    return copy->getResult(0);
  copy->erase();
  return folded[0];
}

Value FormulaEmitter::at(Value target, const Variables &variables, ReadElement known) const {
  IRMapping values;
  auto valueOf = [&](Value x) {
    return isa<BlockArgument>(x) ? variables[cast<BlockArgument>(x).getArgNumber()]
                                 : values.lookup(x);
  };
  for (Operation *op : formula.opsFor(target))
    values.map(Value(op->getResult(0)),
               op == known.lookup
                   ? asResult(cast<LookupOp>(op), known.element)
                   : apply(op, llvm::to_vector_of<Value>(llvm::map_range(scalarsOf(op), valueOf))));
  return valueOf(target);
}

Bounds FormulaEmitter::unknown(Value original) {
  Type type = original.getType();
  auto [low, high] =
      type.isInteger(1) ? std::pair<int64_t, int64_t>(0, 1) : formula.rangeOf(original);
  return type.isFloat() ? Bounds() : Bounds{b.constant(type, low), b.constant(type, high)};
}

Bounds FormulaEmitter::boundBoolean(Operation *op, ArrayRef<Bounds> in) {
  auto negated = [&](Bounds x) { return Bounds{b.eq(x.high, 0), b.eq(x.low, 0)}; };
  auto both = [&](Bounds x, Bounds y) {
    return Bounds{b.bitAnd(x.low, y.low), b.bitAnd(x.high, y.high)};
  };
  auto either = [&](Bounds x, Bounds y) {
    return Bounds{b.bitOr(x.low, y.low), b.bitOr(x.high, y.high)};
  };
  auto atMost = [&](Bounds x, Bounds y) {
    return Bounds{b.le(x.high, y.low), b.le(x.low, y.high)};
  };
  Bounds x = in[0], y = in[1];
  if (isa<arith::AndIOp>(op))
    return both(x, y);
  if (isa<arith::OrIOp>(op))
    return either(x, y);
  if (isa<arith::XOrIOp>(op))
    return either(both(x, negated(y)), both(negated(x), y));
  if (isa<arith::SelectOp>(op))
    return either(either(both(x, y), both(negated(x), in[2])), both(y, in[2]));
  Test test = cast<arith::CmpIOp>(op).getPredicate();
  Bounds holds = test == Test::sle || test == Test::sgt   ? atMost(x, y)
                 : test == Test::sge || test == Test::slt ? atMost(y, x)
                                                          : both(atMost(x, y), atMost(y, x));
  return test == Test::sle || test == Test::sge || test == Test::eq ? holds : negated(holds);
}

Bounds FormulaEmitter::boundInteger(Operation *op, ArrayRef<Bounds> in) {
  Bounds x = in[0];
  if (isa<arith::ExtUIOp>(op))
    return {b.wide(x.low), b.wide(x.high)};
  Bounds y = in[1];
  if (isa<arith::AddIOp>(op))
    return {b.add(x.low, y.low), b.add(x.high, y.high)};
  if (isa<arith::SubIOp>(op))
    return {b.sub(x.low, y.high), b.sub(x.high, y.low)};
  if (isa<arith::MinSIOp>(op))
    return {b.min(x.low, y.low), b.min(x.high, y.high)};
  if (isa<arith::MaxSIOp>(op))
    return {b.max(x.low, y.low), b.max(x.high, y.high)};
  if (isa<arith::SelectOp>(op))
    return {b.select(x.low, y.low, b.select(x.high, b.min(y.low, in[2].low), in[2].low)),
            b.select(x.low, y.high, b.select(x.high, b.max(y.high, in[2].high), in[2].high))};
  if (isa<arith::MulIOp>(op)) {
    Bounds all = {b.mul(x.low, y.low), b.mul(x.low, y.low)};
    for (Value corner : {b.mul(x.low, y.high), b.mul(x.high, y.low), b.mul(x.high, y.high)})
      all = {b.min(all.low, corner), b.max(all.high, corner)};
    return all;
  }
  // The divisor is positive.
  Bounds quotient = {b.createOrFold<arith::FloorDivSIOp>(x.low, y.low),
                     b.createOrFold<arith::FloorDivSIOp>(x.high, y.low)};
  if (isa<arith::FloorDivSIOp>(op))
    return quotient;
  Value wraps = b.ne(quotient.low, quotient.high);
  return {b.select(wraps, 0, floorMod(x.low, y.low)),
          b.select(wraps, b.sub(y.low, 1), floorMod(x.high, y.low))};
}

Bounds FormulaEmitter::boundLookup(LookupOp op, ArrayRef<Bounds> indices) {
  auto extentOf = [&](Bounds index) { return b.add(b.narrow(b.sub(index.high, index.low)), 1); };
  Value count = b.i32(1);
  for (auto [original, index] : llvm::zip(op.getIndices(), indices))
    if (formula.varies(original))
      count = b.mul(count, b.max(extentOf(index), 0));
  Values ends = b.stream(count, {b.i64(INT64_MAX), b.i64(INT64_MIN)},
                         [&](Value number, ValueRange soFar) -> Values {
                           Values at;
                           for (auto [original, index] : llvm::zip(op.getIndices(), indices)) {
                             at.push_back(index.low);
                             if (!formula.varies(original))
                               continue;
                             at.back() = b.add(index.low, b.wide(b.rem(number, extentOf(index))));
                             number = b.div(number, extentOf(index));
                           }
                           Value element = b.wide(lookUp(op, at));
                           return {b.min(soFar[0], element), b.max(soFar[1], element)};
                         });
  return {b.cast(ends[0], op.getType()), b.cast(ends[1], op.getType())};
}

SmallVector<std::pair<Operation *, bool>> FormulaEmitter::opsToBound(Value target,
                                                                     bool measures) const {
  SmallVector<Operation *> all = formula.opsFor(target);
  auto lacksRule = [&](Operation *op) {
    return formula.varies(op->getResult(0)) && !formula.hasIntervalRule(op);
  };
  DenseSet<Value> loose, needed = {target};
  for (Operation *op : all)
    if (lacksRule(op) || llvm::any_of(scalarsOf(op), [&](Value x) { return loose.contains(x); }))
      loose.insert(op->getResult(0));
  SmallVector<std::pair<Operation *, bool>> ops;
  for (Operation *op : llvm::reverse(all)) {
    Value result = op->getResult(0);
    if (!needed.contains(result))
      continue;
    bool measuredWhole = measures && loose.contains(result) && result.getType().isInteger() &&
                         formula.followsQuery(result) != formula.followsKey(result);
    ops.emplace_back(op, !measuredWhole && !lacksRule(op));
    if (ops.back().second)
      needed.insert_range(scalarsOf(op));
  }
  std::ranges::reverse(ops);
  return ops;
}

Bounds FormulaEmitter::over(Value target, const Variables &first, const Variables &last,
                            function_ref<Bounds(Value)> measure) {
  DenseMap<Value, Bounds> known;
  DenseSet<Value> exact;
  auto boundsOf = [&](Value x) {
    auto variable = dyn_cast<BlockArgument>(x);
    return variable ? Bounds{b.wide(first[variable.getArgNumber()]),
                             b.wide(last[variable.getArgNumber()])}
                    : known[x];
  };
  auto isExact = [&](Value x) {
    return isa<BlockArgument>(x) ? !formula.varies(x) : exact.contains(x);
  };
  for (auto [op, fromOperands] : opsToBound(target, static_cast<bool>(measure))) {
    Value result = op->getResult(0);
    if (!fromOperands) {
      Bounds measured = measure ? measure(result) : Bounds();
      known[result] = measured.low ? measured : unknown(result);
      continue;
    }
    auto in = llvm::to_vector_of<Bounds>(llvm::map_range(scalarsOf(op), boundsOf));
    auto lookup = dyn_cast<LookupOp>(op);
    bool readable = !lookup || !tables.empty(), divides = isa<arith::FloorDivSIOp, ModOp>(op);
    if (llvm::all_of(scalarsOf(op), isExact) && readable) {
      Value value = b.cast(apply(op, llvm::map_to_vector(in, [](Bounds x) { return x.low; })),
                           result.getType());
      known[result] = {value, value};
      exact.insert(result);
    } else if (!readable || !formula.hasIntervalRule(op) ||
               (divides && !isExact(op->getOperand(1)))) {
      known[result] = unknown(result);
    } else {
      known[result] = lookup                          ? boundLookup(lookup, in)
                      : result.getType().isInteger(1) ? boundBoolean(op, in)
                                                      : boundInteger(op, in);
    }
  }
  return boundsOf(target);
}

} // namespace raddle
