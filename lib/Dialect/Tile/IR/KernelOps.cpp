// The verifiers of kernels, their loops, and their accesses to memory.
#include "Dialect/Tile/IR/Constraints.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "raddle-c/module_format.h"

using namespace mlir;
using namespace raddle::tile;

bool raddle::tile::isScalar(Type type) {
  return type.isSignlessInteger(1) || type.isSignlessInteger(32) || type.isSignlessInteger(64) ||
         type.isF16() || type.isBF16() || type.isF32() || type.isF64();
}

bool raddle::tile::isArgumentScalar(Type type) {
  return isScalar(type) && type.getIntOrFloatBitWidth() >= 32;
}

bool raddle::tile::isScalarOp(Operation *op) {
  if (!llvm::all_of(op->getOperandTypes(), isScalar) ||
      !llvm::all_of(op->getResultTypes(), isScalar))
    return false;
  if (isa_and_nonnull<arith::ArithDialect>(op->getDialect()))
    return !op->hasAttr("roundingmode") &&
           !isa<arith::RemFOp, arith::ScalingExtFOp, arith::ScalingTruncFOp>(op);
  return isa<math::AbsFOp, math::CeilOp, math::CtPopOp, math::ErfOp, math::ExpOp, math::Exp2Op,
             math::FloorOp, math::FmaOp, math::LogOp, math::Log2Op, math::SqrtOp, math::TanhOp>(op);
}

static bool hasOneWorkLoop(Block &block) {
  return llvm::hasSingleElement(block.getOps<ForWorkOp>());
}

static LogicalResult verifyKernelOp(KernelOp kernel, Operation *op) {
  auto fail = [&](const Twine &message) {
    InFlightDiagnostic error = kernel.emitOpError(message);
    error << "'" << op->getName() << "'";
    error.attachNote(op->getLoc()) << "it is here";
    return error;
  };
  bool ours = isa_and_nonnull<TileDialect>(op->getDialect());
  bool forwards = isa<scf::IfOp, scf::YieldOp, StreamOp>(op);
  auto isAllowed = [&](Type type) { return isScalar(type) || (forwards && isa<TileType>(type)); };
  if ((forwards || !ours) && !(llvm::all_of(op->getOperandTypes(), isAllowed) &&
                               llvm::all_of(op->getResultTypes(), isAllowed)))
    return fail(
        "(C4) takes scalars of i1, i32, i64, f16, bf16, f32 and f64, but not the types of ");
  if (ours ? isHostOp(op) : !forwards && !isScalarOp(op))
    return fail("(C3) cannot hold ");

  bool needsItem =
      touchesTiles(op) || isa<PushOp, RelayOp, AccumulateOp, StreamOp, ScanOp, WriteOp, SendOp,
                              ReceiveOp, TakeTurnOp, PassTurnOp, HalfOp, LeadOp>(op);
  bool misplacedLoop =
      isa<ForWorkOp>(op) && !isa<KernelOp, ProducerOp, ConsumersOp>(op->getParentOp());
  if (misplacedLoop || (needsItem && !op->getParentOfType<ForWorkOp>()))
    return fail("(C2) needs one rtile.for_work around all its work, but has a misplaced ");
  return success();
}

/// The part of a lead's (C2) that needs the whole kernel.
static LogicalResult verifyLeadsAreAlike(KernelOp kernel) {
  DenseSet<Value> byHalf = valuesByHalf(kernel);
  for (Value value : byHalf)
    for (Operation *user : value.getUsers())
      if (auto lead = user->getParentOfType<LeadOp>())
        return lead.emitOpError("(C2) body cannot depend on the half");
  return success();
}

LogicalResult KernelOp::verifyRegions() {
  for (Type type : getBody()->getArgumentTypes())
    if (!isa<ViewType>(type) && !isArgumentScalar(type))
      return emitOpError("(C1) arguments must be views, i32, i64, f32 or f64, got ") << type;

  auto producers = getBody()->getOps<ProducerOp>();
  auto consumers = getBody()->getOps<ConsumersOp>();
  bool wellFormed = producers.empty() && consumers.empty()
                        ? hasOneWorkLoop(*getBody())
                        : llvm::hasSingleElement(producers) && llvm::hasSingleElement(consumers) &&
                              getBody()->getOps<ForWorkOp>().empty() &&
                              hasOneWorkLoop(*(*producers.begin()).getBody()) &&
                              hasOneWorkLoop(*(*consumers.begin()).getBody());
  if (!wellFormed)
    return emitOpError("(C2) needs one rtile.for_work, or a producer and consumers with one each");
  auto sameQueue = [&](ForWorkOp work) {
    return WalkResult(success(work.getQueue() == queueOf(*this)));
  };
  if (walk(sameQueue).wasInterrupted())
    return emitOpError("(C2) needs its roles to have the same queue");

  auto verifyOp = [&](Operation *op) { return WalkResult(verifyKernelOp(*this, op)); };
  return failure(getBody()->walk<WalkOrder::PreOrder>(verifyOp).wasInterrupted() ||
                 failed(verifyLeadsAreAlike(*this)));
}

