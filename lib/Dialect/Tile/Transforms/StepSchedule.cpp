#include "mlir/Dialect/SCF/IR/SCF.h"
#include "raddle/Dialect/Tile/Transforms/Passes.h"
#include "llvm/ADT/MapVector.h"

#include <deque>

using namespace mlir;

namespace raddle::tile {
#define GEN_PASS_DEF_STEPSCHEDULE
#include "raddle/Dialect/Tile/Transforms/Passes.h.inc"

namespace {

/// An op that another role can observe, and for ops on rings, which tile of the ring it concerns.
/// Sends are counted like the tiles of a null ring.
struct Event {
  Operation *op;
  Value ring = nullptr;
  int64_t number = 0;
  /// For a relay, the tile that it takes from its first ring.
  int64_t taken = 0;
};

/// Runs one role alone, lists its events, and checks how it treats its stages.
class Tracer {
public:
  Tracer(KernelOp kernel, ArrayRef<int64_t> arguments, int64_t items, int64_t spacing);
  LogicalResult run(Block &block);
  LogicalResult finish();

  std::vector<Event> events;
  /// What the producer has sent, and a consumer has yet to receive.
  std::deque<Attribute> sent;

private:
  LogicalResult runControl(Operation *op);
  LogicalResult runSchedule(Operation *op);
  void evaluate(Operation *op);
  void assign(ValueRange to, ValueRange from);

