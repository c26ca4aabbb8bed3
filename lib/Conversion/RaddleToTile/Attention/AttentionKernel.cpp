// The attention kernel: an online softmax over streamed blocks of keys.
#include "Conversion/RaddleToTile/Attention/AttentionKernels.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"
#include "raddle/Routing/Work.h"

#include <limits>
#include <numbers>

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

using Elements = TileBuilder::Elements;

class AttentionKernel : AttentionArguments {
public:
  AttentionKernel(TileBuilder &builder, AttentionOp op, PlanAttr plan,
                  const AttentionArguments &arguments)
      : AttentionArguments(arguments), b(builder), op(op), problem(problemOf(op)),
        rows(plan.getRows()), keys(plan.getKeys()),
        depth(tileChannels(problem.headDim, plan.getDepth())),
        width(tileChannels(problem.valueDim, plan.getWidth())), chunks(valueChunks(problem, width)),
        sharing(problem.headsPerKVHead()), fold(partOut ? sharing : 1), real(sumType(q)) {}

  void build();

private:
  Rows locate(Value item);
  Rows locatePart(Value item);
  /// Narrows `k` and `v` to what may be read, and returns the item's steps.
  Value findKeys(const Sequence &sequence);
  /// A word of this item's row of the block map, or `otherwise` if a cap left no room for a map.
  Value readMap(Value column, Term otherwise);
  /// The first position of an invariant partition.
  Value startOf(Value partition);
  /// The view and the indices at which this item's rows lie in `view`. Unless `bounded`, other
  /// sequences' rows may be among them.
  std::pair<Value, Values> rowsIn(Value view, bool bounded);
  Value queryOf(Value tileRow) { return b.div(tileRow, fold); }
  Value headOf(Value tileRow) { return b.add(head, b.rem(tileRow, fold)); }
  /// Applies `body` to each score, with its tile row and its slot.
  Value mapScores(Value scores, Value key, function_ref<Value(Value, Value, Value)> body);
  Value changeScores(const Sequence &sequence, Value scores, Value key);
  Value maskEdges(const Sequence &sequence, Value scores, Value key, Value cuts);
  Value rateFor(Value shift);
  /// The products of the item's queries with the keys from `key` on.
  Value multiply(Value key);
  Values placeOfProducts(Value key);
  /// The entry of the block map for a step, and the first key of that step.
  Value entryOf(Value step);
  Value keyOf(Value step, Value entry);
  Values attend(const Sequence &sequence, Value step, ValueRange state);
  void finish(Value acc, Value shift, Value partialTotal);
  void compute(Value tile);

  TileBuilder &b;
  AttentionOp op;
  AttentionProblem problem;
  int64_t rows, keys, depth, width, chunks, sharing;
  /// The query heads that take turns in a tile's rows.
  int64_t fold;
  Type real;

  /// The work item. Its first row, within its sequence, may be negative.
  Rows own;
  Value head, kvHead, row;
  /// Its first channel of the values, its queries if one tile holds them, and its tile of
  /// `products`.
  Value channel, queries, ownProducts;
  /// On the split route: its part, of `parts`, and its entry's kSkipped and kBase.
  Value part, firstPart, firstPartial;
  /// The indices in `k` and `v` before a key's.
  Values keyMatrix;
  /// The key of step 0, this item's first step, and its row of the block map.
  Value firstKey, firstStep, mapRow;
};

Rows AttentionKernel::locate(Value item) {
  int64_t heads = std::max<int64_t>(problem.queryHeads, 1);
  // A listed run of blocks is laid out like a batch of its one sequence.
  Values entry;
  Value lq = b.dim(q, kRow), lastRow = endOfTiles(b, problem, lq);
  if (work.entries) {
    entry = readEntry(b, work, b.div(item, heads), kBase + 1, nullptr);
    item = b.add(b.mul(entry[kIndex], heads), b.rem(item, heads));
    blocks = entry[kCount];
    group = entry[kBase];
    lq = entry[kQueries];
    lastRow = b.sub(endOfTiles(b, problem, lq), b.mul(entry[kSkipped], rows));
  }
  Value flatHead;
  if (!problem.masked) {
    flatHead = b.div(item, blocks);
    row = b.mul(b.rem(item, blocks), rows);
  } else {
    // Later rows see more keys, so they go first. Counting from the last item puts the short
    // group of heads first.
    Value allHeads = b.mul(b.dim(q, kBatch), heads);
    Value remaining = b.sub(b.sub(b.mul(allHeads, blocks), 1), item);
    Value groupItems = b.mul(group, blocks);
    Value firstHead = b.mul(b.div(remaining, groupItems), group);
    Value inGroup = b.rem(remaining, groupItems);
    Value groupHeads = b.min(group, b.sub(allHeads, firstHead));
    flatHead = b.add(firstHead, b.rem(inGroup, groupHeads));
    row = b.sub(lastRow, b.mul(b.sub(blocks, b.div(inGroup, groupHeads)), rows));
  }
  b.named("row", row);
  head = b.named("head", work.entries ? flatHead : b.rem(flatHead, heads));
  kvHead = b.named("kv_head", b.div(head, sharing));
  if (work.entries)
    return {b.named("batch", entry[kSequence]), entry[kFirstRow], b.named("lq", lq)};
  return {b.named("batch", b.div(flatHead, heads)), b.i32(0), b.named("lq", lq)};
}

