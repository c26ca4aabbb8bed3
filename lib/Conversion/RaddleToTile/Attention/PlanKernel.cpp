// The planning kernel: it turns the lengths on the device into lists of work for the other kernels.
#include "Conversion/RaddleToTile/Attention/AttentionKernels.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"
#include "raddle/Routing/Work.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

/// Under a mask, one in this many of each sequence's blocks, its lightest, are listed after all the
/// others. They fill the gaps that heavy blocks leave at the end of the launch. A sequence whose
/// heads do not fit the L2 together stays whole, since it would have to be read twice.
constexpr int64_t kLightShare = 4;

class PlanKernel : PlanArguments {
public:
  PlanKernel(TileBuilder &builder, AttentionOp op, const PlanArguments &arguments)
      : PlanArguments(arguments), b(builder), op(op), problem(problemOf(op)) {}

  void build();

private:
  /// Runs `body` on each sequence, and returns what it gives for the last.
  Values scan(function_ref<Values(const Sequence &)> body);
  /// The sequence's blocks of rows on each route; one of the two is 0.
  Value tiledBlocks(const Sequence &sequence);
  Value splitBlocks(const Sequence &sequence);
  Value isShort(const Sequence &sequence);
  Value stepsOf(const Sequence &sequence);
  /// The number of the sequence's first part, and how many it has.
  std::pair<Value, Value> partsOf(const Sequence &sequence, Value totalSteps);

  /// Lists `count` entries after those of earlier sequences, and returns the total so far.
  Value append(const WorkList &list, Value before, Value count, function_ref<Values(Value)> words);
  void publish(const WorkList &list, Value entries, int64_t itemsEach);
  void listTiled();
  void listSplit();

  TileBuilder &b;
  AttentionOp op;
  AttentionProblem problem;
};

Values PlanKernel::scan(function_ref<Values(const Sequence &)> body) {
  return b.scan(listedSequences(b, problem, sequences), [&](Value step) {
    Rows rows = qOffsets ? scanOffsets(b, qOffsets, step, queries) : Rows{step, b.i32(0), queries};
    return body(Sequence(b, op, *this, rows));
  });
}

Value PlanKernel::isShort(const Sequence &sequence) {
  if (tiled.queue && split.queue)
    return b.le(sequence.rows.count, fewQueries);
  return b.constant(b.getI1Type(), split.queue ? 1 : 0);
}

Value PlanKernel::tiledBlocks(const Sequence &sequence) {
  return b.select(isShort(sequence), 0, b.ceilDiv(sequence.rows.count, op.getPlanAttr().getRows()));
}

Value PlanKernel::splitBlocks(const Sequence &sequence) {
  Value rows = b.mul(sequence.rows.count, problem.headsPerKVHead());
  return b.select(isShort(sequence), b.ceilDiv(rows, op.getSplitAttr().getPlan().getRows()), 0);
}

Value PlanKernel::stepsOf(const Sequence &sequence) {
  auto [begin, end] = sequence.keysOf(b, b.i32(0), sequence.rows.count);
  return b.named("steps",
                 b.wide(b.ceilDiv(b.sub(end, begin), op.getSplitAttr().getPlan().getKeys())));
}

std::pair<Value, Value> PlanKernel::partsOf(const Sequence &sequence, Value totalSteps) {
  if (problem.invariant) {
    auto [begin, end] = sequence.keysOf(b, b.i32(0), sequence.rows.count);
    auto partOf = [&](Value slot) {
      return b.narrow(invariantPartOf(b, b.wide(b.sub(slot, sequence.firstSlot))));
    };
    Value first = partOf(begin);
    return {first, b.add(b.sub(partOf(b.max(b.sub(end, 1), begin)), first), 1)};
  }
  if (!totalSteps)
    return {b.i32(0), parts};
  // Rounding down keeps the parts of an even batch to one wave of work.
  Value steps = stepsOf(sequence);
  Value share =
      b.div(b.mul(steps, fillingEntries(problem, *problem.given.split)), b.max(totalSteps, 1));
  Value count = b.narrow(b.clamp(b.min(share, steps), 1, b.wide(parts)));
  return {b.i32(0), b.select(b.lt(steps, kLeastStepsToSplit), 1, count)};
}

Value PlanKernel::append(const WorkList &list, Value before, Value count,
                         function_ref<Values(Value)> words) {
  Value first = b.named("first_entry", b.add(before, b.prefix(Combiner::Sum, count)));
  b.stream(count, {}, [&](Value index, ValueRange) {
    for (auto [field, word] : llvm::enumerate(words(index)))
      b.make<WriteOp>(word, list.entries, Values{b.add(first, index), b.i32(field)});
    return Values();
  });
  return b.add(first, count);
}

