#include "Conversion/RaddleToTile/TileBuilder.h"

#include "raddle/Dialect/Raddle/IR/Layout.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

std::pair<int64_t, int64_t> cutForScan(int64_t count) {
  constexpr int64_t kLanes = 32, kMostInStep = 9;
  int64_t each = std::clamp<int64_t>(llvm::divideCeilSigned(count, kLanes), 1, kMostInStep);
  return {llvm::divideCeilSigned(count, each), each};
}

Type sumType(Value view) { return sumTypeOf(cast<ViewType>(view.getType()).getElementType()); }

double lowestOf(Type real) {
  return real.isF64() ? std::numeric_limits<double>::lowest()
                      : std::numeric_limits<float>::lowest();
}

TileType TileBuilder::tileType(int64_t rows, int64_t columns, Type element) {
  return TileType::get(getContext(), {rows, columns}, element);
}

Value TileBuilder::dim(Value view, int64_t axis) { return createOrFold<DimOp>(view, axis); }

Value TileBuilder::rows(Value view, ValueRange at, Value begin, Value end, Value table,
                        int64_t fold) {
  auto type = llvm::cast<ViewType>(view.getType());
  auto matrix = ViewType::get(getContext(), {ShapedType::kDynamic, type.getShape().back()},
                              type.getElementType());
  return make<RowsOp>(matrix, view, at, begin, end, table,
                      fold == 1 ? nullptr : getI64IntegerAttr(fold));
}

Value TileBuilder::gather(Value view, Value table, Value index, Value end) {
  Value gathered = rows(view, index, i32(0), end, table);
  gathered.getDefiningOp<RowsOp>().setGaps(true);
  return gathered;
}

Value TileBuilder::gatherSlots(Value view, ValueRange at, Value table, Value end) {
  auto gathered = rows(view, at, i32(0), end, table).getDefiningOp<RowsOp>();
  gathered.setGaps(true);
  gathered.setSlots(true);
  return gathered;
}

Value TileBuilder::slice(Value view, int64_t axis, Value begin, Value end, Term step) {
  auto type = llvm::cast<ViewType>(view.getType());
  SmallVector<int64_t> shape(type.getShape());
  shape[axis] = ShapedType::kDynamic;
  return make<SliceOp>(ViewType::get(getContext(), shape, type.getElementType()), view, axis, begin,
                       end, i32(step));
}

Value TileBuilder::permute(Value view, ArrayRef<int64_t> axes) {
  return make<PermuteOp>(llvm::cast<ViewType>(view.getType()).permuted(axes), view, axes);
}

Value TileBuilder::loadTile(Value view, ValueRange at, int64_t rows, int64_t columns, bool ahead) {
  Type element = llvm::cast<ViewType>(view.getType()).getElementType();
  return make<LoadOp>(tileType(rows, columns, element), view, at, /*column=*/false,
                      /*transposed=*/false, ahead);
}

void TileBuilder::storeTile(Value tile, Value view, ValueRange at, bool column) {
  Type element = llvm::cast<ViewType>(view.getType()).getElementType();
  make<StoreOp>(element.isF64() ? tile : convert(tile, element), view, at, column);
}

Value TileBuilder::readIndex(Value source, ValueRange at) {
  return wide(isa<ViewType>(source.getType()) ? make<ReadOp>(source, at).getValue() : source);
}

Value TileBuilder::splat(int64_t rows, int64_t columns, double value, Type element) {
  element = element ? element : getF32Type();
  return make<SplatOp>(tileType(rows, columns, element), constant(element, value));
}

Value TileBuilder::iota(int64_t rows, int64_t columns, Value start) {
  return make<IotaOp>(tileType(rows, columns, getI32Type()), start);
}

Value TileBuilder::map(ValueRange inputs, function_ref<Value(Elements)> body) {
  auto op = make<MapOp>(inputs[0].getType(), inputs);
  InsertionGuard guard(*this);
  Block *block = createBlock(&op.getRegion());
  int64_t rows = 1, columns = 1;
  for (auto [index, input] : llvm::enumerate(inputs)) {
    TileType type = heldTile(input.getType());
    rows = std::max(rows, type.getRows());
    columns = std::max(columns, type.getColumns());
    named(StringRef("xyzw").substr(index, 1), block->addArgument(type.getElementType(), getLoc()));
  }
  Value element = body(block->getArguments());
  make<tile::YieldOp>(element);
  op->getResult(0).setType(tileType(rows, columns, element.getType()));
  return op;
}

Value TileBuilder::plus(Value x, Value y) {
  return map({x, y}, [&](Elements own) { return add(own[0], own[1]); });
}

Value TileBuilder::times(Value x, Value y) {
  return map({x, y}, [&](Elements own) { return mul(own[0], own[1]); });
}

Value TileBuilder::mapPlaces(const Values &at, int64_t rows, int64_t columns,
                             function_ref<Value(const Values &)> body) {
  Value down = iota(rows, 1, at[at.size() - 2]), across = iota(1, columns, at.back());
  return map({down, across}, [&](Elements x) {
    Values own = at;
    llvm::copy(x, own.end() - 2);
    return body(own);
  });
}

