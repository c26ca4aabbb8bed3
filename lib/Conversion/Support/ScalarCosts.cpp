#include "Conversion/Support/ScalarCosts.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"
#include "raddle/Dialect/Tile/IR/Ops.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace raddle {

/// A block of this cost compiles in about a second.
constexpr int64_t kMostInlineCost = 2048;
/// A call costs about this much itself.
constexpr int64_t kCallCost = 6;

int64_t ScalarCosts::of(Operation &op) const {
  bool wide = op.getNumResults() == 1 && op.getResult(0).getType().isF64();
  auto division = [&] { return matchPattern(op.getOperand(1), m_Constant()) ? 4 : 24; };
  return llvm::TypeSwitch<Operation *, int64_t>(&op)
      .Case<math::ErfOp>([&](auto) { return wide ? 140 : 48; })
      .Case<math::TanhOp>([&](auto) { return wide      ? 70
                                             : hasTanh ? 1
                                                       : 24; })
      .Case<math::LogOp, math::Log2Op>([&](auto) { return wide ? 48 : 32; })
      .Case<math::ExpOp, math::Exp2Op>([&](auto) { return wide     ? 32
                                                          : hasExp ? 2
                                                                   : 24; })
      .Case<arith::DivFOp>([&](auto) { return wide ? 16 : 4; })
      .Case<math::SqrtOp>([&](auto) { return 12; })
      .Case<arith::FloorDivSIOp, arith::CeilDivSIOp, arith::CeilDivUIOp>(
          [&](auto) { return 8 + division(); })
      .Case<arith::DivSIOp, arith::RemSIOp>([&](auto) { return 4 + division(); })
      .Case<arith::DivUIOp, arith::RemUIOp>([&](auto) { return division(); })
      .Case<tile::ReadOp>([&](auto) { return kReadCost; })
      .Default(int64_t{1});
}

bool ScalarCosts::isLong(Block &block) const {
  int64_t total = 0;
  for (Operation &op : block)
    total += of(op);
  return total > kMostInlineCost;
}

bool ScalarCosts::isCostly(Operation &op) const { return of(op) > kCallCost; }

} // namespace raddle
