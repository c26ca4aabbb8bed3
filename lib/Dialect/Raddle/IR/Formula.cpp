// Writes masks, scores and activations as formulas.
#include "raddle/Dialect/Raddle/IR/Formula.h"

#include "Dialect/Raddle/IR/Slopes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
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

Value depthsOf(Value mask) {
  for (Operation *op : opsOf(mask))
    if (auto tree = dyn_cast<TreeMaskOp>(op); tree && tree.getDepths())
      return tree.getDepths();
  return nullptr;
}

bool dependsOnPositionsAlone(Value mask) {
  Formula formula = Formula::ofMask(mask, mask.getContext());
  return !formula.uses(formula.result, Formula::kB) && !formula.uses(formula.result, Formula::kH) &&
         llvm::none_of(opsOf(mask), llvm::IsaPred<ArrayMaskOp, TreeMaskOp, SelectMaskOp>);
}

static double leastScore(Type real) { return real.isF64() ? -1e308 : -1e38F; }

class FormulaBuilder : ImplicitLocOpBuilder {
public:
  FormulaBuilder(Formula &formula, MLIRContext *context)
      : ImplicitLocOpBuilder(UnknownLoc::get(context), context), formula(formula),
        p(variable(Formula::kP)), j(variable(Formula::kJ)) {
    setInsertionPointToEnd(formula.block.get());
  }

  Value variable(Formula::Variable which) { return formula.block->getArgument(which); }
  /// From here on, a draft's position follows from its depth. It takes null for no tree.
  void placeByDepth(Value depths);
  Value addMask(Value mask, Value granted);
  /// Gives the changed score, and sets the formula's slope if it is `differentiated`.
  Value addScore(ScoreOp op, bool differentiated);
  Value addRegion(Region &region, ValueRange arguments);
  /// Unlike `addRegion`, it keeps each `raddle.detach`, which only a slope needs.
  Value cloneRegion(Region &region, ValueRange arguments);
  /// Puts each one's operand in its place, also in `roots`.
  void dropDetachOps(ArrayRef<Value *> roots);
  /// An array that broadcasts to `[B,Hq,Lq,Lk]`. Clamping makes any index of an axis of 1 be 0.
  Value broadcast(Value tensor);
  Value addBias(Value score, Value bias) { return addFused(score, broadcast(bias)); }
  /// The most negative floats stand for -inf in many programs; times log2(e) they would overflow.
  Value raiseHuge(Value given);

private:
  template <typename Op, typename... Args> Value make(Args &&...args) {
    return Op::create(*this, std::forward<Args>(args)...);
  }
  Value number(int64_t n) { return make<arith::ConstantIntOp>(n, 64); }
  /// An addition that is one fma with `a`, if that is a product.
  Value addFused(Value a, Value b) {
    return make<arith::AddFOp>(a, b, arith::FastMathFlags::contract);
  }
  Value truth() { return make<arith::ConstantIntOp>(1, 1); }
  Value compare(Test test, Value a, Value b) { return make<arith::CmpIOp>(test, a, b); }
  Value tableFor(Value tensor);
  Value lookUp(Value tensor, ValueRange indices);
  Value addBand(const Band &band);
  Value addSelect(SelectMaskOp op);
  Value addOp(Operation *op, const IRMapping &masks);

  Formula &formula;
  Value p, j;
};

void FormulaBuilder::placeByDepth(Value depths) {
  if (!depths)
    return;
  auto placed = [&](Value position, Value draft) -> Value {
    Value given = lookUp(depths, {variable(Formula::kB), draft});
    Value depth = make<arith::MinSIOp>(make<arith::MaxSIOp>(given, number(0)), number(kMostOrigin));
    return make<arith::SubIOp>(position,
                               make<arith::MaxSIOp>(make<arith::SubIOp>(draft, depth), number(0)));
  };
  p = placed(p, variable(Formula::kQuery));
  j = placed(j, make<arith::SubIOp>(
                    j, make<arith::SubIOp>(variable(Formula::kLk), variable(Formula::kLq))));
}

Value FormulaBuilder::tableFor(Value tensor) {
  if (!llvm::is_contained(formula.tables, tensor)) {
    formula.tables.push_back(tensor);
    Type type = tensor.getType();
    if (auto select = tensor.getDefiningOp<SelectMaskOp>())
      type = RankedTensorType::get(
          SmallVector<int64_t>(select.getIndices().getType().getRank(), ShapedType::kDynamic),
          getI1Type());
    formula.block->addArgument(type, getLoc());
  }
  return formula.block->getArgument(Formula::kVariables +
                                    (llvm::find(formula.tables, tensor) - formula.tables.begin()));
}

