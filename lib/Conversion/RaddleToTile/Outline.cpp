#include "Conversion/RaddleToTile/Outline.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "raddle/Dialect/Raddle/IR/Parts.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace raddle {

Outline outlineOf(Operation *op) {
  Outline outline;
  llvm::SetVector<Operation *> covered;
  DenseMap<Value, int64_t> numbers;
  Builder builder(op->getContext());
  auto addNumber = [&](int64_t n) {
    outline.push_back(builder.getI64IntegerAttr(n).getAsOpaquePointer());
  };
  auto addValues = [&](ValueRange values) {
    addNumber(std::ssize(values));
    for (Value value : values) {
      addNumber(numbers.try_emplace(value, numbers.size()).first->second);
      addNumber(isStrided(value));
      outline.push_back(value.getType().getAsOpaquePointer());
    }
  };
  covered.insert(op);
  for (size_t i = 0; i < covered.size(); ++i)
    covered[i]->walk([&](Operation *each) {
      outline.push_back(each->getName().getAsOpaquePointer());
      outline.push_back(each->getAttrDictionary().getAsOpaquePointer());
      addValues(each->getOperands());
      addValues(each->getResults());
      for (Region &region : each->getRegions())
        addValues(region.getArguments());
      for (Value operand : each->getOperands())
        if (Operation *maker = operand.getDefiningOp();
            maker && maker->getBlock() == op->getBlock() &&
            (makesFunction(maker) || standsForParts(maker) || isa<arith::ConstantOp>(maker)))
          covered.insert(maker);
    });
  return outline;
}

} // namespace raddle
