#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_RAISESOFTCAP
#include "raddle/Dialect/Raddle/Transforms/Passes.h.inc"

static Operation *onlyUser(Value value) {
  return value.hasOneUse() ? *value.user_begin() : nullptr;
}

/// The constant by which the only user of `value` multiplies it, if that is what it does.
static std::optional<double> factorOn(Value value) {
  Operation *user = onlyUser(value);
  APFloat constant(0.0);
  if (isa_and_nonnull<arith::DivFOp>(user) &&
      matchPattern(user->getOperand(1), m_ConstantFloat(&constant)))
    return 1 / constant.convertToDouble();
  if (isa_and_nonnull<arith::MulFOp>(user) &&
      matchPattern(user->getOperand(user->getOperand(0) == value ? 1 : 0),
                   m_ConstantFloat(&constant)))
    return constant.convertToDouble();
  return std::nullopt;
}

static void raiseSoftcap(AttentionOp op) {
  auto score = op.getScore() ? op.getScore().getDefiningOp<ScoreOp>() : nullptr;
  if (!score || op.getSoftcap())
    return;
  Value given = score.getRegion().getArgument(0);
  std::optional<double> inner = factorOn(given);
  auto tanh =
      dyn_cast_or_null<math::TanhOp>(inner ? onlyUser(onlyUser(given)->getResult(0)) : nullptr);
  std::optional<double> cap = tanh ? factorOn(tanh) : std::nullopt;
  // The two may differ by their rounding. A cap in this range passes the op's checks on any scale.
  double slack = given.getType().isF64() ? 0x1p-51 : 0x1p-22;
  if (!inner || !cap || !(*cap >= 1 && *cap <= 1e30 && std::abs(*inner * *cap - 1) <= slack))
    return;

  OpBuilder builder(op);
  op.getSoftcapMutable().assign(
      arith::ConstantOp::create(builder, op.getLoc(), builder.getFloatAttr(given.getType(), *cap)));
  Value capped = onlyUser(tanh)->getResult(0);
  if (capped == score.getBody()->getTerminator()->getOperand(0)) {
    op.getScoreMutable().clear();
  } else {
    IRMapping copies;
    op.getScoreMutable().assign(builder.clone(*score, copies)->getResult(0));
    copies.lookup(capped).replaceAllUsesWith(copies.lookup(given));
    for (Value spent : {capped, Value(tanh), tanh.getOperand()})
      copies.lookup(spent).getDefiningOp()->erase();
  }
}

namespace {
struct RaiseSoftcap final : impl::RaiseSoftcapBase<RaiseSoftcap> {
  void runOnOperation() override { getOperation().walk(raiseSoftcap); }
};
} // namespace
} // namespace raddle