  int64_t items, spacing;
  DenseMap<Value, Attribute> scalars;
  DenseMap<Value, SmallVector<int64_t>> shapes;
  DenseMap<Value, int64_t> counts, pushed;
  llvm::MapVector<Value, int64_t> held;
  std::deque<StartDotOp> inFlight;
};

Tracer::Tracer(KernelOp kernel, ArrayRef<int64_t> arguments, int64_t items, int64_t spacing)
    : items(items), spacing(spacing) {
  auto next = [&] { return arguments.empty() ? 0 : arguments.consume_front(); };
  for (Value argument : kernel.getBody()->getArguments()) {
    Type type = argument.getType();
    if (auto view = dyn_cast<ViewType>(type)) {
      for (int64_t size : view.getShape())
        shapes[argument].push_back(ShapedType::isDynamic(size) ? next() : size);
    } else {
      scalars[argument] = type.isFloat()
                              ? Attribute(FloatAttr::get(type, static_cast<double>(next())))
                              : IntegerAttr::get(type, next());
    }
  }
  for (Operation &op : *kernel.getBody())
    if (op.getNumRegions() == 0)
      evaluate(&op);
}

/// Folds a scalar op. What does not fold stays unknown, which matters only if control needs it.
void Tracer::evaluate(Operation *op) {
  if (op->getNumResults() != 1 || !op->getResult(0).getType().isIntOrFloat())
    return;
  Value result = op->getResult(0);
  if (auto dim = dyn_cast<DimOp>(op); dim && shapes.contains(dim.getView())) {
    scalars[result] = IntegerAttr::get(result.getType(), shapes[dim.getView()][dim.getAxis()]);
  } else if (isa<ReadOp>(op)) {
    Type type = result.getType();
    auto index = dyn_cast_or_null<IntegerAttr>(scalars.lookup(op->getOperands().back()));
    scalars[result] = index && type.getIntOrFloatBitWidth() > 1 && type.isInteger()
                          ? IntegerAttr::get(type, index.getInt() * spacing)
                          : Builder(op->getContext()).getZeroAttr(type);
  } else if (auto prefix = dyn_cast<PrefixOp>(op); prefix && result.getType().isInteger()) {
    auto value = dyn_cast_or_null<IntegerAttr>(scalars.lookup(prefix.getValue()));
    int64_t &total = counts[result];
    scalars[result] = value ? IntegerAttr::get(result.getType(), total) : nullptr;
    if (value)
      total = prefix.getCombiner() == Combiner::Sum ? total + value.getInt()
                                                    : std::max(total, value.getInt());
  } else {
    auto operands =
        llvm::map_to_vector(op->getOperands(), [&](Value value) { return scalars.lookup(value); });
    // Folding may rewrite an op in place, so it gets a copy.
    OwningOpRef<Operation *> copy = op->clone();
    SmallVector<OpFoldResult> folded;
    Attribute value;
    if (succeeded(copy.get()->fold(operands, folded)) && !folded.empty())
      value = isa<Value>(folded[0]) ? scalars.lookup(cast<Value>(folded[0]))
                                    : cast<Attribute>(folded[0]);
    scalars[result] = value;
  }
}

void Tracer::assign(ValueRange to, ValueRange from) {
  auto values = llvm::map_to_vector(from, [&](Value value) { return scalars.lookup(value); });
  for (auto [target, value] : llvm::zip(to, values))
    scalars[target] = value;
}

LogicalResult Tracer::runControl(Operation *op) {
  int64_t count = items;
  if (!isa<ForWorkOp>(op)) {
    auto known = dyn_cast_or_null<IntegerAttr>(scalars.lookup(op->getOperand(0)));
    if (!known)
      return op->emitError("cannot step through this: its control is unknown");
    count = known.getValue().getSExtValue();
  }
  if (auto branch = dyn_cast<scf::IfOp>(op)) {
    Block *block = count != 0 ? branch.thenBlock() : branch.elseBlock();
    if (block && failed(run(*block)))
      return failure();
    if (block)
      assign(op->getResults(), block->getTerminator()->getOperands());
    return success();
  }
  Block &body = op->getRegion(0).front();
  auto stream = dyn_cast<StreamOp>(op);
  if (stream)
    assign(stream.getCarried(), stream.getInits());
  for (PrefixOp prefix : body.getOps<PrefixOp>())
    counts[prefix] = 0;
  for (int64_t i = 0; i < count; ++i) {
    scalars[body.getArgument(0)] = IntegerAttr::get(body.getArgument(0).getType(), i);
    if (failed(run(body)))
      return failure();
    if (stream)
      assign(stream.getCarried(), stream.getYielded());
  }
  if (stream)
    assign(stream.getResults(), stream.getCarried());
  else if (isa<ScanOp>(op) && count > 0)
    assign(op->getResults(), body.getTerminator()->getOperands());
  return success();
}

LogicalResult Tracer::runSchedule(Operation *op) {
  // Only the first half runs a lead, but the second holds the same stages meanwhile.
  if (auto lead = dyn_cast<LeadOp>(op))
    return run(*lead.getBody());
  for (Value operand : op->getOperands())
    if (isa<StageType>(operand.getType()) && !held.contains(wholeOf(operand)))
      return op->emitError("uses a stage that was already released");

  if (auto push = dyn_cast<PushOp>(op)) {
    events.push_back({op, push.getRing(), pushed[push.getRing()]++});
  } else if (auto stash = dyn_cast<StashOp>(op)) {
    events.push_back({op, stash.getRing(), pushed[stash.getRing()]++});
  } else if (auto relay = dyn_cast<RelayOp>(op)) {
    events.push_back({op, relay.getRing(), pushed[relay.getRing()]++, counts[relay.getFrom()]++});
  } else if (auto sum = dyn_cast<AccumulateOp>(op)) {
    events.push_back({op, sum.getSource(), counts[sum.getSource()]++});
  } else if (auto acquire = dyn_cast<AcquireOp>(op)) {
    events.push_back({op, acquire.getRing(), counts[acquire.getRing()]++});
    if (!held.try_emplace(acquire, events.back().number).second)
      return op->emitError("a stage is never released");
  } else if (auto release = dyn_cast<ReleaseOp>(op)) {
    Value stage = release.getStage();
    for (StartDotOp dot : inFlight)
      if (llvm::is_contained(llvm::map_range(dot->getOperands(), wholeOf), stage))
        return op->emitError("releases a stage that a dot in flight still reads");
    events.push_back({op, stage.getDefiningOp<AcquireOp>().getRing(), held[stage]});
    held.erase(stage);
  } else if (auto dot = dyn_cast<StartDotOp>(op)) {
    inFlight.push_back(dot);
  } else if (auto wait = dyn_cast<WaitOp>(op)) {
    while (llvm::is_contained(inFlight, wait.getPending().getDefiningOp<StartDotOp>()))
      inFlight.pop_front();
  } else if (isa<SendOp, ReceiveOp>(op)) {
    events.push_back({op, nullptr, counts[nullptr]++});
    for (Value value : op->getOperands())
      sent.push_back(scalars.lookup(value));
    for (Value value : op->getResults()) {
      if (sent.empty())
        return op->emitError("deadlock: this is never sent");
      scalars[value] = sent.front();
      sent.pop_front();
    }
  } else if (isa<TakeTurnOp, PassTurnOp>(op)) {
    events.push_back({op});
  } else {
    evaluate(op);
  }
  return success();
}

LogicalResult Tracer::run(Block &block) {
  for (Operation &op : block)
    if (failed(isa<ForWorkOp, StreamOp, ScanOp, scf::IfOp>(op) ? runControl(&op)
                                                               : runSchedule(&op)))
      return failure();
  return success();
}

LogicalResult Tracer::finish() {
  if (!held.empty())
    return emitError(held.front().first.getLoc(), "a stage is never released");
  return success();
}

/// What the roles share. Role 0 is the producer.
struct Machine {
  /// Does `event` for `role`, unless it must wait.
  bool step(const Event &event, int64_t role) {
    if (isa<PushOp, StashOp, RelayOp, SendOp>(event.op)) {
      int64_t previous =
          event.number -
          (event.ring ? cast<RingType>(event.ring.getType()).getStages() : kSendStages);
      if (previous >= 0 && releases[{event.ring, previous}] < consumers)
        return false;
      // The copiers work through their orders in turn. If the producer can wait for each, they
      // cannot deadlock when it goes on.
      if (auto relay = dyn_cast<RelayOp>(event.op)) {
        if (shares[{relay.getFrom(), event.taken}] != consumers)
          return false;
        releases[{relay.getFrom(), event.taken}] = consumers;
      }
      // Consumers that push each load a share of the tile.
      shares[{event.ring, event.number}] += role == 0 ? consumers : 1;
    } else if (isa<AccumulateOp>(event.op)) {
      if (shares[{event.ring, event.number}] != consumers)
        return false;
      releases[{event.ring, event.number}] = consumers;
    } else if (isa<AcquireOp>(event.op)) {
      return shares[{event.ring, event.number}] == consumers;
    } else if (isa<ReleaseOp, ReceiveOp>(event.op)) {
      if (shares[{event.ring, event.number}] != consumers)
        return false;
      ++releases[{event.ring, event.number}];
    } else {
      bool takes = isa<TakeTurnOp>(event.op);
      if (turn != role - 1 || taken == takes)
        return false;
      taken = takes;
      turn = takes ? turn : (turn + 1) % consumers;
    }
    return true;
  }

