// The host's side of an attention op: its checks, its choice of a route, and its launches.
#include "Conversion/RaddleToTile/Attention/Arrays.h"
#include "Conversion/RaddleToTile/Attention/AttentionKernels.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"
#include "raddle/Routing/Scratch.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

constexpr int64_t kDynamic = ShapedType::kDynamic;

/// As `Host::rowsOf`, for q, k or v.
Stored headsOf(Host &host, Value original) {
  Stored array(host, original);
  return isRagged(original) ? array.permuted(host, {-1, 1, 0, 2}) : array;
}

class Launcher {
public:
  Launcher(AttentionOp op, Host &host);
  void launch();

private:
  void checkSizes();
  void checkArrays();
  void setScale();
  /// Room for `entries`, or none unless `planned`.
  WorkList makeList(StringRef name, Value planned, Value entries);
  PlanArguments planArguments();
  void launchPlan(PlanArguments arguments);
  void requireFit(const Scratch<Emitter> &scratch);
  void launchAttention(StringRef name, KernelKind kind, PlanAttr plan, Value items,
                       AttentionArguments arguments);
  /// Says in `arguments` how a tiled launch deals out its blocks of rows, and returns its items.
  Value dealBlocks(PlanAttr plan, AttentionArguments &arguments);
  void launchTiled(const WorkList &list = {});
  void launchShort();
  void launchComposed(AttentionArguments arguments);
  /// With ragged queries, its planning kernel also fills `tiled`.
  void launchSplit(const WorkList &tiled = {});

  AttentionOp op;
  Host &b;
  /// The host, as the arithmetic that the formulas of Work.h take.
  Emitter &m = b;
  AttentionProblem problem;
  AttentionArguments call;
  Value qOffsets;
  CallSizes<Value> sizes;
  BlockMap tiledMap, splitMap;
};

Launcher::Launcher(AttentionOp op, Host &host)
    : op(op), b(host), problem(problemOf(op)), qOffsets(b.viewOf(op.getQOffsets())) {
  call.q = headsOf(b, op.getQ());
  call.k = headsOf(b, op.getK());
  call.v = headsOf(b, op.getV());
  call.out = b.rowsOf(op.getOut());
  call.lse = b.logsOf(op.getLse());
  call.start = b.viewOf(op.getQStart());
  call.lengths = b.viewOf(op.getKvLengths());
  call.starts = b.viewOf(op.getKvStarts());
  call.kvOffsets = b.viewOf(op.getKvOffsets());
  call.pageTable = b.viewOf(op.getPageTable());
  sizes = {qOffsets ? b.sequencesOf(qOffsets, "(C19) q_offsets") : b.size(call.q.first(), kBatch),
           b.size(call.q.first(), kRow), b.size(call.k.first(), kRow)};
  if (call.pageTable)
    sizes.capacity = b.min(b.mul(sizes.capacity, b.size(call.pageTable, 1)), RADDLE_MAX_AXIS);
  call.capacity = b.narrow(sizes.capacity);
  call.sinks = b.viewOf(op.getSinks());
  call.maskTables = b.viewsOf(Formula::ofMask(op.getMask(), op.getContext()).tables);
  call.scoreTables = b.viewsOf(Formula::ofScore(op).tables);
  checkSizes();
  checkArrays();
  setScale();
}

