#include "Conversion/RaddleToTile/Gradient/Sweeps.h"

#include "Conversion/RaddleToTile/Gradient/Maps.h"
#include "Conversion/RaddleToTile/Gradient/Pairs.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::gradient {
namespace {

using Elements = TileBuilder::Elements;

/// A fused sweep's share of q's gradient must have as many rows as its other tiles. So unless a
/// step has that many queries, the share is transposed, and its channels are padded.
bool turnsShares(SweepAttr sweep) { return sweep.getMet() != sweep.getOwn(); }

TileType shareTypeOf(TileBuilder &b, AttentionGradOp op) {
  SweepAttr sweep = op.getPlanAttr().getByKeys();
  return b.tileType(sweep.getOwn(),
                    turnsShares(sweep) ? sweep.getMet()
                                       : paddedChannels(sizesOf(op.getQ())[kChannel]),
                    b.getF32Type());
}

Value scaled(TileBuilder &b, Value tile, Value factor) {
  return factor ? b.map(tile, [&](Elements x) { return b.mul(x[0], factor); }) : tile;
}

struct SweepArguments : Arguments {
  ArgumentList list() {
    ArgumentList all = Arguments::list();
    all.append({{"gradient", &gradient},
                {"d_v", &dV},
                {"blocks", &listed.blocks},
                {"queue", &listed.queue},
                {"each", &each},
                {"group", &group},
                {"last_group", &lastGroup}});
    all.append(map.list());
    all.append(shared.list());
    return all;
  }

  /// That of q or of k, and that of v. Either may be null.
  Value gradient, dV;
  BlockList listed;
  /// The blocks of each sequence, or of all ragged ones; the heads of a group; and the number of
  /// the last group, which has all heads that are left.
  Value each, group, lastGroup;
  SweepMap map;
  SharedSums shared;
};

int64_t headsOf(AttentionGradOp op, const Cut &cut) {
  return cut.byKeys() ? kvHeadsOf(op) : queryHeadsOf(op);
}

int64_t channelsOf(Value view) { return cast<ViewType>(view.getType()).getShape().back(); }

/// The items that share a block, each with some channels of the gradients.
int64_t chunksOf(const SweepArguments &in, SweepAttr sweep) {
  int64_t chunks = 1;
  for (Value view : {in.gradient, in.dV})
    if (view)
      chunks =
          std::max(chunks, llvm::divideCeilSigned(
                               channelsOf(view), tileChannels(channelsOf(view), sweep.getWidth())));
  return chunks;
}

struct Item {
  Value number, head, chunk;
  Block block;
};

/// Early keys and late queries meet the most under a causal mask, so they go first. A block of keys
/// then also comes after those whose turns at a shared sum are before its own.
Item locate(TileBuilder &b, AttentionGradOp op, const Cut &cut, const SweepArguments &in,
            int64_t chunks, Value number) {
  Value chunk = b.takeCoordinate(number, chunks);
  int64_t heads = std::max<int64_t>(headsOf(op, cut), 1);
  Value allHeads = b.mul(b.div(b.dim(in.listed.blocks, 0), in.each), heads);
  Value group = b.min(b.div(number, b.mul(in.group, in.each)), in.lastGroup),
        flat = b.mul(group, in.group), inGroup = b.sub(number, b.mul(flat, in.each));
  Value members = b.select(b.eq(group, in.lastGroup), b.sub(allHeads, flat), in.group);
  flat = b.add(flat, b.takeCoordinate(inGroup, members));
  Value head = b.named("head", b.takeCoordinate(flat, heads));
  Value own = b.named("block", b.add(b.mul(flat, in.each),
                                     cut.byKeys() ? inGroup : b.sub(b.sub(in.each, 1), inGroup)));
  return {own, head, chunk, Block::read(b, in.listed.blocks, own)};
}

/// One of a step's two products, of the item's rows with those that it meets: that of q and k, or
/// that of `d_out` and v.
class Product {
public:
  /// Loads the item's rows, if one tile has all their channels. That tile has at least `columns`.
  Product(const Kernel &kernel, Strip rows, int64_t columns = 0)
      : b(kernel.b), kernel(kernel), own(std::move(rows)),
        depth(tileChannels(own.channels(), kernel.sweep.getDepth())),
        width(tileChannels(own.channels(), kernel.sweep.getWidth())) {
    if (depth >= own.channels())
      ownTile = b.named("own", own.load(b, b.i32(0), std::max(depth, columns)));
  }

