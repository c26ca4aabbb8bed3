// The planning kernel: it turns the lengths on the device into lists of work for the other kernels.
#include "Conversion/RaddleToTile/Attention/AttentionKernels.h"
#include "Conversion/RaddleToTile/Attention/Balance.h"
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
  SplitSize sizeOf(const Sequence &sequence);
  /// The sequence's partitions, where they do not depend on other sequences.
  Share fixedShareOf(const Sequence &sequence);

  void write(const WorkList &list, Value entry, const Values &words);
  /// Lists `count` entries after those of earlier sequences, and returns the total so far.
  Value append(const WorkList &list, Value before, Value count, function_ref<Values(Value)> words);
  void publish(const WorkList &list, Value entries, Term itemsEach);
  void listTiled();
  /// `bins` is null unless the sequences are balanced.
  void listSplit(Value bins);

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

SplitSize PlanKernel::sizeOf(const Sequence &sequence) {
  auto [begin, end] = sequence.keysOf(b, b.i32(0), sequence.rows.count);
  return {splitBlocks(sequence),
          b.named("steps", b.ceilDiv(b.sub(end, begin), op.getSplitAttr().getPlan().getKeys()))};
}

Share PlanKernel::fixedShareOf(const Sequence &sequence) {
  if (!problem.invariant)
    return {parts, {b.i32(0), b.i32(0)}, nullptr};
  auto [begin, end] = sequence.keysOf(b, b.i32(0), sequence.rows.count);
  auto partOf = [&](Value slot) {
    return b.narrow(invariantPartOf(b, b.wide(b.sub(slot, sequence.firstSlot))));
  };
  Value first = partOf(begin);
  return {b.add(b.sub(partOf(b.max(b.sub(end, 1), begin)), first), 1), {first, b.i32(0)}, nullptr};
}

void PlanKernel::write(const WorkList &list, Value entry, const Values &words) {
  for (auto [field, word] : llvm::enumerate(words))
    b.make<WriteOp>(word, list.entries, Values{entry, b.i32(field)});
}

Value PlanKernel::append(const WorkList &list, Value before, Value count,
                         function_ref<Values(Value)> words) {
  Value first = b.named("first_entry", b.add(before, b.prefix(Combiner::Sum, count)));
  b.stream(count, {}, [&](Value index, ValueRange) {
    write(list, b.add(first, index), words(index));
    return Values();
  });
  return b.add(first, count);
}

void PlanKernel::publish(const WorkList &list, Value entries, Term itemsEach) {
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

void PlanKernel::listSplit(Value bins) {
  std::optional<Balance> balance;
  if (bins) {
    Value blocks = b.ceilDiv(b.mul(qOffsets ? b.i32(1) : queries, problem.headsPerKVHead()),
                             op.getSplitAttr().getPlan().getRows());
    balance.emplace(b, problem, bins, blocks, parts, [&](function_ref<Value(SplitSize)> body) {
      return scan([&](const Sequence &sequence) -> Values { return {body(sizeOf(sequence))}; })[0];
    });
  }
  Values totals = scan([&](const Sequence &sequence) -> Values {
    const Rows &rows = sequence.rows;
    Value blocks = splitBlocks(sequence);
    Share share = balance ? balance->shareOf(sizeOf(sequence)) : fixedShareOf(sequence);
    Value count = b.named("parts", share.count);
    Value merged = b.select(b.bitAnd(isShort(sequence), b.gt(count, 1)), rows.count, 0);
    Value queryPartials = b.mul(count, problem.headsPerKVHead());
    Value base = b.named("first_partial", b.prefix(Combiner::Sum, b.mul(merged, queryPartials)));
    auto wordsOf = [&](Value index) {
      return SplitEntry{rows, index, count, share.cuts, base}.words();
    };
    Value entries;
    if (balance) {
      auto [first, later] = balance->place(blocks, share);
      b.stream(b.mul(blocks, count), {}, [&](Value index, ValueRange) {
        write(split, b.add(b.select(b.lt(index, blocks), first, b.sub(later, blocks)), index),
              wordsOf(index));
        return Values();
      });
      entries = balance->entries();
    } else {
      entries = append(split, b.i32(0), b.mul(blocks, count), wordsOf);
    }
    return {entries, append(merges, b.i32(0), merged, [&](Value query) -> Values {
              return {qOffsets ? b.i32(0) : rows.batch, b.add(rows.first, query),
                      b.add(base, b.mul(query, queryPartials)), count,
                      problem.invariant ? share.cuts.first : b.i32(0)};
            })};
  });
  publish(split, totals[0],
          problem.kvHeads * valueChunks(problem, op.getSplitAttr().getPlan().getWidth()));
  publish(merges, totals[1], mergeItems);
}

void PlanKernel::build() {
  b.forWork([&](Value item) {
    Value bins = split.queue && problem.balances() ? b.local("bins", Balance::kBins) : nullptr;
    auto list = [&] {
      if (split.queue)
        b.when(b.gt(b.dim(split.entries, 0), 0), [&] { listSplit(bins); });
      if (tiled.queue)
        b.when(b.gt(b.dim(tiled.entries, 0), 0), [&] { listTiled(); });
    };
    if (warmed.arrays.empty())
      return list();
    b.when(b.eq(item, 0), list, [&] {
      buildFirstKeys(b, problem, warmed, b.sub(item, 1), sequences, [&](Value batch) {
        return Sequence(b, op, *this, {batch, b.i32(0), queries}).keysOf(b, b.i32(0), queries);
      });
    });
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
              {"merge_items", &mergeItems},
              {"tiled_queue", &tiled.queue},
              {"tiled", &tiled.entries},
              {"split_queue", &split.queue},
              {"split", &split.entries},
              {"merge_queue", &merges.queue},
              {"merges", &merges.entries},
              {"page_table", &warmed.pageTable}});
  for (Value &array : warmed.arrays)
    all.emplace_back("warmed", &array);
  return all;
}

void buildPlan(TileBuilder &b, AttentionOp op, const PlanArguments &arguments) {
  PlanKernel(b, op, arguments).build();
}

} // namespace raddle