void Launcher::checkArrays() {
  b.requireSize(call.sinks, 0, b.i64(problem.queryHeads),
                "(C22) sinks has {} entries, but q has {} heads");
  Values wanted = {sizes.sequences, b.i64(problem.queryHeads), sizes.queries, sizes.capacity};
  Values covered(4, b.i64(RADDLE_MAX_AXIS));
  auto cover = [&](const Twine &name, int64_t axis, Value size, Value broadcasts) {
    constexpr StringLiteral kNames[] = {"batch size", "head count", "number of queries",
                                        "number of keys"};
    bool onDevice =
        axis == kRow ? problem.ragged : axis == kChannel && (call.lengths || call.kvOffsets);
    if (onDevice)
      covered[axis] = b.select(broadcasts, covered[axis], b.clamp(size, 0, covered[axis]));
    else
      b.make<RequireOp>(
          b.bitOr(broadcasts, b.eq(size, wanted[axis])),
          ("(C21) " + name + " has a size of {} where the " + kNames[axis] + " is {}").str(),
          Values{size, wanted[axis]});
    if (onDevice) {
      call.coveredRows = b.narrow(covered[kRow]);
      call.coveredSlots = b.narrow(covered[kChannel]);
    }
  };
  for (auto [name, array] : op.getBroadcastArrays()) {
    int64_t rank = cast<ShapedType>(array.getType()).getRank();
    for (int64_t axis = 0; axis < rank; ++axis)
      cover(name, axis + 4 - rank, b.size(b.viewOf(array), axis),
            b.eq(b.dim(b.viewOf(array), axis), 1));
  }
  if (Values extent = b.viewsOf(op.getExtent()); !extent.empty()) {
    for (auto [axis, size] : {std::pair(kRow, extent[0]), std::pair(kChannel, extent[1])}) {
      // Such a size would broadcast, as a bias that was stored does.
      b.make<RequireOp>(b.bitOr(b.ne(size, 1), b.lt(wanted[axis], 2)),
                        "(C21b) a built mask is not stored, so it cannot broadcast", ValueRange());
      cover("the built mask", axis, size, b.constant(b.getI1Type(), 0));
    }
    call.start = call.start ? call.start : b.sub(extent[1], extent[0]);
  }
}

void Launcher::setScale() {
  Type real = sumTypeOf(call.q.element);
  Value scale = op.getScale()
                    ? b.viewOf(op.getScale())
                    : b.constant(real, 1 / std::sqrt(static_cast<double>(problem.headDim)));
  Value softcap = b.viewOf(op.getSoftcap());
  auto isModest = [&](Value x) { return b.le(b.make<math::AbsFOp>(x), 1e30); };
  b.make<RequireOp>(isModest(scale), "scale must be finite, and at most 1e30 in magnitude",
                    ValueRange());
  if (!softcap && !problem.changesScores)
    return call.scaling.split(b, scale);
  call.scaling.factor = b.named("factor", softcap ? b.div(scale, softcap) : scale);
  if (softcap)
    b.make<RequireOp>(
        b.bitAnd(b.gt(softcap, 0.0), b.bitAnd(isModest(softcap), isModest(call.scaling.factor))),
        "softcap must be positive, and both it and scale / softcap at most 1e30", ValueRange());
  call.scaling.softcap = problem.changesScores ? softcap : nullptr;
  call.scaling.split(b, problem.changesScores ? b.constant(real, 1) : softcap);
}

void Launcher::checkSizes() {
  Value batch = sizes.sequences;
  if (call.pageTable) {
    b.requireSize(call.v.first(), kBatch, b.size(call.k.first(), kBatch),
                  "(C6) v has {} pages, but k has {}");
  } else if (!call.kvOffsets) {
    b.requireSize(call.k.first(), kBatch, batch, "(C6) k has batch size {}, but q has {}");
    b.requireSize(call.v.first(), kBatch, batch, "(C6) v has batch size {}, but q has {}");
  }
  b.requireSize(call.v.first(), kRow, b.size(call.k.first(), kRow),
                "(C9) v has length {}, but k has {}");
  b.requireSize(call.start, 0, batch, "(C13) q_start has {} entries, but q has batch size {}");
  b.requireSize(call.lengths, 0, batch, "(C15) kv_lengths has {} entries, but q has batch size {}");
  b.requireSize(call.starts, 0, batch, "(C15) kv_starts has {} entries, but q has batch size {}");
  b.requireSize(call.pageTable, 0, batch, "(C16) page_table has {} rows, but q has batch size {}");
  b.requireSize(call.kvOffsets, 0, b.add(batch, 1),
                "(C19) kv_offsets has {} entries, but q's batch needs {}");
}

WorkList Launcher::makeList(StringRef name, Value planned, Value entries) {
  return {
      b.scratch((name + "_queue").str(), kDynamic, b.getI32Type(), {b.mul(planned, kQueueWords)}),
      b.scratch(name, {kDynamic, kEntryWords}, b.getI32Type(), {b.mul(planned, entries)})};
}

PlanArguments Launcher::planArguments() {
  PlanArguments arguments;
  static_cast<SequenceArguments &>(arguments) = call;
  arguments.qOffsets = qOffsets;
  arguments.sequences = b.narrow(sizes.sequences);
  arguments.queries = b.narrow(sizes.queries);
  return arguments;
}

