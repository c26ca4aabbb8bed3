#include "Dialect/Tile/Transforms/LateSums.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace raddle::tile {
namespace {

/// These ops of one step follow each other, with `factor` and `acquire` just before `dot`.
struct Sum {
  static std::optional<Sum> match(AccumulateOp sum);
  bool addScalar(Value value);
  void accumulateBefore(OpBuilder builder, Value step, Value tile);

  StreamOp stream;
  StashOp factor;
  AcquireOp acquire;
  DotOp dot;
  StashOp result;
  AccumulateOp accumulate;
  /// What `accumulate` needs of the step's ops, in order.
  llvm::SetVector<Operation *> scalars;
};

/// Fails if `value` needs more than the step's number and reads.
bool Sum::addScalar(Value value) {
  if (value.getParentBlock() != stream.getBody() || value == stream.getStep())
    return true;
  Operation *op = value.getDefiningOp();
  if (!op || op->getNumRegions() != 0 || !(isScalarOp(op) || isa<ReadOp, DimOp>(op)))
    return false;
  if (!scalars.contains(op) &&
      !llvm::all_of(op->getOperands(), [&](Value operand) { return addScalar(operand); }))
    return false;
  scalars.insert(op);
  return true;
}

std::optional<Sum> Sum::match(AccumulateOp sum) {
  Sum found;
  found.accumulate = sum;
  found.stream = dyn_cast<StreamOp>(sum->getParentOp());
  found.result = dyn_cast_or_null<StashOp>(sum->getPrevNode());
  if (!found.stream || !found.result || found.result.getRing() != sum.getSource())
    return std::nullopt;
  found.dot = found.result.getTile().getDefiningOp<DotOp>();
  if (!found.dot || !found.dot->hasOneUse() || found.dot->getBlock() != sum->getBlock())
    return std::nullopt;
  found.acquire = dyn_cast_or_null<AcquireOp>(found.dot->getPrevNode());
  if (!found.acquire || !found.acquire->hasOneUse())
    return std::nullopt;
  found.factor = dyn_cast_or_null<StashOp>(found.acquire->getPrevNode());
  auto lasts = [&](Value operand) {
    return operand == found.acquire || operand.getParentBlock() != sum->getBlock();
  };
  if (!found.factor || found.factor.getRing() != found.acquire.getRing() ||
      !llvm::hasNItems(found.factor.getRing().getUses(), 2) ||
      !llvm::all_of(found.dot->getOperands(), lasts) ||
      !llvm::all_of(sum->getOperands(), [&](Value operand) { return found.addScalar(operand); }))
    return std::nullopt;
  return found;
}

/// Accumulates `tile` for the step before `step`, if there is one.
void Sum::accumulateBefore(OpBuilder builder, Value step, Value tile) {
  Location loc = accumulate.getLoc();
  Value one = arith::ConstantIntOp::create(builder, loc, 1, 32);
  Value exists = arith::CmpIOp::create(builder, loc, arith::CmpIPredicate::sge, step, one);
  builder.setInsertionPointToStart(scf::IfOp::create(builder, loc, exists, false).thenBlock());
  IRMapping mapping;
  mapping.map(stream.getStep(), arith::SubIOp::create(builder, loc, step, one).getResult());
  mapping.map(result.getTile(), tile);
  for (Operation *op : scalars)
    builder.clone(*op, mapping);
  builder.clone(*result, mapping);
  builder.clone(*accumulate, mapping);
}

} // namespace

void delaySum(AccumulateOp sum) {
  std::optional<Sum> found = Sum::match(sum);
  if (!found)
    return;
  auto ring = found->factor.getRing();
  TileType type = ring.getType().getTile();
  ring.setType(RingType::get(sum.getContext(), 2, type));

  OpBuilder builder(found->stream);
  Location loc = found->factor.getLoc();
  Value zero = arith::ConstantOp::create(builder, loc, builder.getZeroAttr(type.getElementType()));
  StashOp::create(builder, loc, SplatOp::create(builder, loc, type, zero), ring);

  builder.setInsertionPointAfter(found->stream);
  IRMapping mapping;
  builder.clone(*found->acquire, mapping);
  Value last = builder.clone(*found->dot, mapping)->getResult(0);
  found->accumulateBefore(builder, found->stream.getSteps(), last);

  if (Operation *source = found->factor.getTile().getDefiningOp();
      source && source->getBlock() == sum->getBlock())
    found->factor->moveAfter(source);
  builder.setInsertionPoint(sum);
  found->accumulateBefore(builder, found->stream.getStep(), found->dot);
  sum.erase();
  found->result.erase();
}

} // namespace raddle::tile
