#include "Conversion/HostToLLVM/Globals.h"

using namespace mlir;

namespace raddle {

StringAttr Globals::text(StringRef text) {
  Emitter b(module.getLoc(), module.getContext());
  std::string bytes = text.str() + '\0';
  return symbols.insert(b.make<LLVM::GlobalOp>(
      LLVM::LLVMArrayType::get(b.getI8Type(), bytes.size()), /*isConstant=*/true,
      LLVM::Linkage::Internal, "raddle.text", b.getStringAttr(bytes), /*alignment=*/16));
}

LLVM::GlobalOp Globals::makeTable(ArrayRef<Field> fields) {
  Emitter b(module.getLoc(), module.getContext());
  auto types = llvm::map_to_vector(fields, [&](const Field &field) -> Type {
    return std::holds_alternative<int64_t>(field) ? b.getI64Type() : b.pointerType();
  });
  auto type = LLVM::LLVMStructType::getLiteral(b.getContext(), types);
  auto global = b.make<LLVM::GlobalOp>(type, /*isConstant=*/true, LLVM::Linkage::Internal,
                                       "raddle.table", Attribute(), /*alignment=*/8);
  b.createBlock(&global.getInitializerRegion());
  Value table = b.make<LLVM::PoisonOp>(type);
  for (auto [index, field] : llvm::enumerate(fields)) {
    const auto *symbol = std::get_if<StringAttr>(&field);
    Value value = symbol ? Value(b.make<LLVM::AddressOfOp>(b.pointerType(), symbol->getValue()))
                         : b.make<LLVM::ConstantOp>(b.getI64Type(), std::get<int64_t>(field));
    table = b.make<LLVM::InsertValueOp>(table, value, static_cast<int64_t>(index));
  }
  b.make<LLVM::ReturnOp>(table);
  return global;
}

StringAttr Globals::table(ArrayRef<Field> fields) { return symbols.insert(makeTable(fields)); }

void Globals::exportTable(StringRef name, ArrayRef<Field> fields) {
  LLVM::GlobalOp global = makeTable(fields);
  global.setSymName(name);
  global.setLinkage(LLVM::Linkage::External);
  module.push_back(global);
}

LLVM::LLVMFuncOp Globals::function(Location loc, StringRef name, LLVM::LLVMFunctionType type) {
  Emitter b(loc, module.getContext());
  auto function = b.make<LLVM::LLVMFuncOp>(name, type, LLVM::Linkage::Internal);
  symbols.insert(function);
  return function;
}

} // namespace raddle
