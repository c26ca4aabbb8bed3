// The host's side of an attention op: its checks, its choice of a route, and its launches.
#include "Conversion/RaddleToTile/Attention/Arrays.h"
#include "Conversion/RaddleToTile/Attention/AttentionKernels.h"
#include "Conversion/RaddleToTile/Attention/Batch.h"
#include "Conversion/RaddleToTile/Lists/Warming.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"
#include "raddle/Routing/Listed.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

constexpr int64_t kDynamic = ShapedType::kDynamic;

class Launcher {
public:
  Launcher(AttentionOp op, Host &host);
  void launch();

private:
  void checkSizes();
  void setScale();
  /// A queue in scratch, which is empty unless `wanted`.
  Value makeQueue(const Twine &name, Value wanted) {
    return b.scratch(name.str(), kDynamic, b.getI32Type(), {b.mul(wanted, kQueueWords)});
  }
  /// Room for `entries`, or none unless `planned`.
  WorkList makeList(StringRef name, Value planned, Value entries);
  PlanArguments planArguments();
  Values arraysOfKeysAndValues() const;
  void launchPlan(PlanArguments arguments);
  void launchAttention(StringRef name, KernelKind kind, PlanAttr plan, Value items,
                       AttentionArguments arguments);
  /// For the split route's kernels.
  void markIfBrief(KernelOp kernel);
  /// Says in `arguments` how a tiled launch deals out its blocks of rows, and returns its items.
  Value dealBlocks(PlanAttr plan, AttentionArguments &arguments);
  void launchTiled(const WorkList &list = {});
  /// Launches a plan that takes the place of the tiled route's own.
  void launchInstead(StringRef name, PlanAttr plan, const WorkList &list = {});
  /// Launches the tiled route's own plan and the tall one. The device gives one of them the work.
  void launchBoth(AttentionArguments arguments, Value items);
  void launchComposed(AttentionArguments arguments);
  Value asColumn(Value logs) { return logs ? b.permute(logs, {0, 1, -1}) : nullptr; }
  /// Gives `arguments` room for the partial results of `rows` rows of each KV head.
  PartsArguments makePartials(Value rows, AttentionArguments &arguments);
  /// Whether the merge of this many queries takes many heads at a time, or null if none does.
  Value mergesManyHeads(Value queries);
  void launchMerge(Value queries, PartsArguments merge);
  void launchListed();
  /// With ragged queries, its planning kernel also fills `tiled`, whose route runs before the
  /// merge.
  void launchSplit(const WorkList &tiled = {});

  AttentionOp op;
  Host &b;
  /// The host, as the arithmetic that the formulas of Work.h take.
  Emitter &m = b;
  AttentionProblem problem;
  Outline outline = outlineOf(op);
  AttentionArguments call;
  Value qOffsets;
  CallSizes<Value> sizes;
  BlockMap tiledMap, splitMap;
  /// The rows of the op's `work` that lists have taken, or null.
  Value takenRows;
};

Launcher::Launcher(AttentionOp op, Host &host) : op(op), b(host), problem(problemOf(op)) {
  call.q = headsOf(b, op.getQ());
  call.k = headsOf(b, op.getK());
  call.v = headsOf(b, op.getV());
  call.out = b.rowsOf(op.getOut());
  call.lse = b.logsOf(op.getLse());
  Batch batch(b, op, call.q.first(), call.k.first(), b.viewsOf(op.getExtent()));
  static_cast<SequenceArguments &>(call) = batch.arguments;
  qOffsets = batch.qOffsets;
  sizes = batch.sizes;
  call.pageTable = batch.pageTable;
  call.sinks = b.viewOf(op.getSinks());
  call.maskTables = batch.maskTables;
  call.scoreTables = b.viewsOf(Formula::ofScore(op).tables);
  checkSizes();
  setScale();
  call.dropout = Dropout(b, op.getDropout());
}

void Launcher::setScale() {
  Type real = sumTypeOf(call.q.element);
  Value softcap = b.viewOf(op.getSoftcap());
  Value scale = checkedScale(b, op.getScale(), real, problem.headDim);
  if (!softcap && !problem.changesScores)
    return call.scaling.split(b, scale);
  call.scaling.factor = checkedFactor(b, scale, softcap);
  call.scaling.softcap = problem.changesScores ? softcap : nullptr;
  call.scaling.split(b, problem.changesScores ? b.constant(real, 1) : softcap);
}

void Launcher::checkSizes() {
  if (call.pageTable)
    b.requireSize(call.v.first(), kBatch, b.size(call.k.first(), kBatch),
                  "(C6) v has {} pages, but k has {}");
  else if (!call.kvOffsets)
    b.requireSize(call.v.first(), kBatch, sizes.sequences,
                  "(C6) v has batch size {}, but q has {}");
  b.requireSize(call.v.first(), kRow, b.size(call.k.first(), kRow),
                "(C9) v has length {}, but k has {}");
  b.requireSize(call.sinks, 0, b.i64(problem.queryHeads),
                "(C22) sinks has {} entries, but q has {} heads");
}