LogicalResult LeadOp::verifyRegions() {
  auto isHandedOver = [](Type type) {
    Type element = cast<TileType>(type).getElementType();
    return element.isFloat() && !element.isF64();
  };
  if (getBody()->getTerminator()->getOperandTypes() != getResultTypes() ||
      !llvm::all_of(getResultTypes(), isHandedOver))
    return emitOpError("(C1) body must yield the results, which are tiles of f16, bf16 or f32");
  auto verifyOp = [&](Operation *op) -> WalkResult {
    if (isa<LeadOp, StoreOp, WriteOp, UpdateOp>(op))
      return emitOpError("(C2) body cannot hold '") << op->getName() << "'";
    return WalkResult::advance();
  };
  return failure(getBody()->walk(verifyOp).wasInterrupted());
}

LogicalResult LocalOp::verify() {
  constexpr int64_t kMostWords = 16384;
  ViewType type = getType();
  if (type.getRank() != 1 || type.getShape()[0] < 1 || type.getShape()[0] > kMostWords ||
      !type.getElementType().isInteger(32) || !type.getStrides().empty())
    return emitOpError("(C1) must have one static axis of 1 to 16384 i32, got ") << type;
  for (Operation *user : (*this)->getUsers())
    if (isa<ReadOp>(user) ? isa<MapOp>(user->getParentOp())
                          : !isa<WriteOp, UpdateOp>(user) || !user->getParentOfType<ScanOp>())
      return emitOpError("(C2) cannot be used by '") << user->getName() << "' there";
  return success();
}

LogicalResult UpdateOp::verify() {
  return getView().getDefiningOp<LocalOp>() ? success() : emitOpError("(C1) needs an rtile.local");
}

LogicalResult ForWorkOp::verify() {
  if (getBody()->getNumArguments() != 1 ||
      !getBody()->getArgument(0).getType().isSignlessInteger(32))
    return emitOpError("(C1) body must take one i32");
  if (auto queue = getQueue();
      queue && (!isa<BlockArgument>(queue) || queue.getType().getRank() != 1 ||
                !queue.getType().getElementType().isInteger(32)))
    return emitOpError("(C2) a queue must be an argument with one axis of i32");
  return success();
}

LogicalResult ScanOp::verifyRegions() {
  auto isWord = [](Type type) {
    return type.isSignlessInteger(32) || type.isSignlessInteger(64) || type.isF32();
  };
  if (getBody()->getArgumentTypes() != (*this)->getOperandTypes() ||
      getBody()->getTerminator()->getOperandTypes() != getResultTypes() ||
      !llvm::all_of(getResultTypes(), isWord))
    return emitOpError("(C1) body must take one i32, and yield the results, of i32, i64 or f32");
  return failure(getBody()
                     ->walk([&](Operation *op) -> WalkResult {
                       if (touchesTiles(op) ||
                           isa<ScanOp, PushOp, RelayOp, AccumulateOp, TakeTurnOp, PassTurnOp>(op))
                         return emitOpError("(C2) body cannot hold '") << op->getName() << "'";
                       return WalkResult::advance();
                     })
                     .wasInterrupted());
}

LogicalResult StreamOp::verifyRegions() {
  TypeRange types = getResultTypes();
  if (getBody()->getArgumentTypes() != getOperandTypes() || getInits().getTypes() != types ||
      getYielded().getTypes() != types)
    return emitOpError("(C1) initial, carried, yielded and resulting types must agree");
  return success();
}

LogicalResult DimOp::verify() { return verifyAxis(*this, getView().getType(), getAxis()); }

LogicalResult ReadOp::verify() { return verifyIndices(*this, getView().getType(), getIndices()); }

LogicalResult WriteOp::verify() { return verifyIndices(*this, getView().getType(), getIndices()); }

LogicalResult PrefetchOp::verify() {
  if (getRows() < 1 || getRows() > 1024 || getView().getDefiningOp<RowsOp>())
    return emitOpError("(C2) needs 1 to 1024 rows, of a view that is no rtile.rows");
  return verifyIndices(*this, getView().getType(), getIndices());
}

static bool holdsCounts(TypedValue<ViewType> view) {
  return isa<BlockArgument>(view) && view.getType().getRank() == 1 &&
         view.getType().getElementType().isInteger(32);
}