Rows AttentionKernel::locatePart(Value item) {
  int64_t kvHeads = std::max<int64_t>(problem.kvHeads, 1);
  // Items that run together read the same slots of each head, which are often adjacent.
  kvHead = b.named("kv_head", b.rem(item, kvHeads));
  head = b.named("head", b.mul(kvHead, sharing));
  Value number = b.div(item, kvHeads);
  auto even = [&]() -> Values {
    Value each = b.mul(blocks, parts), batch = b.div(number, each), lq = b.dim(q, kRow);
    return {batch,
            b.i32(0),
            lq,
            b.rem(number, each),
            parts,
            b.i32(0),
            b.mul(b.mul(batch, b.mul(lq, fold)), parts)};
  };
  Values entry =
      readEntry(b, work, number, kBase + 1, parts ? function_ref<Values()>(even) : nullptr);
  Value lq = b.named("lq", problem.ragged ? entry[kQueries] : b.dim(q, kRow));
  Value ownBlocks = b.ceilDiv(b.mul(lq, fold), rows);
  row = b.named("row", b.mul(b.rem(entry[kIndex], ownBlocks), rows));
  part = b.named("part", b.div(entry[kIndex], ownBlocks));
  parts = entry[kCount];
  firstPart = entry[kSkipped];
  firstPartial = entry[kBase];
  return {b.named("batch", entry[kSequence]), problem.ragged ? entry[kFirstRow] : b.i32(0), lq};
}

Value AttentionKernel::startOf(Value partition) {
  Value doublings = b.max(b.sub(b.div(partition, kInvariantsPerWidth), 1), 0);
  return b.mul(b.shiftLeft(b.sub(partition, b.mul(doublings, kInvariantsPerWidth)), doublings),
               kInvariantWidth);
}

Value AttentionKernel::readMap(Value column, Term otherwise) {
  Value word = b.make<ReadOp>(map.entries, Values{mapRow, column});
  return map.run ? b.select(b.gt(b.dim(map.entries, 0), 0), word, otherwise) : word;
}

Value AttentionKernel::findKeys(const Sequence &sequence) {
  // Slots before the first that a row sees may hold anything.
  Span span = sequence.spanOf(b, row, {.rows = rows, .keys = keys}, fold);
  Value begin = span.begin, end = span.end, steps = span.steps;
  keyMatrix = {kvOffsets ? b.i32(0) : own.batch, kvHead};
  bool fromPosition = problem.invariant && part;
  if (problem.cached || (fromPosition && sequence.hidesBehind())) {
    k = b.named("live_k", b.rows(k, keyMatrix, begin, sequence.length, table));
    v = b.named("live_v", b.rows(v, keyMatrix, begin, sequence.length, table));
    keyMatrix.clear();
  }
  firstKey = span.firstKey;
  firstStep = b.i32(0);
  if (fromPosition) {
    auto slotOf = [&](Value partition) { return b.add(sequence.firstSlot, startOf(partition)); };
    Value partition = b.add(firstPart, part);
    begin = b.max(begin, slotOf(partition));
    end = b.min(end, slotOf(b.add(partition, 1)));
    firstKey = b.select(b.lt(begin, end),
                        b.sub(begin, b.rem(b.sub(begin, sequence.firstSlot), keys)), end);
    return b.named("steps", b.ceilDiv(b.sub(end, firstKey), keys));
  }
  if (map.entries) {
    mapRow = mapRowOf(b, problem, static_cast<bool>(part), own, row, part ? kvHead : head);
    steps = readMap(b.i32(kMapCount), steps);
  }
  if (part) {
    Value each = b.ceilDiv(steps, parts), before = b.min(b.mul(part, each), steps);
    steps = b.min(each, b.sub(steps, before));
    if (map.entries)
      firstStep = before;
    else
      firstKey = b.add(firstKey, b.mul(before, keys));
  }
  return b.named("steps", steps);
}

