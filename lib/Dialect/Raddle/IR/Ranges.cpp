// What is known of a formula's values before a call: which variables they use, and their ranges.
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"
#include "raddle-c/module_format.h"
#include "raddle/Dialect/Raddle/IR/Formula.h"

#include <bit>

using namespace mlir;

namespace raddle {

bool Formula::uses(Value value, Variable variable) const {
  return value && (used.lookup(value) >> variable & 1) != 0;
}

bool Formula::varies(Value value) const { return followsQuery(value) || followsKey(value); }

bool Formula::readsByBlock(Operation *op) const {
  // A tile of 128 by 128 then covers at most 17 by 17 elements.
  constexpr int64_t kLeastBlock = 8;
  auto lookup = dyn_cast<LookupOp>(op);
  if (!lookup || !lookup.getType().isInteger() || !varies(lookup))
    return false;
  auto moving = llvm::filter_to_vector(lookup.getIndices(), [&](Value x) { return varies(x); });
  return moving.size() <= 2 && llvm::all_of(moving, [&](Value index) {
           auto quotient = index.getDefiningOp<arith::FloorDivSIOp>();
           return quotient && isa<BlockArgument>(quotient.getLhs()) && !varies(quotient.getRhs()) &&
                  rangeOf(quotient.getRhs()).first >= kLeastBlock;
         });
}

std::pair<int64_t, int64_t> Formula::rangeOf(Value value) const {
  return ranges.lookup_or(value, std::pair(INT64_MIN, INT64_MAX));
}

/// The range of an i64 op's result, or nothing if it may wrap or has no rule.
static std::optional<std::pair<int64_t, int64_t>> inferRange(const Formula &formula,
                                                             Operation *op) {
  using Wide = __int128;
  APInt constant;
  if (matchPattern(op, m_ConstantInt(&constant)))
    return std::pair(constant.getSExtValue(), constant.getSExtValue());
  if (isa<arith::ExtUIOp>(op))
    return std::pair(0, 1);
  if (isa<arith::FPToSIOp>(op) ||
      (isa<LookupOp>(op) && getElementTypeOrSelf(op->getOperand(0)).isInteger(32)))
    return std::pair(INT32_MIN, INT32_MAX);
  if (op->getNumOperands() < 2 || isa<LookupOp>(op))
    return std::nullopt;
  auto [a, y] = formula.rangeOf(op->getOperands().take_back(2)[0]);
  auto [b, z] = formula.rangeOf(op->getOperands().back());
  auto hull =
      [](std::initializer_list<Wide> corners) -> std::optional<std::pair<int64_t, int64_t>> {
    auto [low, high] = std::minmax(corners);
    return low < INT64_MIN || high > INT64_MAX
               ? std::nullopt
               : std::optional(std::pair<int64_t, int64_t>(low, high));
  };
  if (isa<arith::AddIOp>(op))
    return hull({Wide{a} + b, Wide{y} + z});
  if (isa<arith::SubIOp>(op))
    return hull({Wide{a} - z, Wide{y} - b});
  if (isa<arith::MulIOp>(op))
    return hull({Wide{a} * b, Wide{a} * z, Wide{y} * b, Wide{y} * z});
  if (isa<arith::FloorDivSIOp>(op))
    return b > 0 ? hull({llvm::divideFloorSigned(a, b), llvm::divideFloorSigned(a, z),
                         llvm::divideFloorSigned(y, b), llvm::divideFloorSigned(y, z)})
                 : hull({a, y, -Wide{a}, -Wide{y}});
  if (isa<ModOp>(op))
    return hull({0, Wide{b} + (b < 0), Wide{z} - (z > 0)});
  if (isa<arith::MinSIOp>(op))
    return hull({std::min(a, b), std::min(y, z)});
  if (isa<arith::MaxSIOp>(op))
    return hull({std::max(a, b), std::max(y, z)});
  if (isa<arith::SelectOp>(op))
    return hull({a, y, b, z});
  if (isa<arith::AndIOp>(op) && (a >= 0 || b >= 0))
    return hull({0, a < 0 ? z : b < 0 ? y : std::min(y, z)});
  if (isa<arith::OrIOp, arith::XOrIOp>(op) && a >= 0 && b >= 0)
    return hull({0, (Wide{1} << std::bit_width(static_cast<uint64_t>(y | z))) - 1});
  return std::nullopt;
}

void Formula::analyze() {
  // A tile's rows and keys reach a little past a sequence's, on both sides.
  constexpr int64_t kBelow = -1024, kAbove = RADDLE_MAX_AXIS + 1024;
  for (unsigned i = 0; i < kVariables; ++i) {
    Value variable = block->getArgument(i);
    used[variable] = 1U << i;
    ranges[variable] =
        i == kP ? std::pair(kBelow - kMostOrigin, kAbove + kMostOrigin) : std::pair(kBelow, kAbove);
  }
  for (Operation &op : *block) {
    unsigned all = 0;
    for (Value operand : op.getOperands())
      all |= used.lookup(operand);
    used[op.getResult(0)] = all;
    if (auto range =
            op.getResult(0).getType().isInteger(64) ? inferRange(*this, &op) : std::nullopt)
      ranges[op.getResult(0)] = *range;
  }
}

bool Formula::hasIntervalRule(Operation *op) const {
  using namespace arith;
  Type type = op->getResult(0).getType();
  if (isa<LookupOp>(op))
    return readsByBlock(op);
  if (type.isInteger(1))
    return isa<CmpIOp, AndIOp, OrIOp, XOrIOp, SelectOp>(op);
  if (isa<FloorDivSIOp, ModOp>(op))
    return rangeOf(op->getOperand(1)).first > 0 && !varies(op->getOperand(1));
  return type.isInteger(64) &&
         isa<AddIOp, SubIOp, MulIOp, MinSIOp, MaxSIOp, SelectOp, ExtUIOp>(op) &&
         ranges.contains(op->getResult(0));
}

bool Formula::lacksIntervalRules(Value value) const {
  return llvm::any_of(opsFor(value), [&](Operation *op) {
    return varies(op->getResult(0)) && !hasIntervalRule(op);
  });
}

} // namespace raddle
