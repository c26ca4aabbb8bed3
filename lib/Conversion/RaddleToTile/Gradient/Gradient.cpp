// The launches of `raddle.attention_grad`, in their order.
#include "Conversion/RaddleToTile/Gradient/Broadcasts.h"
#include "Conversion/RaddleToTile/Gradient/Terms.h"

using namespace mlir;

namespace raddle {

void lower(AttentionGradOp op, Host &host) {
  using namespace gradient;
  Call call(op, host);
  SweepAttr byKeys = op.getPlanAttr().getByKeys();
  bool fuses = byKeys.getFused() && op.gradientOf("q") && op.gradientOf("k");
  Value queryBlocks = listBlocks(call, {Side::Queries, byKeys.getMet(), byKeys.getOwn()}).blocks;
  SharedSums shared = fuses ? makeSharedSums(call, queryBlocks) : SharedSums();
  Value shares = launchTerms(call, queryBlocks, shared);
  if (changesScores(op))
    repairTerms(call);
  if (op.gradientOf("k") || op.gradientOf("v"))
    sweepByKeys(call, queryBlocks, shared);
  if (op.gradientOf("q") && !fuses)
    sweepByQueries(call);
  if (op.gradientOf("bias"))
    sumBias(call);
  if (shares)
    sumSinks(call, shares);
  if (std::optional<int64_t> cap = op.getMaxScratchBytes())
    requireFit(host, call.taken, *cap);
}

} // namespace raddle