  /// Starts a step, and gives its product.
  Value with(Strip rows, Value start = nullptr) {
    met = std::move(rows);
    if (!ownTile)
      return multiplyInParts(kernel, own, met, start);
    metTile = b.named("met", met.load(b, b.i32(0), depth));
    return b.dotTransposed(b.columns(ownTile, 0, depth), metTile, start);
  }

  /// Adds the step's rows to `sums`, each times its column of `factors`.
  Value addTo(Value sums, Value factors, Value chunk, bool isOnlyChunk) const {
    bool isLoaded = metTile && isOnlyChunk && width == depth;
    return b.dot(factors, isLoaded ? metTile : met.load(b, b.mul(chunk, width), width), sums);
  }

  TileBuilder &b;
  const Kernel &kernel;
  Strip own, met = {};
  int64_t depth, width;
  Value ownTile, metTile;
};

class SweepKernel {
public:
  SweepKernel(TileBuilder &builder, AttentionGradOp op, const SweepArguments &in, const Cut &cut,
              SweepAttr sweep, Value number);
  void run();

private:
  /// The item's own rows of an array, which is the first by keys and else the second.
  Strip ownRowsOf(Value ofKeys, Value ofQueries) const {
    return cut.byKeys() ? Strip::ofKeys(kernel, ofKeys, item.head, item.block.own)
                        : Strip::ofQueries(kernel, ofQueries, item.head, item.block.own);
  }
  Value entryOf(Value visit) const;
  /// Which of a KV head's query heads a step by keys meets, and which of its visits it is.
  std::pair<Value, Value> headAndVisitOf(Value step) const;
  Values stepByKeys(Value step, Values sums);
  Values stepByQueries(Value step, const Pairs &first, Value sums);
  Value shareOf(Value dScores) const;
  void addShare(Value share, Value head, Value met) const;