static LogicalResult verifyCount(Operation *op, TypedValue<ViewType> view) {
  if (!holdsCounts(view) || !op->getParentOfType<ForWorkOp>() || op->getParentOfType<MapOp>() ||
      op->getParentOfType<ScanOp>() || op->getParentOfType<LeadOp>())
    return op->emitOpError("(C1) needs an argument with one axis of i32, and must be in a work "
                           "item, but in no map, scan or lead");
  return success();
}

LogicalResult SignalOp::verify() { return verifyCount(*this, getView()); }

LogicalResult AwaitOp::verify() { return verifyCount(*this, getView()); }

static LogicalResult verifySums(Operation *op, TypedValue<ViewType> sums, TileType tile) {
  ViewType view = sums.getType();
  if (!tile.getElementType().isF32() || tile.getRows() % kWarpRows != 0 || tile.getColumns() == 1 ||
      !isa<BlockArgument>(sums) || view.getRank() != 2 || !view.getElementType().isF32() ||
      view.getShape()[1] != tile.getRows() * tile.getColumns())
    return op->emitOpError("(C1) needs a tile of f32 with a multiple of 16 rows, and an argument "
                           "with a row for each such tile, got ")
           << tile << " and " << view;
  return success();
}

TileType AccumulateOp::getTileType() {
  auto ring = dyn_cast<RingType>(getSource().getType());
  return ring ? ring.getTile() : cast<TileType>(getSource().getType());
}

LogicalResult AccumulateOp::verify() {
  if (failed(verifySums(*this, getSums(), getTileType())))
    return failure();
  if (!getTurn() && !getCounts())
    return success();
  auto work = (*this)->getParentOfType<ForWorkOp>();
  TypedValue<ViewType> counts = getCounts();
  if (!getTurn() || !counts || !holdsCounts(counts) || !work || !work.getQueue())
    return emitOpError("(C2) a turn needs counts that are an argument with one axis of i32, and a "
                       "queue for the work");
  return success();
}

LogicalResult CollectOp::verify() { return verifySums(*this, getSums(), getType()); }

LogicalResult SliceOp::verify() {
  ViewType view = getView().getType();
  if (failed(verifyAxis(*this, view, getAxis())))
    return failure();
  SmallVector<int64_t> shape(view.getShape());
  shape[getAxis()] = ShapedType::kDynamic;
  if (auto slice = ViewType::get(getContext(), shape, view.getElementType()); getType() != slice)
    return emitOpError("(C2) result must be ") << slice;
  if (getView().getDefiningOp<RowsOp>())
    return emitOpError("(C3) cannot slice an rtile.rows");
  return success();
}

LogicalResult RowsOp::verify() {
  ViewType view = getView().getType();
  int64_t spare = std::ssize(getIndices()) - (view.getRank() - 2);
  if (getIndices().empty() || view.getRank() < 2 || (spare != 0 && (spare != 1 || !getSlots())))
    return emitOpError("(C1) cannot choose a matrix of ")
           << view << " with " << getIndices().size() << " indices";
  auto matrix = ViewType::get(getContext(), {ShapedType::kDynamic, view.getShape().back()},
                              view.getElementType());
  if (getType() != matrix)
    return emitOpError("(C2) result must be ") << matrix;
  if (getFold() && (*getFold() < 1 || *getFold() > RADDLE_MAX_AXIS || getTable()))
    return emitOpError("(C3) fold must be from 1 to 2^29, and without pages");
  if (auto table = getTable();
      table && (!isa<BlockArgument>(table) || table.getType().getRank() != 2 ||
                !table.getType().getElementType().isInteger() ||
                table.getType().getElementBytes() < 4 || (hasPages() && getMatrixRows() < 1)))
    return emitOpError("(C4) pages need a static size, and an argument with two axes of integers");
  if ((getGaps() || getSlots()) && !getTable())
    return emitOpError("(C4) only a table can have gaps or slots");
  return success();
}

static bool isTransposable(TileType tile) {
  return std::min(tile.getRows(), tile.getColumns()) >= 8;
}

LogicalResult LoadOp::verify() {
  if (getTransposed() && !isTransposable(getType()))
    return emitOpError("(C4) cannot transpose ") << getType();
  if (getAhead() && (!isTransposable(getType()) || getTransposed() || isSliced(getView())))
    return emitOpError(
        "(C5) a tile that comes ahead needs 8 rows and columns or more, and cannot be "
        "transposed or come from a slice");
  return verifyAccess(*this, getView(), getIndices(), getType(), getColumn());
}

LogicalResult StoreOp::verify() {
  if (getTransposed() && !isTransposable(getTile().getType()))
    return emitOpError("(C4) cannot transpose ") << getTile().getType();
  if (getTile().getType().getElementType().isInteger(1))
    return emitOpError("(C2) cannot store a tile of i1");
  return verifyAccess(*this, getView(), getIndices(), getTile().getType(), getColumn());
}
