// A graph's sizes and other scalar ops, on the host or in a kernel.
#include "Conversion/RaddleToTile/Upstream/Structured.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

bool isGraphScalar(Operation *op) {
  if (auto dim = dyn_cast<tensor::DimOp>(op))
    return static_cast<uint64_t>(dim.getConstantIndex().value_or(-1)) <
           static_cast<uint64_t>(dim.getSource().getType().getRank());
  auto fits = [](Type type) { return isScalar(type) || type.isIndex(); };
  if (op->getNumResults() != 1 || !llvm::all_of(op->getOperandTypes(), fits) ||
      !fits(op->getResult(0).getType()))
    return false;
  bool onIndices = llvm::any_of(op->getOperandTypes(), llvm::IsaPred<IndexType>) ||
                   op->getResult(0).getType().isIndex();
  return onIndices ? isa_and_nonnull<arith::ArithDialect>(op->getDialect())
                   : isScalarOp(op) || isa<math::RsqrtOp>(op);
}

Value emitScalar(Emitter &b, Operation *op, const Values &operands) {
  Type type = op->getResult(0).getType().isIndex() ? b.getI64Type() : op->getResult(0).getType();
  if (auto index = dyn_cast<arith::ConstantIndexOp>(op))
    return b.i64(index.value());
  if (isa<arith::IndexCastUIOp>(op) &&
      type.getIntOrFloatBitWidth() > operands[0].getType().getIntOrFloatBitWidth())
    return b.make<arith::ExtUIOp>(type, operands[0]);
  if (isa<arith::IndexCastOp>(op) && operands[0].getType().isInteger(1))
    return b.make<arith::ExtSIOp>(type, operands[0]);
  if (isa<arith::IndexCastOp, arith::IndexCastUIOp>(op))
    return b.cast(operands[0], type);
  if (isa<math::RsqrtOp>(op))
    return b.cast(
        b.div(1.0, b.make<math::SqrtOp>(b.cast(operands[0], sumTypeOf(type))).getResult()), type);
  Operation *copy = b.clone(*op);
  copy->setOperands(operands);
  copy->getResult(0).setType(type);
  return copy->getResult(0);
}

void lowerScalar(Operation *op, Host &host) {
  auto dim = dyn_cast<tensor::DimOp>(op);
  host.views.map(Value(op->getResult(0)),
                 dim ? host.sizeOf(dim.getSource(), dim.getConstantIndex().value_or(0))
                     : emitScalar(host, op, host.viewsOf(op->getOperands())));
}

void lower(cf::AssertOp op, Host &host) {
  // The message is the user's text, so nothing in it may stand for a value or a constraint.
  std::string message = "an assertion failed: " + llvm::join(llvm::split(op.getMsg(), "{}"), "{ }");
  host.make<RequireOp>(host.viewOf(op.getArg()), message, ValueRange());
}

} // namespace raddle