  TileBuilder &b;
  const SweepArguments &in;
  const Cut &cut;
  bool isOnlyChunk;
  Item item;
  Kernel kernel;
  Value mapRow;
  Product scores;
  /// It is needed only for the gradients of scores.
  std::optional<Product> values;
};

SweepKernel::SweepKernel(TileBuilder &builder, AttentionGradOp op, const SweepArguments &in,
                         const Cut &cut, SweepAttr sweep, Value number)
    : b(builder), in(in), cut(cut), isOnlyChunk(chunksOf(in, sweep) == 1),
      item(locate(b, op, cut, in, chunksOf(in, sweep), number)),
      kernel(b, op, in, cut.side, sweep, item.block.rows),
      mapRow(in.map.entries ? mapRowOf(b, op, cut, item.number, item.head) : nullptr),
      scores(kernel, ownRowsOf(in.k, in.q), in.shared.sums && turnsShares(sweep) ? cut.own : 0) {
  if (in.gradient)
    values.emplace(kernel, ownRowsOf(in.v, in.dOut));
}

/// By keys, the last queries come first. All blocks of keys then meet them at the same pace, so
/// none waits long for its turn. Without turns, each starts at its own place and wraps around, so
/// that they do not all add to one sum at once.
Value SweepKernel::entryOf(Value visit) const {
  if (mapRow)
    return b.make<ReadOp>(in.map.entries, Values{mapRow, b.add(visit, kMapEntries)});
  const Block &block = item.block;
  if (cut.byKeys() && in.shared.sums && !in.shared.counts) {
    Value first = b.clamp(b.sub(b.div(block.own, cut.met), block.firstMet), 0,
                          b.max(b.sub(block.mets, 1), 0));
    Value place = b.add(first, visit);
    return b.add(block.firstMet,
                 b.select(b.lt(place, block.mets), place, b.sub(place, block.mets)));
  }
  return b.add(block.firstMet, cut.byKeys() ? b.sub(b.sub(block.mets, 1), visit) : visit);
}

Value SweepKernel::shareOf(Value dScores) const {
  Value keys = scores.ownTile;
  bool turned = turnsShares(kernel.sweep);
  return b.named("share", b.make<DotOp>(shareTypeOf(b, kernel.op), turned ? keys : dScores,
                                        turned ? dScores : keys, Value(), /*transposed=*/false,
                                        /*transposed_a=*/true));
}

void SweepKernel::addShare(Value share, Value head, Value met) const {
  const Sequence &sequence = kernel.sequence;
  Value turn;
  if (in.map.turns) {
    turn = b.make<ReadOp>(in.map.turns, Values{mapRow, met});
  } else if (in.shared.counts) {
    Value own = b.div(b.sub(item.block.own, firstCutOf(b, in, sequence)), cut.own);
    turn = b.sub(own, keysMetBy(b, in, sequence, cut, b.mul(met, cut.met)).first);
  }
  Value block = b.add(firstQueryBlockOf(b, in, sequence.rows, cut.met), met);
  b.make<AccumulateOp>(share, in.shared.sums, sumIndexOf(b, kernel.op, block, head), turn,
                       in.shared.counts);
}

/// The heads take turns, so that blocks of keys meet the same queries at the same time. Under a
/// narrow window they never do, and the L2 keeps a block's queries for its neighbour only if the
/// heads come one after the other, or have few channels between them.
std::pair<Value, Value> SweepKernel::headAndVisitOf(Value step) const {
  constexpr int64_t kLeastWindows = 4, kMostKeptChannels = 256;
  int64_t fold = foldOf(kernel.op);
  auto [left, right] = kernel.sequence.mask.band;
  if (fold == 1 || fold * scores.own.channels() <= kMostKeptChannels || mapRow || !left || !right)
    return {b.rem(step, fold), b.div(step, fold)};
  int64_t window = std::clamp<int64_t>(*left, 0, RADDLE_MAX_AXIS / kLeastWindows) +
                   std::clamp<int64_t>(*right, 0, RADDLE_MAX_AXIS / kLeastWindows);
  Value narrow = b.gt(kernel.sequence.rows.count, window * kLeastWindows);
  Value inner = b.takeCoordinate(step, b.select(narrow, b.max(item.block.mets, 1), fold));
  return {b.select(narrow, step, inner), b.select(narrow, inner, step)};
}

Values SweepKernel::stepByKeys(Value step, Values sums) {
  auto [ownHead, visit] = headAndVisitOf(step);
  Value head = b.named("query_head", b.add(b.mul(item.head, foldOf(kernel.op)), ownHead));
  Value entry = entryOf(visit), met = mapRow ? b.div(entry, kMapStep) : entry,
        query = b.named("query", b.mul(met, cut.met));
  Pairs pairs(kernel, head, query, item.block.own, mapRow ? entry : nullptr);
  bool shifts = startsWithShift(kernel.op);
  if (shifts)
    pairs.loadTerms();
  Value start = shifts ? pairs.startAt(kStart) : nullptr;
  Value products =
      b.named("scores", scores.with(Strip::ofQueries(kernel, in.q, head, query), start));
  if (!shifts)
    pairs.loadTerms();
  Strip dOut = Strip::ofQueries(kernel, in.dOut, head, query);
  Value dWeights;
  if (values)
    dWeights =
        b.named("d_weights",
                values->with(dOut, startsWithDelta(kernel.op) ? pairs.startAt(kDelta) : nullptr));
  Weights weights = pairs.weigh(products, static_cast<bool>(in.dV), static_cast<bool>(values));
  Value dScores = values ? pairs.differentiate(weights, dWeights) : nullptr;
  if (in.dV) {
    int64_t width = heldTile(sums.back().getType()).getColumns();
    sums.back() =
        values ? values->addTo(sums.back(), weights.kept, item.chunk, isOnlyChunk)
               : b.dot(weights.kept, dOut.load(b, b.mul(item.chunk, width), width), sums.back());
  }
  if (!values)
    return sums;
  dScores = b.convert(dScores, kernel.element, /*loose=*/true);
  // Without turns, the share's dot comes first, so that it is stashed while the keys' dot runs.
  // With them, that happens during the other consumer's turn, and the stage of q is freed sooner.
  Value share = in.shared.sums && !kernel.sweep.getTurns() ? shareOf(dScores) : nullptr;
  sums.front() = scores.addTo(sums.front(), dScores, item.chunk, isOnlyChunk);
  if (in.shared.sums)
    addShare(share ? share : shareOf(dScores), head, met);
  return sums;
}

Values SweepKernel::stepByQueries(Value step, const Pairs &first, Value sums) {
  Value entry = entryOf(step), kvHead = b.div(item.head, foldOf(kernel.op));
  Value slot = b.named("slot", b.add(firstCutOf(b, in, kernel.sequence),
                                     b.mul(mapRow ? b.div(entry, kMapStep) : entry, cut.met)));
  Pairs pairs = first.movedTo(slot, mapRow ? entry : nullptr);
  Value products = b.named("scores", scores.with(Strip::ofKeys(kernel, in.k, kvHead, slot)));
  Value dWeights = b.named("d_weights", values->with(Strip::ofKeys(kernel, in.v, kvHead, slot)));
  Value dScores =
      pairs.differentiate(pairs.weigh(products, /*wantsKept=*/false, /*bySlope=*/true), dWeights);
  return {scores.addTo(sums, b.convert(dScores, kernel.element, /*loose=*/true), item.chunk,
                       isOnlyChunk)};
}

void SweepKernel::run() {
  Values gradients, factors, sums;
  for (auto [view, factor] :
       {std::pair(in.gradient, in.scale), std::pair(in.dV, in.dropout.boost)}) {
    if (!view)
      continue;
    gradients.push_back(view);
    factors.push_back(factor);
    sums.push_back(
        b.splat(cut.own, tileChannels(channelsOf(view), kernel.sweep.getWidth()), 0, kernel.real));
  }
  Value visits = mapRow
                     ? b.make<ReadOp>(in.map.entries, Values{mapRow, b.i32(kMapCount)}).getValue()
                     : item.block.mets;
  if (cut.byKeys()) {
    int64_t fold = queryHeadsOf(kernel.op) == 0 ? 0 : foldOf(kernel.op);
    sums = b.stream(b.named("steps", b.mul(visits, fold)), sums,
                    [&](Value step, ValueRange soFar) { return stepByKeys(step, soFar); });
  } else {
    Pairs first(kernel, item.head, item.block.own, nullptr);
    first.loadTerms();
    sums = b.stream(b.named("steps", visits), sums, [&](Value step, ValueRange soFar) {
      return stepByQueries(step, first, soFar[0]);
    });
  }
  for (auto [view, factor, tile] : llvm::zip(gradients, factors, sums)) {
    Strip to = Strip::ofBlock(b, in, cut, view, item.head, item.block);
    b.storeTile(scaled(b, tile, factor), to.view,
                to.at(b.mul(item.chunk, heldTile(tile.getType()).getColumns())));
  }
}

SweepArguments argumentsFor(Call &call, const Cut &cut, SweepAttr sweep, Value queryBlocks) {
  Host &host = call.host;
  SweepArguments in;
  static_cast<Arguments &>(in) = call.in;
  in.listed = listBlocks(call, cut);
  in.map = buildMap(call, cut, in.listed.blocks, queryBlocks);
  Value sequences = (cut.byKeys() ? in.kvOffsets : in.qOffsets)
                        ? host.i64(1)
                        : host.max(call.batch.sizes.sequences, 1);
  Value each = host.max(host.div(host.size(in.listed.blocks, 0), sequences), 1),
        heads = host.mul(sequences, std::max<int64_t>(headsOf(call.op, cut), 1));
  Value group = host.max(host.div(host.i64(sweep.getFill()), each), 1),
        last = host.ceilDiv(host.i64(sweep.getLast()), each);
  in.each = host.narrow(each);
  in.group = host.narrow(group);
  in.lastGroup = host.narrow(host.div(host.max(host.sub(heads, last), 0), group));
  return in;
}

void launchSweep(Call &call, StringRef name, const Cut &cut, SweepAttr sweep, SweepArguments in) {
  Host &host = call.host;
  Value items =
      host.mul(host.size(in.listed.blocks, 0), headsOf(call.op, cut) * chunksOf(in, sweep));
  host.launch(name, scheduleOf(sweep), items, in.list(), [&](TileBuilder &b) {
    b.forWork([&](Value number) { SweepKernel(b, call.op, in, cut, sweep, number).run(); },
              in.listed.queue);
  });
}

/// Turns the shared sums into q's gradient.
void collectShares(Call &call, Value blocks, SharedSums shared) {
  AttentionGradOp op = call.op;
  Host &host = call.host;
  SweepAttr sweep = op.getPlanAttr().getByKeys();
  Arguments in;
  in.qOffsets = call.in.qOffsets;
  in.scale = call.in.scale;
  Value gradient = call.gradientOf("q");
  ArgumentList arguments = in.list();
  arguments.append(shared.list());
  arguments.append({{"blocks", &blocks}, {"gradient", &gradient}});
  auto collect = [&](TileBuilder &b, Value index) {
    Value number = index, head = b.takeCoordinate(number, std::max<int64_t>(queryHeadsOf(op), 1));
    // A sum that has had no turn holds anything.
    if (shared.counts)
      index = b.select(b.eq(b.make<ReadOp>(shared.counts, index), 0), -1, index);
    Value tile = scaled(b, b.make<CollectOp>(shareTypeOf(b, op), shared.sums, index), in.scale);
    Strip to = Strip::ofBlock(b, in, {Side::Queries, sweep.getMet(), sweep.getOwn()}, gradient,
                              head, Block::read(b, blocks, number));
    b.make<StoreOp>(b.convert(tile, getElementTypeOrSelf(op.getQ())), to.view, to.at(b.i32(0)),
                    /*column=*/false, turnsShares(sweep));
  };
  host.launch("collect_kernel", host.claiming(), host.size(shared.sums, 0), arguments,
              [&](TileBuilder &b) { b.forWork([&](Value index) { collect(b, index); }); });
}

} // namespace

