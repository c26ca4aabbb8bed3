#include "Compiler/Plans.h"

#include "Compiler/SlowPaths.h"
#include "raddle/Conversion/Drawing.h"
#include "raddle/Dialect/Raddle/IR/Parts.h"
#include "raddle/Dialect/Raddle/IR/Sequences.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

#include <cmath>

using namespace mlir;
using llvm::formatv;

namespace raddle {
namespace {

struct Description {
  std::string route;
  /// The lines after the op's heading.
  std::vector<std::string> lines;
  SlowPaths slowPaths;
  llvm::json::Object figures;
  std::string drawing;
};

std::string headsOf(const Sequences &op) {
  std::string text = formatv("q {0}, k {1}", op.q.getType(), op.k.getType());
  return op.bias ? text + formatv(", bias {0}", op.bias.getType()).str() : text;
}

FailureOr<Description> describe(AttentionOp op, const TargetInfo &target) {
  std::optional<AttentionPlan> plan = planFor(op, target);
  if (!plan)
    return failure();
  AttentionProblem problem = problemOf(op);
  std::vector<std::string> lines = {headsOf(op), "route: " + plan->route};
  if (plan->sized)
    lines.back() += formatv(", with {0} partition{1} and {2} bytes of scratch", plan->partitions,
                            plan->partitions == 1 ? "" : "s", plan->scratchBytes);
  llvm::append_range(lines, plan->reasons);
  const Tiling &tiling = plan->cases.tiled ? *plan->cases.tiled : plan->cases.split->tiling;
  return Description{plan->route, lines, slowPathsOf(op, *plan, target),
                     llvm::json::Object{{"partitions", plan->partitions},
                                        {"scratch_bytes", plan->scratchBytes},
                                        {"max_intermediate", plan->maxIntermediate},
                                        {"capped", plan->capped},
                                        {"shares_kv", problem.sharesKeys},
                                        {"tile", {tiling.rows, tiling.keys}},
                                        {"key_bytes", problem.keyBytes()},
                                        {"fp8", tiling.fp8 && problem.suitsFp8}},
                     op.getMask() && !problem.list ? drawBlocks(op, *plan) : ""};
}

/// 0 if a size is dynamic.
double elementsOf(Value array) {
  double count = 1;
  for (int64_t size : cast<ShapedType>(array.getType()).getShape())
    count *= static_cast<double>(std::max<int64_t>(size, 0));
  return count;
}

FailureOr<Description> describe(GroupedMatmulOp op, const TargetInfo &target) {
  MatmulPlan plan = planFor(op, target);
  std::vector<std::string> lines = {
      formatv("x {0}, w {1}", op.getX().getType(), op.getW().getType()), "route: " + plan.route};
  llvm::append_range(lines, plan.reasons);
  auto experts = static_cast<double>(std::max<int64_t>(op.getExperts(), 1)),
       rows = static_cast<double>(std::max<int64_t>(op.getType().getDimSize(0), 0));
  double bytes = 0;
  for (Value array : arraysReadIn(op.getW()))
    bytes += elementsOf(array) * getElementTypeOrSelf(array).getIntOrFloatBitWidth() / 8;
  // The share of experts that get a row, if rows choose at random.
  double live = 1 - std::pow(1 - 1 / experts, rows);
  return Description{plan.route, lines, slowPathsOf(op, plan, target),
                     llvm::json::Object{{"operations", 2 * rows * elementsOf(op.getW()) / experts},
                                        {"bytes", live * bytes},
                                        {"fp8", plan.cases.back().fp8}},
                     ""};
}

FailureOr<Description> describe(AttentionGradOp op, const TargetInfo &target) {
  std::optional<Sweeps> plan = planFor(op, target);
  if (!plan)
    return failure();
  const Sweep &byKeys = plan->byKeys, &byQueries = plan->byQueries;
  std::string route = byKeys.fused ? "fused" : "two sweeps";
  std::vector<std::string> lines = {
      headsOf(op), "route: " + route,
      formatv("by keys: an item has {0} keys, and meets {1} queries at a time", byKeys.own,
              byKeys.met)};
  if (!byKeys.fused)
    lines.push_back(formatv("by queries: an item has {0} queries, and meets {1} keys at a time",
                            byQueries.own, byQueries.met));
  return Description{route, lines, slowPathsOf(op, *plan, target), {}, ""};
}

FailureOr<Description> describe(TopKeysOp op, const TargetInfo &target) {
  std::optional<Ranking> plan = planFor(op, target);
  if (!plan)
    return failure();
  return Description{"ranked",
                     {headsOf(op), "route: ranked",
                      formatv("scores: {0} keys by {1} heads at a time{2}", plan->keys, plan->heads,
                              plan->fp8 ? ", in FP8" : "")},
                     slowPathsOf(op, *plan, target),
                     {},
                     ""};
}

std::string heading(Operation *op, const CompileOptions &options) {
  std::string text = (op->getParentOfType<func::FuncOp>().getName() + ": " +
                      op->getName().stripDialect() + " on " + nameOf(options.target))
                         .str();
  if (options.planFor != options.target)
    text += ", planned for " + nameOf(options.planFor).str();
  if (int64_t count = options.multiprocessors.value_or(kMultiprocessors); count != kMultiprocessors)
    text += formatv(" with {0} multiprocessor{1}", count, count == 1 ? "" : "s");
  return text;
}

llvm::json::Object objectOf(Operation *op, Description own, const CompileOptions &options) {
  std::string text = heading(op, options) + "\n  " + llvm::join(own.lines, "\n  ") + own.drawing;
  llvm::json::Array slow;
  for (const auto &[name, cause, remedy] : own.slowPaths) {
    text += formatv("\n  slow, {0}: {1}\n    remedy: {2}", name, cause, remedy);
    slow.push_back(llvm::json::Object{{"name", name}, {"cause", cause}, {"remedy", remedy}});
  }
  auto place = op->getLoc()->findInstanceOf<FileLineColLoc>();
  own.figures["op"] = op->getName().stripDialect().str();
  own.figures["line"] = place ? place.getLine() : 0;
  own.figures["route"] = own.route;
  own.figures["slow_paths"] = std::move(slow);
  own.figures["text"] = llvm::json::isUTF8(text) ? text : llvm::json::fixUTF8(text);
  return std::move(own.figures);
}

} // namespace

LogicalResult describePlans(func::FuncOp graph, const CompileOptions &options,
                            const TargetInfo &target, llvm::json::Array &list) {
  auto addAll = [&](auto ops) {
    for (auto op : ops) {
      std::optional<Description> own = describe(op, target);
      if (!own)
        return false;
      list.push_back(objectOf(op, std::move(*own), options));
    }
    return true;
  };
  return success(addAll(graph.getOps<AttentionOp>()) && addAll(graph.getOps<GroupedMatmulOp>()) &&
                 addAll(graph.getOps<AttentionGradOp>()) && addAll(graph.getOps<TopKeysOp>()));
}

} // namespace raddle