void PlanKernel::publish(const WorkList &list, Value entries, int64_t itemsEach) {
  b.make<WriteOp>(b.mul(entries, itemsEach), list.queue, b.i32(0));
  b.make<WriteOp>(b.i32(0), list.queue, b.i32(1));
}

void PlanKernel::listTiled() {
  Value entries = b.i32(0);
  for (bool light : {false, true}) {
    if (light && !problem.uneven())
      break;
    entries = scan([&](const Sequence &sequence) -> Values {
      Value blocks = tiledBlocks(sequence);
      Value group = headGroup(b, problem, b.sub(sequence.length, sequence.firstSlot),
                              b.i64(problem.queryHeads));
      Value heavy = blocks;
      if (problem.uneven())
        heavy =
            b.sub(blocks, b.select(b.eq(group, problem.queryHeads), b.div(blocks, kLightShare), 0));
      Value count = light ? b.sub(blocks, heavy) : heavy;
      return {append(tiled, entries, count, [&](Value index) {
        return TiledEntry{sequence.rows, index, count, light ? heavy : b.i32(0), group}.words();
      })};
    })[0];
  }
  publish(tiled, entries, problem.queryHeads * valueChunks(problem, op.getPlanAttr().getWidth()));
}

void PlanKernel::listSplit() {
  Value totalSteps;
  if (problem.balances())
    totalSteps = b.named("total_steps", scan([&](const Sequence &sequence) -> Values {
                           Value own = b.mul(b.wide(splitBlocks(sequence)), stepsOf(sequence));
                           return {b.soFar(Combiner::Sum, own)};
                         })[0]);
  Values totals = scan([&](const Sequence &sequence) -> Values {
    const Rows &rows = sequence.rows;
    auto [firstPart, count] = partsOf(sequence, totalSteps);
    Value merged =
        b.select(b.bitAnd(isShort(sequence), b.gt(b.named("parts", count), 1)), rows.count, 0);
    Value queryPartials = b.mul(count, problem.headsPerKVHead());
    Value base = b.named("first_partial", b.prefix(Combiner::Sum, b.mul(merged, queryPartials)));
    Value entries = append(split, b.i32(0), b.mul(splitBlocks(sequence), count), [&](Value index) {
      return SplitEntry{rows, index, count, firstPart, base}.words();
    });
    return {entries, append(merges, b.i32(0), merged, [&](Value query) -> Values {
              return {qOffsets ? b.i32(0) : rows.batch, b.add(rows.first, query),
                      b.add(base, b.mul(query, queryPartials)), count, firstPart};
            })};
  });
  publish(split, totals[0],
          problem.kvHeads * valueChunks(problem, op.getSplitAttr().getPlan().getWidth()));
  publish(merges, totals[1], mergeItemsPerQuery(problem));
}

void PlanKernel::build() {
  b.forWork([&](Value) {
    if (split.queue)
      b.when(b.gt(b.dim(split.entries, 0), 0), [&] { listSplit(); });
    if (tiled.queue)
      b.when(b.gt(b.dim(tiled.entries, 0), 0), [&] { listTiled(); });
  });
}

} // namespace

Values readEntry(TileBuilder &b, const WorkList &list, Value entry, int64_t count,
                 function_ref<Values()> otherwise) {
  auto read = [&]() -> Values {
    return llvm::map_to_vector(llvm::seq(count), [&](int64_t field) -> Value {
      return b.make<ReadOp>(list.entries, Values{entry, b.i32(field)});
    });
  };
  if (!list.entries || !otherwise)
    return list.entries ? read() : otherwise();
  return b.choose(b.gt(b.dim(list.entries, 0), 0), read, otherwise);
}

ArgumentList PlanArguments::list() {
  ArgumentList all = SequenceArguments::list();
  all.append({{"q_offsets", &qOffsets},
              {"sequences", &sequences},
              {"queries", &queries},
              {"few_queries", &fewQueries},
              {"most_parts", &parts},
              {"tiled_queue", &tiled.queue},
              {"tiled", &tiled.entries},
              {"split_queue", &split.queue},
              {"split", &split.entries},
              {"merge_queue", &merges.queue},
              {"merges", &merges.entries}});
  return all;
}

void buildPlan(TileBuilder &b, AttentionOp op, const PlanArguments &arguments) {
  PlanKernel(b, op, arguments).build();
}

} // namespace raddle