  int64_t consumers = 1;
  int64_t turn = 0;
  bool taken = false;
  DenseMap<std::pair<Value, int64_t>, int64_t> shares, releases;
};

LogicalResult play(KernelOp kernel, ArrayRef<Event> producer, ArrayRef<Event> consumer,
                   int64_t consumers) {
  Machine machine;
  machine.consumers = consumers;
  SmallVector<ArrayRef<Event>> roles(1 + consumers, consumer);
  roles[0] = producer;
  for (bool moved = true; moved;) {
    moved = false;
    for (auto [role, rest] : llvm::enumerate(roles))
      for (; !rest.empty() && machine.step(rest.front(), static_cast<int64_t>(role)); moved = true)
        rest = rest.drop_front();
  }
  if (llvm::any_of(roles, [](ArrayRef<Event> rest) { return !rest.empty(); })) {
    InFlightDiagnostic error = kernel.emitError("deadlock");
    for (auto [role, rest] : llvm::enumerate(roles))
      if (!rest.empty())
        error.attachNote(rest.front().op->getLoc())
            << (role == 0 ? "the producer" : "consumer " + std::to_string(role - 1))
            << " waits here";
    return error;
  }
  for (const Event &push : llvm::concat<const Event>(producer, consumer))
    if (isa<PushOp, StashOp, RelayOp, SendOp>(push.op) &&
        machine.releases[{push.ring, push.number}] != consumers)
      return push.op->emitError(push.ring ? "pushes a tile that is never acquired"
                                          : "sends what is never received");
  return success();
}

struct StepSchedule final : impl::StepScheduleBase<StepSchedule> {
  using Base::Base;

  LogicalResult step(KernelOp kernel) {
    auto producerRole = roleOf<ProducerOp>(kernel);
    if (!producerRole)
      return kernel.emitError("has no roles to step through");
    auto consumers = roleOf<ConsumersOp>(kernel);
    Tracer producer(kernel, *arguments, items, spacing),
        consumer(kernel, *arguments, items, spacing);
    if (failed(producer.run(*producerRole.getBody())))
      return failure();
    consumer.sent = producer.sent;
    if (failed(consumer.run(*consumers.getBody())) || failed(consumer.finish()))
      return failure();
    return play(kernel, producer.events, consumer.events,
                static_cast<int64_t>(consumers.getCount()));
  }

  void runOnOperation() override {
    if (failed(step(getOperation())))
      signalPassFailure();
    markAllAnalysesPreserved();
  }
};

} // namespace
} // namespace raddle::tile
