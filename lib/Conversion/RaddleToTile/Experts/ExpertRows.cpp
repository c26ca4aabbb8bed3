// The ops that work on experts' rows one by one: dispatch and activate.
#include "Conversion/RaddleToTile/Experts/ExpertRows.h"

#include "Conversion/RaddleToTile/Masks/FormulaEmitter.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

using Elements = TileBuilder::Elements;

constexpr int64_t kColumns = 64;

RowSource::RowSource(Host &host, Value source, Value gather, ValueRange weigh) : x(source) {
  if (!gather)
    return;
  if (auto sort = gather.getDefiningOp<MoeSortOp>())
    host.requireSize(x, 0, host.size(host.viewOf(sort.getIds()), 0),
                     "x has {} tokens, but ids has {}");
  if (!weigh.empty()) {
    weights = host.viewOf(weigh[0]);
    choices = host.viewOf(weigh[1]);
    host.requireSize(weights, 0, host.size(x, 0), "weights has {} tokens, but x has {}");
    host.requireSize(choices, 0, host.size(host.viewOf(gather), 0),
                     "choices has {} rows, but tokens has {}");
  }
  x = host.permute(x, {0, -1, 1});
  tokens = host.permute(host.viewOf(gather), {-1, 0});
}

ArgumentList RowSource::list() {
  return {{"x", &x}, {"tokens", &tokens}, {"weights", &weights}, {"choices", &choices}};
}

Value RowSource::rows(TileBuilder &b, Value end) const {
  return tokens && !staged ? b.named("rows", b.gather(x, tokens, b.i32(0), end)) : x;
}

Value RowSource::weightsOf(TileBuilder &b, Value rows, Value wanted) const {
  return b.map(rows, [&](Elements row) {
    Value token = b.select(wanted, b.make<ReadOp>(tokens, Values{b.i32(0), row[0]}).getValue(), -1);
    return b.cast(b.make<ReadOp>(weights, Values{token, b.make<ReadOp>(choices, row[0])}),
                  sumType(x));
  });
}

Activation::Activation(Host &host, Value activation, std::optional<Gate> gate) : gate(gate) {
  if (activation)
    tables = host.viewsOf(formula.emplace(Formula::ofActivation(activation)).tables);
}

ArgumentList Activation::list() {
  return llvm::to_vector_of<ArgumentList::value_type>(llvm::map_range(
      tables, [](Value &table) { return ArgumentList::value_type("table", &table); }));
}

Values Activation::firstColumns(TileBuilder &b, Value column, int64_t width) const {
  if (!gate || gate == Gate::Interleaved)
    return {b.mul(column, columnsOfEach(1))};
  Value later = b.add(column, width);
  return gate == Gate::First ? Values{column, later} : Values{later, column};
}

Value Activation::apply(TileBuilder &b, Values tiles) const {
  if (!formula)
    return tiles[0];
  if (gate == Gate::Interleaved) {
    TileType both = heldTile(tiles[0].getType());
    TileType half = b.tileType(both.getRows(), both.getColumns() / 2, both.getElementType());
    tiles = b.make<UnzipOp>(half, half, tiles[0]).getResults();
  }
  return b.map(tiles, [&](Elements x) {
    Variables variables;
    llvm::copy(x, &variables[Formula::kScore]);
    return FormulaEmitter(b, *formula, tables).at(formula->result, variables);
  });
}

/// Launches a kernel in which `compute` gives the tile of `out` at a row and a column.
static void fillTiles(Host &host, StringRef name, Value out, ArgumentList arguments,
                      function_ref<Value(TileBuilder &, Value row, Value column)> compute,
                      int64_t columns = kColumns) {
  int64_t across = llvm::divideCeilSigned(cast<ViewType>(out.getType()).getShape()[1], columns);
  if (across == 0)
    return;
  Value items = host.mul(host.ceilDiv(host.size(out, 0), kWarpRows), across);
  arguments.emplace_back("out", &out);
  host.launch(name, host.claiming(), items, arguments, [&](TileBuilder &b) {
    b.forWork([&](Value item) {
      Values at = {b.named("row", b.mul(b.div(item, across), kWarpRows)),
                   b.named("column", b.mul(b.rem(item, across), columns))};
      b.storeTile(compute(b, at[0], at[1]), out, at);
    });
  });
}

void RowSource::stage(Host &host, bool dealt) {
  auto type = cast<ViewType>(x.getType());
  auto columns = static_cast<int64_t>(llvm::alignTo(type.getShape().back(), kDealtTerms));
  Value copy = host.scratch("staged", {ShapedType::kDynamic, columns}, type.getElementType(),
                            {tokens ? host.size(tokens, 1) : host.size(x, 0)}, /*aligned=*/true);
  RowSource from = *this;
  fillTiles(
      host, "stage_kernel", copy, {{"x", &from.x}, {"tokens", &from.tokens}},
      [&](TileBuilder &b, Value row, Value column) {
        Value all = from.rows(b, tokens ? b.dim(from.tokens, 1) : nullptr);
        if (!dealt)
          return b.loadTile(all, {row, column}, kWarpRows, kColumns);
        return b.mapPlaces({row, b.i32(0)}, kWarpRows, kDealtTerms, [&](const Values &at) -> Value {
          Emitter &m = b;
          return b.make<ReadOp>(all, Values{at[0], b.add(column, dealtTerm(m, at[1]))});
        });
      },
      dealt ? kDealtTerms : kColumns);
  x = copy;
  staged = true;
}

void lower(MoeDispatchOp op, Host &host) {
  RowSource source(host, host.viewOf(op.getX()), op.getTokens(), op.getWeigh());
  fillTiles(host, "dispatch_kernel", host.viewOf(op), source.list(),
            [&](TileBuilder &b, Value row, Value column) {
              Value tile = b.loadTile(source.rows(b, b.dim(source.tokens, 1)), {row, column},
                                      kWarpRows, kColumns);
              if (!source.weights)
                return tile;
              Value weights =
                  source.weightsOf(b, b.iota(kWarpRows, 1, row), b.constant(b.getI1Type(), 1));
              return b.times(b.convert(tile, sumType(source.x)), weights);
            });
}

void lower(MoeActivateOp op, Host &host) {
  Activation activation(host, op.getActivation(), op.getGate());
  Value x = host.viewOf(op.getX());
  ArgumentList arguments = activation.list();
  arguments.emplace_back("x", &x);
  fillTiles(host, "activate_kernel", host.viewOf(op), arguments,
            [&](TileBuilder &b, Value row, Value column) {
              Values tiles;
              for (Value first : activation.firstColumns(b, column, op.getType().getDimSize(1)))
                tiles.push_back(b.convert(
                    b.loadTile(x, {row, first}, kWarpRows, activation.columnsOfEach(kColumns)),
                    sumType(x)));
              return activation.apply(b, tiles);
            });
}

} // namespace raddle
