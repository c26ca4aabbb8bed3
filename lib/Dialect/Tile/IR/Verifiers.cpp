// The verifiers. Their numbers are those of the ops' definitions.
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Interfaces/FunctionInterfaces.h"
#include "raddle-c/module_format.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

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

static LogicalResult verifyAxis(Operation *op, ViewType view, uint64_t axis) {
  if (axis >= view.getShape().size())
    return op->emitOpError("(C1) ") << view << " has no axis " << static_cast<int64_t>(axis);
  return success();
}

LogicalResult DimOp::verify() { return verifyAxis(*this, getView().getType(), getAxis()); }
LogicalResult StrideOp::verify() { return verifyAxis(*this, getView().getType(), getAxis()); }

static LogicalResult verifyIndices(Operation *op, ViewType view, ValueRange indices) {
  if (indices.size() != view.getShape().size())
    return op->emitOpError("(C1) needs ") << view.getRank() << " indices, got " << indices.size();
  return success();
}

static LogicalResult verifyAccess(Operation *op, Value viewValue, ValueRange indices, TileType tile,
                                  bool column) {
  auto view = cast<ViewType>(viewValue.getType());
  if (failed(verifyIndices(op, view, indices)))
    return failure();
  bool widens = isa<StoreOp>(op) && tile.getElementType().isF32() && view.getElementType().isF64();
  if (tile.getElementType() != view.getElementType() && !widens)
    return op->emitOpError("(C2) the tile holds ")
           << tile.getElementType() << ", but the view holds " << view.getElementType();
  if (column ? tile.getColumns() != 1 || viewValue.getDefiningOp<RowsOp>()
             : tile.getRows() > 1 && view.getRank() < 2)
    return op->emitOpError("(C3) cannot place ")
           << tile << (column ? " as a column" : "") << " in " << view;
  return success();
}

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

LogicalResult RowOp::verify() {
  TileType from = heldTile(getInput().getType());
  if (getRow() >= static_cast<uint64_t>(from.getRows()) || from.getColumns() == 1 ||
      !(from.getElementType().isF32() || from.getElementType().isF64()) ||
      getType() != TileType::get(getContext(), {1, from.getColumns()}, from.getElementType()))
    return emitOpError("(C1) cannot take row ")
           << getRow() << " of " << from << " as " << getType();
  return success();
}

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

LogicalResult PermuteOp::verify() {
  ViewType view = getView().getType();
  SmallVector<int64_t> named =
      llvm::filter_to_vector(getAxes(), [](int64_t axis) { return axis != -1; });
  llvm::sort(named);
  if (!llvm::equal(named, llvm::seq(view.getRank())))
    return emitOpError("(C1) must name each axis once");
  if (std::ssize(getAxes()) != getType().getRank() || getType() != view.permuted(getAxes()))
    return emitOpError("(C2) cannot turn ") << view << " into " << getType();
  return success();
}

LogicalResult ReshapeOp::verify() {
  ViewType from = getView().getType(), to = getType();
  auto [taken, made] = getCounts();
  uint64_t axis = getAxis();
  if (axis > static_cast<uint64_t>(from.getRank() - taken) ||
      from.getElementType() != to.getElementType() ||
      from.getShape().take_front(axis) != to.getShape().take_front(axis) ||
      from.getShape().drop_front(axis + taken) != to.getShape().drop_front(axis + made))
    return emitOpError("(C1) cannot turn ") << from << " into " << to;
  if (llvm::count_if(to.getShape().slice(axis, made), ShapedType::isDynamic) !=
      std::ssize(getSizes()))
    return emitOpError("(C2) needs a size for each dynamic axis that it makes");
  if (std::ssize(to.getStrides()) != (from.isStrided() ? to.getRank() : 0) ||
      !llvm::all_of(to.getStrides(), ShapedType::isDynamic))
    return emitOpError("(C3) cannot give the strides of ") << to;
  return success();
}

