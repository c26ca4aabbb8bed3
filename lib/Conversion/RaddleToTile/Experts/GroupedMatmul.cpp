// The grouped matmul: one kernel, with a gather before it and an activation after it.
#include "Conversion/RaddleToTile/Experts/EarlyCodes.h"
#include "Conversion/RaddleToTile/Experts/EarlyDealing.h"
#include "Conversion/RaddleToTile/Experts/EarlyWeights.h"
#include "Conversion/RaddleToTile/Experts/ExpertRows.h"
#include "Conversion/RaddleToTile/Experts/Overlap.h"
#include "Conversion/RaddleToTile/Experts/Weights.h"
#include "Conversion/RaddleToTile/Offsets.h"
#include "Conversion/RaddleToTile/Quantized/Quantize.h"
#include "Conversion/RaddleToTile/Quantized/Writer.h"
#include "raddle/Routing/Matmul.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

using Elements = TileBuilder::Elements;
using Strips = SmallVector<Strip, 2>;

/// An FP8 dot's result needs registers beside the sums, so it has at most this many columns.
constexpr int64_t kFp8Columns = 128;
/// The columns of a swapped tile that one consumer of a GPU holds.
constexpr int64_t kStripColumns = 64;
/// This many terms of x fill whole panels.
constexpr int64_t kPanelTerms = 64;

/// The result's columns in one item.
int64_t widthOf(GroupedMatmulOp op, BlocksAttr plan) {
  return plan.getColumns() / (op.getGate() ? 2 : 1);
}

int64_t itemsAcross(GroupedMatmulOp op, BlocksAttr plan) {
  return llvm::divideCeilSigned(op.getType().getDimSize(1), widthOf(op, plan));
}

class MatmulKernel {
public:
  /// The kernel of the op's plan number `which`. `x` has E4M3 codes if that is `fp8`, and is
  /// otherwise plain.
  MatmulKernel(Host &host, GroupedMatmulOp op, size_t which, const Stored &x);
  void launch(Host &host);

private:
  /// What an item's steps read. Their state is the sums of each strip, and then what
  /// `readNumbers` gave for the next step, so that none waits for memory.
  struct Operands {
    /// A view of x, the item's first row, and null or the tokens by which x's scales are read.
    Value rows, row, tokens;
    Strips strips;
    /// How many tiles of numbers each strip has.
    SmallVector<size_t> counts;
  };

  void computeItem(TileBuilder &b, const Group &group, Value item);
  Strips stripsAt(TileBuilder &b, const Group &group, Value column);
  Values multiply(TileBuilder &b, const Group &group, Value row, const Strips &strips);
  /// Starts to read the scales and zeros of the step from `k` on. Those of x come last.
  Values readNumbers(TileBuilder &b, Operands &in, Value k) const;
  /// Gives each strip's numbers for the step from `k` on, and puts the next step's in the state.
  SmallVector<Values> takeNumbers(TileBuilder &b, Operands &in, Value k, Values &state) const;
  Value loadRows(TileBuilder &b, const Operands &in, Value k, int64_t count) const {
    return b.named("x", b.loadTile(in.rows, {in.row, k}, plan.getRows(), count));
  }
  /// Where the tiles start of the step that adds the terms from `k` on.
  Value startOfStep(TileBuilder &b, Value k) const {
    return repeated == 0 ? k : b.min(k, allTerms - plan.getDepth());
  }
  void addFp8Step(TileBuilder &b, Operands &in, Value k, Values &state) const;
  void addStep(TileBuilder &b, Operands &in, Value k, Values &state) const;
  /// Adds one step's product with a tile of weights to `sums`, which may be null.
  Value dot(TileBuilder &b, Value x, Value tile, Value sums) const;
  Value finish(TileBuilder &b, Value sums, const Group &group, Value row, const Strip &strip);
  /// Stores those rows of a swapped tile that lie from `begin` up to `end`.
  void storeDealt(TileBuilder &b, Value tile, Value row, Value column, Value begin,
                  Value end) const;
  /// The rows of x that the item's rows are.
  Value tokensAt(TileBuilder &b, Value row) const;
  /// The router's weight for each of the item's rows.
  Value readEarlyWeights(TileBuilder &b, Value row);

