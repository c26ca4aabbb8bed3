// The verifiers of the ops that compute tiles.
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

using namespace mlir;
using namespace raddle::tile;

LogicalResult ColumnsOp::verify() {
  TileType from = heldTile(getInput().getType()), to = heldTile(getType());
  int64_t spare = from.getColumns() - to.getColumns() * (getHalved() ? 2 : 1);
  if (from.getRows() != to.getRows() || from.getElementType() != to.getElementType() ||
      !to.getElementType().isFloat() || spare < 0 || getFrom() > static_cast<uint64_t>(spare) ||
      isa<StageType>(getInput().getType()) != isa<StageType>(getType()))
    return emitOpError("(C1) cannot take ") << getType() << " from " << getInput().getType();
  for (OpOperand &use : (*this)->getUses())
    if (!isa<DotOp, StartDotOp>(use.getOwner()) || use.getOperandNumber() > 1)
      return emitOpError("(C2) can only be a factor of a dot");
  return success();
}

LogicalResult RowOp::verify() {
  TileType from = heldTile(getInput().getType());
  if (getRow() >= static_cast<uint64_t>(from.getRows()) || from.getColumns() == 1 ||
      !(from.getElementType().isF32() || from.getElementType().isF64()) ||
      getType() != TileType::get(getContext(), {1, from.getColumns()}, from.getElementType()))
    return emitOpError("(C1) cannot take row ")
           << getRow() << " of " << from << " as " << getType();
  return success();
}

LogicalResult IotaOp::verify() {
  TileType tile = getType();
  if (!tile.getElementType().isInteger(32) || (tile.getRows() > 1 && tile.getColumns() > 1))
    return emitOpError("(C1) result must be one row or one column of i32, got ") << tile;
  return success();
}

LogicalResult MapOp::verifyRegions() {
  SmallVector<Type> elements;
  for (Type type : getInputs().getTypes()) {
    auto input = cast<TileType>(type);
    for (auto [extent, wanted] : llvm::zip(input.getShape(), getType().getShape()))
      if (extent != 1 && extent != wanted)
        return emitOpError("(C1) cannot broadcast ") << input << " to " << getType();
    elements.push_back(input.getElementType());
  }
  auto yield = getBody()->empty() ? YieldOp() : dyn_cast<YieldOp>(getBody()->back());
  if (!llvm::equal(getBody()->getArgumentTypes(), elements) || !yield ||
      yield.getNumOperands() != 1 || yield.getOperand(0).getType() != getType().getElementType())
    return emitOpError("(C2) body must take an element of each input and yield one ")
           << getType().getElementType();
  for (Operation &op : getBody()->without_terminator())
    if (!isa_and_nonnull<arith::ArithDialect, math::MathDialect>(op.getDialect()) &&
        !isa<ReadOp, WriteOp, DimOp>(op))
      return emitOpError("(C3) body cannot hold '") << op.getName() << "'";
  return success();
}

LogicalResult ConvertOp::verify() {
  TileType from = getInput().getType(), to = getType();
  if (from.getShape() != to.getShape() || !from.getElementType().isFloat() ||
      !to.getElementType().isFloat() || from.getBytes() == to.getBytes())
    return emitOpError("(C1) cannot convert ") << from << " to " << to;
  return success();
}

LogicalResult UnzipOp::verify() {
  TileType from = getInput().getType(), to = getEven().getType();
  if (!(to.getElementType().isF32() || to.getElementType().isF64()) ||
      from.getElementType() != to.getElementType() || from.getRows() != to.getRows() ||
      from.getColumns() != 2 * to.getColumns())
    return emitOpError("(C1) cannot unzip ") << from << " into " << to;
  return success();
}

static bool isStackOf(TileType both, TileType each) {
  return both.getElementType().isF32() && each.getElementType().isF32() &&
         both.getColumns() == each.getColumns() && each.getRows() % kStackedRows == 0 &&
         both.getRows() == 2 * each.getRows();
}

LogicalResult StackOp::verify() {
  if (!isStackOf(getType(), getFirst().getType()))
    return emitOpError("(C1) cannot stack two of ")
           << getFirst().getType() << " into " << getType();
  return success();
}

LogicalResult UnstackOp::verify() {
  if (!isStackOf(getInput().getType(), getFirst().getType()))
    return emitOpError("(C1) cannot unstack ")
           << getInput().getType() << " into two of " << getFirst().getType();
  return success();
}

