// The drawing asks the analysis that the kernels use, on constants, which fold.
#include "raddle/Conversion/Drawing.h"

#include "Conversion/RaddleToTile/Masks/FormulaEmitter.h"
#include "mlir/IR/Matchers.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace raddle {

constexpr int64_t kMostLines = 16, kMostMarks = 32;
/// The blocks along a side whose size is not known yet.
constexpr int64_t kSampleBlocks = 12;

std::string drawBlocks(AttentionOp op, const AttentionPlan &plan) {
  AttentionProblem problem = problemOf(op);
  const Tiling &tiling = plan.cases.tiled ? *plan.cases.tiled : plan.cases.split->tiling;
  int64_t lk = problem.capacity.value_or(kSampleBlocks * tiling.keys);
  int64_t lq = problem.queries.value_or(plan.cases.tiled ? lk : 1);
  // Ragged queries are counted for all sequences together.
  if (problem.ragged)
    lq = std::min(lq, lk);
  if (lq == 0 || lk == 0)
    return "";
  int64_t rows = tiling.rows * llvm::divideCeilSigned(lq, tiling.rows * kMostLines);
  int64_t keys = tiling.keys * llvm::divideCeilSigned(lk, tiling.keys * kMostMarks);
  Formula mask = Formula::ofMask(op);
  std::string text =
      llvm::formatv("\n  blocks of {0} queries by {1} keys, for {2} queries at the end of {3} keys "
                    "(# full, + partial, . skipped{4}):",
                    rows, keys, lq, lk,
                    !mask.tables.empty()  ? "; the mask's arrays may decide more"
                    : problem.lacksBounds ? "; a block map may decide more"
                                          : "");

  for (int64_t end = problem.blockwise ? rows : (lq - 1) % rows + 1; end < lq + rows; end += rows) {
    text += "\n    ";
    for (int64_t key = 0; key < lk; key += keys) {
      Block scratch;
      TileBuilder b(op.getLoc(), op.getContext());
      b.setInsertionPointToEnd(&scratch);
      auto variables = [&](int64_t query, int64_t slot) -> Variables {
        return {b.i32(0),
                b.i32(0),
                b.i32(query + lk - lq),
                b.i32(slot),
                b.i32(query),
                b.i32(slot),
                b.i32(lq),
                b.i32(lk),
                nullptr,
                nullptr,
                b.i32(problem.queryHeads),
                b.i32(0)};
      };
      Bounds seen = FormulaEmitter(b, mask, {})
                        .over(mask.result, variables(std::max<int64_t>(end - rows, 0), key),
                              variables(std::min(end, lq) - 1, std::min(key + keys, lk) - 1));
      text += matchPattern(seen.low, m_One()) ? '#' : matchPattern(seen.high, m_Zero()) ? '.' : '+';
    }
  }
  return text;
}

} // namespace raddle