Value TileBuilder::unpack(CodeFormat format, Value codes, Type element, Value scales, Value zeros,
                          int64_t run, int64_t first, int64_t count, bool dealt) {
  TileType bytes = heldTile(codes.getType());
  int64_t columns = count != 0 ? count : bytes.getColumns() * codesPerByte(format);
  return make<UnpackOp>(tileType(bytes.getRows(), columns, element), format, codes, scales, zeros,
                        run == 0 ? nullptr : getI64IntegerAttr(run),
                        count == 0 ? nullptr : getI64IntegerAttr(first), dealt);
}

Value TileBuilder::pack(CodeFormat format, Value input) {
  TileType type = heldTile(input.getType());
  return make<PackOp>(tileType(type.getRows(), type.getColumns(), getI8Type()), format, input);
}

Value TileBuilder::convert(Value input, Type element, bool loose) {
  TileType type = heldTile(input.getType());
  if (type.getElementType() == element)
    return input;
  return make<ConvertOp>(tileType(type.getRows(), type.getColumns(), element), input, loose);
}

Value TileBuilder::reduce(Combiner combiner, Value input, int64_t columns, Value init) {
  TileType type = tileType(heldTile(input.getType()).getRows(), columns,
                           heldTile(input.getType()).getElementType());
  return make<ReduceOp>(type, combiner, input, init);
}

Value TileBuilder::dot(Value a, Value b, Value init) {
  return make<DotOp>(init.getType(), a, b, init, /*transposed=*/false);
}

Value TileBuilder::dotTransposed(Value a, Value b, Value init) {
  TileType type = tileType(heldTile(a.getType()).getRows(), heldTile(b.getType()).getRows(),
                           sumTypeOf(heldTile(a.getType()).getElementType()));
  return make<DotOp>(type, a, b, init, /*transposed=*/true);
}

Value TileBuilder::columns(Value tile, int64_t from, int64_t count, bool halved) {
  TileType type = heldTile(tile.getType());
  if (count == type.getColumns())
    return tile;
  return make<ColumnsOp>(tileType(type.getRows(), count, type.getElementType()), tile, from,
                         halved);
}

/// Makes an op with one region, whose body is emitted before the types of its results are known.
template <typename Op, typename... Operands>
static Values withResultsOf(TileBuilder &b, function_ref<Values(Block *)> body,
                            Operands... operands) {
  auto draft = b.make<Op>(TypeRange(), operands...);
  Values yielded = body(b.createBlock(&draft.getRegion()));
  b.make<tile::YieldOp>(yielded);
  b.setInsertionPointAfter(draft);
  auto op = b.make<Op>(ValueRange(yielded).getTypes(), operands...);
  op.getRegion().takeBody(draft.getRegion());
  draft.erase();
  return op.getResults();
}

Values TileBuilder::lead(function_ref<Values()> body) {
  return withResultsOf<LeadOp>(*this, [&](Block *) { return body(); });
}

Values TileBuilder::revise(ValueRange guesses, Value measure, double limit,
                           function_ref<Values()> body) {
  return withResultsOf<ReviseOp>(
      *this, [&](Block *) { return body(); }, guesses, measure,
      getF32FloatAttr(static_cast<float>(limit)));
}

void TileBuilder::forWork(function_ref<void(Value)> body, Value queue) {
  auto op = make<ForWorkOp>(queue);
  InsertionGuard guard(*this);
  body(named("item", createBlock(&op.getRegion())->addArgument(getI32Type(), getLoc())));
}

Values TileBuilder::stream(Value steps, ValueRange inits, LoopBody body) {
  auto op = make<StreamOp>(inits.getTypes(), steps, inits);
  InsertionGuard guard(*this);
  Block *block = createBlock(&op.getRegion());
  named("step", block->addArgument(getI32Type(), getLoc()));
  for (Value init : inits)
    block->addArgument(init.getType(), getLoc());
  make<tile::YieldOp>(body(op.getStep(), op.getCarried()));
  return op.getResults();
}

Values TileBuilder::scan(Value steps, function_ref<Values(Value)> body) {
  auto withStep = [&](Block *block) {
    return body(named("step", block->addArgument(getI32Type(), getLoc())));
  };
  return withResultsOf<ScanOp>(*this, withStep, steps);
}

void TileBuilder::forSteps(Value steps, function_ref<void(Value)> body) {
  scan(steps, [&](Value step) {
    body(step);
    return Values();
  });
}

Value TileBuilder::local(StringRef name, int64_t words) {
  return named(name, make<LocalOp>(ViewType::get(getContext(), {words}, getI32Type())));
}

Value TileBuilder::prefix(Combiner combiner, Value value) {
  return make<PrefixOp>(combiner, value);
}

Value TileBuilder::soFar(Combiner combiner, Value value) {
  Value before = prefix(combiner, value);
  return combiner == Combiner::Sum ? add(before, value) : max(before, value);
}

} // namespace raddle