std::pair<Value, Values> AttentionKernel::rowsIn(Value view, bool bounded) {
  Values at = {problem.ragged ? b.i32(0) : own.batch, head};
  Value first = b.mul(own.first, fold);
  if (fold > 1 || (bounded && problem.ragged)) {
    view = b.rows(view, at, first, b.add(first, b.mul(own.count, fold)), nullptr, fold);
    at.clear();
  }
  at.push_back(b.add(first, row));
  return {view, at};
}

Value AttentionKernel::mapScores(Value scores, Value key,
                                 function_ref<Value(Value, Value, Value)> body) {
  return b.map({scores, b.named("i", b.iota(rows, 1, row)), b.named("j", b.iota(1, keys, key))},
               [&](Elements x) { return body(x[0], x[1], x[2]); });
}

Value AttentionKernel::changeScores(const Sequence &sequence, Value scores, Value key) {
  Formula formula = Formula::ofScore(op);
  return b.named("changed", mapScores(scores, key, [&](Value score, Value r, Value slot) {
                   score = b.mul(score, factor);
                   if (op.getSoftcap())
                     score = b.make<math::TanhOp>(score);
                   if (!formula.result)
                     return score;
                   Variables variables = sequence.variables(b, headOf(r), queryOf(r), slot);
                   variables[Formula::kScore] = softcap ? b.mul(score, softcap) : score;
                   return FormulaEmitter(b, formula, scoreTables).at(formula.result, variables);
                 }));
}

/// Sets unseen keys' scores to -inf, in the blocks that have any. The bits of `cuts` say which
/// halves of the mask's predicate may hide some. Most blocks that need one test need no other, so
/// each test has its own branch.
Value AttentionKernel::maskEdges(const Sequence &sequence, Value scores, Value key, Value cuts) {
  auto hideWhen = [&](Value condition, Value times, function_ref<Value(Value, Value)> sees) {
    auto hide = [&]() -> Values {
      return {mapScores(scores, key, [&](Value score, Value r, Value slot) {
        Value seen = sees(r, slot);
        return b.select(seen, times ? b.mul(score, times) : score,
                        -std::numeric_limits<double>::infinity());
      })};
    };
    scores = b.named("masked", b.choose(condition, hide, [&] { return Values{scores}; })[0]);
  };
  bool boundedBelow = sequence.hidesBehind() || (starts && problem.pageSize > 1);
  Value edge = b.bitOr(b.gt(b.add(key, keys - 1), sequence.lastSeenBy(b, queryOf(row))),
                       b.ne(prescale, 1.0));
  if (boundedBelow)
    edge = b.bitOr(edge, b.lt(key, sequence.firstSeenBy(b, queryOf(b.add(row, rows - 1)))));
  hideWhen(b.named("edge", edge), prescale, [&](Value r, Value slot) {
    Value seen = b.le(slot, sequence.lastSeenBy(b, queryOf(r)));
    return boundedBelow ? b.bitAnd(seen, b.le(sequence.firstSeenBy(b, queryOf(r)), slot)) : seen;
  });
  const Formula &mask = sequence.mask;
  for (auto [half, bit] :
       {std::pair(mask.pairwise, kCutPairwise), std::pair(mask.blockwise, kCutBlockwise)})
    if (half)
      hideWhen(b.named("cut", b.ne(b.bitAnd(cuts, bit), 0)), nullptr, [&](Value r, Value slot) {
        return FormulaEmitter(b, mask, maskTables)
            .at(half, sequence.variables(b, headOf(r), queryOf(r), slot));
      });
  return scores;
}

Value AttentionKernel::rateFor(Value shift) {
  // From this magnitude on, rounding a row's shift could move an exponent by more than 1.
  double large = real.isF64() ? 0x1p53 : 0x1p24;
  return b.select(b.lt(b.make<math::AbsFOp>(shift), large), rate, exactRate);
}

static Values followedBy(Values indices, ValueRange more) {
  llvm::append_range(indices, more);
  return indices;
}

