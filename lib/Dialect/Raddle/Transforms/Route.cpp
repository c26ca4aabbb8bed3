#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"
#include "raddle-c/module_format.h"
#include "raddle/Dialect/Raddle/IR/Formula.h"
#include "raddle/Dialect/Raddle/IR/Parts.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_ROUTE
#include "raddle/Dialect/Raddle/Transforms/Passes.h.inc"

static Tiling tilingOf(PlanAttr plan) {
  return {plan.getRows(),     plan.getKeys(),   plan.getStages(), plan.getPrefetch(),
          plan.getOverlap(),  plan.getHold(),   plan.getTurns(),  plan.getClaim(),
          plan.getOnce(),     plan.getDepth(),  plan.getWidth(),  plan.getAhead(),
          plan.getResident(), plan.getFp8(),    plan.getShared(), plan.getParts(),
          plan.getHalves(),   plan.getPaired(), plan.getLazy(),   plan.getGuess(),
          plan.getStagger()};
}

static PlanAttr attributeOf(MLIRContext *context, const Tiling &t) {
  return PlanAttr::get(context, t.rows, t.keys, t.stages, t.prefetch, t.overlap, t.hold, t.turns,
                       t.claim, t.once, t.depth, t.width, t.ahead, t.resident, t.fp8, t.shared,
                       t.parts, t.halves, t.paired, t.lazy, t.guess, t.stagger);
}

/// A size past the limit counts as unknown here; it is refused when the graph is lowered.
static std::optional<int64_t> knownSize(int64_t size) {
  return size >= 0 && size <= RADDLE_MAX_AXIS ? std::optional(size) : std::nullopt;
}

/// The ops' verifiers allow only types that the table has.
static ElementType storedTypeOf(Value array) {
  return *elementTypeOf(cast<ShapedType>(array.getType()).getElementType());
}

/// The array of an operand's first part: its values, or its codes.
static Value firstArrayOf(Value operand) { return arraysReadIn(operand)[0]; }

static bool hasScaleForEachKey(AttentionOp op, Value keys) {
  auto own = sourceOf(keys).getDefiningOp<QuantizedOp>();
  return own && (own.getRun(isRagged(keys) ? 0 : kRow) != 0 ||
                 (op.getPageTable() && own.getRun(kBatch) != 0));
}

static void describeSharing(AttentionOp op, AttentionProblem &problem) {
  Value k = op.getK(), first = partsOf(k)[0], source = sourceOf(op.getV());
  problem.sharesKeys = source == k || source == first;
  problem.sharesFirstPart = source == first && first != k;
  problem.suitsParts = suitsParts(op);
  problem.firstPart = sizesOf(first)[kChannel];
  problem.firstPartHasCodes = !isPlain(first);
}

static void describeLists(const Sequences &sequences, AttentionProblem &problem) {
  for (SelectMaskOp select : sequences.selects()) {
    auto sizes = sizesOf(select.getIndices());
    KeyList list = {sizes[kHead], select.getBlock(), knownSize(sizes[kChannel])};
    if (select == sequences.walked)
      problem.list = list;
    else
      problem.listTables.push_back(list);
  }
  // A tile's rows are then heads, and its columns not adjacent, so they are no matrix of an array.
  if (problem.list) {
    problem.arrayBytes.clear();
    problem.plainBias = false;
  }
}