  /// The extents of a tile with some of the product's rows and columns.
  std::array<int64_t, 2> shape(int64_t rows, int64_t columns) const {
    return plan.getSwapped() ? std::array{columns, rows} : std::array{rows, columns};
  }
  Value numberRows(TileBuilder &b, Value row) const {
    auto [height, columns] = shape(plan.getRows(), 1);
    return b.iota(height, columns, row);
  }

  GroupedMatmulOp op;
  BlocksAttr plan;
  /// Whether x, and the result, have the order of EarlyDealing.h.
  bool comesDealt, leavesDealt;
  /// Whether it is the first or the second matmul of Overlap.h.
  bool leads, follows;
  /// Null unless it is one of those.
  Value counts, queue;
  /// If it follows, the rows of the first matmul's items, and its items across.
  int64_t firstRows = 0, firstAcross = 0;
  RowSource source;
  /// Under `fp8`, the scales of x. `source` has its codes.
  Part xScales;
  Weights w;
  Activation activation;
  Value offsets, bias, out;
  Type real;
  /// Empty, or the views of `earlyWeightsOf(op)`.
  Values early;
  /// If it has an array, the kernel writes that and not `out`.
  Part codes;
  /// K.
  int64_t allTerms;
  /// TMA is slow to fill what lies outside an array. So the last step's tiles of codes end at K,
  /// and it leaves out this many terms, which the step before has added.
  int64_t repeated = 0;
  int64_t width, across;
  /// The columns of each tile of sums.
  int64_t sumColumns;
};

MatmulKernel::MatmulKernel(Host &host, GroupedMatmulOp op, size_t which, const Stored &x)
    : op(op), plan(op.getPlans()[which]),
      comesDealt(dealsEarly(op.getX().getDefiningOp<GroupedMatmulOp>(), which)),
      leavesDealt(dealsEarly(op, which)), leads(overlapsIn(op, which)),
      follows(overlapsIn(op.getX().getDefiningOp<GroupedMatmulOp>(), which)),
      source(host, x.first(), op.getGather(), op.getWeigh()), xScales(x.parts[0]),
      w(host, op, plan),
      activation(host, op.getActivation(), w.spacing() == 2 ? Gate::First : op.getGate()),
      offsets(host.viewOf(op.getOffsets())), bias(host.viewOf(op.getBias())), out(host.viewOf(op)),
      real(sumTypeOf(x.element)), early(host.viewsOf(earlyWeightsOf(op))), allTerms(op.getDepth()),
      width(widthOf(op, plan)), across(itemsAcross(op, plan)),
      sumColumns(activation.columnsOfEach(width)) {
  if (plan.getFp8() && !plan.getSwapped() && !op.getGate() && width % kFp8Columns == 0)
    sumColumns = kFp8Columns;
  if (plan.getSwapped() && plan.getResident() > 2 && !op.getGate() && width % kStripColumns == 0)
    sumColumns = kStripColumns;
  if (plan.getSlice() != 0 && plan.getSlice() % kPanelTerms == 0 && allTerms > plan.getDepth() &&
      allTerms % kPanelTerms == 0 && w.canStartAt(allTerms - plan.getDepth()))
    repeated = static_cast<int64_t>(llvm::alignTo(allTerms, plan.getDepth())) - allTerms;
  if (QuantizeOp quantizer = earlyCodesOf(op); quantizer && which + 1 == op.getPlans().size())
    codes = resultsOf(host, quantizer);
  if (leads || follows) {
    Host::Progress progress = progressOf(host, op);
    counts = progress.counts;
    // With a few items, reading a queue only delays the start.
    queue = follows ? progress.secondQueue : plan.getRows() > 8 ? progress.firstQueue : nullptr;
  }
  if (follows) {
    auto first = op.getX().getDefiningOp<GroupedMatmulOp>();
    BlocksAttr before = first.getPlans()[which];
    firstRows = before.getRows();
    firstAcross = itemsAcross(first, before);
  }
}