Value FormulaBuilder::lookUp(Value tensor, ValueRange indices) {
  Type element = getElementTypeOrSelf(tensor);
  return make<LookupOp>(element.isFloat() ? variable(Formula::kScore).getType()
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

Value FormulaBuilder::raiseHuge(Value given) {
  auto real = [&](double x) { return make<arith::ConstantOp>(getFloatAttr(given.getType(), x)); };
  // The small multiple changes no finite number, but it brings back -inf and NaN, which the maximum
  // loses. That is two instructions, where comparisons take three.
  Value raised = make<arith::MaxNumFOp>(given, real(leastScore(given.getType())));
  return addFused(make<arith::MulFOp>(given, real(0x1p-60)), raised);
}

Value FormulaBuilder::addScore(ScoreOp op, bool differentiated) {
  Value score = variable(Formula::kScore);
  Value changed =
      cloneRegion(op.getRegion(), {score, variable(Formula::kB), variable(Formula::kH), p, j});
  if (differentiated)
    formula.slope = addSlope(changed, score);
  dropDetachOps({&changed, &formula.slope});
  return changed;
}

Value FormulaBuilder::addRegion(Region &region, ValueRange arguments) {
  Value result = cloneRegion(region, arguments);
  dropDetachOps(&result);
  return result;
}

void FormulaBuilder::dropDetachOps(ArrayRef<Value *> roots) {
  for (DetachOp each : llvm::make_early_inc_range(formula.block->getOps<DetachOp>())) {
    for (Value *root : roots)
      *root = *root == each ? each.getOperand() : *root;
    each.replaceAllUsesWith(each.getOperand());
    each.erase();
  }
}

Value FormulaBuilder::cloneRegion(Region &region, ValueRange arguments) {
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
  Value seen = truth(), behind = make<arith::SubIOp>(p, j);
  if (band.left)
    seen = make<arith::AndIOp>(seen, compare(Test::sle, behind, number(*band.left)));
  if (band.right)
    seen = make<arith::AndIOp>(seen, compare(Test::sge, behind, number(-*band.right)));
  return seen;
}

Value FormulaBuilder::addSelect(SelectMaskOp op) {
  int64_t lists = op.getIndices().getType().getDimSize(kHead);
  Value head = number(0), block = variable(Formula::kJ), row = variable(Formula::kQuery);
  if (lists > 1)
    head = make<arith::FloorDivSIOp>(
        variable(Formula::kH), make<arith::FloorDivSIOp>(variable(Formula::kHeads), number(lists)));
  if (op.getBlock() != 1)
    block = make<arith::FloorDivSIOp>(block, number(op.getBlock()));
  SmallVector<Value> at = {variable(Formula::kB), head, row, block};
  if (isRagged(op.getIndices()))
    at = {make<arith::AddIOp>(variable(Formula::kFirstRow), row), head, block};
  return make<LookupOp>(getI1Type(), tableFor(op), at);
}

Value FormulaBuilder::addOp(Operation *op, const IRMapping &masks) {
  if (std::optional<Band> band = bandOf(op->getResult(0)))
    return addBand(*band);
  Value b = variable(Formula::kB);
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
              key = variable(Formula::kJ), before = compare(Test::slt, key, past);
        return make<arith::OrIOp>(before, lookUp(tree.getData(), {b, variable(Formula::kQuery),
                                                                  make<arith::SubIOp>(key, past)}));
      })
      .Case([&](ArrayMaskOp array) { return broadcast(array.getData()); })
      .Case([&](SelectMaskOp select) { return addSelect(select); })
      .Case([&](WhereMaskOp where) {
        return addRegion(where.getRegion(), {b, variable(Formula::kH), p, j});
      })
      .Case([&](AndMaskOp) { return make<arith::AndIOp>(input(0), input(1)); })
      .Case([&](OrMaskOp) { return make<arith::OrIOp>(input(0), input(1)); })
      .Case([&](NotMaskOp) { return make<arith::XOrIOp>(input(0), truth()); })
      .Default([&](Operation *other) {
        if (isa_and_nonnull<RaddleDialect>(other->getDialect()))
          llvm::reportFatalInternalError(other->getName().getStringRef() + " has no formula");
        // The graph is refused when it is lowered.
        return truth();
      });
}

Value FormulaBuilder::addMask(Value mask, Value granted) {
  IRMapping masks;
  for (Operation *op : opsOf(mask))
    masks.map(Value(op->getResult(0)), op->getResult(0) == granted ? truth() : addOp(op, masks));
  return masks.lookupOrNull(mask);
}

Formula::Formula(Type real) : block(std::make_unique<Block>()) {
  Builder builder(real.getContext());
  for (unsigned i = 0; i < kVariables; ++i)
    block->addArgument(i == kScore || i == kUp ? real : builder.getI64Type(),
                       builder.getUnknownLoc());
}