Value AttentionKernel::multiply(Value key) {
  auto loadKeys = [&](Value first) {
    return b.named("keys", b.loadTile(k, followedBy(keyMatrix, {key, first}), keys, depth));
  };
  if (queries)
    return b.dotTransposed(queries, loadKeys(b.i32(0)));
  auto [matrix, at] = rowsIn(q, /*bounded=*/false);
  return b.stream(b.i32(llvm::divideCeil(problem.headDim, depth)), b.splat(rows, keys, 0, real),
                  [&](Value step, ValueRange sums) -> Values {
                    Value first = b.mul(step, depth);
                    Value some =
                        b.named("queries", b.loadTile(matrix, followedBy(at, first), rows, depth));
                    return {b.dotTransposed(some, loadKeys(first), sums[0])};
                  })[0];
}

Values AttentionKernel::placeOfProducts(Value key) {
  return {ownProducts, b.min(row, 0), b.sub(key, firstKey)};
}

Value AttentionKernel::entryOf(Value step) {
  constexpr int64_t kCutByBoth = kCutPairwise | kCutBlockwise;
  if (!map.entries)
    return b.i32(kCutByBoth);
  Value number = b.add(step, firstStep);
  return readMap(b.add(map.run ? b.div(number, map.run) : number, kMapEntries), kCutByBoth);
}

Value AttentionKernel::keyOf(Value step, Value entry) {
  Value block = map.entries ? b.div(entry, kMapStep) : step;
  if (map.run)
    block = b.add(b.mul(block, map.run), b.rem(b.add(step, firstStep), map.run));
  return b.named("key", b.add(firstKey, b.mul(block, keys)));
}

/// One step of the online softmax. Returns the next `acc`, `shift` and `total`, and with a block
/// map the next step's entry.
Values AttentionKernel::attend(const Sequence &sequence, Value step, ValueRange state) {
  Value entry = entryOf(step), key = keyOf(step, entry);
  Value acc = b.named("acc", state[0]), shift = b.named("shift", state[1]),
        total = b.named("total", state[2]);
  auto times = [&](Elements x) { return b.mul(x[0], x[1]); };
  Value scores = b.named("scores", products ? b.loadTile(products, placeOfProducts(key), rows, keys)
                                            : multiply(key));
  // Only the loads use the entry that this step read, and on a GPU they run ahead. The scores use
  // one from the step before, so that the first dot need not wait for memory.
  Value scoredKey = key;
  if (map.entries)
    scoredKey = keyOf(step, entry = state[3]);
  scores = maskEdges(sequence, factor ? changeScores(sequence, scores, scoredKey) : scores,
                     scoredKey, entry);
  Value nextEntry = map.entries ? b.named("next_entry", entryOf(b.add(step, 1))) : nullptr;

  Value top = b.named("top", b.reduce(Combiner::Max, scores, 1));
  Value newShift = b.named("new_shift", b.map({shift, top}, [&](Elements x) {
    return b.max(x[0], b.mul(x[1], rateFor(b.mul(x[1], rate))));
  }));
  Value weights = b.named("weights", b.map({scores, newShift}, [&](Elements x) -> Value {
    return b.make<math::Exp2Op>(b.fma(x[0], rateFor(x[1]), b.make<arith::NegFOp>(x[1])));
  }));
  Value decay = b.named("decay", b.map({shift, newShift}, [&](Elements x) -> Value {
    return b.make<math::Exp2Op>(b.sub(x[0], x[1]));
  }));
  total = b.named("decayed_total", b.map({total, decay}, times));
  total = b.named("new_total", b.reduce(Combiner::Sum, weights, kPartialColumns, total));

  acc = b.named("decayed_acc", b.map({acc, decay}, times));
  weights =
      b.named("rounded", b.convert(weights, op.getQ().getType().getElementType(), /*loose=*/true));
  Value values =
      b.named("values", b.loadTile(v, followedBy(keyMatrix, {key, channel}), keys, width));
  acc = b.named("new_acc", b.dot(weights, values, acc));
  Values next = {acc, newShift, total};
  if (nextEntry)
    next.push_back(nextEntry);
  return next;
}

