#include "Conversion/ScalarsToLLVM/WideMath.h"
#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/NVVMToLLVM/NVVMToLLVM.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h"
#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Transforms/DialectConversion.h"
#include "raddle/Conversion/Passes.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_CONVERTSCALARSTOLLVM
#include "raddle/Conversion/Passes.h.inc"

namespace {

bool isTranscendental(Operation *op) {
  return isa<math::ErfOp, math::ExpOp, math::Exp2Op, math::LogOp, math::Log2Op, math::TanhOp>(op);
}

bool isHalf(Type type) {
  return getElementTypeOrSelf(type).isF16() || getElementTypeOrSelf(type).isBF16();
}

/// Computes arithmetic on 16-bit floats in f32, which then rounds alike on every target.
void widen(Operation *op) {
  if (!isa<arith::ArithDialect, math::MathDialect>(op->getDialect()) ||
      isa<arith::ConstantOp, arith::ExtFOp, arith::TruncFOp, arith::BitcastOp, arith::SelectOp>(op))
    return;
  Emitter b(op->getLoc(), op);
  for (OpOperand &operand : op->getOpOperands())
    if (isHalf(operand.get().getType()))
      operand.set(b.cast(operand.get(), b.getF32Type()));
  b.setInsertionPointAfter(op);
  for (Value result : op->getResults()) {
    Type type = result.getType();
    if (!isHalf(type))
      continue;
    auto vector = dyn_cast<VectorType>(type);
    result.setType(vector ? Type(vector.clone(b.getF32Type())) : b.getF32Type());
    Value narrow = b.cast(result, getElementTypeOrSelf(type));
    result.replaceAllUsesExcept(narrow, narrow.getDefiningOp());
  }
}

/// Between f64 and 16 bits, goes by way of f32: not every target can do it in one step.
void splitCast(Operation *op) {
  if (!isa<arith::ExtFOp, arith::TruncFOp>(op))
    return;
  Type from = getElementTypeOrSelf(op->getOperand(0)), to = getElementTypeOrSelf(op->getResult(0));
  if ((from.isF64() && isHalf(to)) || (isHalf(from) && to.isF64())) {
    Emitter b(op->getLoc(), op);
    op->setOperand(0, b.cast(op->getOperand(0), b.getF32Type()));
  }
}

/// Divides by 1 where a division would trap. The padding of a tile is 0, so valid data can get
/// here.
void guardDivision(Operation *op) {
  bool isSigned = isa<arith::DivSIOp, arith::RemSIOp, arith::CeilDivSIOp, arith::FloorDivSIOp>(op);
  if (!isSigned && !isa<arith::DivUIOp, arith::RemUIOp, arith::CeilDivUIOp>(op))
    return;
  Emitter b(op->getLoc(), op);
  Value dividend = op->getOperand(0), divisor = op->getOperand(1);
  Value traps = b.eq(divisor, 0);
  if (isSigned) {
    int64_t least = llvm::minIntN(getElementTypeOrSelf(divisor).getIntOrFloatBitWidth());
    traps = b.bitOr(traps, b.bitAnd(b.eq(divisor, -1), b.eq(dividend, least)));
  }
  op->setOperand(1, b.select(traps, 1, divisor));
}

LogicalResult expandExp2(math::Exp2Op op, PatternRewriter &rewriter) {
  Emitter b(op.getLoc(), rewriter);
  rewriter.replaceOp(op, singleExp2(b, op.getOperand()));
  return success();
}

/// Rewrites what would otherwise become a call of libm, libdevice or the compiler's runtime.
LogicalResult expandCalls(Operation *root) {
  root->walk(widen);
  root->walk(splitCast);
  root->walk(guardDivision);
  root->walk(expandWideMath);
  bool onHost = isa<ModuleOp>(root);
  RewritePatternSet patterns(root->getContext());
  patterns.add(expandExp2);
  populateMathPolynomialApproximationPatterns(patterns, [](StringRef) { return true; });
  arith::populateCeilFloorDivExpandOpsPatterns(patterns);
  arith::populateExpandBFloat16Patterns(patterns);
  ConversionTarget target(*root->getContext());
  target.markUnknownOpDynamicallyLegal([&](Operation *op) {
    if (isa<arith::ExtFOp, arith::TruncFOp>(op))
      return !onHost || (!getElementTypeOrSelf(op->getOperand(0)).isBF16() &&
                         !getElementTypeOrSelf(op->getResult(0)).isBF16());
    return !isTranscendental(op) &&
           !isa<arith::CeilDivSIOp, arith::CeilDivUIOp, arith::FloorDivSIOp>(op);
  });
  return applyPartialConversion(root, target, std::move(patterns));
}

LogicalResult convert(Operation *root) {
  LLVMTypeConverter converter(root->getContext());
  RewritePatternSet patterns(root->getContext());
  populateSCFToControlFlowConversionPatterns(patterns);
  cf::populateControlFlowToLLVMConversionPatterns(converter, patterns);
  arith::populateArithToLLVMConversionPatterns(converter, patterns);
  populateMathToLLVMConversionPatterns(converter, patterns);
  populateVectorToLLVMConversionPatterns(converter, patterns);
  ub::populateUBToLLVMConversionPatterns(converter, patterns);
  populateNVVMToLLVMConversionPatterns(patterns);
  ConversionTarget target(*root->getContext());
  target.addLegalDialect<LLVM::LLVMDialect>();
  target.addIllegalDialect<scf::SCFDialect, cf::ControlFlowDialect, arith::ArithDialect,
                           math::MathDialect, vector::VectorDialect, ub::UBDialect>();
  return applyPartialConversion(root, target, std::move(patterns));
}

struct ConvertScalarsToLLVM final : impl::ConvertScalarsToLLVMBase<ConvertScalarsToLLVM> {
  void runOnOperation() override {
    if (failed(expandCalls(getOperation())) || failed(convert(getOperation())))
      signalPassFailure();
  }
};

} // namespace
} // namespace raddle