ScheduleAttr scheduleOf(SweepAttr sweep) {
  return ScheduleAttr::get(sweep.getContext(), {.stages = sweep.getStages(),
                                                .prefetch = sweep.getPrefetch(),
                                                .turns = sweep.getTurns(),
                                                .ahead = sweep.getAhead(),
                                                .defer = true});
}

SharedSums makeSharedSums(Call &call, Value queryBlocks) {
  Host &host = call.host;
  Value count = host.mul(host.size(queryBlocks, 0), queryHeadsOf(call.op));
  TileType share = shareTypeOf(host, call.op);
  return {call.scratch("sums", {ShapedType::kDynamic, share.getRows() * share.getColumns()},
                       host.getF32Type(), {count}, /*aligned=*/true),
          call.op.getUnordered()
              ? nullptr
              : call.scratch("counts", ShapedType::kDynamic, host.getI32Type(), {count})};
}

Value sumIndexOf(TileBuilder &b, AttentionGradOp op, Value block, Value head) {
  return b.add(b.mul(block, queryHeadsOf(op)), head);
}

void sweepByKeys(Call &call, Value queryBlocks, const SharedSums &shared) {
  SweepAttr sweep = call.op.getPlanAttr().getByKeys();
  Cut cut(Side::Keys, sweep);
  SweepArguments in = argumentsFor(call, cut, sweep, shared.counts ? queryBlocks : nullptr);
  in.shared = shared;
  in.gradient = call.gradientOf("k");
  in.dV = call.gradientOf("v");
  if (sweep.getApart() && in.gradient && in.dV) {
    SweepArguments values = in;
    values.gradient = in.dV = nullptr;
    launchSweep(call, "values_kernel", cut, sweep, values);
  }
  launchSweep(call, "keys_kernel", cut, sweep, in);
  if (shared.sums)
    collectShares(call, queryBlocks, shared);
}

void sweepByQueries(Call &call) {
  SweepAttr sweep = call.op.getPlanAttr().getByQueries();
  Cut cut(Side::Queries, sweep);
  SweepArguments in = argumentsFor(call, cut, sweep, nullptr);
  in.gradient = call.gradientOf("q");
  launchSweep(call, "queries_kernel", cut, sweep, in);
}

} // namespace raddle::gradient