void AttentionKernel::finish(Value acc, Value shift, Value partialTotal) {
  Value total = b.named("sum", b.reduce(Combiner::Sum, partialTotal, 1));
  Value inverse = b.named("inverse", b.map(total, [&](Elements x) {
    return b.select(b.eq(x[0], 0.0), 0.0, b.div(1.0, x[0]));
  }));
  Value mean =
      b.named("mean", b.map({acc, inverse}, [&](Elements x) { return b.mul(x[0], x[1]); }));
  Value logarithm = b.named("log_sum", b.map({shift, total}, [&](Elements x) {
    Value trueShift = b.mul(x[0], b.div(rate, rateFor(x[0])));
    return b.mul(b.add(trueShift, b.make<math::Log2Op>(x[1]).getResult()), std::numbers::ln2);
  }));
  auto storeResults = [&] {
    Value wholeMean = mean, wholeLog = logarithm;
    if (sinks)
      addSinks(b, sinks, b.map(b.iota(rows, 1, row), [&](Elements x) { return headOf(x[0]); }),
               wholeMean, wholeLog);
    for (auto [tile, view] : {std::pair(wholeMean, out), std::pair(wholeLog, lse)}) {
      if (!view)
        continue;
      auto [matrix, at] = rowsIn(view, /*bounded=*/true);
      // `lse` has no place for any but the first channels.
      b.storeTile(tile, matrix, followedBy(at, channel));
    }
  };
  if (!part)
    return storeResults();
  b.when(b.eq(parts, 1), storeResults, [&] {
    Value end = b.add(firstPartial, b.mul(b.mul(own.count, fold), parts));
    for (auto [tile, view] : {std::pair(mean, partOut), std::pair(logarithm, partLse)})
      b.storeTile(tile, b.slice(view, 1, b.add(firstPartial, part), end, parts),
                  {kvHead, row, channel});
  });
}

void AttentionKernel::compute(Value tile) {
  own = partOut ? locatePart(tile) : locate(tile);
  if (depth >= problem.headDim && !(products && out)) {
    auto [matrix, at] = rowsIn(q, /*bounded=*/false);
    queries = b.named("queries", b.loadTile(matrix, followedBy(at, b.i32(0)), rows, depth));
  }
  Sequence sequence(b, op, *this, own);
  Value steps = findKeys(sequence);
  if (!out) {
    b.stream(steps, {}, [&](Value step, ValueRange) {
      Value key = b.named("key", b.add(firstKey, b.mul(step, keys)));
      b.storeTile(multiply(key), products, placeOfProducts(key));
      return Values();
    });
    return;
  }
  // A finite first shift gives rows that see nothing a weight of 0, where -inf would give NaN.
  Values state = {b.splat(rows, width, 0, real), b.splat(rows, 1, lowestOf(real), real),
                  b.splat(rows, kPartialColumns, 0, real)};
  if (map.entries)
    state.push_back(entryOf(b.i32(0)));
  state = b.stream(steps, state,
                   [&](Value step, ValueRange carried) { return attend(sequence, step, carried); });
  finish(b.named("final", state[0]), state[1], state[2]);
}

void AttentionKernel::build() {
  b.forWork(
      [&](Value item) {
        int64_t each = out ? chunks : 1;
        channel = b.mul(b.rem(item, each), width);
        Value tile = b.div(item, each);
        if (!products)
          return compute(tile);
        ownProducts = tile;
        tile = b.add(tile, firstTile);
        if (!work.queue)
          return compute(tile);
        b.when(b.lt(tile, b.div(b.make<ReadOp>(work.queue, b.i32(0)).getValue(), chunks)),
               [&] { compute(tile); });
      },
      products ? nullptr : work.queue);
}

} // namespace

ArgumentList AttentionArguments::list() {
  ArgumentList all = {{"q", &q},
                      {"k", &k},
                      {"v", &v},
                      {"out", &out},
                      {"lse", &lse},
                      {"page_table", &table},
                      {"prescale", &prescale},
                      {"rate", &rate},
                      {"exact_rate", &exactRate}};
  all.append(SequenceArguments::list());
  all.append({{"blocks", &blocks},
              {"group", &group},
              {"parts", &parts},
              {"part_out", &partOut},
              {"part_lse", &partLse},
              {"queue", &work.queue},
              {"entries", &work.entries},
              {"factor", &factor},
              {"softcap", &softcap},
              {"sinks", &sinks},
              {"map", &map.entries},
              {"run", &map.run},
              {"products", &products},
              {"first_tile", &firstTile}});
  for (Value &each : llvm::concat<Value>(maskTables, scoreTables))
    all.emplace_back("table", &each);
  return all;
}

void buildAttention(TileBuilder &b, AttentionOp op, PlanAttr plan,
                    const AttentionArguments &arguments) {
  AttentionKernel(b, op, plan, arguments).build();
}

} // namespace raddle
