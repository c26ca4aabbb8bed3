#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "raddle/Dialect/Raddle/IR/Ops.h"
#include "llvm/ADT/TypeSwitch.h"

#include "raddle/Dialect/Raddle/IR/Dialect.cpp.inc"
#include "raddle/Dialect/Raddle/IR/Enums.cpp.inc"

using namespace mlir;

/// What follows the keyword `invariant`: nothing, or `(all)`.
static ParseResult parseInvariance(OpAsmParser &parser, UnitAttr &invariant, UnitAttr &all) {
  invariant = parser.getBuilder().getUnitAttr();
  if (failed(parser.parseOptionalLParen()))
    return success();
  all = invariant;
  return failure(parser.parseKeyword("all") || parser.parseRParen());
}

static void printInvariance(OpAsmPrinter &printer, Operation *, UnitAttr, UnitAttr all) {
  printer << (all ? "(all)" : "");
}

namespace raddle {
/// The generic form of an op counts the operands in each of its groups. Attention has gained groups
/// at its end, so a stored one may count fewer. The generated code finds this before MLIR's own.
static LogicalResult convertFromAttribute(AttentionOp::Properties::operandSegmentSizesTy &counts,
                                          Attribute given,
                                          function_ref<InFlightDiagnostic()> error) {
  constexpr int64_t kFewestGroups = 16;
  auto own = dyn_cast<DenseI32ArrayAttr>(given);
  counts.fill(0);
  return mlir::convertFromAttribute(
      MutableArrayRef<int32_t>(counts).take_front(own ? std::max(own.size(), kFewestGroups) : 0),
      given, error);
}
} // namespace raddle

#define GET_TYPEDEF_CLASSES
#include "raddle/Dialect/Raddle/IR/Types.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "raddle/Dialect/Raddle/IR/Attrs.cpp.inc"
#define GET_OP_CLASSES
#include "raddle/Dialect/Raddle/IR/Ops.cpp.inc"

void raddle::RaddleDialect::initialize() {
  addTypes<
#define GET_TYPEDEF_LIST
#include "raddle/Dialect/Raddle/IR/Types.cpp.inc"
      >();
  addAttributes<
#define GET_ATTRDEF_LIST
#include "raddle/Dialect/Raddle/IR/Attrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "raddle/Dialect/Raddle/IR/Ops.cpp.inc"
      >();
}
