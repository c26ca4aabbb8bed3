// A builder with short names for scalar and vector arithmetic, loops and memory.
#pragma once

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/Builders.h"

#include <concepts>

namespace raddle {

using Values = llvm::SmallVector<mlir::Value>;

/// A value, or a number that takes the type of the value beside it.
struct Term {
  Term(mlir::Value value) : value(value) {}
  template <std::integral Integer> Term(Integer n) : integer(n), real(static_cast<double>(n)) {}
  Term(double real) : real(real) {}

  mlir::Value value;
  int64_t integer = 0;
  double real = 0;
};

/// Arithmetic follows its operands' type. Integers are signed unless a name says otherwise.
class Emitter : public mlir::ImplicitLocOpBuilder {
public:
  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;
  using Value = mlir::Value;
  using Type = mlir::Type;

  template <typename Op, typename... Args> Op make(Args &&...args) {
    return Op::create(*this, getLoc(), std::forward<Args>(args)...);
  }

  Value constant(Type type, Term term);
  Value i32(Term term) { return constant(getI32Type(), term); }
  Value i64(Term term) { return constant(getI64Type(), term); }
  Value f32(Term term) { return constant(getF32Type(), term); }

  Value add(Value a, Term b);
  Value sub(Term a, Term b);
  Value mul(Value a, Term b);
  /// For integers, `div`, `rem` and `ceilDiv` need operands that are not negative.
  Value div(Term a, Term b);
  Value rem(Value a, Term b);
  Value ceilDiv(Value a, Term b);
  Value min(Value a, Term b);
  Value max(Value a, Term b);
  Value clamp(Value a, Term low, Term high) { return min(max(a, low), high); }
  Value fma(Value a, Value b, Value c);
  Value bitAnd(Value a, Term b);
  Value bitOr(Value a, Term b);
  Value bitXor(Value a, Term b);
  Value shiftLeft(Value a, Term b);
  Value shiftRight(Value a, Term b);

  Value eq(Value a, Term b);
  Value ne(Value a, Term b);
  Value lt(Value a, Term b);
  Value le(Value a, Term b);
  Value gt(Value a, Term b);
  /// `0 <= a < size`, for a size that is not negative.
  Value within(Value a, Term size);
  Value select(Value condition, Term a, Term b);

  /// Widens or narrows an integer or a float; `element` replaces a vector's element type.
  Value cast(Value value, Type element);
  Value wide(Value value) { return cast(value, getI64Type()); }
  Value narrow(Value value) { return cast(value, getI32Type()); }
  Value bitcast(Value value, Type type);

  using LoopBody = llvm::function_ref<Values(Value index, mlir::ValueRange carried)>;
  Values loop(Term begin, Term end, Term step, mlir::ValueRange inits, LoopBody body);
  void loop(Term begin, Term end, Term step, llvm::function_ref<void(Value)> body);
  /// Runs `body` on the carried values for as long as `test` holds for them, and gives the last.
  Values loopWhile(mlir::ValueRange inits, llvm::function_ref<Value(mlir::ValueRange)> test,
                   llvm::function_ref<Values(mlir::ValueRange)> body);
  void when(Value condition, llvm::function_ref<void()> then,
            llvm::function_ref<void()> otherwise = nullptr);
  Values choose(Value condition, llvm::function_ref<Values()> then,
                llvm::function_ref<Values()> otherwise);

  Type pointerType(unsigned addressSpace = 0);
  /// `pointer + index * sizeof(element)`.
  Value offset(Value pointer, Type element, Term index);
  Value load(Type type, Value pointer, unsigned alignment = 0);
  void store(Value value, Value pointer, unsigned alignment = 0);
  /// Room for `count` values, made at the start of the enclosing function.
  Value stackSlot(Type type, int64_t count = 1, unsigned alignment = 0);

  /// Names `value` in printed IR.
  Value named(llvm::StringRef name, Value value);

private:
  template <typename IntegerOp, typename FloatOp> Value binary(Term a, Term b);
  Value compare(mlir::arith::CmpIPredicate integers, mlir::arith::CmpFPredicate floats, Value a,
                Term b);
};

} // namespace raddle