void Launcher::launchPlan(PlanArguments arguments) {
  b.launch("plan_kernel", nullptr, b.i64(1), arguments.list(),
           [&](TileBuilder &builder) { buildPlan(builder, op, arguments); });
}

void Launcher::requireFit(const Scratch<Emitter> &scratch) {
  Values bytes = {b.i64(*problem.maxScratchBytes), scratch.bytes};
  b.make<RequireOp>(b.le(bytes[1], bytes[0]),
                    "max_scratch_bytes is {}, but the call needs at least {}", bytes);
}

void Launcher::launchAttention(StringRef name, KernelKind kind, PlanAttr plan, Value items,
                               AttentionArguments arguments) {
  if (plan.getAhead() != 0 && kind != KernelKind::Split) {
    auto aligned = [&](const Formula &formula, Value value) -> Value {
      LookupOp matrix = formula.matrixIn(value);
      return matrix ? suitsTma(b, b.viewOf(formula.tableOf(matrix))) : nullptr;
    };
    Formula mask = Formula::ofMask(op.getMask(), op.getContext()), score = Formula::ofScore(op);
    arguments.maskAligned = aligned(mask, mask.pairwise);
    arguments.scoreAligned = aligned(score, score.result);
  }
  b.launch(name, plan, items, arguments.list(),
           [&](TileBuilder &builder) { buildAttention({builder, kind, op, plan, arguments}); });
}

void Launcher::launchComposed(AttentionArguments arguments) {
  PlanAttr plan = op.getPlanAttr();
  ComposedWork<Value> work = fitComposedWork(m, problem, problem.given, sizes);
  if (problem.maxScratchBytes)
    requireFit(composedScratch(m, problem, problem.given, sizes, work));
  int64_t chunks = valueChunks(problem, plan.getWidth());
  Value fits = b.le(work.tiles, RADDLE_MAX_ITEMS / chunks);
  b.make<RequireOp>(fits, "the call has {} tiles of queries, which make over 2^30 blocks of work",
                    work.tiles);
  arguments.products.array =
      b.scratch("products", {kDynamic, kDynamic, kDynamic}, sumTypeOf(call.q.element),
                {work.blockTiles, work.rows, work.columns});
  b.loop(b.i64(0), b.select(fits, work.tiles, 0), b.max(work.blockTiles, 1), [&](Value first) {
    Value tiles = b.min(work.blockTiles, b.sub(work.tiles, first));
    arguments.products.firstTile = b.narrow(first);
    AttentionArguments scoring = arguments;
    scoring.out = scoring.lse = nullptr;
    launchAttention("products_kernel", KernelKind::Products, plan, tiles, scoring);
    launchAttention("composed_kernel", KernelKind::Composed, plan, b.mul(tiles, chunks), arguments);
  });
}

Value Launcher::dealBlocks(PlanAttr plan, AttentionArguments &arguments) {
  Value heads = b.mul(b.size(call.q.first(), kBatch), problem.queryHeads);
  Value blocks = arguments.work.queue
                     ? b.dim(arguments.work.entries, 0)
                     : b.named("blocks", b.ceilDiv(b.dim(call.q.first(), kRow), plan.getRows()));
  if (!arguments.work.queue) {
    arguments.even.blocks = blocks;
    arguments.even.group = problem.uneven() ? headGroup(b, problem, call.capacity, heads) : nullptr;
  }
  return b.mul(b.mul(heads, b.wide(blocks)), valueChunks(problem, plan.getWidth()));
}

void Launcher::launchTiled(const WorkList &list) {
  PlanAttr plan = op.getPlanAttr();
  AttentionArguments arguments = call;
  arguments.work = list;
  arguments.map = tiledMap;
  Value items = dealBlocks(plan, arguments);
  if (problem.given.composed)
    return launchComposed(arguments);
  if (problem.maxScratchBytes && !(problem.ragged && problem.given.split))
    requireFit(tiledScratch(m, problem, problem.given, sizes));
  auto usual = [&] {
    launchAttention("attention_kernel", KernelKind::Tiled, plan, items, arguments);
  };
  if (!problem.given.shortSequences)
    return usual();
  b.when(b.eq(takesShortPlan(m, problem, problem.given, sizes), 0), usual, [&] { launchShort(); });
}