Formula Formula::ofMask(const Sequences &user) {
  return ofMask(user.mask, user.op->getContext(),
                user.walked ? user.walked->getResult(0) : nullptr);
}

Formula Formula::ofMask(Value mask, MLIRContext *context, Value granted) {
  auto build = [&](Value depths) {
    Formula formula(Float32Type::get(context));
    FormulaBuilder builder(formula, context);
    builder.placeByDepth(depths);
    formula.result = mask ? builder.addMask(mask, granted) : nullptr;
    formula.analyze();
    formula.splitConjuncts();
    formula.analyze();
    return formula;
  };
  Formula byRow = build(nullptr);
  Value depths = depthsOf(mask);
  if (!depths)
    return byRow;
  Formula formula = build(depths);
  formula.band.left = byRow.band.left;
  formula.chunks = byRow.chunks;
  formula.byDepth = true;
  return formula;
}

Formula Formula::ofScore(const Sequences &user, bool withBias) {
  Value score = user.score, bias = withBias ? user.bias : nullptr;
  Type real = sumTypeOf(getElementTypeOrSelf(user.q));
  Formula formula(real);
  FormulaBuilder builder(formula, user.op->getContext());
  Value changed = builder.variable(kScore);
  auto op = score ? score.getDefiningOp<ScoreOp>() : nullptr;
  if (op) {
    builder.placeByDepth(depthsOf(user.mask));
    changed = builder.addScore(op, isa<AttentionGradOp>(user.op));
  }
  formula.result = bias ? builder.addBias(changed, bias) : op ? changed : nullptr;
  formula.analyze();
  // Such a float comes from a constant, or from a table that is read for each pair. A bias of f16
  // has none.
  if (llvm::any_of(formula.opsFor(formula.result), [&](Operation *each) {
        APFloat constant(0.0F);
        Value value = each->getResult(0);
        return matchPattern(each, m_ConstantFloat(&constant))
                   ? constant.isFinite() && std::abs(constant.convertToDouble()) > -leastScore(real)
                   : isa<LookupOp>(each) && value.getType() == real &&
                         (op || !getElementTypeOrSelf(bias).isF16()) &&
                         (bias || formula.varies(value));
      }))
    formula.result = builder.raiseHuge(formula.result);
  formula.analyze();
  return formula;
}

Formula Formula::ofBias(AttentionOp user) {
  Formula formula(sumTypeOf(user.getQ().getType().getElementType()));
  formula.result = FormulaBuilder(formula, user.getContext()).broadcast(user.getBias());
  formula.analyze();
  return formula;
}

Formula Formula::ofActivation(Value activation) {
  Region &region = activation.getDefiningOp<ActivationOp>().getRegion();
  Formula formula(region.getArgument(0).getType());
  formula.result =
      FormulaBuilder(formula, activation.getContext())
          .addRegion(region, formula.block->getArguments().slice(kScore, region.getNumArguments()));
  formula.analyze();
  return formula;
}

Value Formula::tableOf(LookupOp op) const {
  return tables[cast<BlockArgument>(op.getTable()).getArgNumber() - kVariables];
}

LookupOp Formula::matrixIn(Value value) const {
  auto isOneOf = [&](Value index, Variable first, Variable second) {
    return index == block->getArgument(first) || index == block->getArgument(second);
  };
  // A bias is a score's last lookup.
  SmallVector<Operation *> ops = opsFor(value);
  for (Operation *op : llvm::reverse(ops)) {
    auto lookup = dyn_cast<LookupOp>(op);
    if (!lookup || lookup.getIndices().size() < 2)
      continue;
    OperandRange indices = lookup.getIndices();
    Type element = getElementTypeOrSelf(lookup.getTable());
    if (isOneOf(indices.back(), kSlot, kJ) && isOneOf(indices.drop_back().back(), kQuery, kP) &&
        llvm::none_of(indices.drop_back(2),
                      [&](Value x) { return varies(x) || uses(x, kScore); }) &&
        (element.isInteger(1) || (element.isFloat() && !element.isF64())) &&
        !isStrided(tableOf(lookup)))
      return lookup;
  }
  return nullptr;
}

LogicalResult Formula::checkSize(Operation *user) const {
  constexpr size_t kMostOps = 1024;
  if (size_t count = opsFor(result).size(); count > kMostOps)
    return user->emitError("a mask, a score function or an activation may need at most ")
           << kMostOps << " operations, got " << count << "; put the rest in a table";
  return success();
}

SmallVector<Operation *> Formula::opsFor(Value value) const {
  return ancestorsOf(value, [](Value) { return true; });
}

} // namespace raddle