Strips MatmulKernel::stripsAt(TileBuilder &b, const Group &group, Value column) {
  Values firsts = w.spacing() == 2 ? Values{b.mul(column, 2), b.add(b.mul(column, 2), 1)}
                                   : activation.firstColumns(b, column, op.getType().getDimSize(1));
  for (int64_t more = sumColumns; more < width; more += sumColumns)
    firsts.push_back(b.add(column, more));
  Strips strips;
  for (Value first : firsts)
    strips.push_back({strips.size(), group.index, first, sumColumns});
  return strips;
}

Value MatmulKernel::dot(TileBuilder &b, Value x, Value tile, Value sums) const {
  auto [height, columns] = shape(plan.getRows(), sumColumns);
  TileType type = b.tileType(height, columns, real);
  return plan.getSwapped() ? b.make<DotOp>(type, tile, x, sums, true, w.isAcross())
                           : b.make<DotOp>(type, x, tile, sums, !w.isAcross(), false);
}

/// `sums + terms`, with the terms first multiplied by each of up to two tiles of `scales`.
Value addScaled(TileBuilder &b, Value sums, Value terms, ValueRange scales) {
  Values inputs = {sums, terms};
  llvm::append_range(inputs, scales);
  return b.map(inputs, [&](Elements own) {
    return scales.empty()
               ? b.add(own[0], own[1])
               : b.fma(own[1], scales.size() == 1 ? own[2] : b.mul(own[2], own[3]), own[0]);
  });
}

Value MatmulKernel::tokensAt(TileBuilder &b, Value row) const {
  if (!source.tokens)
    return numberRows(b, row);
  return b.map(numberRows(b, row), [&](Elements own) -> Value {
    return b.make<ReadOp>(source.tokens, Values{b.i32(0), own[0]});
  });
}

Values MatmulKernel::readNumbers(TileBuilder &b, Operands &in, Value k) const {
  Values all;
  for (const Strip &strip : in.strips) {
    Values own = w.readNumbers(b, strip, k);
    in.counts[strip.index] = own.size();
    all.append(own);
  }
  if (in.tokens)
    all.push_back(
        b.map(in.tokens, [&](Elements own) { return xScales.scaleBitsAt(b, {own[0], k}); }));
  return all;
}

SmallVector<Values> MatmulKernel::takeNumbers(TileBuilder &b, Operands &in, Value k,
                                              Values &state) const {
  SmallVector<Values> numbers;
  for (ValueRange read = ValueRange(state).drop_front(in.strips.size());
       const Strip &strip : in.strips) {
    numbers.push_back(w.convertNumbers(b, strip, read.take_front(in.counts[strip.index])));
    read = read.drop_front(in.counts[strip.index]);
    if (in.tokens)
      numbers.back().push_back(
          b.map(state.back(), [&](Elements own) { return xScales.scaleOf(b, own[0]); }));
  }
  state.truncate(in.strips.size());
  state.append(readNumbers(b, in, startOfStep(b, b.add(k, plan.getDepth()))));
  return numbers;
}

/// All else stands between a dot and the use of its result, where a GPU does it for free.
void MatmulKernel::addFp8Step(TileBuilder &b, Operands &in, Value k, Values &state) const {
  auto loadWeights = [&](size_t i) { return b.named("w", w.load(b, in.strips[i], k)); };
  Value tile = loadWeights(0), x = loadRows(b, in, k, plan.getDepth());
  SmallVector<Values> numbers;
  for (size_t i = 0; i < in.strips.size(); ++i) {
    Value terms = b.named("terms", dot(b, x, tile, nullptr));
    // ptxas raises the reads to just after the last wait for a tile. A wide dot must start before
    // them.
    auto take = [&] { numbers = takeNumbers(b, in, k, state); };
    if (i == 0 && plan.getSwapped())
      take();
    if (i + 1 < in.strips.size())
      tile = loadWeights(i + 1);
    if (i == 0 && !plan.getSwapped())
      take();
    state[i] = addScaled(b, state[i], terms, numbers[i]);
  }
}

