#include "raddle/Routing/Matmul.h"

#include "llvm/Support/FormatVariadic.h"

namespace raddle {
namespace {

/// One target's table. docs/performance.md has the measurement behind each choice.
struct Table {
  Blocks many;
  /// For up to `fewRows` rows an expert. The columns of an interleaved gate must stay columns.
  Blocks few, fewInterleaved;
  int64_t fewRows;
};

constexpr Table kSm90Table = {
    .many = {.rows = 128, .columns = 256, .depth = 64, .stages = 4},
    .few = {.rows = 32, .columns = 128, .depth = 128, .stages = 4, .swapped = true, .once = true},
    .fewInterleaved = {.rows = 64, .columns = 128, .depth = 128, .stages = 4, .once = true},
    .fewRows = 24};

constexpr Blocks kSm80Few = {.rows = 64, .columns = 128, .depth = 64, .stages = 4};
constexpr Table kSm80Table = {.many = {.rows = 128, .columns = 128, .depth = 64, .stages = 3},
                              .few = kSm80Few,
                              .fewInterleaved = kSm80Few,
                              .fewRows = 32};

constexpr Blocks kSingle = {.rows = 64, .columns = 128, .depth = 32, .stages = 3};
constexpr Blocks kDouble = {.rows = 64, .columns = 64, .depth = 32, .stages = 3};

constexpr Blocks kCpuFew = {.rows = 8, .columns = 64, .depth = 128};
constexpr Table kCpuTable = {.many = {.rows = 64, .columns = 64, .depth = 128},
                             .few = kCpuFew,
                             .fewInterleaved = kCpuFew,
                             .fewRows = 16};

std::string describe(const Blocks &blocks, bool gpu) {
  std::string text =
      llvm::formatv("{0} rows by {1} columns, {2} deep", blocks.rows, blocks.columns, blocks.depth);
  if (gpu)
    text += llvm::formatv(", {0} stages", blocks.stages);
  return text + (blocks.swapped ? ", with the weights as the dot's first operand" : "");
}

} // namespace

llvm::Expected<MatmulPlan> routeMatmul(const MatmulProblem &problem, Target target) {
  bool gpu = target != Target::Cpu;
  const Table &table = !gpu ? kCpuTable : target == Target::Sm80 ? kSm80Table : kSm90Table;
  MatmulCases chosen = {table.many, problem.interleaved ? table.fewInterleaved : table.few,
                        table.fewRows * problem.experts};
  // Multiply-adds gain little from a second kernel.
  if (gpu && problem.elementBytes > 2)
    chosen = {problem.elementBytes == 4 ? kSingle : kDouble, std::nullopt};
  MatmulPlan plan;
  auto &[many, few, fewRows] = plan.cases = problem.given.value_or(chosen);
  bool onlyFew = few && problem.rows && *problem.rows <= fewRows;
  if (onlyFew)
    many = *few;
  if (problem.rows)
    few.reset();

  plan.route = few ? "tiled or streamed" : onlyFew ? "streamed" : "tiled";
  plan.reasons.push_back((onlyFew ? "streamed: " : "tiled: ") + describe(many, gpu) +
                         (problem.given ? "; given by the op"
                          : onlyFew
                              ? "; with few rows an expert, the weights' bytes are the cost"
                              : "; each expert's tiles in turn, in bands that share a cache"));
  if (few)
    plan.reasons.push_back(
        llvm::formatv("streamed, for up to {0} rows: {1}", fewRows, describe(*few, gpu)));
  if (problem.gathers)
    plan.reasons.emplace_back("gather: the loads take each row from its token");
  if (problem.activates)
    plan.reasons.emplace_back("activation: applied to the sums before they are stored");
  if (gpu)
    plan.reasons.emplace_back("loads: 16 bytes at a time for each of x and w whose address and "
                              "strides are multiples of that, else slower predicated loads");
  return plan;
}

} // namespace raddle
