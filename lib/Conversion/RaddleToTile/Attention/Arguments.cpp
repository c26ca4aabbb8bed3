#include "Conversion/RaddleToTile/Attention/Arguments.h"

#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;

namespace raddle {

ArgumentList AttentionArguments::list() {
  ArgumentList all = {{"q", &q},
                      {"k", &k},
                      {"v", &v},
                      {"out", &out},
                      {"lse", &lse},
                      {"page_table", &pageTable},
                      {"prescale", &scaling.prescale},
                      {"rate", &scaling.rate},
                      {"exact_rate", &scaling.exactRate}};
  all.append(SequenceArguments::list());
  all.append({{"blocks", &even.blocks},
              {"group", &even.group},
              {"parts", &even.partitions},
              {"part_out", &partials.out},
              {"part_lse", &partials.lse},
              {"queue", &work.queue},
              {"entries", &work.entries},
              {"factor", &scaling.factor},
              {"softcap", &scaling.softcap},
              {"sinks", &sinks},
              {"map", &map.entries},
              {"run", &map.run},
              {"products", &products.array},
              {"first_tile", &products.firstTile},
              {"mask_aligned", &maskAligned},
              {"score_aligned", &scoreAligned}});
  for (Value &each : llvm::concat<Value>(maskTables, scoreTables))
    all.emplace_back("table", &each);
  return all;
}

Kernel::Kernel(TileBuilder &builder, KernelKind kind, AttentionOp op, PlanAttr plan,
               const AttentionArguments &arguments)
    : b(builder), kind(kind), op(op), problem(problemOf(op)), in(arguments), rows(plan.getRows()),
      keys(plan.getKeys()), depth(tileChannels(problem.headDim, plan.getDepth())),
      width(tileChannels(problem.valueDim, plan.getWidth())), real(sumType(arguments.q)) {}

} // namespace raddle