WorkList Launcher::makeList(StringRef name, Value planned, Value entries) {
  if (problem.keepsWork) {
    Value work = b.viewOf(op.getWork()[0]), first = takenRows ? takenRows : b.i64(0);
    Value second = b.add(first, planned);
    takenRows = b.add(second, b.mul(planned, entries));
    b.make<RequireOp>(b.le(takenRows, b.size(work, 0)),
                      "(C29) work has {} rows, but the call needs at least {}",
                      Values{b.size(work, 0), takenRows});
    auto rows = [&](Value begin, Value end) {
      return b.slice(work, 0, b.narrow(begin), b.narrow(end));
    };
    return {b.make<ReshapeOp>(ViewType::get(b.getContext(), {kDynamic}, b.getI32Type()),
                              rows(first, second), 0, b.narrow(b.mul(planned, kEntryWords))),
            rows(second, takenRows)};
  }
  return {makeQueue(name + "_queue", planned),
          b.scratch(name, {kDynamic, kEntryWords}, b.getI32Type(), {b.mul(planned, entries)})};
}

PlanArguments Launcher::planArguments() {
  PlanArguments arguments;
  static_cast<SequenceArguments &>(arguments) = call;
  arguments.qOffsets = qOffsets;
  arguments.sequences = b.narrow(sizes.sequences);
  arguments.queries = b.narrow(sizes.queries);
  if (const Cases &cases = problem.given; problem.ragged && cases.tall)
    arguments.tiledRows = b.select(b.eq(takesTallPlan(m, problem, cases, sizes), 0),
                                   b.i32(cases.tiled->rows), cases.tall->tiling.rows);
  return arguments;
}

Values Launcher::arraysOfKeysAndValues() const {
  Values arrays;
  for (const Part &part : call.k.parts)
    arrays.push_back(part.array);
  for (const Part &part : problem.sharesKeys ? ArrayRef<Part>() : call.v.parts)
    arrays.push_back(part.array);
  return arrays;
}

void Launcher::launchPlan(PlanArguments arguments) {
  // Each list has a work item.
  Value items = b.i64(arguments.split.queue && arguments.tiled.queue ? 2 : 1);
  if (arguments.split.queue && warmsFirstKeys(problem)) {
    arguments.warmed = {arraysOfKeysAndValues(), call.pageTable};
    items =
        b.add(items, countFirstKeys(b, problem, arguments.warmed, sizes.sequences, sizes.capacity));
  }
  if (problem.keepsWork)
    items = b.select(b.eq(b.viewOf(op.getWork()[1]), 0), items, 0);
  b.launchFor(outline, "plan_kernel", nullptr, items, arguments.list(),
              [&](TileBuilder &builder) { buildPlan(builder, op, arguments); });
}

void Launcher::launchAttention(StringRef name, KernelKind kind, PlanAttr plan, Value items,
                               AttentionArguments arguments) {
  if (plan.getAhead() != 0 && !foldsHeads(kind)) {
    auto aligned = [&](const Formula &formula, Value value) -> Value {
      LookupOp matrix = formula.matrixIn(value);
      return matrix ? suitsTma(b, b.viewOf(formula.tableOf(matrix))) : nullptr;
    };
    Formula mask = Formula::ofMask(op), score = Formula::ofScore(op);
    arguments.maskAligned = aligned(mask, mask.pairwise);
    arguments.scoreAligned = aligned(score, score.result);
  }
  KernelOp kernel =
      b.launchFor(outline, name, plan, items, arguments.list(), [&](TileBuilder &builder) {
        buildAttention({builder, kind, op, plan, arguments});
      });
  const Cases &cases = problem.given;
  if (problem.ragged && !problem.list && cases.tiled && cases.split && cases.split->share != 0)
    kernel->setAttr(kind == KernelKind::Split ? kLeadsAttr : kFollowsAttr, b.getUnitAttr());
  if (kind == KernelKind::Split)
    markIfBrief(kernel);
}

void Launcher::markIfBrief(KernelOp kernel) {
  if (problem.cached && !problem.alwaysPlans() && !problem.keepsWork && !problem.list)
    kernel->setAttr(kBriefAttr, b.getUnitAttr());
}