void MatmulKernel::addStep(TileBuilder &b, Operands &in, Value k, Values &state) const {
  int64_t depth = plan.getDepth(), slice = plan.getSlice() != 0 ? plan.getSlice() : depth;
  Value start = startOfStep(b, k);
  auto loadWeights = [&](const Strip &strip) { return b.named("w", w.load(b, strip, start)); };
  // Slices share one tile of x, unless a GPU could not start a dot at their first columns.
  int64_t together = slice % kPanelTerms == 0 ? depth : slice;
  // Plain weights read nothing else, and come first since they come from further away.
  Values rows, tiles = w.hasCodes() ? Values() : llvm::map_to_vector(in.strips, loadWeights);
  for (int64_t first = 0; first < depth; first += together)
    rows.push_back(loadRows(b, in, b.add(start, first), together));
  // On a GPU the fence after a gathered x would wait for these reads, and without a wait for a
  // tile after them, ptxas would put them off until the step's end.
  SmallVector<Values> numbers = takeNumbers(b, in, k, state);
  if (tiles.empty())
    tiles = llvm::map_to_vector(in.strips, loadWeights);
  auto addTermsFrom = [&](int64_t begin) {
    auto countFrom = [&](int64_t first) { return std::min(slice, depth - first); };
    // A GPU overlaps a dot with the next unpack only if nothing stands between them.
    Values slices, all(ArrayRef(state).take_front(in.strips.size()));
    for (int64_t first = begin; first < depth; first += slice)
      slices.push_back(b.columns(rows[first / together], first % together, countFrom(first)));
    for (int64_t first = begin; first < depth; first += slice)
      for (auto [sums, strip, tile, own] : llvm::zip(all, in.strips, tiles, numbers))
        sums = dot(b, slices[(first - begin) / slice],
                   w.widen(b, strip, tile, own, first, countFrom(first)), sums);
    return all;
  };
  auto whole = [&] { return addTermsFrom(0); };
  llvm::copy(repeated == 0
                 ? whole()
                 : b.choose(b.eq(start, k), whole, [&] { return addTermsFrom(repeated); }),
             state.begin());
}

Values MatmulKernel::multiply(TileBuilder &b, const Group &group, Value row, const Strips &strips) {
  int64_t depth = plan.getDepth();
  // A row of x reaches only its own row of the product, so those of other groups do no harm.
  Operands in = {source.rows(b, group.end), row, nullptr, strips,
                 SmallVector<size_t>(strips.size())};
  Value steps = b.select(b.lt(group.index, 0), 0, b.i32(llvm::divideCeil(allTerms, depth)));
  auto [height, columns] = shape(plan.getRows(), sumColumns);
  Values state(strips.size(), b.splat(height, columns, 0, real));
  if (Part::changesAlong(xScales.scales, 1))
    in.tokens = b.named("own_tokens", tokensAt(b, row));
  for (const Strip &strip : strips)
    w.prefetchNumbers(b, strip);
  state.append(readNumbers(b, in, b.i32(0)));

  state = b.stream(b.named("steps", steps), state, [&](Value step, Values next) {
    Value k = b.named("k", b.mul(step, depth));
    if (plan.getFp8())
      addFp8Step(b, in, k, next);
    else
      addStep(b, in, k, next);
    return next;
  });
  state.truncate(strips.size());
  return state;
}

Value MatmulKernel::finish(TileBuilder &b, Value sums, const Group &group, Value row,
                           const Strip &strip) {
  sums = w.finish(b, strip, sums);
  if (bool scaled = Part::changesAlong(xScales.scales, 1);
      xScales.format && (!scaled || xScales.factor))
    sums = b.map({sums, tokensAt(b, row)}, [&](Elements x) {
      Values at = {x[1], b.i32(0)};
      Value late = scaled ? xScales.factorAt(b, at) : xScales.scaleTimesFactorAt(b, at);
      return b.mul(x[0], b.select(b.lt(group.index, 0), 0.0, late));
    });
  if (source.weights) {
    Value weights = source.weightsOf(b, numberRows(b, row), b.gt(group.index, -1));
    sums = b.times(sums, weights);
  }
  if (!bias)
    return sums;
  auto [height, columns] = shape(1, sumColumns);
  TileType type = b.tileType(height, columns, cast<ViewType>(bias.getType()).getElementType());
  Value shift =
      w.spacing() == 1
          ? b.make<LoadOp>(type, bias, Values{group.index, strip.firstColumn}, plan.getSwapped())
                .getTile()
          : b.map(b.iota(height, columns, b.i32(0)), [&](Elements i) -> Value {
              return b.make<ReadOp>(
                  bias, Values{group.index, b.add(strip.firstColumn, b.mul(i[0], w.spacing()))});
            });
  return b.map({sums, b.named("bias", shift)},
               [&](Elements x) { return b.add(x[0], b.cast(x[1], x[0].getType())); });
}