LogicalResult FreeOp::verify() {
  Block *block = (*this)->getBlock();
  if (!getView().getDefiningOp<ScratchOp>() || getView().getParentBlock() != block)
    return emitOpError("(C1) needs a scratch array of its own block");
  SmallVector<Operation *> users = viewUsers(getView());
  while (!users.empty()) {
    Operation *user = users.pop_back_val();
    if (isa<ChooseOp>(user))
      users.append(viewUsers(user->getResult(0)));
    else if (!isa<DimOp>(user) && (*this)->isBeforeInBlock(block->findAncestorOpInBlock(*user)))
      return emitOpError("(C2) frees an array that is used later");
  }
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

LogicalResult PushOp::verify() {
  if (isSliced(getView()))
    return emitOpError("(C4) cannot push from a slice");
  return verifyAccess(*this, getView(), getIndices(), getRing().getType().getTile(), false);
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

LogicalResult RelayOp::verify() {
  TileType from = getFrom().getType().getTile(), to = getRing().getType().getTile();
  bool fits = getFormat() ? codesPerByte(*getFormat()) == 1 && to.getElementBytes() == 2
                          : to == from && to.getRows() == 128;
  if (!fits || !from.getElementType().isInteger(8) || from.getShape() != to.getShape() ||
      getFrom() == getRing())
    return emitOpError("(C1) cannot relay ") << from << " as " << to;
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

static LogicalResult verifyHandOver(Operation *op) {
  SmallVector<SendOp> sends;
  SmallVector<ReceiveOp> receives;
  if (auto kernel = op->getParentOfType<KernelOp>()) {
    kernel.walk([&](SendOp send) { sends.push_back(send); });
    kernel.walk([&](ReceiveOp receive) { receives.push_back(receive); });
  }
  if (sends.size() != 1 || receives.size() != 1 || !sends[0]->getParentOfType<ProducerOp>() ||
      !receives[0]->getParentOfType<ConsumersOp>() ||
      sends[0].getOperandTypes() != receives[0].getResultTypes())
    return op->emitOpError(
        "(C1) needs one send in the producer, and one receive of its types in the consumers");
  return success();
}

LogicalResult SendOp::verify() { return verifyHandOver(*this); }
LogicalResult ReceiveOp::verify() { return verifyHandOver(*this); }

LogicalResult ConsumersOp::verify() {
  if (getCount() < 1 || getCount() > 3)
    return emitOpError("(C1) count must be from 1 to 3, got ") << getCount();
  return success();
}

LogicalResult RequireOp::verify() {
  size_t holes = getMessage().count("{}");
  if (holes != getValues().size())
    return emitOpError("(C1) message has ")
           << holes << " holes for " << getValues().size() << " values";
  return success();
}

LogicalResult DataOp::verify() {
  auto bytes = static_cast<uint64_t>(getType().getElementBytes());
  for (int64_t size : getType().getShape())
    bytes = llvm::SaturatingMultiply(bytes, static_cast<uint64_t>(size));
  if (!ShapedType::isStaticShape(getType().getShape()) || !getType().getStrides().empty() ||
      std::cmp_not_equal(getBytes().size(), bytes))
    return emitOpError("(C1) needs a static type without strides, and all of its bytes");
  return success();
}

LogicalResult ScratchOp::verify() {
  size_t dynamic = llvm::count_if(getType().getShape(), ShapedType::isDynamic);
  if (getSizes().size() != dynamic)
    return emitOpError("(C1) needs ") << dynamic << " sizes, got " << getSizes().size();
  if (!getType().getStrides().empty())
    return emitOpError("(C2) chooses its own strides, but its type has some");
  return success();
}

static bool comesFromSlice(Value view) {
  auto reshape = view.getDefiningOp<ReshapeOp>();
  return isSliced(reshape ? reshape.getView() : view);
}

static bool holdsSums(OpOperand &use) {
  auto sum = dyn_cast<AccumulateOp>(use.getOwner());
  return isa<CollectOp>(use.getOwner()) || (sum && sum.getSums() == use.get());
}

LogicalResult LaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto kernel = symbols.lookupNearestSymbolFrom<KernelOp>(*this, getKernelAttr());
  if (!kernel)
    return emitOpError("(C1) ") << getKernelAttr() << " is not an rtile.kernel";
  if (!llvm::equal(getArguments().getTypes(), kernel.getBody()->getArgumentTypes()))
    return emitOpError("(C2) arguments must have the types of ") << getKernelAttr();
  auto host =
      dyn_cast<FunctionOpInterface>((*this)->getParentWithTrait<OpTrait::IsIsolatedFromAbove>());
  for (auto [given, inside] : llvm::zip(getArguments(), kernel.getBody()->getArguments())) {
    if (llvm::any_of(inside.getUses(), holdsSums) && !given.getDefiningOp<ScratchOp>())
      return emitOpError("(C2) the kernel keeps sums in its argument ")
             << inside.getArgNumber() << ", which must be an rtile.scratch";
    if (!isa<ViewType>(inside.getType()) || !isWritten(inside))
      continue;
    auto argument = dyn_cast<BlockArgument>(rootView(given));
    bool input = rootView(given).getDefiningOp<ChooseOp>() ||
                 (argument && host && argument.getOwner()->getParentOp() == host &&
                  !host.getArgAttr(argument.getArgNumber(), kOutputAttr) &&
                  !host.getArgAttr(argument.getArgNumber(), kWrittenAttr));
    auto uses = llvm::filter_to_vector(
        getArguments(), [&](Value other) { return rootView(other) == rootView(given); });
    if (input || (uses.size() != 1 && !llvm::all_of(uses, comesFromSlice)))
      return emitOpError("(C3) the kernel stores to its argument ")
             << inside.getArgNumber() << ", which "
             << (input ? "is an input here" : "is passed twice");
  }
  return success();
}
