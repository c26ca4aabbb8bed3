// The planning kernel: it turns the lengths on the device into lists of work for the other kernels.
#include "Conversion/RaddleToTile/Attention/AttentionKernels.h"
#include "Conversion/RaddleToTile/Attention/Balance.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"
#include "raddle/Routing/Work.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

/// Under a mask, one in this many of each sequence's blocks, its lightest, make a run of their own.
/// They fill the gaps that heavy blocks leave at the end of the launch. A sequence whose heads do
/// not fit the L2 together stays whole, since it would have to be read twice. So do whole prompts
/// that have left the L2 by the end.
constexpr int64_t kLightShare = 4;
/// Beside the split route, the tiled route's items take this much longer. After it, they start when
/// this much of its time has passed, since its blocks do not all end at once.
constexpr double kContention = 1.1, kBeforeOverlap = 0.82;
/// The split route gets this much more than its part of the work. The tiled route takes over the
/// blocks of a split route that ends early, but not the other way round.
constexpr double kMargin = 1.1;
/// Runs are listed in this many tiers of their keys, the longest first.
constexpr int64_t kTiers = 3;

/// Adjacent blocks of one sequence on the tiled route.
struct Run {
  /// All but its `index`.
  TiledEntry entry;
  /// Those that its last block sees.
  Value keys;
};

class PlanKernel : PlanArguments {
public:
  PlanKernel(TileBuilder &builder, AttentionOp op, const PlanArguments &arguments)
      : PlanArguments(arguments), b(builder), op(op), problem(problemOf(op)) {}

  void build();

private:
  /// Runs `body` on each sequence, and returns what it gives for the last.
  Values scan(function_ref<Values(const Sequence &)> body);
  Term tileRows() { return tiledRows ? Term(tiledRows) : op.getPlanAttr().getRows(); }
  /// The sequence's blocks of rows on each route; one of the two is 0.
  Value tiledBlocks(const Sequence &sequence);
  Value splitBlocks(const Sequence &sequence);
  Value isShort(const Sequence &sequence);
  SplitSize sizeOf(const Sequence &sequence);
  /// The sequence's partitions, where they do not depend on other sequences.
  Share fixedShareOf(const Sequence &sequence);
  /// Under `invariant(all)`, a sequence is cut at all of those, or else not at all. This is for the
  /// steps of a scan, and `total` is the sum of all sequences' `stepsOf`.
  Share wholeOrCut(const Sequence &sequence, Value total, Value filling);
  Value stepsOf(const Sequence &sequence);
  /// How many of the split route's entries run at a time, beside the tiled route's items.
  Value countFilling();

  void write(const WorkList &list, Value entry, const Values &words);
  /// Lists `count` entries after those of earlier sequences, and returns the total so far.
  Value append(const WorkList &list, Value before, Value count, function_ref<Values(Value)> words);
  std::array<Run, 2> runsOf(const Sequence &sequence);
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
  return b.select(isShort(sequence), 0, b.ceilDiv(sequence.rows.count, tileRows()));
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
    return b.narrow(
        invariantPartOf(b, b.wide(b.sub(slot, sequence.firstSlot)), invariantWidthOf(problem)));
  };
  Value first = partOf(begin);
  return {b.add(b.sub(partOf(b.max(b.sub(end, 1), begin)), first), 1), {first, b.i32(0)}, nullptr};
}

Value PlanKernel::stepsOf(const Sequence &sequence) {
  SplitSize size = sizeOf(sequence);
  return b.mul(b.wide(size.blocks), b.wide(size.steps));
}

