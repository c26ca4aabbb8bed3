#include "Conversion/Support/Subroutines.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;

namespace raddle {

/// 16-bit floats are passed as bits, since x86-64 needs a library to pass a bf16.
static Type passedType(Type type) {
  Type element = getElementTypeOrSelf(type), bits = IntegerType::get(type.getContext(), 16);
  if (!element.isF16() && !element.isBF16())
    return type;
  auto vector = dyn_cast<VectorType>(type);
  return vector ? vector.clone(bits) : bits;
}

static Value reinterpret(Emitter &b, Value value, Type type) {
  return value.getType() == type ? value : b.make<arith::BitcastOp>(type, value);
}

Value Subroutines::call(Emitter &b, function_ref<Value()> emit) {
  // The ops are emitted in place, so that they can find their function.
  auto draft = b.make<scf::ExecuteRegionOp>(TypeRange());
  Block *body = b.createBlock(&draft.getRegion());
  Value result = emit();
  Type type = result.getType();
  b.make<LLVM::ReturnOp>(reinterpret(b, result, passedType(type)));

  llvm::SetVector<Value> used;
  getUsedValuesDefinedAbove(draft.getRegion(), used);
  Values arguments;
  for (Value outer : used) {
    b.setInsertionPointToStart(body);
    Value inner;
    if (auto constant = outer.getDefiningOp<arith::ConstantOp>()) {
      inner = b.clone(*constant)->getResult(0);
    } else {
      Type passed = passedType(outer.getType());
      inner = reinterpret(b, body->addArgument(passed, b.getLoc()), outer.getType());
      b.setInsertionPoint(draft);
      arguments.push_back(reinterpret(b, outer, passed));
    }
    // A value's uses in the whole kernel can be far more than the ops here.
    body->walk([&](Operation *op) { op->replaceUsesOfWith(outer, inner); });
  }
  LLVM::LLVMFuncOp function = functionOf(b, draft.getRegion());
  b.setInsertionPointAfter(draft);
  draft.erase();
  return reinterpret(b, b.make<LLVM::CallOp>(function, arguments).getResult(), type);
}

LLVM::LLVMFuncOp Subroutines::functionOf(Emitter &b, Region &body) {
  llvm::hash_code hash(0);
  body.walk(
      [&](Operation *op) { hash = llvm::hash_combine(hash, op->getName(), op->hashProperties()); });
  auto &alike = functions[hash];
  for (LLVM::LLVMFuncOp other : alike)
    if (OperationEquivalence::isRegionEquivalentTo(&other.getBody(), &body,
                                                   OperationEquivalence::IgnoreLocations))
      return other;

  auto caller = body.getParentOfType<LLVM::LLVMFuncOp>();
  if (!symbols)
    symbols.emplace(caller->getParentOp());
  b.clearInsertionPoint();
  auto type = LLVM::LLVMFunctionType::get(body.front().getTerminator()->getOperand(0).getType(),
                                          llvm::to_vector(body.getArgumentTypes()));
  auto function = b.make<LLVM::LLVMFuncOp>("raddle_subroutine", type, LLVM::Linkage::Internal);
  function.setNoInline(true);
  function.getBody().takeBody(body);
  symbols->insert(function, Block::iterator(caller));
  return alike.emplace_back(function);
}

} // namespace raddle