void Launcher::launchShort() {
  PlanAttr plan = op.getShortPlanAttr().getPlan();
  AttentionArguments arguments = call;
  Value items = dealBlocks(plan, arguments);
  launchAttention("short_kernel", KernelKind::Tiled, plan, items, arguments);
}

void Launcher::launchSplit(const WorkList &tiled) {
  PlanAttr plan = op.getSplitAttr().getPlan();
  Value rows = b.mul(sizes.queries, problem.headsPerKVHead());
  b.make<RequireOp>(b.le(rows, RADDLE_MAX_AXIS),
                    "the split route takes at most 2^29 rows for a KV head, got {}", rows);
  SplitWork<Value> work = fitSplitWork(m, problem, problem.given, sizes);
  if (problem.maxScratchBytes)
    requireFit(splitScratch(m, problem, problem.given, sizes, work));
  AttentionArguments arguments = call;
  PartsArguments merge = {.partOut =
                              b.scratch("part_out", {problem.kvHeads, kDynamic, problem.valueDim},
                                        sumTypeOf(call.q.element), {work.partials}),
                          .partLse = b.scratch("part_lse", {problem.kvHeads, kDynamic},
                                               sumTypeOf(call.q.element), {work.partials}),
                          .out = call.out,
                          .lse = call.lse,
                          .parts = nullptr,
                          .sinks = call.sinks,
                          .work = {}};
  arguments.map = splitMap;
  arguments.partials.out = merge.partOut;
  arguments.partials.lse = b.permute(merge.partLse, {0, 1, -1});
  Value parts = b.named("parts", b.narrow(work.parts));
  if (!problem.alwaysPlans()) {
    arguments.even.blocks = b.named("blocks", b.narrow(b.ceilDiv(rows, plan.getRows())));
    arguments.even.partitions = merge.parts = parts;
  }
  if (problem.mayPlan()) {
    PlanArguments planning = planArguments();
    planning.parts = parts;
    planning.tiled = tiled;
    if (tiled.queue)
      planning.fewQueries = b.narrow(fewQueries(b, problem, problem.given, sizes));
    planning.split = arguments.work = makeList("split", work.planned, work.entries);
    planning.merges = merge.work = makeList("merges", work.planned, work.merges);
    b.when(b.ne(work.planned, 0), [&] { launchPlan(planning); });
  }
  launchAttention("split_kernel", KernelKind::Split, plan,
                  b.mul(work.entries, problem.kvHeads * valueChunks(problem, plan.getWidth())),
                  arguments);
  b.launch("merge_kernel", nullptr, b.mul(work.merges, mergeItemsPerQuery(problem)), merge.list(),
           [&](TileBuilder &builder) { buildPartsMerge(builder, problem, merge); });
}

void Launcher::launch() {
  const auto &[tiled, split, composed, brief] = problem.given;
  if (tiled && problem.maps(problem.given, /*split=*/false))
    tiledMap = buildBlockMap(b, op, /*split=*/false, call, sizes);
  if (split && problem.maps(problem.given, /*split=*/true))
    splitMap = buildBlockMap(b, op, /*split=*/true, call, sizes);
  if (!tiled)
    return launchSplit();
  if (!problem.ragged) {
    if (!split)
      return launchTiled();
    return b.when(
        b.le(sizes.queries, fewQueries(m, problem, problem.given, sizes)), [&] { launchSplit(); },
        [&] { launchTiled(); });
  }
  // Each route takes its own sequences. Without a long one, the tiled list takes no room.
  Value entries = countTiledEntries(b, problem, problem.given, sizes);
  WorkList list = makeList("tiled", b.min(entries, 1), entries);
  if (split) {
    launchSplit(list);
  } else {
    PlanArguments planning = planArguments();
    planning.tiled = list;
    launchPlan(planning);
  }
  launchTiled(list);
}

} // namespace

Value headGroup(TileBuilder &b, const AttentionProblem &problem, Value keys, Value heads) {
  Value fitting = b.max(b.div(kHeadGroupBytes / problem.keyBytes(), b.max(keys, 1)), 1);
  return b.named("group", b.narrow(b.min(b.mul(b.wide(fitting), problem.headsPerKVHead()), heads)));
}

void lower(AttentionOp op, Host &host) { Launcher(op, host).launch(); }

} // namespace raddle