/// Those that are cut are the long ones, and the last ones, whose small items even out the end.
/// They take the scratch in turn, while it lasts.
Share PlanKernel::wholeOrCut(const Sequence &sequence, Value total, Value filling) {
  Share share = fixedShareOf(sequence);
  Value isLong = b.gt(b.wide(sizeOf(sequence).steps), b.div(total, b.wide(b.mul(filling, 2))));
  Value isLate = b.gt(b.soFar(Combiner::Sum, stepsOf(sequence)), b.sub(total, b.div(total, 4)));
  Value wanted =
      b.bitAnd(b.bitAnd(isShort(sequence), b.gt(share.count, 1)), b.bitOr(isLong, isLate));
  Value rows =
      b.mul(b.mul(b.wide(sequence.rows.count), b.wide(share.count)), problem.headsPerKVHead());
  Value fits =
      b.le(b.soFar(Combiner::Sum, b.select(wanted, rows, 0)), mostInvariantPartials(problem));
  share.count = b.select(b.bitAnd(wanted, fits), share.count, 1);
  return share;
}

Value PlanKernel::countFilling() {
  const Split &own = *problem.given.split;
  int64_t all = fillingEntries(problem, own);
  if (!tiled.queue || own.share == 0 || own.share == 100 || own.times.cost == 0)
    return b.i32(all);
  auto real = [&](Value count) -> Value { return b.make<arith::SIToFPOp>(b.getF32Type(), count); };
  auto whole = [&](Value x) -> Value { return b.make<arith::FPToSIOp>(b.getI32Type(), x); };
  auto roundUp = [&](Value x) -> Value { return b.make<math::CeilOp>(x); };
  auto times = [&](Value x, int64_t n) { return b.mul(x, static_cast<double>(n)); };
  // Times are in the units of `#raddle.split`.
  auto timeOf = [&](std::pair<Value, Value> keys, int64_t each) {
    return times(real(b.add(b.sub(keys.second, keys.first), kItemKeys)), each);
  };
  int64_t each = problem.kvHeads * valueChunks(problem, own.tiling.width);
  Values sums = scan([&](const Sequence &sequence) -> Values {
    Value count = sequence.rows.count, rows = b.min(count, tileRows());
    Value middle = b.div(b.sub(count, rows), 2), blocks = tiledBlocks(sequence);
    Value item = timeOf(sequence.keysOf(b, middle, b.add(middle, rows)), 100);
    Value items =
        times(real(blocks), problem.queryHeads * valueChunks(problem, op.getPlanAttr().getWidth()));
    Value block = timeOf(sequence.keysOf(b, b.i32(0), count), own.times.cost * each);
    return {b.soFar(Combiner::Sum, b.mul(real(splitBlocks(sequence)), block)),
            b.soFar(Combiner::Sum, b.mul(items, item)), b.soFar(Combiner::Sum, items)};
  });
  Value mine = b.mul(sums[0], kMargin), part = b.div(mine, b.max(b.add(mine, sums[1]), 1.0));
  int64_t most = std::max<int64_t>(all * own.share / 100, 1);
  Value wanted = b.min(b.add(whole(times(part, all)), 1), most);

  // Items take whole waves, so long ones that find no place beside the split route can cost more
  // than sharing saves. From here on, times count in the tiled route's mean item.
  auto fill = static_cast<double>(own.fill);
  Value items = sums[2], unit = b.div(items, b.max(sums[1], 1.0));
  double slowest = std::max(1.0, static_cast<double>(own.times.read) / own.times.cost);
  Value alone = b.mul(b.mul(sums[0], unit), slowest / fill), taken = times(real(wanted), each);
  Value beside = b.max(b.div(b.mul(mine, unit), taken), alone);
  Value others = b.max(b.sub(fill, taken), 1.0);
  Value late = b.sub(items, b.mul(others, roundUp(b.div(beside, kContention))));
  Value shared = b.select(b.gt(late, 0.0), b.add(beside, roundUp(b.div(late, fill))),
                          b.max(beside, b.mul(roundUp(b.div(items, others)), kContention)));
  Value inTurn = b.add(b.mul(alone, kBeforeOverlap), roundUp(b.div(items, fill)));
  return b.named("filling", b.select(b.lt(shared, inTurn), wanted, all));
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

std::array<Run, 2> PlanKernel::runsOf(const Sequence &sequence) {
  Term rows = tileRows();
  Value blocks = tiledBlocks(sequence), light = b.i32(0);
  Value group =
      headGroup(b, problem, b.sub(sequence.length, sequence.firstSlot), b.i64(problem.queryHeads));
  if (problem.uneven()) {
    Value fits = b.eq(group, problem.queryHeads);
    if (problem.raggedKeys) {
      int64_t kept = kHeadGroupBytes / problem.keyBytes() / std::max<int64_t>(problem.kvHeads, 1);
      fits = b.bitAnd(fits, b.lt(b.sub(capacity, sequence.length), kept));
    }
    light = b.select(fits, b.div(blocks, kLightShare), 0);
  }
  auto run = [&](Value count, Value after) -> Run {
    Value end = b.max(b.sub(sequence.rows.count, b.mul(after, rows)), 0);
    auto [first, last] = sequence.keysOf(b, b.max(b.sub(end, rows), 0), end);
    return {{sequence.rows, nullptr, count, after, group},
            b.select(b.gt(count, 0), b.sub(last, first), 0)};
  };
  Value heavy = b.sub(blocks, light);
  return {run(heavy, b.i32(0)), run(light, heavy)};
}

void PlanKernel::listTiled() {
  // Whole prompts gain less by their order than finding it costs. Their runs are the tiers.
  int64_t tiers = problem.raggedKeys ? 2 : kTiers;
  Value most = problem.raggedKeys ? nullptr : scan([&](const Sequence &sequence) -> Values {
    return {b.soFar(Combiner::Max, runsOf(sequence)[0].keys)};
  })[0];
  auto isIn = [&](int64_t tier, const std::array<Run, 2> &runs, int64_t i) {
    if (!most)
      return b.constant(b.getI1Type(), i == tier ? 1 : 0);
    return b.eq(b.div(b.max(b.sub(most, runs[i].keys), 0), b.add(b.div(most, kTiers), 1)), tier);
  };
  auto blocksIn = [&](int64_t tier, const std::array<Run, 2> &runs, int64_t i) {
    return b.select(isIn(tier, runs, i), runs[i].entry.blocks, 0);
  };
  Values totals = scan([&](const Sequence &sequence) {
    std::array<Run, 2> runs = runsOf(sequence);
    Values sums;
    for (int64_t tier = 0; tier < tiers - 1; ++tier)
      sums.push_back(
          b.soFar(Combiner::Sum, b.add(blocksIn(tier, runs, 0), blocksIn(tier, runs, 1))));
    return sums;
  });
  Value entries = scan([&](const Sequence &sequence) -> Values {
    std::array<Run, 2> runs = runsOf(sequence);
    Values firsts(2, b.i32(0));
    Value earlier = b.i32(0);
    for (int64_t tier = 0; tier < tiers; ++tier) {
      Value heavy = blocksIn(tier, runs, 0), both = b.add(heavy, blocksIn(tier, runs, 1));
      Value first = b.add(earlier, b.prefix(Combiner::Sum, both));
      firsts[0] = b.select(isIn(tier, runs, 0), first, firsts[0]);
      firsts[1] = b.select(isIn(tier, runs, 1), b.add(first, heavy), firsts[1]);
      earlier = tier < tiers - 1 ? b.add(earlier, totals[tier]) : b.add(first, both);
    }
    for (size_t i = 0; i < runs.size(); ++i)
      b.stream(runs[i].entry.blocks, {}, [&](Value index, ValueRange) {
        runs[i].entry.index = index;
        write(tiled, b.add(firsts[i], index), runs[i].entry.words());
        return Values();
      });
    return {earlier};
  })[0];
  int64_t each = problem.queryHeads * valueChunks(problem, op.getPlanAttr().getWidth());
  publish(b, tiled.queue, b.mul(entries, each));
}

void PlanKernel::listSplit(Value bins) {
  Value filling = countFilling(), total, wholeEntries;
  std::optional<Balance> balance;
  if (problem.allQueries) {
    auto sum = [&](function_ref<Value(const Sequence &)> term) {
      return scan(
          [&](const Sequence &own) -> Values { return {b.soFar(Combiner::Sum, term(own))}; })[0];
    };
    total = sum([&](const Sequence &own) { return stepsOf(own); });
    wholeEntries = sum([&](const Sequence &own) {
      return b.select(b.eq(wholeOrCut(own, total, filling).count, 1), splitBlocks(own), 0);
    });
  } else if (bins) {
    Value blocks = b.ceilDiv(b.mul(qOffsets ? b.i32(1) : queries, problem.headsPerKVHead()),
                             op.getSplitAttr().getPlan().getRows());
    balance.emplace(b, problem, bins, filling, blocks, parts,
                    [&](function_ref<Value(SplitSize)> body) {
                      return scan([&](const Sequence &sequence) -> Values {
                        return {body(sizeOf(sequence))};
                      })[0];
                    });
  }
  Values totals = scan([&](const Sequence &sequence) -> Values {
    const Rows &rows = sequence.rows;
    Value blocks = splitBlocks(sequence);
    Share share = balance ? balance->shareOf(sizeOf(sequence))
                  : total ? wholeOrCut(sequence, total, filling)
                          : fixedShareOf(sequence);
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
    } else if (total) {
      // The whole sequences are the larger items, so they go first.
      Value whole = b.eq(count, 1);
      append(split, b.i32(0), b.select(whole, blocks, 0), wordsOf);
      entries = append(split, wholeEntries, b.select(whole, 0, b.mul(blocks, count)), wordsOf);
    } else {
      entries = append(split, b.i32(0), b.mul(blocks, count), wordsOf);
    }
    return {entries, append(merges, b.i32(0), merged, [&](Value query) -> Values {
              return {qOffsets ? b.i32(0) : rows.batch, b.add(rows.first, query),
                      b.add(base, b.mul(query, queryPartials)), count,
                      problem.invariant ? share.cuts.first : b.i32(0)};
            })};
  });
  int64_t each = problem.kvHeads * valueChunks(problem, op.getSplitAttr().getPlan().getWidth());
  Value alone = b.eq(filling, fillingEntries(problem, *problem.given.split));
  Value blocks = b.select(alone, INT32_MAX, b.mul(filling, each));
  publish(b, split.queue, b.mul(totals[0], each), blocks);
  publish(b, merges.queue, b.mul(totals[1], mergeItems));
}

void PlanKernel::build() {
  b.forWork([&](Value item) {
    Value bins = split.queue && problem.balances() ? b.local("bins", Balance::kBins) : nullptr;
    int64_t lists = 0;
    auto list = [&](const WorkList &own, function_ref<void()> body) {
      if (own.queue)
        b.when(b.bitAnd(b.eq(item, lists++), b.gt(b.dim(own.entries, 0), 0)), body);
    };
    list(split, [&] { listSplit(bins); });
    list(tiled, [&] { listTiled(); });
    if (!warmed.arrays.empty())
      b.when(b.gt(item, lists - 1), [&] {
        buildFirstKeys(b, problem, warmed, b.sub(item, lists), sequences, [&](Value batch) {
          return Sequence(b, op, *this, {batch, b.i32(0), queries}).keysOf(b, b.i32(0), queries);
        });
      });
  });
}

} // namespace

void publish(TileBuilder &b, Value queue, Value items, Term blocks) {
  b.make<WriteOp>(items, queue, b.i32(0));
  b.make<WriteOp>(b.i32(0), queue, b.i32(1));
  b.make<WriteOp>(b.i32(blocks), queue, b.i32(2));
}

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
              {"tiled_rows", &tiledRows},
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