void Launcher::launchComposed(AttentionArguments arguments) {
  PlanAttr plan = op.getPlanAttr();
  ComposedWork<Value> work = fitComposedWork(m, problem, problem.given, sizes);
  if (problem.maxScratchBytes)
    requireFit(b, composedScratch(m, problem, problem.given, sizes, work),
               *problem.maxScratchBytes);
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
    requireFit(b, tiledScratch(m, problem, problem.given, sizes), *problem.maxScratchBytes);
  auto usual = [&] {
    launchAttention("attention_kernel", KernelKind::Tiled, plan, items, arguments);
  };
  const Cases &cases = problem.given;
  auto unlessShort = [&] {
    if (!cases.tall)
      return usual();
    if (problem.choosesOnDevice(cases))
      return launchBoth(arguments, items);
    b.when(b.eq(takesTallPlan(m, problem, cases, sizes), 0), usual,
           [&] { launchInstead("tall_kernel", op.getTallAttr().getPlan(), list); });
  };
  if (!cases.shortSequences)
    return unlessShort();
  b.when(b.eq(takesShortPlan(m, problem, cases, sizes), 0), unlessShort,
         [&] { launchInstead("short_kernel", op.getShortPlanAttr().getPlan()); });
}

void Launcher::launchInstead(StringRef name, PlanAttr plan, const WorkList &list) {
  AttentionArguments arguments = call;
  arguments.work = list;
  Value items = dealBlocks(plan, arguments);
  launchAttention(name, KernelKind::Tiled, plan, items, arguments);
}

void Launcher::launchBoth(AttentionArguments arguments, Value items) {
  PlanAttr plan = op.getTallAttr().getPlan();
  AttentionArguments tall = call;
  tall.bandAlone = true;
  Value tallItems = b.mul(takesTallPlan(m, problem, problem.given, sizes), dealBlocks(plan, tall));
  Value queued = takesQueues(m, problem, problem.given, sizes);
  arguments.work.queue = makeQueue("queue", queued);
  tall.work.queue = makeQueue("tall_queue", queued);
  launchChoice(b, outline, tiledMap.entries,
               {b.narrow(items), b.narrow(tallItems), arguments.work.queue, tall.work.queue});
  launchAttention("attention_kernel", KernelKind::Tiled, op.getPlanAttr(), items, arguments);
  launchAttention("tall_kernel", KernelKind::Tiled, plan, tallItems, tall);
}

PartsArguments Launcher::makePartials(Value rows, AttentionArguments &arguments) {
  Type real = sumTypeOf(call.q.element);
  PartsArguments merge = {
      .partOut = b.scratch("part_out", {problem.kvHeads, kDynamic, problem.valueDim}, real, {rows}),
      .partLse = b.scratch("part_lse", {problem.kvHeads, kDynamic}, real, {rows}),
      .out = call.out,
      .lse = call.lse,
      .parts = nullptr,
      .sinks = call.sinks,
      .work = {},
      .partRest = problem.changesScores || problem.allQueries
                      ? b.scratch("part_rest", {problem.kvHeads, kDynamic}, real, {rows})
                      : nullptr};
  arguments.partials = {merge.partOut, asColumn(merge.partLse), asColumn(merge.partRest)};
  return merge;
}

Value Launcher::mergesManyHeads(Value queries) {
  // Only a latent cache, or about as many heads on one, is worth a second kernel. The first takes
  // this many items in one wave.
  constexpr int64_t kLeastChannels = 4096, kWave = 2048;
  // Only under `invariant(all)` do the two add in the same order.
  if ((problem.invariant && !problem.allQueries) ||
      problem.headsPerKVHead() * problem.valueDim < kLeastChannels)
    return nullptr;
  return b.gt(b.mul(queries, mergeItemsPerQuery(problem, MergeKind::OneHead)), kWave);
}

void Launcher::launchMerge(Value queries, PartsArguments merge) {
  auto launch = [&](StringRef name, MergeKind kind, PartsArguments arguments) {
    markIfBrief(b.launchFor(
        outline, name, nullptr, b.mul(queries, mergeItemsPerQuery(problem, kind)), arguments.list(),
        [&](TileBuilder &builder) { buildPartsMerge(builder, problem, kind, arguments); }));
  };
  auto oneHead = [&] { launch("merge_kernel", MergeKind::OneHead, merge); };
  auto manyHeads = [&] {
    PartsArguments turned = merge;
    turned.partLse = asColumn(merge.partLse);
    turned.partRest = asColumn(merge.partRest);
    for (Value *view : {&turned.out, &turned.lse})
      *view = *view ? b.permute(*view, {kBatch, kRow, kHead, kChannel}) : nullptr;
    launch("merge_heads_kernel", MergeKind::ManyHeads, turned);
  };
  if (Value many = mergesManyHeads(queries))
    b.when(many, manyHeads, oneHead);
  else
    oneHead();
}