Value MatmulKernel::readEarlyWeights(TileBuilder &b, Value row) {
  return b.named("weights", b.map(numberRows(b, row), [&](Elements own) {
    Values at = {b.make<ReadOp>(early[1], own[0]), b.make<ReadOp>(early[2], own[0])};
    return b.cast(b.make<ReadOp>(early[0], at), real);
  }));
}

void MatmulKernel::storeDealt(TileBuilder &b, Value tile, Value row, Value column, Value begin,
                              Value end) const {
  b.map({tile, numberRows(b, row), b.iota(sumColumns, 1, column)}, [&](Elements x) {
    Emitter &m = b;
    Value own = b.select(b.bitAnd(b.le(begin, x[1]), b.lt(x[1], end)), x[1], -1);
    b.make<WriteOp>(x[0], out, Values{b.i32(0), own, dealtColumn(m, x[2])});
    return x[0];
  });
}

void MatmulKernel::computeItem(TileBuilder &b, const Group &group, Value item) {
  // The group's items run down each column of a band in turn.
  Value blocks = b.max(b.ceilDiv(b.sub(group.end, group.begin), plan.getRows()), 1);
  Value tallest = b.ceilDiv(blocks, b.ceilDiv(blocks, kMostBandBlocks));
  Value own = b.sub(item, b.mul(group.firstBlock, across));
  Value top = b.mul(b.div(own, b.mul(tallest, across)), tallest);
  Value within = b.sub(own, b.mul(top, across)), height = b.min(tallest, b.sub(blocks, top));
  Value row =
      b.named("row", b.add(group.begin, b.mul(b.add(top, b.rem(within, height)), plan.getRows())));
  Value column = b.named("column", b.mul(b.div(within, height), width));

  // A tile that reaches past its array loads slowly. So the last columns of plain weights start
  // early, as do the last rows where there are no groups.
  if (int64_t all = op.getType().getDimSize(1);
      w.isPlain() && all > width && all % width != 0 && all % kPanelTerms == 0)
    column = b.min(column, all - width);
  Value firstOwn = offsets ? group.begin : row;
  if (!offsets)
    row = b.min(row, b.max(b.sub(group.end, plan.getRows()), 0));

  b.when(b.lt(group.begin, group.end), [&] {
    Strips strips = stripsAt(b, group, column);
    if (follows)
      b.make<AwaitOp>(b.mul(b.ceilDiv(b.sub(group.end, group.begin), firstRows), firstAcross),
                      counts, group.index);
    // They are read before the dots, which then hide the wait for them.
    Value weights = early.empty() ? nullptr : readEarlyWeights(b, row);
    Values tiles = multiply(b, group, row, strips);
    for (auto [sums, strip] : llvm::zip(tiles, strips))
      sums = finish(b, sums, group, row, strip);
    // A gate's strips make one tile of the result, and any other strip makes its own.
    for (int64_t i = 0; i < (op.getGate() ? 1 : std::ssize(tiles)); ++i) {
      Value result = activation.apply(b, op.getGate() ? tiles : Values{tiles[i]});
      if (weights) {
        Value factors = b.map(weights, [&](Elements x) { return earlyFactor(b, x[0]); });
        result = b.times(result, factors);
      }
      result = b.convert(result, op.getType().getElementType());
      if (codes.array)
        Writer(codes, plan.getRows())
            .write(b, {row}, group.end, b.div(column, width),
                   [&](Value, int64_t) { return result; });
      else if (leavesDealt)
        storeDealt(b, result, row, b.add(column, i * sumColumns), firstOwn, group.end);
      else
        b.make<StoreOp>(result, b.rows(out, b.i32(0), firstOwn, group.end, nullptr),
                        Values{row, b.add(column, i * sumColumns)}, /*column=*/false,
                        plan.getSwapped());
    }
    if (leads)
      b.make<SignalOp>(b.i32(1), counts, group.index);
  });
}

