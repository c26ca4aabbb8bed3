#include "Conversion/TileToGPU/Ptx/InlinePTX.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace raddle::nvidia {

static std::string constraintFor(Type type) {
  if (!type.isIntOrFloat() || type.isInteger(64))
    return "l";
  return type.isF32() ? "f" : type.isInteger(32) ? "r" : type.isInteger(16) ? "h" : "b";
}

/// Emits `text` with `count` results of `type`. Operands are numbered results first, then `tied`,
/// which give the results their first values, then `inputs`.
static Values assembly(Emitter &b, StringRef text, Type type, int64_t count, ValueRange tied,
                       ValueRange inputs, bool hasEffects = true) {
  SmallVector<std::string> constraints(count, type ? "=" + constraintFor(type) : "");
  for (size_t i = 0; i < tied.size(); ++i)
    constraints.push_back(std::to_string(i));
  for (Value input : inputs)
    constraints.push_back(constraintFor(input.getType()));
  Values operands(tied);
  llvm::append_range(operands, inputs);
  Type packed =
      count > 1 ? LLVM::LLVMStructType::getLiteral(b.getContext(), SmallVector<Type>(count, type))
                : type;
  Value all = b.make<LLVM::InlineAsmOp>(packed, operands, text, llvm::join(constraints, ","),
                                        hasEffects, /*is_align_stack=*/false,
                                        LLVM::TailCallKind::None, nullptr, nullptr)
                  .getRes();
  if (count == 1)
    return {all};
  return llvm::map_to_vector(
      llvm::seq(count), [&](int64_t i) -> Value { return b.make<LLVM::ExtractValueOp>(all, i); });
}

/// `{$first, ...}`, or `$first` alone.
static std::string operandList(int64_t first, int64_t count) {
  auto names = llvm::map_range(llvm::seq(first, first + count),
                               [](int64_t i) { return "$" + std::to_string(i); });
  return count == 1 ? *names.begin() : "{" + llvm::join(llvm::to_vector(names), ",") + "}";
}

Values matrixStep(Emitter &b, const MatrixStep &step, ValueRange accumulator, Value adds) {
  int64_t count = step.columns / 2, firstInput = count + std::ssize(accumulator);
  bool aInRegisters = step.a.size() > 1;
  bool bytes = step.element.isInteger(8);
  std::string transposes = bytes ? ""
                                 : llvm::formatv(", {0}{1}",
                                                 aInRegisters      ? ""
                                                 : step.rowsAlongM ? "1, "
                                                                   : "0, ",
                                                 step.rowsAlongN ? 1 : 0)
                                       .str();
  // After the operands: whether to add to D, the signs of A and B, and their transposes.
  std::string text = llvm::formatv(
      "wgmma.mma_async.sync.aligned.m64n{0}k{1}.f32.{2}.{2} {3}, {4}, {5}, {6}, 1, 1{7};",
      step.columns, bytes ? 32 : 16,
      bytes                  ? "e4m3"
      : step.element.isF16() ? "f16"
                             : "bf16",
      operandList(0, count), operandList(firstInput, std::ssize(step.a)),
      operandList(firstInput + std::ssize(step.a), 1),
      adds                  ? operandList(firstInput + std::ssize(step.a) + 1, 1)
      : accumulator.empty() ? "0"
                            : "1",
      transposes);
  Values inputs(step.a);
  inputs.push_back(step.b);
  if (adds)
    inputs.push_back(adds);
  return assembly(b, text, b.getF32Type(), count, accumulator, inputs);
}

static Value bitsOf(Emitter &b, Value value) {
  return b.bitcast(value, b.getIntegerType(value.getType().getIntOrFloatBitWidth()));
}

static Value load(Emitter &b, Value condition, Type type, Value address, bool hasEffects) {
  // PTX has no register of 8 bits.
  bool byte = type.isInteger(8);
  Value zero = bitsOf(b, b.constant(byte ? b.getI16Type() : type, 0));
  std::string text = llvm::formatv("@$2 ld.global.{0}{1} $0, [$3];", byte ? "u" : "b",
                                   type.getIntOrFloatBitWidth());
  Value bits = assembly(b, text, zero.getType(), 1, zero, {condition, address}, hasEffects)[0];
  return byte ? b.cast(bits, type) : b.bitcast(bits, type);
}

Value predicatedLoad(Emitter &b, Value condition, Type type, Value address) {
  return load(b, condition, type, address, /*hasEffects=*/true);
}

Value mergeableLoad(Emitter &b, Value condition, Type type, Value address) {
  return load(b, condition, type, address, /*hasEffects=*/false);
}

void widenByteLoads(Operation *root) {
  root->walk([](LLVM::InlineAsmOp op) {
    if (!op.getAsmString().contains("ld.global.u8"))
      return;
    Emitter b(op.getLoc(), op);
    Value word =
        assembly(b, op.getAsmString(), b.getI32Type(), 1, b.cast(op.getOperand(0), b.getI32Type()),
                 op.getOperands().drop_front(), op.getHasSideEffects())[0];
    b.make<LLVM::AssumeOp>(b.within(word, 256));
    op.getRes().replaceAllUsesWith(b.cast(word, b.getI16Type()));
    op.erase();
  });
}

Value joinWordsHere(Emitter &b, Value low, int64_t added, int64_t high) {
  std::string text = llvm::formatv(
      "{{ .reg .b32 low; add.s32 low, $1, {0}; mov.b64 $0, {{low, {1}}; }", added, high);
  return assembly(b, text, b.getI64Type(), 1, {}, low)[0];
}

