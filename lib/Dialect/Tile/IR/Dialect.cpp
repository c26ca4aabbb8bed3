#include "Dialect/Tile/IR/Syntax.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/PatternMatch.h"
#include "raddle-c/module_format.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace raddle::tile;

#include "raddle/Dialect/Tile/IR/Dialect.cpp.inc"
#include "raddle/Dialect/Tile/IR/Enums.cpp.inc"

#define GET_TYPEDEF_CLASSES
#include "raddle/Dialect/Tile/IR/Types.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "raddle/Dialect/Tile/IR/Attrs.cpp.inc"
#define GET_OP_CLASSES
#include "raddle/Dialect/Tile/IR/Ops.cpp.inc"

void TileDialect::initialize() {
  addTypes<
#define GET_TYPEDEF_LIST
#include "raddle/Dialect/Tile/IR/Types.cpp.inc"
      >();
  addAttributes<
#define GET_ATTRDEF_LIST
#include "raddle/Dialect/Tile/IR/Attrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "raddle/Dialect/Tile/IR/Ops.cpp.inc"
      >();
}

Operation *TileDialect::materializeConstant(OpBuilder &builder, Attribute value, Type type,
                                            Location loc) {
  return arith::ConstantOp::materialize(builder, value, type, loc);
}

/// `scf.if` canonicalises to `arith.select`, which on tiles no target has.
static LogicalResult selectByMap(arith::SelectOp op, PatternRewriter &rewriter) {
  auto type = dyn_cast<TileType>(op.getType());
  if (!type)
    return rewriter.notifyMatchFailure(op, "selects no tile");
  Location loc = op.getLoc();
  auto map = MapOp::create(rewriter, loc, type, ValueRange{op.getTrueValue(), op.getFalseValue()});
  Type element = type.getElementType();
  Block *body = rewriter.createBlock(&map.getRegion(), {}, {element, element}, {loc, loc});
  Value chosen = arith::SelectOp::create(rewriter, loc, op.getCondition(), body->getArgument(0),
                                         body->getArgument(1));
  YieldOp::create(rewriter, loc, chosen);
  rewriter.replaceOp(op, map);
  return success();
}

void TileDialect::getCanonicalizationPatterns(RewritePatternSet &patterns) const {
  patterns.add(selectByMap);
}

OpFoldResult DimOp::fold(FoldAdaptor) {
  int64_t size = getView().getType().getShape()[getAxis()];
  return ShapedType::isStatic(size) ? IntegerAttr::get(getType(), size) : OpFoldResult();
}

ScheduleAttr KernelOp::getScheduleOrDefault() {
  return getSchedule().value_or(ScheduleAttr::get(getContext(), Schedule()));
}

static bool isTileElement(Type type) {
  return type.isF16() || type.isBF16() || type.isF32() || type.isF64() ||
         type.isSignlessInteger(32) || type.isSignlessInteger(8) || type.isSignlessInteger(1);
}

Type ViewType::getScalarType() const {
  return getElementType().isInteger(8) ? IntegerType::get(getContext(), 32) : getElementType();
}

int64_t ViewType::getStride(int64_t axis) const {
  return axis < std::ssize(getStrides()) ? getStrides()[axis]
         : axis == getRank() - 1         ? 1
                                         : ShapedType::kDynamic;
}

ViewType ViewType::permuted(ArrayRef<int64_t> axes) const {
  SmallVector<int64_t> shape, strides;
  for (int64_t axis : axes) {
    shape.push_back(axis < 0 ? 1 : getShape()[axis]);
    strides.push_back(axis < 0 ? 0 : getStride(axis));
  }
  if (axes.back() < 0 || strides.back() == 1)
    strides.truncate(getStrides().empty() ? 0 : strides.size() - 1);
  return get(getContext(), shape, getElementType(), strides);
}

LogicalResult ViewType::verify(function_ref<InFlightDiagnostic()> error, ArrayRef<int64_t> shape,
                               Type element, ArrayRef<int64_t> strides) {
  if (shape.empty() || shape.size() > RADDLE_MAX_RANK)
    return error() << "an array must have 1 to " << RADDLE_MAX_RANK << " axes, got "
                   << shape.size();
  for (int64_t size : shape)
    if (size > RADDLE_MAX_AXIS)
      return error() << "an axis may have at most " << RADDLE_MAX_AXIS << " elements, got " << size;
  if (!isTileElement(element) && !element.isSignlessInteger(64))
    return error() << "an array must hold f16, bf16, f32, f64, i32, i64, bytes or booleans, got "
                   << element;
  auto isStride = [](int64_t n) {
    return ShapedType::isDynamic(n) || (n >= 0 && n <= RADDLE_MAX_ELEMENTS);
  };
  if (!strides.empty() && (strides.size() < shape.size() - 1 || strides.size() > shape.size() ||
                           !llvm::all_of(strides, isStride)))
    return error()
           << "an array needs a stride from 0 to 2^48, or ?, for each axis, or each but the last";
  return success();
}

LogicalResult TileType::verify(function_ref<InFlightDiagnostic()> error, ArrayRef<int64_t> shape,
                               Type element) {
  auto isExtent = [](int64_t n) { return n == 1 || (n > 0 && n <= 1024 && n % 8 == 0); };
  if (shape.size() != 2 || !(isExtent(shape[0]) || shape[0] == 4) || !isExtent(shape[1]))
    return error() << "a tile must have two extents, each 1 or a multiple of 8 up to 1024";
  if (!isTileElement(element))
    return error() << "a tile must hold f16, bf16, f32, f64, i32, i8 or i1, got " << element;
  return success();
}

static LogicalResult verifyStages(function_ref<InFlightDiagnostic()> error, int64_t stages) {
  if (stages < 1 || stages > 8)
    return error() << "a ring must have 1 to 8 stages, got " << stages;
  return success();
}

LogicalResult RingType::verify(function_ref<InFlightDiagnostic()> error, int64_t stages, TileType) {
  return verifyStages(error, stages);
}

LogicalResult ScheduleAttr::verify(function_ref<InFlightDiagnostic()> error, int64_t stages, bool,
                                   bool, bool, bool, bool, bool, int64_t ahead, int64_t resident,
                                   bool, bool) {
  if (resident < 1 || resident > 4)
    return error() << "a multiprocessor takes 1 to 4 resident blocks, got " << resident;
  return failure(failed(verifyStages(error, stages)) ||
                 (ahead != 0 && failed(verifyStages(error, ahead))));
}