AttentionProblem problemOf(AttentionOp op) {
  auto q = sizesOf(op.getQ()), v = sizesOf(op.getV());
  AttentionProblem problem;
  problem.types = {.q = storedTypeOf(op.getQ()),
                   .k = storedTypeOf(firstArrayOf(op.getK())),
                   .v = storedTypeOf(firstArrayOf(op.getV()))};
  problem.elementBytes = infoOf(problem.types->q).bytes();
  problem.queryStorage = storageOfHeads(op.getQ());
  problem.keyStorage = storageOfHeads(op.getK());
  problem.valueStorage = storageOfHeads(op.getV());
  problem.suitsFp8 = suitsFp8(op);
  problem.suitsCodePairs = suitsCodePairs(op);
  problem.scalesKeys = hasScaleForEachKey(op, op.getK()) || hasScaleForEachKey(op, op.getV());
  problem.queryHeads = q[kHead];
  problem.kvHeads = v[kHead];
  problem.headDim = q[kChannel];
  problem.valueDim = v[kChannel];
  problem.ragged = isRagged(op.getQ());
  problem.raggedKeys = isRagged(op.getK());
  problem.batch = knownSize(problem.ragged ? op.getQOffsets().getType().getDimSize(0) : q[kBatch]);
  if (problem.ragged && problem.batch)
    --*problem.batch;
  problem.queries = knownSize(q[kRow]);
  problem.capacity = knownSize(v[kRow]);
  problem.invariant = op.getInvariant();
  problem.keepsWork = !op.getWork().empty();
  problem.masked = static_cast<bool>(op.getMask());
  Formula mask = Formula::ofMask(op);
  problem.left = mask.band.left;
  problem.right = mask.band.right;
  if (!mask.chunks.empty())
    problem.chunk = *llvm::min_element(mask.chunks);
  problem.predicate = static_cast<bool>(mask.rest);
  problem.predicateByHead = mask.uses(mask.rest, Formula::kH);
  problem.lacksBounds = mask.lacksIntervalRules(mask.rest);
  problem.blockwise = static_cast<bool>(mask.blockwise);
  problem.pairwise = static_cast<bool>(mask.pairwise);
  problem.drops = !op.getDropout().empty();
  problem.changesScores = op.getScore() || op.getBias();
  Formula score = Formula::ofScore(op);
  for (LookupOp matrix : {score.matrixIn(score.result), mask.matrixIn(mask.pairwise)})
    if (matrix)
      problem.arrayBytes.push_back(llvm::divideCeilSigned(
          getElementTypeOrSelf(matrix.getTable()).getIntOrFloatBitWidth(), 8));
  if (op.getBias() && !op.getScore()) {
    Formula bias = Formula::ofBias(op);
    problem.plainBias = bias.followsKey(bias.result);
    problem.biasByHead = bias.uses(bias.result, Formula::kH);
  }
  describeSharing(op, problem);
  describeLists(op, problem);
  // Each query is alone on the listed route, so any number of them are invariant there.
  problem.allQueries = op.getAllQueries() && !problem.list;
  problem.cached = op.getKvLengths() || op.getKvStarts() || op.getKvOffsets();
  if (op.getPageTable()) {
    problem.pageSize = std::exchange(problem.capacity, std::nullopt);
    if (std::optional<int64_t> pages = knownSize(op.getPageTable().getType().getDimSize(1));
        pages && problem.pageSize)
      problem.capacity = std::min(*pages * *problem.pageSize, RADDLE_MAX_AXIS);
  }
  if (op.getRoute())
    problem.route = op.getRoute()->str();
  problem.partitions = op.getPartitions();
  problem.maxScratchBytes = op.getMaxScratchBytes();
  problem.given.composed = problem.route == "composed";
  if (PlanAttr plan = op.getPlanAttr())
    problem.given.tiled = tilingOf(plan);
  if (SplitAttr split = op.getSplitAttr())
    problem.given.split = {tilingOf(split.getPlan()),
                           split.getQueries(),
                           split.getFill(),
                           {split.getCost(), split.getMerge(), split.getRead()},
                           split.getMultiprocessors(),
                           split.getShare()};
  if (ShortAttr brief = op.getShortPlanAttr())
    problem.given.shortSequences = {tilingOf(brief.getPlan()), brief.getKeys(), brief.getItems(),
                                    brief.getFewKeys()};
  if (TallAttr tall = op.getTallAttr())
    problem.given.tall = {tilingOf(tall.getPlan()), tall.getCost(), tall.getFill()};
  return problem;
}

FailureOr<AttentionPlan> planFor(AttentionOp op, Target target) {
  return planFor(op, infoOf(target));
}