Value awaitGrid(Emitter &b) {
  return assembly(b, "griddepcontrol.wait; mov.b32 $0, 0;", b.getI32Type(), 1, {}, {})[0];
}

Value widenE4M3(Emitter &b, Value codes) {
  Value bits = assembly(b, "cvt.rn.f16x2.e4m3x2 $0, $1;", b.getI32Type(), 1, {},
                        b.cast(codes, b.getI16Type()), /*hasEffects=*/false)[0];
  return b.bitcast(bits, VectorType::get(2, b.getF16Type()));
}

Value narrowToFp8(Emitter &b, tile::CodeFormat format, ValueRange numbers) {
  std::string convert = ("cvt.rn.satfinite." + stringifyCodeFormat(format) + "x2.f32").str();
  return assembly(b,
                  "{ .reg .b16 low, high; " + convert + " low, $2, $1; " + convert +
                      " high, $4, $3; mov.b32 $0, {low, high}; }",
                  b.getI32Type(), 1, {}, numbers, /*hasEffects=*/false)[0];
}

/// The function of three words' bits that has this truth table.
static Value threeWayLogic(Emitter &b, StringRef table, ValueRange words) {
  return assembly(b, ("lop3.b32 $0, $1, $2, $3, " + table + ";").str(), b.getI32Type(), 1, {},
                  words,
                  /*hasEffects=*/false)[0];
}

Value keepAndSet(Emitter &b, Value x, int32_t kept, int32_t more) {
  return threeWayLogic(b, "0xEA", {x, b.i32(kept), b.i32(more)});
}

Value mergeBits(Emitter &b, Value set, Value clear, int32_t mask) {
  return threeWayLogic(b, "0xE4", {set, clear, b.i32(mask)});
}

Value approximateTanh(Emitter &b, Value x) {
  return assembly(b, "tanh.approx.f32 $0, $1;", x.getType(), 1, {}, x, /*hasEffects=*/false)[0];
}

Value wholeSelect(Emitter &b, Value condition, Value x, Value y) {
  return assembly(b, "selp.f32 $0, $1, $2, $3;", x.getType(), 1, {}, {x, y, condition},
                  /*hasEffects=*/false)[0];
}

Values predicatedLoadFour(Emitter &b, Value condition, Value address) {
  return assembly(b, "@$8 ld.global.v4.b32 {$0,$1,$2,$3}, [$9];", b.getI32Type(), 4,
                  Values(4, b.i32(0)), {condition, address});
}

void predicatedStore(Emitter &b, Value condition, ValueRange values, Value address) {
  Values inputs = {condition, address};
  for (Value value : values)
    inputs.push_back(value.getType().isInteger(8) ? b.cast(value, b.getI16Type())
                                                  : bitsOf(b, value));
  std::string text = llvm::formatv("@$0 st.global{0}.b{1} [$1], {2};",
                                   values.size() > 1 ? ".v" + std::to_string(values.size()) : "",
                                   values[0].getType().getIntOrFloatBitWidth(),
                                   operandList(2, std::ssize(values)));
  assembly(b, text, nullptr, 0, {}, inputs);
}

void predicatedStoreFirst(Emitter &b, Value condition, Value value, Value address) {
  assembly(b, "@$1 atom.global.cas.b32 $0, [$2], 0, $3;", b.getI32Type(), 1, {},
           {condition, address, value});
}

void predicatedRelease(Emitter &b, Value condition, Value amount, Value address) {
  assembly(b, "@$0 red.release.gpu.global.add.s32 [$1], $2;", nullptr, 0, {},
           {condition, address, amount});
}

void copyToGlobal(Emitter &b, Value to, Value from, int64_t bytes, bool adds) {
  std::string text =
      llvm::formatv("cp{0}.async.bulk.global.shared::cta.bulk_group{1} [$0], [$1], {2};",
                    adds ? ".reduce" : "", adds ? ".add.f32" : "", bytes);
  assembly(b, text, nullptr, 0, {}, {to, b.make<LLVM::PtrToIntOp>(b.getI32Type(), from)});
}

void copyOrClear(Emitter &b, Value condition, Value to, Value from, Value hint) {
  Values inputs = {b.make<LLVM::PtrToIntOp>(b.getI32Type(), to), from};
  std::string text = std::string("cp.async.cg.shared.global") + (hint ? ".L2::cache_hint" : "") +
                     " [$0], [$1], 16";
  for (Value more : {condition ? b.eq(condition, 0) : nullptr, hint}) {
    if (!more)
      continue;
    text += ", $" + std::to_string(inputs.size());
    inputs.push_back(more);
  }
  assembly(b, text + ";", nullptr, 0, {}, inputs);
}

void predicatedArrive(Emitter &b, Value condition, Value barrier) {
  Value address = b.make<LLVM::PtrToIntOp>(b.getI32Type(), barrier);
  assembly(b, "@$0 mbarrier.arrive.shared.b64 _, [$1];", nullptr, 0, {}, {condition, address});
}

Values pin(Emitter &b, ValueRange registers) {
  if (registers.empty() || registers[0].getType().getIntOrFloatBitWidth() != 32)
    return registers;
  return assembly(b, "", registers[0].getType(), std::ssize(registers), registers, {});
}

} // namespace raddle::nvidia