LogicalResult UnpackOp::verify() {
  TileType from = heldTile(getCodes().getType()), to = getType();
  int64_t all = from.getColumns() * codesPerByte(getFormat());
  std::optional<uint64_t> first = getFrom();
  bool covered = first ? *first % 32 == 0 && to.getColumns() % 32 == 0 && to.getColumns() <= all &&
                             *first <= static_cast<uint64_t>(all - to.getColumns())
                       : to.getColumns() == all;
  if (!from.getElementType().isInteger(8) || !to.getElementType().isFloat() ||
      from.getRows() == 1 || from.getColumns() == 1 || from.getRows() != to.getRows() || !covered)
    return emitOpError("(C1) cannot unpack ") << from << " into " << to;
  auto holds = [](Value tile, Type element) {
    return heldTile(tile.getType()).getElementType() == element;
  };
  if ((getScales() && !holds(getScales(), to.getElementType()) &&
       !holds(getScales(), Float32Type::get(getContext()))) ||
      (getFormat() == CodeFormat::UInt4 ? !getZeros() || !holds(getZeros(), to.getElementType())
                                        : static_cast<bool>(getZeros())))
    return emitOpError("(C2) scales hold f32 or the result's type, and uint4 alone has zeros, of "
                       "the result's type");
  uint64_t run = getRun().value_or(0);
  for (Value numbers : (*this)->getOperands().drop_front()) {
    TileType own = heldTile(numbers.getType());
    bool covers =
        run % 8 == 0 && run <= 1024 && static_cast<int64_t>(run) * own.getColumns() >= all;
    if (own.getRows() != to.getRows() || (own.getColumns() != 1 && !covers))
      return emitOpError("(C3) ") << own << " must have a row for each of " << to
                                  << ", and one column, or one for each run of a multiple of 8";
  }
  if (getDealt() && (codesPerByte(getFormat()) != 2 || to.getColumns() % 64 != 0 ||
                     getFrom().value_or(0) % 64 != 0 || run % kDealtTerms != 0))
    return emitOpError("(C4) dealt needs codes of four bits, a multiple of 64 columns from a "
                       "multiple of 64 on, and a run "
                       "that is a multiple of 32");
  return success();
}

LogicalResult PackOp::verify() {
  TileType from = getInput().getType(), to = getType();
  if (codesPerByte(getFormat()) != 1 || !from.getElementType().isF32() ||
      !to.getElementType().isInteger(8) || from.getShape() != to.getShape())
    return emitOpError("(C1) cannot pack ")
           << from << " into " << to << " as " << stringifyCodeFormat(getFormat());
  return success();
}

static LogicalResult verifyInit(Operation *op, Value init, TileType result) {
  if (init && init.getType() != result)
    return op->emitOpError("(C3) init must be ") << result << ", got " << init.getType();
  return success();
}

LogicalResult ReduceOp::verify() {
  TileType from = getInput().getType(), to = getType();
  if (!(to.getElementType().isF32() || to.getElementType().isF64()) ||
      from.getElementType() != to.getElementType() || from.getRows() != to.getRows())
    return emitOpError("(C1) needs tiles of f32 or f64 with the same rows, got ")
           << from << " and " << to;
  if (from.getColumns() == 1 || (to.getColumns() != 1 && to.getColumns() != kPartialColumns))
    return emitOpError("(C2) cannot reduce ")
           << from.getColumns() << " columns to " << to.getColumns();
  return verifyInit(*this, getInit(), to);
}

LogicalResult ReviseOp::verifyRegions() {
  TileType measure = getMeasure().getType();
  auto hasItsRows = [&](Type type) { return heldTile(type).getRows() == measure.getRows(); };
  if (getBody()->getTerminator()->getOperandTypes() != getResultTypes() ||
      !llvm::all_of(getResultTypes(), hasItsRows) ||
      !(measure.getElementType().isF32() || measure.getElementType().isF64()))
    return emitOpError("(C1) body must yield the results, which have the rows of a measure of f32 "
                       "or f64");
  auto verifyOp = [&](Operation *op) -> WalkResult {
    if (!isScalarOp(op) && !isa<MapOp, ConvertOp, SplatOp, ReduceOp, ReadOp, DimOp, YieldOp>(op))
      return emitOpError("(C2) body cannot hold '") << op->getName() << "'";
    return WalkResult::advance();
  };
  return failure(getBody()->walk(verifyOp).wasInterrupted());
}

template <typename Dot> static LogicalResult verifyDot(Dot op) {
  TileType a = heldTile(op.getA().getType()), b = heldTile(op.getB().getType()),
           result = heldTile(op.getType());
  if (a.getElementType() != b.getElementType() ||
      !(a.getElementType().isFloat() || a.getElementType().isInteger(8)) ||
      !(a.getElementType().isF64() ? result.getElementType().isF64()
                                   : result.getElementType().isF32()))
    return op.emitOpError(
        "(C1) needs operands of one float type, or bytes, and a result of f32, or all f64");
  int64_t rows = a.getRows(), inner = a.getColumns(), depth = b.getRows(), columns = b.getColumns();
  if (op.getTransposedA())
    std::swap(rows, inner);
  if (op.getTransposed())
    std::swap(depth, columns);
  if (inner != depth || result.getRows() != rows || result.getColumns() != columns || rows == 1 ||
      std::min(depth, columns) < 8)
    return op.emitOpError("(C2) cannot multiply ")
           << (op.getTransposedA() ? "transposed " : "") << a << " by "
           << (op.getTransposed() ? "transposed " : "") << b << " into " << result;
  return verifyInit(op, op.getInit(), result);
}

LogicalResult DotOp::verify() { return verifyDot(*this); }

LogicalResult StartDotOp::verify() {
  if (failed(verifyDot(*this)))
    return failure();
  Operation *user = getPending().hasOneUse() ? *getPending().user_begin() : nullptr;
  if (!isa_and_nonnull<WaitOp>(user) || user->getBlock() != (*this)->getBlock())
    return emitOpError("(C4) must be waited for once, in its own block");
  return success();
}
