#include "Conversion/HostToLLVM/Globals.h"

using namespace mlir;

namespace raddle {

StringAttr Globals::text(StringRef text) {
  StringAttr &symbol = texts[text];
  if (symbol)
    return symbol;
  Emitter b(module.getLoc(), module.getContext());
  std::string bytes = text.str() + '\0';
  return symbol = symbols.insert(b.make<LLVM::GlobalOp>(
             LLVM::LLVMArrayType::get(b.getI8Type(), bytes.size()), /*isConstant=*/true,
             LLVM::Linkage::Internal, "raddle.text", b.getStringAttr(bytes), /*alignment=*/16));
}

StringAttr Globals::data(DenseElementsAttr bytes) {
  StringAttr &symbol = tables[bytes];
  Emitter b(module.getLoc(), module.getContext());
  if (!symbol)
    symbol = symbols.insert(b.make<LLVM::GlobalOp>(
        LLVM::LLVMArrayType::get(b.getI8Type(), bytes.size()), /*isConstant=*/true,
        LLVM::Linkage::Internal, "raddle.data", bytes, /*alignment=*/256));
  return symbol;
}

StringAttr Globals::words(ArrayRef<int64_t> integers) {
  Emitter b(module.getLoc(), module.getContext());
  return symbols.insert(b.make<LLVM::GlobalOp>(
      LLVM::LLVMArrayType::get(b.getI64Type(), integers.size()), /*isConstant=*/true,
      LLVM::Linkage::Internal, "raddle.words", b.getI64TensorAttr(integers), /*alignment=*/8));
}

static Value structOf(Emitter &b, ArrayRef<Value> members) {
  // LLVM copies a constant struct for each member that is put in, so a long one is nested.
  constexpr size_t kMostMembers = 32;
  if (members.size() > kMostMembers) {
    Values parts;
    for (size_t i = 0; i < members.size(); i += kMostMembers)
      parts.push_back(structOf(b, members.drop_front(i).take_front(kMostMembers)));
    return structOf(b, parts);
  }
  Value whole = b.make<LLVM::PoisonOp>(LLVM::LLVMStructType::getLiteral(
      b.getContext(), llvm::to_vector_of<Type>(ValueRange(members).getTypes())));
  for (auto [index, member] : llvm::enumerate(members))
    whole = b.make<LLVM::InsertValueOp>(whole, member, static_cast<int64_t>(index));
  return whole;
}

LLVM::GlobalOp Globals::makeTable(ArrayRef<Field> fields) {
  Emitter b(module.getLoc(), module.getContext());
  auto global = b.make<LLVM::GlobalOp>(b.getI64Type(), /*isConstant=*/true, LLVM::Linkage::Internal,
                                       "raddle.table", Attribute(), /*alignment=*/8);
  b.createBlock(&global.getInitializerRegion());
  Value table =
      structOf(b, llvm::map_to_vector(fields, [&](const Field &field) -> Value {
                 if (const auto *symbol = std::get_if<StringAttr>(&field))
                   return b.make<LLVM::AddressOfOp>(b.pointerType(), symbol->getValue());
                 return b.make<LLVM::ConstantOp>(b.getI64Type(), std::get<int64_t>(field));
               }));
  global.setGlobalType(table.getType());
  b.make<LLVM::ReturnOp>(table);
  return global;
}

StringAttr Globals::table(ArrayRef<Field> fields) {
  Builder b(module);
  StringAttr &symbol =
      tables[b.getArrayAttr(llvm::map_to_vector(fields, [&](const Field &field) -> Attribute {
        if (const auto *name = std::get_if<StringAttr>(&field))
          return *name;
        return b.getI64IntegerAttr(std::get<int64_t>(field));
      }))];
  if (!symbol)
    symbol = symbols.insert(makeTable(fields));
  return symbol;
}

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