void MatmulKernel::launch(Host &host) {
  if (across == 0)
    return;
  if (plan.getDealt() ? !comesDealt : plan.getStaged() && source.tokens)
    source.stage(host, plan.getDealt());
  // Each group can waste all but one row of a block. The items past the last block do nothing.
  Value rows = host.size(out, 0);
  Value blocks = host.div(
      host.add(rows, (offsets ? countedGroups(op.getExperts()) : 1) * (plan.getRows() - 1)),
      plan.getRows());
  out = host.permute(out, {-1, 0, 1});
  ArgumentList arguments = source.list();
  arguments.append({{"x_scales", &xScales.scales}, {"x_factor", &xScales.factor}});
  arguments.append(w.list());
  arguments.append({{"offsets", &offsets}, {"bias", &bias}, {"out", &out}});
  arguments.append({{"codes", &codes.array}, {"scales", &codes.scales}});
  arguments.append(activation.list());
  for (auto [name, view] : llvm::zip(std::array{"out_weights", "out_tokens", "out_choices"}, early))
    arguments.emplace_back(name, &view);
  arguments.append({{"counts", &counts}, {"queue", &queue}});
  auto build = [&](TileBuilder &b) {
    auto work = [&](Value item) {
      Value total = b.dim(out, 1);
      computeItem(b,
                  offsets ? findGroup(b, offsets, op.getExperts(), total, plan.getRows(),
                                      b.div(item, across))
                          : Group{b.i32(0), b.i32(0), total, b.i32(0)},
                  item);
    };
    b.forWork(work, queue);
  };
  KernelOp kernel = host.launch("matmul_kernel", plan, host.mul(host.min(blocks, rows), across),
                                arguments, build);
  if (leads || follows)
    kernel->setAttr(leads ? kLeadsAttr : kFollowsAttr, host.getUnitAttr());
}

/// x as its codes, for plans with `fp8`, and as plain values for the others.
struct Factor {
  Stored codes, values;
};

/// Looks at the op's plans from number `first` on.
void launchFirstThatFits(GroupedMatmulOp op, Host &host, const Factor &x, size_t first = 0) {
  SmallVector<BlocksAttr> plans = op.getPlans();
  auto launch = [&] {
    MatmulKernel(host, op, first, plans[first].getFp8() ? x.codes : x.values).launch(host);
  };
  if (first + 1 == plans.size())
    return launch();
  host.when(host.le(host.size(host.viewOf(op), 0), plans[first].getUpTo()), launch,
            [&] { launchFirstThatFits(op, host, x, first + 1); });
}

/// Every item across the result would widen the same rows, so that is done once beforehand.
Stored plainRows(Host &host, GroupedMatmulOp op, const Stored &x) {
  Part part;
  part.block = {1, 1};
  part.array = host.scratch("rows", {ShapedType::kDynamic, op.getDepth()}, x.element,
                            {host.size(x.first(), 0)}, /*aligned=*/true);
  launchDequantize(host, x, part.array);
  Stored plain = x;
  plain.parts = {part};
  return plain;
}

} // namespace

void lower(GroupedMatmulOp op, Host &host) {
  host.requireSize(host.viewOf(op.getOffsets()), 0, host.i64(op.getExperts() + 1),
                   "(C3) offsets has {} entries, but w's experts need {}");
  Stored x(host, op.getX());
  SmallVector<BlocksAttr> plans = op.getPlans();
  bool ready = x.isPlain() || llvm::all_of(plans, std::mem_fn(&BlocksAttr::getFp8));
  launchFirstThatFits(op, host, {x, ready ? x : plainRows(host, op, x)});
}

} // namespace raddle