FailureOr<AttentionPlan> planFor(AttentionOp op, const TargetInfo &target) {
  if (failed(Formula::ofMask(op).checkSize(op)) || failed(Formula::ofScore(op).checkSize(op)))
    return failure();
  llvm::Expected<AttentionPlan> plan = routeAttention(problemOf(op), target);
  if (!plan)
    return op.emitError(llvm::toString(plan.takeError()));
  return *plan;
}

static Blocks blocksOf(BlocksAttr plan) {
  return {plan.getRows(),    plan.getColumns(),  plan.getDepth(), plan.getStages(),
          plan.getSwapped(), plan.getOnce(),     plan.getUpTo(),  plan.getFp8(),
          plan.getSlice(),   plan.getResident(), plan.getDealt(), plan.getStaged(),
          plan.getFollows()};
}

static BlocksAttr attributeOf(MLIRContext *context, const Blocks &b) {
  return BlocksAttr::get(context, b.rows, b.columns, b.depth, b.stages, b.swapped, b.once, b.upTo,
                         b.fp8, b.slice, b.resident, b.dealt, b.staged, b.follows);
}

MatmulPlan planFor(GroupedMatmulOp op, Target target) { return planFor(op, infoOf(target)); }

MatmulPlan planFor(GroupedMatmulOp op, const TargetInfo &target) {
  ElementType x = storedTypeOf(op.getX());
  MatmulProblem problem = {.elementBytes = infoOf(x).bytes(),
                           .experts = op.getExperts(),
                           .columns = op.getColumns(),
                           .rows = knownSize(op.getType().getDimSize(0)),
                           .gathers = static_cast<bool>(op.getGather()),
                           .activates = static_cast<bool>(op.getActivation()),
                           .interleaved = op.getGate() == Gate::Interleaved,
                           .given = {},
                           .element = x,
                           .gated = op.getGate().has_value(),
                           .weights = storageOfWeights(op),
                           .codeBits = codeBitsOfWeights(op),
                           .suitsFp8 = suitsFp8(op),
                           .suitsDealing = suitsDealing(op),
                           .depth = op.getDepth(),
                           .invariant = op.getInvariant(),
                           .isSecond =
                               op.getOffsets() && op.getX().getDefiningOp<GroupedMatmulOp>(),
                           .weighs = !op.getWeigh().empty()};
  llvm::append_range(problem.given, llvm::map_range(op.getPlans(), blocksOf));
  return routeMatmul(problem, target);
}

FailureOr<Ranking> planFor(TopKeysOp op, const TargetInfo &target) {
  if (failed(Formula::ofMask(op).checkSize(op)))
    return failure();
  if (RankingAttr own = op.getPlanAttr())
    return Ranking{own.getKeys(),   own.getHeads(), own.getDepth(), own.getFill(),
                   own.getStages(), own.getFp8(),   own.getWide(),  own.getResident()};
  auto q = sizesOf(op.getQ());
  return routeRanking({.heads = q[kHead],
                       .headDim = q[kChannel],
                       .element = storedTypeOf(op.getQ()),
                       .queryStorage = storageOfHeads(op.getQ()),
                       .keyStorage = storageOfHeads(op.getK()),
                       .suitsFp8 = suitsFp8(op)},
                      target);
}

static RankingAttr attributeOf(MLIRContext *context, const Ranking &r) {
  return RankingAttr::get(context, r.keys, r.heads, r.depth, r.fill, r.stages, r.fp8, r.wide,
                          r.resident);
}

static Sweep sweepOf(SweepAttr s) {
  return {s.getOwn(),   s.getMet(),      s.getStages(), s.getDepth(), s.getWidth(), s.getFill(),
          s.getAhead(), s.getPrefetch(), s.getTurns(),  s.getApart(), s.getFused(), s.getLast()};
}

