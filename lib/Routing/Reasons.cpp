#include "Routing/Reasons.h"

#include "raddle/Routing/Listed.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

namespace raddle {
namespace {

std::string describe(const AttentionProblem &problem, const Tiling &tiling, const Table &table,
                     bool gpu, bool queued) {
  std::string text = llvm::formatv("{0} rows by {1} keys", tiling.rows, tiling.keys);
  if (tiling.depth != 0 && tiling.depth < problem.headDim)
    text += llvm::formatv(", scores {0} channels at a time", tiling.depth);
  if (tiling.width != 0 && tiling.width < problem.valueDim)
    text += llvm::formatv(", {0} channels of the values an item", tiling.width);
  if (tiling.resident > 1)
    text += llvm::formatv(", {0} blocks on a multiprocessor", tiling.resident);
  if (tiling.fp8)
    text += problem.suitsCodePairs ? ", dots on pairs of FP8 codes" : ", dots in FP8";
  if (tiling.paired)
    text += ", scores from pairs of FP8 codes";
  if (tiling.shared)
    text += ", one tile for k and v";
  if (tiling.halves)
    text += ", the values in two halves that share their scores";
  int64_t consumers =
      tiling.halves ? 2 : tiling.rows / (tiling.fp8 && problem.suitsCodePairs ? 32 : 64);
  if (tiling.ahead != 0 && !problem.arrayBytes.empty())
    text += ", arrays copied ahead";
  if (table.producer)
    text += llvm::formatv(", {0} consumer{1}, {2} stages{3}{4}, work {5}", consumers,
                          consumers > 1 ? "s" : "", tiling.stages,
                          tiling.overlap ? ", softmax overlapped with a dot" : "",
                          tiling.turns     ? ", dots in turns"
                          : tiling.stagger ? ", first steps in turn"
                                           : "",
                          queued         ? "claimed from a list"
                          : tiling.claim ? "claimed from a counter"
                                         : "dealt evenly");
  else if (gpu)
    text += llvm::formatv(", {0} stages, a block for each item", tiling.stages);
  if (tiling.guess)
    return text + ", weights guessed without a maximum";
  return tiling.lazy ? text + ", sums rescaled lazily" : text;
}

void explainLoads(const AttentionProblem &problem, const Tiling &tiling, const Table &table,
                  bool gpu, AttentionPlan &plan) {
  if (problem.sharesKeys && !tiling.shared)
    plan.reasons.emplace_back(
        "latent: v is part of k, but has tiles of its own, which come from the "
        "cache that the load of k has just filled");
  if (!problem.strided.empty())
    plan.reasons.push_back("strided: loads of " + llvm::join(problem.strided, ", ") +
                           " go element by element, since the last axis is not contiguous");
  if (gpu && !problem.misaligned.empty())
    plan.reasons.push_back("misaligned: loads of " + llvm::join(problem.misaligned, ", ") +
                           " are slower, since a stride is no multiple of 16 bytes");
  if (gpu)
    plan.reasons.push_back(std::string("loads: ") + (table.producer ? "TMA" : "cp.async") +
                           " for each of q, k and v whose address and strides are "
                           "multiples of 16 bytes, else slower copies");
}

void explainListed(const AttentionProblem &problem, const Table &table, bool gpu,
                   AttentionPlan &plan) {
  Listing listing(problem, plan.cases);
  plan.reasons.push_back(llvm::formatv(
      "listed: {0}; a first kernel sorts each list, {1} heads of one query share a tile's rows, "
      "and "
      "{2}",
      describe(problem, listing.tiling, table, gpu, false), listing.fold,
      listing.gathers() ? "keys are gathered one by one" : "each step's keys are adjacent"));
}

void explainRoutes(const AttentionProblem &problem, const Table &table, bool gpu, const char *why,
                   AttentionPlan &plan) {
  if (plan.cases.tiled && plan.cases.tiled->halves)
    why = "a consumer's registers hold the sums of 256 channels";
  if (const std::optional<Tiling> &tiled = plan.cases.tiled)
    plan.reasons.insert(plan.reasons.begin(), (plan.cases.composed ? "composed: " : "tiled: ") +
                                                  describe(problem, *tiled, table, gpu,
                                                           problem.ragged && !plan.cases.composed) +
                                                  "; " + why);
  if (const std::optional<ShortSequences> &brief = plan.cases.shortSequences)
    plan.reasons.push_back(llvm::formatv(
        "short, for up to {0} keys and {1} items or more{2}: {3}", brief->keys, brief->items,
        brief->fewKeys == 0
            ? ""
            : llvm::formatv(", or up to {0} keys and few items", brief->fewestKeys()).str(),
        describe(problem, brief->tiling, table, gpu, false)));
  if (const std::optional<TallTiles> &tall = plan.cases.tall)
    plan.reasons.push_back(
        llvm::formatv("tall, where that should end sooner{0}: {1}",
                      problem.choosesOnDevice(plan.cases) ? " and the predicate hides nothing" : "",
                      describe(problem, tall->tiling, table, gpu, problem.ragged)));
  if (const std::optional<Split> &split = plan.cases.split)
    plan.reasons.push_back(llvm::formatv(
        "split{0}: {1}; {2} query heads share a tile's rows, and keys are partitioned {3}",
        plan.cases.tiled
            ? llvm::formatv(", for up to {0} queries{1}", split->queries,
                            problem.weighsRoutes(*split) ? ", or more where that is faster" : "")
                  .str()
            : "",
        describe(problem, split->tiling, table, gpu, problem.alwaysPlans()),
        problem.headsPerKVHead(),
        problem.invariant    ? "by position"
        : problem.partitions ? "as the op says"
                             : llvm::formatv("to fill {0} work items", split->fill).str()));
  if (problem.ragged)
    plan.reasons.emplace_back(
        "ragged: a first kernel lists each sequence's work, on the route that suits it");
  if (plan.cases.tiled && plan.cases.split && plan.cases.split->share != 0)
    plan.reasons.emplace_back("share: the two routes run side by side, on multiprocessors that the "
                              "device deals out by their work");
  if (problem.allQueries)
    plan.reasons.emplace_back("invariant: both routes take the same steps, and join the same "
                              "partitions in the same order");
  if (plan.cases.split && problem.balances())
    plan.reasons.emplace_back("balance: in a batch that can be long, the device cuts the "
                              "keys of all sequences into even shares");
}

} // namespace

void explain(const AttentionProblem &problem, const Table &table, bool gpu, const char *why,
             AttentionPlan &plan) {
  if (problem.list)
    explainListed(problem, table, gpu, plan);
  else
    explainRoutes(problem, table, gpu, why, plan);
  if (problem.left || problem.right || problem.chunk) {
    auto side = [](std::optional<int64_t> n) { return n ? std::to_string(*n) : "any"; };
    plan.reasons.push_back((problem.predicate ? "mask: a row sees some of one run of keys, "
                                              : "mask: a row sees one run of keys, ") +
                           side(problem.left) + " back and " + side(problem.right) + " ahead" +
                           (problem.chunk ? ", within its chunk of " + side(problem.chunk) : "") +
                           (problem.predicate ? "" : "; only blocks on an edge are masked"));
  }
  if (problem.mapsBias() && plan.cases.tiled && !plan.cases.composed)
    plan.reasons.push_back(
        llvm::formatv("bias: past {0} keys, a block map leaves out the blocks that it hides",
                      problem.biasByHead ? kMostUnmappedHeadKeys : kMostUnmappedKeys));
  else if (problem.maps(plan.cases, /*split=*/!plan.cases.tiled))
    plan.reasons.push_back(
        std::string("predicate: a block map, made on the device ") +
        (problem.lacksBounds ? "from bounds and from its values" : "from bounds alone") +
        ", lists the blocks to visit");
  const Tiling &first = plan.cases.tiled ? *plan.cases.tiled : plan.cases.split->tiling;
  for (auto [dim, most] :
       {std::pair(problem.headDim, first.depth), std::pair(problem.valueDim, first.width)}) {
    int64_t padded = most >= dim ? tileChannels(dim, most) : paddedChannels(dim);
    if (padded != dim)
      plan.reasons.push_back(llvm::formatv("head dim {0}: padded with zeros to {1}", dim, padded));
    if (problem.headDim == problem.valueDim)
      break;
  }
  explainLoads(problem, first, table, gpu, plan);
}

} // namespace raddle
