#include "Emitter.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using IntTest = arith::CmpIPredicate;
using FloatTest = arith::CmpFPredicate;

namespace raddle {

static bool holdsFloats(Type type) { return getElementTypeOrSelf(type).isFloat(); }

static Type typeOf(const Term &a, const Term &b) { return (a.value ? a.value : b.value).getType(); }

Value Emitter::constant(Type type, Term term) {
  if (term.value)
    return term.value;
  Type element = getElementTypeOrSelf(type);
  TypedAttr value = element.isFloat() ? TypedAttr(getFloatAttr(element, term.real))
                                      : TypedAttr(getIntegerAttr(element, term.integer));
  if (auto vector = dyn_cast<VectorType>(type))
    value = DenseElementsAttr::get(vector, Attribute(value));
  return make<arith::ConstantOp>(value);
}

template <typename IntegerOp, typename FloatOp> Value Emitter::binary(Term a, Term b) {
  Type type = typeOf(a, b);
  Value left = constant(type, a), right = constant(type, b);
  return holdsFloats(type) ? createOrFold<FloatOp>(left, right)
                           : createOrFold<IntegerOp>(left, right);
}

Value Emitter::add(Value a, Term b) { return binary<arith::AddIOp, arith::AddFOp>(a, b); }
Value Emitter::sub(Term a, Term b) { return binary<arith::SubIOp, arith::SubFOp>(a, b); }
Value Emitter::mul(Value a, Term b) { return binary<arith::MulIOp, arith::MulFOp>(a, b); }
Value Emitter::div(Term a, Term b) { return binary<arith::DivUIOp, arith::DivFOp>(a, b); }
Value Emitter::rem(Value a, Term b) { return binary<arith::RemUIOp, arith::RemFOp>(a, b); }
Value Emitter::min(Value a, Term b) { return binary<arith::MinSIOp, arith::MinNumFOp>(a, b); }
Value Emitter::max(Value a, Term b) { return binary<arith::MaxSIOp, arith::MaxNumFOp>(a, b); }
Value Emitter::bitAnd(Value a, Term b) { return binary<arith::AndIOp, arith::AndIOp>(a, b); }
Value Emitter::bitOr(Value a, Term b) { return binary<arith::OrIOp, arith::OrIOp>(a, b); }
Value Emitter::bitXor(Value a, Term b) { return binary<arith::XOrIOp, arith::XOrIOp>(a, b); }
Value Emitter::shiftLeft(Value a, Term b) { return binary<arith::ShLIOp, arith::ShLIOp>(a, b); }
Value Emitter::shiftRight(Value a, Term b) { return binary<arith::ShRUIOp, arith::ShRUIOp>(a, b); }
Value Emitter::fma(Value a, Value b, Value c) { return make<math::FmaOp>(a, b, c); }

Value Emitter::ceilDiv(Value a, Term b) {
  Value divisor = constant(a.getType(), b);
  return div(add(a, sub(divisor, 1)), divisor);
}

Value Emitter::compare(IntTest integers, FloatTest floats, Value a, Term b) {
  Value right = constant(a.getType(), b);
  return holdsFloats(a.getType()) ? createOrFold<arith::CmpFOp>(floats, a, right)
                                  : createOrFold<arith::CmpIOp>(integers, a, right);
}

Value Emitter::eq(Value a, Term b) { return compare(IntTest::eq, FloatTest::OEQ, a, b); }
Value Emitter::ne(Value a, Term b) { return compare(IntTest::ne, FloatTest::UNE, a, b); }
Value Emitter::lt(Value a, Term b) { return compare(IntTest::slt, FloatTest::OLT, a, b); }
Value Emitter::le(Value a, Term b) { return compare(IntTest::sle, FloatTest::OLE, a, b); }
Value Emitter::gt(Value a, Term b) { return compare(IntTest::sgt, FloatTest::OGT, a, b); }

Value Emitter::within(Value a, Term size) {
  return createOrFold<arith::CmpIOp>(IntTest::ult, a, constant(a.getType(), size));
}

Value Emitter::select(Value condition, Term a, Term b) {
  Type type = typeOf(a, b);
  Value first = constant(type, a), second = constant(type, b);
  return createOrFold<arith::SelectOp>(condition, first, second);
}

Value Emitter::cast(Value value, Type element) {
  Type from = getElementTypeOrSelf(value.getType());
  if (from == element)
    return value;
  auto vector = dyn_cast<VectorType>(value.getType());
  Type type = vector ? vector.clone(element) : element;
  bool widens = from.getIntOrFloatBitWidth() < element.getIntOrFloatBitWidth();
  if (element.isFloat())
    return widens ? Value(make<arith::ExtFOp>(type, value)) : make<arith::TruncFOp>(type, value);
  if (from.isInteger(1))
    return createOrFold<arith::ExtUIOp>(type, value);
  return widens ? createOrFold<arith::ExtSIOp>(type, value)
                : createOrFold<arith::TruncIOp>(type, value);
}

Value Emitter::bitcast(Value value, Type type) {
  return value.getType() == type ? value : make<LLVM::BitcastOp>(type, value);
}

Values Emitter::loop(Term begin, Term end, Term step, ValueRange inits, LoopBody body) {
  Value from = i32(begin), to = i32(end), by = i32(step);
  auto op = make<scf::ForOp>(from, to, by, inits, [](OpBuilder &, Location, Value, ValueRange) {});
  InsertionGuard guard(*this);
  setInsertionPointToStart(op.getBody());
  make<scf::YieldOp>(body(op.getInductionVar(), op.getRegionIterArgs()));
  return op.getResults();
}

void Emitter::loop(Term begin, Term end, Term step, function_ref<void(Value)> body) {
  loop(begin, end, step, {}, [&](Value index, ValueRange) {
    body(index);
    return Values();
  });
}

Values Emitter::loopWhile(ValueRange inits, function_ref<Value(ValueRange)> test,
                          function_ref<Values(ValueRange)> body) {
  auto op = make<scf::WhileOp>(inits.getTypes(), inits, nullptr, nullptr);
  InsertionGuard guard(*this);
  setInsertionPointToStart(op.getBeforeBody());
  make<scf::ConditionOp>(test(op.getBeforeArguments()), op.getBeforeArguments());
  setInsertionPointToStart(op.getAfterBody());
  make<scf::YieldOp>(body(op.getAfterArguments()));
  return op.getResults();
}

void Emitter::when(Value condition, function_ref<void()> then, function_ref<void()> otherwise) {
  auto op = make<scf::IfOp>(condition, /*withElseRegion=*/static_cast<bool>(otherwise));
  InsertionGuard guard(*this);
  setInsertionPointToStart(op.thenBlock());
  then();
  if (otherwise) {
    setInsertionPointToStart(op.elseBlock());
    otherwise();
  }
}

Values Emitter::choose(Value condition, function_ref<Values()> then,
                       function_ref<Values()> otherwise) {
  // The arms are emitted in place, so that they can find their function, before their types are
  // known.
  auto draft =
      make<scf::IfOp>(TypeRange(), condition, /*addThenBlock=*/true, /*addElseBlock=*/true);
  setInsertionPointToStart(draft.thenBlock());
  Values results = then();
  make<scf::YieldOp>(results);
  setInsertionPointToStart(draft.elseBlock());
  make<scf::YieldOp>(otherwise());
  setInsertionPointAfter(draft);
  auto op = make<scf::IfOp>(ValueRange(results).getTypes(), condition, /*addThenBlock=*/false,
                            /*addElseBlock=*/false);
  op.getThenRegion().takeBody(draft.getThenRegion());
  op.getElseRegion().takeBody(draft.getElseRegion());
  draft.erase();
  return op.getResults();
}

Type Emitter::pointerType(unsigned addressSpace) {
  return LLVM::LLVMPointerType::get(getContext(), addressSpace);
}

Value Emitter::offset(Value pointer, Type element, Term index) {
  if (!index.value && index.integer == 0)
    return pointer;
  return make<LLVM::GEPOp>(pointer.getType(), element, pointer, ValueRange(i32(index)));
}

Value Emitter::load(Type type, Value pointer, unsigned alignment) {
  return make<LLVM::LoadOp>(type, pointer, alignment);
}

void Emitter::store(Value value, Value pointer, unsigned alignment) {
  make<LLVM::StoreOp>(value, pointer, alignment);
}

Value Emitter::stackSlot(Type type, int64_t count, unsigned alignment) {
  Block *block = getInsertionBlock();
  while (!isa<LLVM::LLVMFuncOp>(block->getParentOp()))
    block = block->getParentOp()->getBlock();
  InsertionGuard guard(*this);
  setInsertionPointToStart(block);
  return make<LLVM::AllocaOp>(pointerType(), type, i32(std::max<int64_t>(count, 1)), alignment);
}

Value Emitter::named(StringRef name, Value value) {
  // Folding may hand back a value that already has a name.
  if (!isa<NameLoc>(value.getLoc()))
    value.setLoc(NameLoc::get(getStringAttr(name), getLoc()));
  return value;
}

} // namespace raddle