void Launcher::launchListed() {
  Listing listing(problem, problem.given);
  Value indices = b.rowsOf(Sequences(op).walked.getIndices());
  ListedWork<Value> work =
      countListedWork(m, problem, problem.given, sizes, b.size(indices, kChannel));
  if (problem.maxScratchBytes)
    requireFit(b, listedScratch(m, problem, listing, sizes, work), *problem.maxScratchBytes);
  auto room = [&](StringRef name, bool kept) {
    return kept ? b.scratch(name, {kDynamic, kDynamic}, b.getI32Type(), {work.lists, work.length})
                : nullptr;
  };
  AttentionArguments arguments = call;
  arguments.lists = {b.scratch("headers", {kDynamic, kListFields}, b.getI32Type(), {work.lists}),
                     room("numbers", listing.keepsNumbers), room("places", listing.keepsPlaces)};
  if (problem.queryStorage == Storage::Plain && listing.fold % listing.tiling.rows == 0)
    arguments.queryHeads = b.permute(call.q.first(), {kBatch, kRow, kHead, kChannel});

  SortingArguments sorting;
  static_cast<SequenceArguments &>(sorting) = call;
  sorting.qOffsets = qOffsets;
  sorting.indices = indices;
  sorting.lists = arguments.lists;
  if (listing.keepsPlaces) {
    Value pages = b.size(call.k.first(), kBatch), slots = b.mul(pages, *problem.pageSize);
    b.make<RequireOp>(b.le(slots, INT32_MAX),
                      "the pool has {} slots, but single keys can be listed in at most 2^31 - 1",
                      slots);
    sorting.pageTable = call.pageTable;
    sorting.pages = b.narrow(pages);
  }
  Value items = work.lists;
  if (warmsKeys(op, problem, listing)) {
    sorting.warmed = arraysOfKeysAndValues();
    sorting.count = b.narrow(work.lists);
    sorting.pageTable = call.pageTable;
    items = b.add(items, countWarming(b, problem, work.lists, b.size(indices, kChannel)));
  }
  b.launch("sort_lists_kernel", b.claiming(), items, sorting.list(),
           [&](TileBuilder &builder) { buildSorting(builder, op, listing, sorting); });

  if (!problem.given.split)
    return launchAttention("listed_kernel", KernelKind::Listed, op.getPlanAttr(), work.items,
                           arguments);
  PartsArguments merge = makePartials(work.partials, arguments);
  arguments.even.partitions = merge.parts = b.named("parts", b.narrow(work.parts));
  launchAttention("listed_kernel", KernelKind::Listed, op.getSplitAttr().getPlan(), work.items,
                  arguments);
  launchMerge(b.select(b.lt(work.parts, 2), 0, countTokens(m, problem.ragged, sizes)), merge);
}

void Launcher::launchSplit(const WorkList &tiled) {
  PlanAttr plan = op.getSplitAttr().getPlan();
  Value rows = b.mul(sizes.queries, problem.headsPerKVHead());
  b.make<RequireOp>(b.le(rows, RADDLE_MAX_AXIS),
                    "the split route takes at most 2^29 rows for a KV head, got {}", rows);
  SplitWork<Value> work = fitSplitWork(m, problem, problem.given, sizes);
  if (problem.maxScratchBytes)
    requireFit(b, splitScratch(m, problem, problem.given, sizes, work), *problem.maxScratchBytes);
  AttentionArguments arguments = call;
  PartsArguments merge = makePartials(work.partials, arguments);
  arguments.map = splitMap;
  Value parts = b.named("parts", b.narrow(work.parts));
  if (!problem.alwaysPlans()) {
    arguments.even.blocks = b.named("blocks", b.narrow(b.ceilDiv(rows, plan.getRows())));
    arguments.even.partitions = merge.parts = parts;
  }
  if (problem.mayPlan()) {
    PlanArguments planning = planArguments();
    planning.parts = parts;
    planning.mergeItems = b.i32(mergeItemsPerQuery(problem, MergeKind::OneHead));
    if (Value many = mergesManyHeads(work.merges))
      planning.mergeItems =
          b.select(many, mergeItemsPerQuery(problem, MergeKind::ManyHeads), planning.mergeItems);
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
  if (tiled.queue)
    launchTiled(tiled);
  launchMerge(work.merges, merge);
}

void Launcher::launch() {
  if (problem.list)
    return launchListed();
  const auto &[tiled, split, composed, brief, tall] = problem.given;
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
  if (split)
    return launchSplit(list);
  PlanArguments planning = planArguments();
  planning.tiled = list;
  launchPlan(planning);
  launchTiled(list);
}

} // namespace

Value headGroup(TileBuilder &b, const AttentionProblem &problem, Value keys, Value heads) {
  Value fitting = b.max(b.div(kHeadGroupBytes / problem.keyBytes(), b.max(keys, 1)), 1);
  return b.named("group", b.narrow(b.min(b.mul(b.wide(fitting), problem.headsPerKVHead()), heads)));
}

void lower(AttentionOp op, Host &host) { Launcher(op, host).launch(); }

} // namespace raddle
