#include "Dialect/Tile/Transforms/Chains.h"
#include "Dialect/Tile/Transforms/LateSums.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"
#include "raddle/Dialect/Tile/Transforms/Passes.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace raddle::tile {
#define GEN_PASS_DEF_PIPELINEDOTS
#include "raddle/Dialect/Tile/Transforms/Passes.h.inc"

namespace {

/// A stream whose last dot can run one step late. What is not part of that dot is the head.
///
///     head(0)
///     for step in 1..n:  start first dot(step); start last dot(step - 1); rest of head(step)
///     last dot(n - 1)
///
/// Between steps, the accumulator's place holds the last dot's `init`, and a left factor that is
/// in registers is carried too.
class Rotation {
public:
  static std::optional<Rotation> match(StreamOp stream);
  /// Returns the new stream, which has the steps after the first.
  StreamOp apply();

private:
  bool addFeeder(Value value);
  bool needsLastDot(Operation &op);
  Value startLastDot(OpBuilder &builder, Value step, ValueRange state);
  SmallVector<Value> emitHead(OpBuilder &builder, Value step, ValueRange state, Value lateStep);

  StreamOp stream;
  StartDotOp first, last;
  WaitOp lastWait;
  unsigned accumulator = 0;
  /// The pushes, relays and acquires of the last dot's stages, and the scalars that they need.
  llvm::SetVector<Operation *> feeders;
};

/// Adds the ops that compute `value`; fails if they need more than the step's number.
bool Rotation::addFeeder(Value value) {
  if (value.getParentBlock() != stream.getBody() || value == stream.getStep())
    return true;
  Operation *op = value.getDefiningOp();
  if (!op || op->getNumRegions() != 0)
    return false;
  if (feeders.contains(op))
    return true;
  if (auto acquire = dyn_cast<AcquireOp>(op)) {
    auto relay = dyn_cast_or_null<RelayOp>(op->getPrevNode());
    auto push = dyn_cast_or_null<PushOp>((relay ? relay : op)->getPrevNode());
    if (!llvm::all_of(op->getUsers(), [&](Operation *user) { return user == last; })) {
      last.emitRemark("this dot is not overlapped, since another dot reads its stage too");
      return false;
    }
    if (!push || (relay && relay.getRing() != acquire.getRing()) ||
        push.getRing() != (relay ? relay.getFrom() : acquire.getRing()) ||
        !llvm::all_of(push->getOperands(), [&](Value operand) { return addFeeder(operand); }))
      return false;
    feeders.insert(push);
    if (relay)
      feeders.insert(relay);
  } else if (!llvm::all_of(op->getOperands(), [&](Value operand) { return addFeeder(operand); })) {
    return false;
  }
  feeders.insert(op);
  return true;
}

/// Whether `op` reads the last dot's result, or overwrites the registers that it reads.
bool Rotation::needsLastDot(Operation &op) {
  Value left = last.getA();
  if (auto revise = left.getDefiningOp<ReviseOp>();
      revise && &op == revise.getGuesses()[cast<OpResult>(left).getResultNumber()].getDefiningOp())
    return true;
  return &op == left.getDefiningOp() ||
         llvm::any_of(stream.getCarried()[accumulator].getUsers(),
                      [&](Operation *user) { return op.isAncestor(user); });
}

std::optional<Rotation> Rotation::match(StreamOp stream) {
  auto dots = llvm::to_vector(stream.getBody()->getOps<StartDotOp>());
  if (dots.size() < 2 || !dots.back().getInit() || isa<StartDotOp>(dots.back()->getPrevNode()))
    return std::nullopt;
  Rotation rotation;
  rotation.stream = stream;
  rotation.first = endOfChain(dots.front());
  rotation.last = dots.back();
  if (rotation.first == rotation.last)
    return std::nullopt;
  rotation.lastWait = cast<WaitOp>(*rotation.last->user_begin());
  if (!rotation.lastWait->hasOneUse() ||
      *rotation.lastWait->user_begin() != stream.getBody()->getTerminator())
    return std::nullopt;
  rotation.accumulator = rotation.lastWait->use_begin()->getOperandNumber();
  for (Value factor : {rotation.last.getA(), Value(rotation.last.getB())})
    if (isa<StageType>(factor.getType()) && !rotation.addFeeder(factor))
      return std::nullopt;
  for (Operation *user : stream.getCarried()[rotation.accumulator].getUsers())
    if (!rotation.first->isBeforeInBlock(stream.getBody()->findAncestorOpInBlock(*user)))
      return std::nullopt;
  return rotation;
}

Value Rotation::startLastDot(OpBuilder &builder, Value step, ValueRange state) {
  IRMapping mapping;
  mapping.map(stream.getStep(), step);
  for (Operation *op : feeders)
    builder.clone(*op, mapping);
  Value a =
      isa<TileType>(last.getA().getType()) ? state.back() : mapping.lookupOrDefault(last.getA());
  return StartDotOp::create(builder, last.getLoc(), last.getType(), a,
                            mapping.lookupOrDefault(Value(last.getB())), state[accumulator],
                            last.getTransposed(), last.getTransposedA());
}

void cloneBody(OpBuilder &builder, ReviseOp op, IRMapping &mapping) {
  for (Operation &inner : op.getBody()->without_terminator())
    builder.clone(inner, mapping);
  for (auto [result, yielded] :
       llvm::zip(op.getResults(), op.getBody()->getTerminator()->getOperands()))
    mapping.map(result, mapping.lookupOrDefault(yielded));
}

/// Emits the head of `step`, around the last dot of `lateStep` if given. Returns the next state.
SmallVector<Value> Rotation::emitHead(OpBuilder &builder, Value step, ValueRange state,
                                      Value lateStep) {
  IRMapping mapping;
  mapping.map(stream.getStep(), step);
  mapping.map(stream.getCarried(), state);
  Value pending, newest;
  bool hold = stream->getParentOfType<KernelOp>().getScheduleOrDefault().getHold();
  for (Operation &op : *stream.getBody()) {
    bool done = op.hasTrait<OpTrait::IsTerminator>();
    if (pending && (done || needsLastDot(op))) {
      mapping.map(
          stream.getCarried()[accumulator],
          WaitOp::create(builder, lastWait.getLoc(), pending, hold ? newest : nullptr).getTile());
      pending = nullptr;
    }
    bool late = &op == last || &op == lastWait ||
                (isa<PushOp, RelayOp, AcquireOp>(op) && feeders.contains(&op));
    // A first step has nothing to guess from.
    if (auto revise = dyn_cast<ReviseOp>(op); revise && !lateStep)
      cloneBody(builder, revise, mapping);
    else if (!done && !late)
      for (Value result : builder.clone(op, mapping)->getResults())
        newest = isa<TileType>(result.getType()) ? result : newest;
    if (&op == first && lateStep)
      pending = startLastDot(builder, lateStep, state);
  }
  SmallVector<Value> next = stream.getYielded();
  next[accumulator] = last.getInit();
  if (isa<TileType>(last.getA().getType()))
    next.push_back(last.getA());
  for (Value &value : next)
    value = mapping.lookupOrDefault(value);
  return next;
}

StreamOp Rotation::apply() {
  OpBuilder builder(stream);
  Location loc = stream.getLoc(), unnamed = stream.getSteps().getLoc();
  while (auto name = dyn_cast<NameLoc>(unnamed))
    unnamed = name.getChildLoc();
  Value zero = arith::ConstantIntOp::create(builder, unnamed, 0, 32);
  Value one = arith::ConstantIntOp::create(builder, unnamed, 1, 32);
  Value runs =
      arith::CmpIOp::create(builder, unnamed, arith::CmpIPredicate::sgt, stream.getSteps(), zero);
  auto guard = scf::IfOp::create(builder, loc, stream.getResultTypes(), runs, true);
  builder.setInsertionPointToStart(guard.elseBlock());
  scf::YieldOp::create(builder, loc, stream.getInits());

  builder.setInsertionPointToStart(guard.thenBlock());
  SmallVector<Value> state = emitHead(builder, zero, stream.getInits(), nullptr);
  Value lastStep = arith::SubIOp::create(builder, unnamed, stream.getSteps(), one);
  auto loop = StreamOp::create(builder, loc, ValueRange(state).getTypes(), lastStep, state);
  Block *body = builder.createBlock(&loop.getRegion());
  body->addArgument(zero.getType(), stream.getStep().getLoc());
  for (Value value : state)
    body->addArgument(value.getType(), value.getLoc());
  Value step = arith::AddIOp::create(builder, unnamed, loop.getStep(), one);
  YieldOp::create(builder, loc, emitHead(builder, step, loop.getCarried(), loop.getStep()));

  builder.setInsertionPointAfter(loop);
  SmallVector<Value> results(loop.getResults().take_front(stream.getNumResults()));
  results[accumulator] = WaitOp::create(
      builder, lastWait.getLoc(), startLastDot(builder, lastStep, loop.getResults()), Value());
  scf::YieldOp::create(builder, loc, results);
  stream.replaceAllUsesWith(guard);
  stream.erase();
  return loop;
}

LogicalResult splitDot(DotOp dot) {
  if (!isa<StageType>(dot.getB().getType()))
    return dot.emitError("on a GPU, the second operand of a dot must come straight from a load");
  if (dot.getTransposedA() && !isa<StageType>(dot.getA().getType()))
    return dot.emitError("on a GPU, a transposed operand of a dot must come straight from a load");
  OpBuilder builder(dot);
  auto wait = dyn_cast_or_null<WaitOp>(dot->getPrevNode());
  auto earlier = wait ? wait.getPending().getDefiningOp<StartDotOp>() : nullptr;
  if (earlier && earlier->getNextNode() == wait && earlier.getA() == dot.getA() &&
      dot.getInit() != wait.getTile())
    builder.setInsertionPoint(wait);
  Value pending = StartDotOp::create(
      builder, dot.getLoc(), PendingType::get(dot.getContext(), dot.getType()), dot.getA(),
      dot.getB(), dot.getInit(), dot.getTransposed(), dot.getTransposedA());
  builder.setInsertionPoint(dot);
  dot.replaceAllUsesWith(WaitOp::create(builder, dot.getLoc(), pending, Value()).getTile());
  dot.erase();
  return success();
}

/// Lets the dot before `unpack` run during it, and if it can until the next dot has started too.
void overlapWithDot(UnpackOp unpack) {
  auto wait = dyn_cast_or_null<WaitOp>(unpack->getPrevNode());
  auto next = dyn_cast_or_null<StartDotOp>(unpack->getNextNode());
  if (wait && next && !llvm::is_contained(wait->getUsers(), unpack))
    wait->moveAfter(llvm::is_contained(wait->getUsers(), next) ? unpack.getOperation() : next);
}

/// The result of a dot of bytes is added to its sums afterwards, so the step's other work has only
/// the dot itself to hide behind.
void postponeWait(StartDotOp dot) {
  Operation *wait = dot->getNextNode();
  if (!isa<WaitOp>(wait) || !heldTile(dot.getA().getType()).getElementType().isInteger(8))
    return;
  Operation *end = wait->getNextNode();
  while (end && (isScalarOp(end) || isa<MapOp, IotaOp, PushOp, AcquireOp>(end)) &&
         !llvm::is_contained(wait->getUsers(), end))
    end = end->getNextNode();
  if (end)
    wait->moveBefore(end);
}

/// Moves each wait of a block down to the first op that needs its result. Waits stay in order, and
/// few dots are in flight, since each holds registers and stages.
void deferWaits(Block *block) {
  int64_t most = block->getOps<StashOp>().empty() ? 2 : 3;
  auto waits = llvm::to_vector(block->getOps<WaitOp>());
  for (WaitOp wait : llvm::reverse(waits)) {
    int64_t younger = 0;
    auto stops = [&](Operation *op) {
      auto isUser = [&](Operation *user) { return op->isAncestor(user); };
      return (isa<StartDotOp>(op) && ++younger >= most) || isa<WaitOp, StreamOp>(op) ||
             op->hasTrait<OpTrait::IsTerminator>() ||
             (op->getNumRegions() != 0 && holds<StartDotOp>(op)) ||
             llvm::any_of(wait->getUsers(), isUser);
    };
    Operation *end = wait;
    while (end->getNextNode() && !stops(end->getNextNode()))
      end = end->getNextNode();
    // Rows that are read after the wait need not all take registers at once.
    while (isa<RowOp, IotaOp>(end) || isScalarOp(end))
      end = end->getPrevNode();
    if (end != wait)
      wait->moveAfter(end);
  }
}

/// Gives one turn to each run of dots that start with no wait between them.
void addTurns(Block *block) {
  Operation *lastStart = nullptr;
  OpBuilder builder(block->getParentOp());
  for (Operation &op : *block) {
    if (isa<StartDotOp>(op)) {
      builder.setInsertionPoint(&op);
      if (!lastStart)
        TakeTurnOp::create(builder, op.getLoc());
      lastStart = &op;
    } else if (lastStart &&
               ((isa<WaitOp>(op) && !continuationAt(&op)) || op.getNumRegions() != 0)) {
      builder.setInsertionPointAfter(std::exchange(lastStart, nullptr));
      PassTurnOp::create(builder, op.getLoc());
    }
  }
}

/// Gives one turn to the step before a rotated stream. A stash in it, or a ring's second stage,
/// could wait for consumers that are waiting for their turn.
void addTurnForFirstStep(StreamOp rest) {
  auto step = llvm::make_range(rest->getBlock()->begin(), rest->getIterator());
  DenseSet<Value> rings;
  auto waitsForOthers = [&](Operation *op) {
    auto acquire = dyn_cast<AcquireOp>(op);
    return WalkResult(failure(isa<StashOp, StreamOp>(op) ||
                              (acquire && !rings.insert(acquire.getRing()).second)));
  };
  if (llvm::any_of(step, [&](Operation &op) { return op.walk(waitsForOthers).wasInterrupted(); }))
    return;
  OpBuilder builder(&*llvm::find_if(step, llvm::IsaPred<StartDotOp>));
  TakeTurnOp::create(builder, rest.getLoc());
  builder.setInsertionPoint(rest);
  PassTurnOp::create(builder, rest.getLoc());
}

/// Gives one turn to the dots that follow a step's work on registers. One consumer then does that
/// work during the other's turn.
void addTurnForLastDots(StreamOp stream) {
  SmallVector<Operation *> dots;
  bool hasWaited = false;
  for (Operation &op : *stream.getBody()) {
    hasWaited |= isa<WaitOp>(op);
    if (hasWaited && isa<StartDotOp>(op))
      dots.push_back(&op);
  }
  if (dots.empty())
    return;
  OpBuilder builder(dots.front());
  TakeTurnOp::create(builder, stream.getLoc());
  builder.setInsertionPointAfter(dots.back());
  PassTurnOp::create(builder, stream.getLoc());
}

/// Where a step's two dots have a turn each, lets one turn run from the second to the next step's
/// first. It is then long enough to keep the consumers' softmaxes apart.
void joinTurnsAcrossSteps(StreamOp stream) {
  SmallVector<Operation *> turns;
  stream.walk([&](Operation *op) {
    if (isa<TakeTurnOp, PassTurnOp>(op))
      turns.push_back(op);
  });
  // A stash, or the next step's only stage, waits for consumers that would be waiting for a turn.
  auto hasOneStage = [](AcquireOp op) { return op.getRing().getType().getStages() == 1; };
  if (turns.size() != 4 || holds<StashOp>(stream) ||
      llvm::any_of(stream.getBody()->getOps<AcquireOp>(), hasOneStage) ||
      llvm::any_of(turns, [&](Operation *op) { return op->getParentOp() != stream; }))
    return;
  turns.front()->moveBefore(stream);
  turns.back()->moveAfter(stream);
}

struct PipelineDots final : impl::PipelineDotsBase<PipelineDots> {
  void runOnOperation() override {
    KernelOp kernel = getOperation();
    if (loadsItsOwnTiles(kernel))
      return;
    ScheduleAttr schedule = kernel.getScheduleOrDefault();
    SmallVector<AccumulateOp> sums;
    if (schedule.getDefer())
      kernel.walk([&](AccumulateOp sum) { sums.push_back(sum); });
    llvm::for_each(sums, delaySum);
    bool changed = false;

    WalkResult split = kernel.walk([&](DotOp dot) {
      changed = true;
      return WalkResult(splitDot(dot));
    });
    if (split.wasInterrupted())
      return signalPassFailure();
    // A walk may not move the op after the one that it is at.
    SmallVector<Operation *> ops;
    kernel.walk([&](Operation *op) { ops.push_back(op); });
    for (Operation *op : ops) {
      if (auto unpack = dyn_cast<UnpackOp>(op))
        overlapWithDot(unpack);
      else if (auto dot = dyn_cast<StartDotOp>(op))
        postponeWait(dot);
    }
    if (changed && schedule.getDefer())
      kernel.walk(deferWaits);
    else if (changed && schedule.getOverlap())
      kernel.walk([&](StreamOp stream) {
        std::optional<Rotation> rotation = Rotation::match(stream);
        StreamOp rest = rotation ? rotation->apply() : nullptr;
        if (rest && schedule.getStagger() && !schedule.getTurns())
          addTurnForFirstStep(rest);
      });
    if (!changed || !schedule.getTurns())
      return;
    if (schedule.getDefer())
      return kernel.walk(addTurnForLastDots);
    kernel.walk(addTurns);
    if (schedule.getOverlap())
      return;
    // Without a rotation, the streams are still those in `ops`.
    for (Operation *op : ops)
      if (auto stream = dyn_cast<StreamOp>(op))
        joinTurnsAcrossSteps(stream);
  }
};

} // namespace
} // namespace raddle::tile
