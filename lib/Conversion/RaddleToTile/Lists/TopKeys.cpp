// The host's side of top_keys: it takes as many rows at a time as their scores fit the scratch.
#include "Conversion/RaddleToTile/Lists/TopKeys.h"

#include "Conversion/RaddleToTile/Attention/Batch.h"
#include "raddle/Routing/Ranking.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

ArgumentList RankingArguments::list() {
  ArgumentList all = SequenceArguments::list();
  all.append({{"q_offsets", &qOffsets},
              {"queries", &queries},
              {"orders", &orders},
              {"first_token", &firstToken}});
  return all;
}

ArgumentList ScoringArguments::list() {
  ArgumentList all = q.list("q");
  all.append(k.list("k"));
  all.append({{"weights", &weights}, {"page_table", &pageTable}, {"parts", &parts}});
  all.append(RankingArguments::list());
  for (Value &each : maskTables)
    all.emplace_back("table", &each);
  return all;
}

/// The rows of one launch: the launches are as few as the scratch allows, and about equal.
static Value rowsAtOnce(Host &b, TopKeysOp op, const Batch &batch, Value tokens) {
  constexpr int64_t kAlignment = RADDLE_WORKSPACE_ALIGNMENT;
  Value rowBytes = b.mul(batch.sizes.capacity, 4), room = b.i64(kRankedBytes);
  if (std::optional<int64_t> cap = op.getMaxScratchBytes()) {
    Scratch<Emitter> least = batch.tableScratch;
    least.take(b, b.mul(batch.sizes.capacity, b.min(tokens, 1)), 4);
    requireFit(b, least, *cap);
    room = b.clamp(b.sub(*cap / kAlignment * kAlignment, batch.tableScratch.bytes), 0, room);
  }
  Value launches = b.ceilDiv(tokens, b.max(b.div(room, b.max(rowBytes, 1)), 1));
  return b.ceilDiv(tokens, b.max(launches, 1));
}

void lower(TopKeysOp op, Host &b) {
  RankingAttr plan = op.getPlanAttr();
  Stored q = headsOf(b, op.getQ());
  ScoringArguments all;
  all.k = headsOf(b, op.getK());
  Batch batch(b, op, q.first(), all.k.first());
  static_cast<SequenceArguments &>(all) = batch.arguments;
  all.qOffsets = batch.qOffsets;
  all.queries = b.narrow(batch.sizes.queries);
  all.q = q.permuted(b, {kBatch, kRow, kHead, kChannel});
  all.weights = b.logsOf(op.getWeights());
  all.pageTable = batch.pageTable;
  all.maskTables = batch.maskTables;
  for (auto [axis, name] :
       {std::pair(kBatch, "sequences"), std::pair(kHead, "heads"), std::pair(kRow, "queries")})
    b.requireSize(all.weights, axis, b.size(q.first(), axis),
                  (Twine("(C2) weights has {} ") + name + ", but q has {}").str());

  Emitter &m = b;
  Value tokens = countTokens(m, isRagged(op.getQ()), batch.sizes),
        fits = b.le(tokens, RADDLE_MAX_ITEMS);
  b.make<RequireOp>(fits, "the call has over 2^30 queries", ValueRange());
  Value most = rowsAtOnce(b, op, batch, tokens), lists = b.rowsOf(op.getLists());
  all.orders = b.scratch("orders", {ShapedType::kDynamic, ShapedType::kDynamic}, b.getI32Type(),
                         {most, batch.sizes.capacity});
  // An item of fewer steps would spend most of its time starting.
  constexpr int64_t kLeastSteps = 4;
  Value parts = b.max(b.min(b.div(plan.getFill(), b.max(most, 1)),
                            b.div(batch.sizes.capacity, kLeastSteps * plan.getKeys())),
                      1);
  all.parts = b.named("parts", b.narrow(parts));
  auto schedule = ScheduleAttr::get(
      b.getContext(),
      {.stages = plan.getStages(), .prefetch = true, .resident = plan.getResident()});
  b.loop(b.i64(0), b.select(fits, tokens, 0), b.max(most, 1), [&](Value first) {
    Value rows = b.min(most, b.sub(tokens, first)), out = lists;
    all.firstToken = b.narrow(first);
    ScoringArguments scoring = all;
    b.launch("score_keys_kernel", schedule, b.mul(rows, parts), scoring.list(),
             [&](TileBuilder &builder) { buildScoring(builder, op, scoring); });
    RankingArguments choosing = static_cast<const RankingArguments &>(all);
    ArgumentList arguments = choosing.list();
    arguments.emplace_back("lists", &out);
    // While one block waits at a barrier, another reads.
    auto twoBlocks = ScheduleAttr::get(b.getContext(), {.claim = true, .resident = 2});
    b.launch("choose_keys_kernel", twoBlocks, rows, arguments,
             [&](TileBuilder &builder) { buildChoice(builder, op, choosing, out); });
  });
}

} // namespace raddle