FailureOr<Sweeps> planFor(AttentionGradOp op, const TargetInfo &target) {
  Formula mask = Formula::ofMask(op), score = Formula::ofScore(op);
  if (failed(mask.checkSize(op)) || failed(score.checkSize(op)))
    return failure();
  if (SweepsAttr own = op.getPlanAttr())
    return Sweeps{sweepOf(own.getByKeys()), sweepOf(own.getByQueries()), sweepOf(own.getByPairs())};
  return routeGradient(
      {.element = storedTypeOf(op.getQ()),
       .headDim = sizesOf(op.getQ())[kChannel],
       .valueDim = sizesOf(op.getV())[kChannel],
       .heavy = op.getSoftcap() || score.result || mask.rest || !op.getDropout().empty(),
       .mayFuse = op.gradientOf("q") && op.gradientOf("k") && !op.getMaxScratchBytes(),
       .unordered = op.getUnordered(),
       .masked = static_cast<bool>(op.getMask())},
      target);
}

static SweepsAttr attributeOf(MLIRContext *context, const Sweeps &plan) {
  auto one = [&](const Sweep &s) {
    return SweepAttr::get(context, s.own, s.met, s.stages, s.depth, s.width, s.fill, s.ahead,
                          s.prefetch, s.turns, s.apart, s.fused, s.last);
  };
  return SweepsAttr::get(context, one(plan.byKeys), one(plan.byQueries), one(plan.byPairs));
}

namespace {
struct Route final : impl::RouteBase<Route> {
  using Base::Base;

  llvm::Expected<TargetInfo> parseOptions() const {
    llvm::Expected<Target> named = parseTarget(target);
    if (!named)
      return named.takeError();
    if (multiprocessors == 0)
      return infoOf(*named);
    return infoOf(*named, multiprocessors.getValue());
  }

  void runOnOperation() override {
    llvm::Expected<TargetInfo> parsed = parseOptions();
    if (!parsed) {
      emitError(getOperation().getLoc(), llvm::toString(parsed.takeError()));
      return signalPassFailure();
    }
    getOperation().walk([&](AttentionOp op) {
      std::optional<AttentionPlan> plan = planFor(op, *parsed);
      if (!plan)
        return signalPassFailure();
      MLIRContext *context = &getContext();
      const auto &[tiled, split, composed, brief, tall] = plan->cases;
      if (composed)
        op.setRoute("composed");
      op.setPlanAttr(tiled ? attributeOf(context, *tiled) : nullptr);
      op.setShortPlanAttr(brief ? ShortAttr::get(context, attributeOf(context, brief->tiling),
                                                 brief->keys, brief->items, brief->fewKeys)
                                : nullptr);
      op.setTallAttr(
          tall ? TallAttr::get(context, attributeOf(context, tall->tiling), tall->cost, tall->fill)
               : nullptr);
      op.setSplitAttr(split ? SplitAttr::get(context, attributeOf(context, split->tiling),
                                             split->queries, split->fill, split->times.cost,
                                             split->times.merge, split->times.read,
                                             split->multiprocessors, split->share)
                            : nullptr);
    });
    auto routeOrFail = [&](auto op) {
      auto plan = planFor(op, *parsed);
      if (failed(plan))
        return signalPassFailure();
      op.setPlanAttr(attributeOf(&getContext(), *plan));
    };
    getOperation().walk([&](TopKeysOp op) { routeOrFail(op); });
    getOperation().walk([&](AttentionGradOp op) { routeOrFail(op); });
    getOperation().walk([&](Operation *op) {
      if (!isProduct(op) || op->hasAttr(kProductPlanAttr))
        return;
      int64_t columns = cast<ShapedType>(op->getResult(0).getType()).getShape().back();
      op->setAttr(kProductPlanAttr,
                  attributeOf(&getContext(), routeProduct(storedTypeOf(op->getOperand(0)),
                                                          knownSize(columns), *parsed)));
    });
    getOperation().walk([&](GroupedMatmulOp op) {
      MatmulPlan plan = planFor(op, *parsed);
      SmallVector<Attribute> few;
      for (const Blocks &blocks : plan.cases)
        few.push_back(attributeOf(&getContext(), blocks));
      op.setPlanAttr(cast<BlocksAttr>(few.pop_back_val()));
      op.setFewAttr(few.empty() ? nullptr : ArrayAttr::get(&getContext(), few));
    });
  }
};
} // namespace
} // namespace raddle
