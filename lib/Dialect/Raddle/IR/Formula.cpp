// Writes masks and scores as formulas, and finds their values' ranges.
#include "raddle/Dialect/Raddle/IR/Formula.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
#include "raddle-c/module_format.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using Test = arith::CmpIPredicate;

namespace raddle {

/// The ops that `value` needs, in the order of their one block.
static SmallVector<Operation *> ancestorsOf(Value value, function_ref<bool(Value)> follows) {
  llvm::SetVector<Operation *> ops;
  auto add = [&](Value needed) {
    if (needed && needed.getDefiningOp() && follows(needed))
      ops.insert(needed.getDefiningOp());
  };
  add(value);
  for (size_t i = 0; i < ops.size(); ++i)
    llvm::for_each(ops[i]->getOperands(), add);
  SmallVector<Operation *> sorted(ops.getArrayRef());
  llvm::sort(sorted, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
  return sorted;
}

SmallVector<Operation *> opsOf(Value mask) {
  return ancestorsOf(mask, [&](Value value) {
    return isa<MaskType>(value.getType()) && value.getParentBlock() == mask.getParentBlock();
  });
}

class FormulaBuilder : ImplicitLocOpBuilder {
public:
  FormulaBuilder(Formula &formula, MLIRContext *context)
      : ImplicitLocOpBuilder(UnknownLoc::get(context), context), formula(formula) {
    setInsertionPointToEnd(formula.block.get());
  }

  Value variable(Formula::Variable which) { return formula.block->getArgument(which); }
  Value addMask(Value mask);
  Value addRegion(Region &region, ValueRange arguments);
  Value addBias(Value score, Value bias);

private:
  template <typename Op, typename... Args> Value make(Args &&...args) {
    return Op::create(*this, std::forward<Args>(args)...);
  }
  Value number(int64_t n) { return make<arith::ConstantIntOp>(n, 64); }
  Value truth() { return make<arith::ConstantIntOp>(1, 1); }
  Value compare(Test test, Value a, Value b) { return make<arith::CmpIOp>(test, a, b); }
  Value tableFor(Value tensor);
  Value lookUp(Value tensor, ValueRange indices);
  /// An array that broadcasts to `[B,Hq,Lq,Lk]`. Clamping makes any index of an axis of 1 be 0.
  Value broadcast(Value tensor);
  Value addBand(const Band &band);
  Value addOp(Operation *op, const IRMapping &masks);

  Formula &formula;
};

Value FormulaBuilder::tableFor(Value tensor) {
  if (!llvm::is_contained(formula.tables, tensor)) {
    formula.tables.push_back(tensor);
    formula.block->addArgument(tensor.getType(), getLoc());
  }
  return formula.block->getArgument(Formula::kVariables +
                                    (llvm::find(formula.tables, tensor) - formula.tables.begin()));
}

Value FormulaBuilder::lookUp(Value tensor, ValueRange indices) {
  Type element = getElementTypeOrSelf(tensor);
  return make<LookupOp>(element.isFloat() ? Type(getF32Type())
                                          : getIntegerType(element.isInteger(1) ? 1 : 64),
                        tableFor(tensor), indices);
}

Value FormulaBuilder::broadcast(Value tensor) {
  ArrayRef<int64_t> shape = cast<ShapedType>(tensor.getType()).getShape();
  constexpr Formula::Variable kAxes[] = {Formula::kB, Formula::kH, Formula::kQuery, Formula::kSlot};
  SmallVector<Value> indices;
  for (auto [size, axis] : llvm::zip(shape, ArrayRef(kAxes).take_back(shape.size())))
    indices.push_back(size == 1 ? number(0) : variable(axis));
  return lookUp(tensor, indices);
}

Value FormulaBuilder::addBias(Value score, Value bias) {
  // The most negative floats stand for -inf in many programs; times log2(e) they would overflow.
  auto real = [&](float x) { return make<arith::ConstantOp>(getF32FloatAttr(x)); };
  Value given = broadcast(bias), least = real(-1e38F);
  Value huge =
      make<arith::AndIOp>(make<arith::CmpFOp>(arith::CmpFPredicate::OLT, given, least),
                          make<arith::CmpFOp>(arith::CmpFPredicate::OGT, given,
                                              real(-std::numeric_limits<float>::infinity())));
  return make<arith::AddFOp>(score, make<arith::SelectOp>(huge, least, given));
}

Value FormulaBuilder::addRegion(Region &region, ValueRange arguments) {
  IRMapping mapping;
  mapping.map(region.getArguments(), arguments);
  for (Operation &op : region.front()) {
    for (Value outside : op.getOperands())
      if (!mapping.contains(outside))
        mapping.map(outside, isa<TensorType>(outside.getType())
                                 ? tableFor(outside)
                                 : clone(*outside.getDefiningOp())->getResult(0));
    // Integers wrap, whatever flags an op has.
    if (!isa<YieldOp>(op))
      if (auto flagged = dyn_cast<arith::ArithIntegerOverflowFlagsInterface>(clone(op, mapping)))
        flagged->setAttr(
            flagged.getIntegerOverflowAttrName(),
            arith::IntegerOverflowFlagsAttr::get(getContext(), arith::IntegerOverflowFlags::none));
  }
  return mapping.lookup(region.front().getTerminator()->getOperand(0));
}

Value FormulaBuilder::addBand(const Band &band) {
  Value seen = truth(), behind = make<arith::SubIOp>(variable(Formula::kP), variable(Formula::kJ));
  if (band.left)
    seen = make<arith::AndIOp>(seen, compare(Test::sle, behind, number(*band.left)));
  if (band.right)
    seen = make<arith::AndIOp>(seen, compare(Test::sge, behind, number(-*band.right)));
  return seen;
}

Value FormulaBuilder::addOp(Operation *op, const IRMapping &masks) {
  if (std::optional<Band> band = bandOf(op->getResult(0)))
    return addBand(*band);
  Value b = variable(Formula::kB), p = variable(Formula::kP), j = variable(Formula::kJ);
  auto input = [&](unsigned i) {
    return masks.contains(op->getOperand(i)) ? masks.lookup(op->getOperand(i)) : truth();
  };
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case([&](ChunkedMaskOp chunked) {
        Value size = number(chunked.getSize()), own = make<arith::FloorDivSIOp>(p, size),
              causal = addBand({std::nullopt, 0});
        return make<arith::AndIOp>(causal,
                                   compare(Test::eq, own, make<arith::FloorDivSIOp>(j, size)));
      })
      .Case([&](PrefixMaskOp prefix) { return compare(Test::slt, j, lookUp(prefix.getData(), b)); })
      .Case([&](DocumentMaskOp document) {
        Value own = lookUp(document.getData(), {b, p});
        return compare(Test::eq, own, lookUp(document.getData(), {b, j}));
      })
      .Case([&](TreeMaskOp tree) {
        Value past = make<arith::SubIOp>(variable(Formula::kLk), variable(Formula::kLq)),
              before = compare(Test::slt, j, past);
        return make<arith::OrIOp>(before, lookUp(tree.getData(), {b, variable(Formula::kQuery),
                                                                  make<arith::SubIOp>(j, past)}));
      })
      .Case([&](ArrayMaskOp array) { return broadcast(array.getData()); })
      .Case([&](WhereMaskOp where) {
        return addRegion(where.getRegion(), {b, variable(Formula::kH), p, j});
      })
      .Case([&](AndMaskOp) { return make<arith::AndIOp>(input(0), input(1)); })
      .Case([&](OrMaskOp) { return make<arith::OrIOp>(input(0), input(1)); })
      .Case([&](NotMaskOp) { return make<arith::XOrIOp>(input(0), truth()); })
      // The graph is refused when it is lowered.
      .Default([&](Operation *) { return truth(); });
}

Value FormulaBuilder::addMask(Value mask) {
  IRMapping masks;
  for (Operation *op : opsOf(mask))
    masks.map(Value(op->getResult(0)), addOp(op, masks));
  return masks.lookupOrNull(mask);
}

Formula::Formula(MLIRContext *context) : block(std::make_unique<Block>()) {
  Builder builder(context);
  for (unsigned i = 0; i < kVariables; ++i)
    block->addArgument(i == kScore ? Type(builder.getF32Type()) : builder.getI64Type(),
                       builder.getUnknownLoc());
}

Formula Formula::ofMask(Value mask, MLIRContext *context) {
  Formula formula(context);
  formula.result = mask ? FormulaBuilder(formula, context).addMask(mask) : nullptr;
  formula.analyze();
  formula.splitConjuncts();
  formula.analyze();
  return formula;
}

Formula Formula::ofScore(Value score, Value bias, MLIRContext *context) {
  Formula formula(context);
  FormulaBuilder builder(formula, context);
  Value changed = builder.variable(kScore);
  auto op = score ? score.getDefiningOp<ScoreOp>() : nullptr;
  if (op)
    changed =
        builder.addRegion(op.getRegion(), {changed, builder.variable(kB), builder.variable(kH),
                                           builder.variable(kP), builder.variable(kJ)});
  formula.result = bias ? builder.addBias(changed, bias) : op ? changed : nullptr;
  formula.analyze();
  return formula;
}

SmallVector<Operation *> Formula::opsFor(Value value) const {
  return ancestorsOf(value, [](Value) { return true; });
}

bool Formula::uses(Value value, Variable variable) const {
  return value && (used.lookup(value) >> variable & 1) != 0;
}

bool Formula::varies(Value value) const {
  return llvm::any_of(ArrayRef{kP, kJ, kQuery, kSlot},
                      [&](Variable variable) { return uses(value, variable); });
}

std::pair<int64_t, int64_t> Formula::rangeOf(Value value) const {
  return ranges.lookup_or(value, std::pair(INT64_MIN, INT64_MAX));
}

/// The range of an i64 op's result, or nothing if it may wrap or has no rule.
static std::optional<std::pair<int64_t, int64_t>> inferRange(const Formula &formula,
                                                             Operation *op) {
  using Wide = __int128;
  APInt constant;
  if (matchPattern(op, m_ConstantInt(&constant)))
    return std::pair(constant.getSExtValue(), constant.getSExtValue());
  if (isa<arith::ExtUIOp>(op))
    return std::pair(0, 1);
  if (isa<arith::FPToSIOp>(op) ||
      (isa<LookupOp>(op) && getElementTypeOrSelf(op->getOperand(0)).isInteger(32)))
    return std::pair(INT32_MIN, INT32_MAX);
  if (op->getNumOperands() < 2 || isa<LookupOp>(op))
    return std::nullopt;
  auto [a, y] = formula.rangeOf(op->getOperands().take_back(2)[0]);
  auto [b, z] = formula.rangeOf(op->getOperands().back());
  auto hull =
      [](std::initializer_list<Wide> corners) -> std::optional<std::pair<int64_t, int64_t>> {
    auto [low, high] = std::minmax(corners);
    return low < INT64_MIN || high > INT64_MAX
               ? std::nullopt
               : std::optional(std::pair<int64_t, int64_t>(low, high));
  };
  if (isa<arith::AddIOp>(op))
    return hull({Wide{a} + b, Wide{y} + z});
  if (isa<arith::SubIOp>(op))
    return hull({Wide{a} - z, Wide{y} - b});
  if (isa<arith::MulIOp>(op))
    return hull({Wide{a} * b, Wide{a} * z, Wide{y} * b, Wide{y} * z});
  if (isa<arith::FloorDivSIOp>(op))
    return b > 0 ? hull({llvm::divideFloorSigned(a, b), llvm::divideFloorSigned(a, z),
                         llvm::divideFloorSigned(y, b), llvm::divideFloorSigned(y, z)})
                 : hull({a, y, -Wide{a}, -Wide{y}});
  if (isa<ModOp>(op))
    return hull({0, Wide{b} + (b < 0), Wide{z} - (z > 0)});
  if (isa<arith::MinSIOp>(op))
    return hull({std::min(a, b), std::min(y, z)});
  if (isa<arith::MaxSIOp>(op))
    return hull({std::max(a, b), std::max(y, z)});
  if (isa<arith::SelectOp>(op))
    return hull({a, y, b, z});
  if (isa<arith::AndIOp>(op) && (a >= 0 || b >= 0))
    return hull({0, a >= 0 ? y : z});
  return std::nullopt;
}

void Formula::analyze() {
  // A tile's rows and keys reach a little past a sequence's, on both sides.
  constexpr int64_t kBelow = -1024, kAbove = RADDLE_MAX_AXIS + 1024;
  for (unsigned i = 0; i < kVariables; ++i) {
    Value variable = block->getArgument(i);
    used[variable] = 1U << i;
    ranges[variable] =
        i == kP ? std::pair(kBelow - kMostOrigin, kAbove + kMostOrigin) : std::pair(kBelow, kAbove);
  }
  for (Operation &op : *block) {
    unsigned all = 0;
    for (Value operand : op.getOperands())
      all |= used.lookup(operand);
    used[op.getResult(0)] = all;
    if (auto range =
            op.getResult(0).getType().isInteger(64) ? inferRange(*this, &op) : std::nullopt)
      ranges[op.getResult(0)] = *range;
  }
}

bool Formula::hasIntervalRule(Operation *op) const {
  using namespace arith;
  Type type = op->getResult(0).getType();
  if (type.isInteger(1))
    return isa<CmpIOp, AndIOp, OrIOp, XOrIOp, SelectOp>(op);
  if (isa<FloorDivSIOp, ModOp>(op))
    return rangeOf(op->getOperand(1)).first > 0 && !varies(op->getOperand(1));
  return type.isInteger(64) &&
         isa<AddIOp, SubIOp, MulIOp, MinSIOp, MaxSIOp, SelectOp, ExtUIOp>(op) &&
         ranges.contains(op->getResult(0));
}

bool Formula::lacksIntervalRules(Value value) const {
  return llvm::any_of(opsFor(value), [&](Operation *op) {
    return varies(op->getResult(0)) && !hasIntervalRule(op);
  });
}

} // namespace raddle
