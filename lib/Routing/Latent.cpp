#include "Routing/Latent.h"

#include "Routing/Table.h"
#include "llvm/Support/MathExtras.h"

namespace raddle {

/// Under `invariant`, parts must give the bits of a plain copy. They do not where the CPU adds up
/// each part's products apart, or where a copy's scale would be applied after its dot.
static bool takesParts(const AttentionProblem &problem, const TargetInfo &target) {
  bool changesBits = !target.isGpu || (problem.keyStorage == Storage::Elements &&
                                       problem.valueStorage == Storage::Codes);
  return problem.suitsParts && !(problem.invariant && changesBits) &&
         std::max(problem.queryStorage, problem.keyStorage) == Storage::Elements;
}

static bool fitsOneTile(const AttentionProblem &problem, bool parts) {
  bool hasSeveral = problem.firstPart < problem.headDim;
  return problem.sharesFirstPart ? parts : problem.sharesKeys && !(parts && hasSeveral);
}

/// The shared memory of a kernel with halves. Widened codes have one stage.
static int64_t halvesBytes(const AttentionProblem &problem, const Tiling &tiling) {
  constexpr int64_t kHandedOver = 10 << 10;
  int64_t values = 2 * halfChannels(problem.valueDim),
          first = std::max(problem.firstPart, tiling.shared ? values : 0);
  int64_t stage = inPanels(first * (problem.firstPartHasCodes ? 1 : 2)) +
                  inPanels(2 * (problem.headDim - problem.firstPart)) +
                  (tiling.shared ? 0 : 2 * values);
  return tiling.rows * inPanels(2 * problem.headDim) + kHandedOver +
         tiling.keys *
             (tiling.stages * stage + (problem.firstPartHasCodes ? inPanels(2 * first) : 0));
}

/// One consumer's registers hold the sums of 256 channels, so two can hold 512.
static std::optional<Tiling> inHalves(const AttentionProblem &problem, const Tiling &usual,
                                      const TargetInfo &target) {
  Tiling tiling = {.rows = 64, .keys = 64, .stages = 2, .claim = usual.claim, .once = usual.once};
  tiling.parts = takesParts(problem, target);
  tiling.shared = fitsOneTile(problem, tiling.parts);
  tiling.halves = true;
  bool loads = tiling.parts ||
               (problem.queryStorage == Storage::Plain && problem.keyStorage != Storage::Elements);
  if (!target.hasWgmma || problem.allQueries || infoOf(problem.computed()).bytes() != 2 || !loads ||
      problem.valueDim <= 256 || problem.valueDim > 512 || problem.headDim > 576 ||
      (!tiling.shared && problem.valueStorage != Storage::Plain))
    return std::nullopt;
  for (; tiling.stages != 0; --tiling.stages)
    if (halvesBytes(problem, tiling) <= target.sharedBytesEach(1))
      return tiling;
  return std::nullopt;
}

Tiling withSharing(const AttentionProblem &problem, Tiling tiling, const TargetInfo &target) {
  if (std::optional<Tiling> halves = inHalves(problem, tiling, target))
    return *halves;
  if (tileChannels(problem.headDim, tiling.depth) < problem.headDim)
    return tiling;
  tiling.parts = !target.isGpu && takesParts(problem, target);
  // A shared stage is held through both dots. So a GPU needs a second one to load meanwhile, and
  // cannot let the second dot run a step late.
  bool pays = !target.isGpu ||
              (problem.keyStorage == Storage::Plain && tiling.stages > 1 && !tiling.overlap);
  tiling.shared =
      pays && fitsOneTile(problem, tiling.parts) && valueChunks(problem, tiling.width) == 1;
  return tiling;
}

} // namespace raddle
