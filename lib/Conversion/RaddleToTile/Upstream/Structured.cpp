// A tile's columns run along the reduction, or else along the first result's last axis, and its
// rows along the axis before. Each other loop gives a work item one index.
#include "Conversion/RaddleToTile/Upstream/Structured.h"

#include "Conversion/RaddleToTile/Upstream/Product.h"
#include "mlir/Transforms/RegionUtils.h"
#include "raddle-c/module_format.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;
using namespace raddle::tile;
using linalg::LinalgOp;

namespace raddle {
namespace {

using Elements = TileBuilder::Elements;

/// The loop of an axis whose index is always 0, and of a tile's extent of 1.
constexpr int64_t kNoLoop = -1;

SmallVector<int64_t> loopsOf(LinalgOp op, OpOperand &operand) {
  return llvm::map_to_vector(op.getMatchingIndexingMap(&operand).getResults(),
                             [](AffineExpr index) {
                               auto loop = dyn_cast<AffineDimExpr>(index);
                               return loop ? int64_t{loop.getPosition()} : kNoLoop;
                             });
}

/// The op that joins a reduction's next term to its result so far, or null.
Operation *combinerOf(LinalgOp op) {
  Operation *join = op.getBlock()->getTerminator()->getOperand(0).getDefiningOp();
  Value soFar = op.getRegionOutputArgs()[0];
  bool known = isa_and_nonnull<arith::AddFOp, arith::MaximumFOp, arith::MaxNumFOp,
                               arith::MinimumFOp, arith::MinNumFOp>(join);
  return known && join->hasOneUse() && soFar.hasOneUse() && *soFar.user_begin() == join ? join
                                                                                        : nullptr;
}

bool fitsTiles(Type element) { return element.isFloat() || element.isInteger(32); }

class StructuredKernel {
public:
  StructuredKernel(LinalgOp op, Host &host);
  void launch(Host &host);

private:
  struct Array {
    Value view;
    SmallVector<int64_t> loops;
    bool has(int64_t loop) const { return loop != kNoLoop && llvm::is_contained(loops, loop); }
  };
  Array arrange(Host &host, Value view, SmallVector<int64_t> loops) const;
  void addScalar(Host &host, Value original);

  /// Whether tiles are loaded and stored whole, and not element by element.
  bool isTiled(const Array &array) const;
  Values indicesOf(TileBuilder &b, const Array &array, Value row, Value column) const;
  Value scalarOf(TileBuilder &b, Value original) const;
  /// Maps the body up to `wanted`, and `finish`, over the tile at `at`.
  Value compute(TileBuilder &b, Value wanted,
                function_ref<Value(Value, Value row, Value column)> finish);
  void writeElements(TileBuilder &b);
  void reduce(TileBuilder &b);

  LinalgOp op;
  Operation *combiner;
  int64_t rowLoop = kNoLoop, columnLoop = kNoLoop, rows = 1, columns = 0;
  /// By the body's arguments. A `std::map` keeps them where the kernel's arguments point.
  std::map<unsigned, Array> inputs;
  SmallVector<Array> outputs;
  /// What a reduction starts from, unless that is one value.
  Array start;
  /// What the body uses from outside: scalars, and the tensors that it extracts from.
  llvm::MapVector<Value, Value> scalars;
  /// For each loop: its size, and the item's first index.
  Values sizes, at;
};

StructuredKernel::StructuredKernel(LinalgOp op, Host &host)
    : op(op), combiner(op.getNumReductionLoops() != 0 ? combinerOf(op) : nullptr) {
  SmallVector<int64_t> order = loopsOf(op, *op.getDpsInitOperand(0));
  llvm::erase(order, kNoLoop);
  for (auto [loop, kind] : llvm::enumerate(op.getIteratorTypesArray()))
    if (kind == utils::IteratorType::reduction)
      order.push_back(static_cast<int64_t>(loop));
  for (int64_t *loop : {&columnLoop, &rowLoop})
    *loop = order.empty() ? kNoLoop : order.pop_back_val();
  sizes = sizesOfLoops(op, host);

  llvm::SetVector<Value> outside;
  getUsedValuesDefinedAbove(op->getRegions(), outside);
  int64_t widest = 2;
  for (OpOperand *operand : op.getOpOperandsMatchingBBargs()) {
    BlockArgument argument = op.getMatchingBlockArgument(operand);
    widest = std::max<int64_t>(
        widest, argument.getType().isFloat() ? argument.getType().getIntOrFloatBitWidth() / 8 : 4);
    if (readsMemory(*operand))
      (combiner && op.isDpsInit(operand) ? start : inputs[argument.getArgNumber()]) =
          arrange(host, host.viewOf(operand->get()), loopsOf(op, *operand));
    else if (!argument.use_empty())
      outside.insert(uniformValue(operand->get()));
  }
  for (Value original : outside)
    addScalar(host, original);
  for (OpOperand &init : op.getDpsInitsMutable())
    outputs.push_back(arrange(host, host.viewOf(op.getTiedOpResult(&init)), loopsOf(op, init)));

  // A reduction's steps wait for each other, so each takes more.
  rows = rowLoop == kNoLoop ? 1 : kWarpRows;
  columns = (combiner ? 512 : 256) / widest;
  if (int64_t known = columnLoop == kNoLoop ? 1 : op.getStaticLoopRanges()[columnLoop];
      ShapedType::isStatic(known))
    columns = std::clamp<int64_t>(static_cast<int64_t>(llvm::alignTo(known, 32)), 32, columns);
}

StructuredKernel::Array StructuredKernel::arrange(Host &host, Value view,
                                                  SmallVector<int64_t> loops) const {
  auto *row = llvm::find(loops, rowLoop);
  if (loops.back() != columnLoop || rowLoop == kNoLoop || row >= loops.end() - 2)
    return {view, loops};
  auto axes = llvm::to_vector(llvm::seq(std::ssize(loops)));
  std::swap(axes[row - loops.begin()], axes.end()[-2]);
  std::swap(*row, loops.end()[-2]);
  return {host.permute(view, llvm::to_vector_of<int64_t>(axes)), loops};
}

void StructuredKernel::addScalar(Host &host, Value original) {
  Value own = host.viewOf(original);
  if (original.getDefiningOp<arith::ConstantOp>() && !isa<TensorType>(original.getType()))
    return;
  Type type = own.getType();
  scalars[original] = isa<ViewType>(type)
                          ? own
                          : host.cast(own, isArgumentScalar(type) ? type
                                           : type.isFloat()       ? Type(host.getF32Type())
                                                                  : host.getI32Type());
}

Value StructuredKernel::scalarOf(TileBuilder &b, Value original) const {
  if (auto constant = original.getDefiningOp<arith::ConstantOp>())
    return emitScalar(b, constant, {});
  return original.getType().isIndex() ? scalars.lookup(original)
                                      : b.cast(scalars.lookup(original), original.getType());
}

bool StructuredKernel::isTiled(const Array &array) const {
  return array.has(columnLoop) && array.loops.back() == columnLoop &&
         fitsTiles(cast<ViewType>(array.view.getType()).getElementType());
}

Values StructuredKernel::indicesOf(TileBuilder &b, const Array &array, Value row,
                                   Value column) const {
  return llvm::map_to_vector(array.loops, [&](int64_t loop) {
    return loop == kNoLoop                ? b.i32(0)
           : loop == rowLoop && row       ? row
           : loop == columnLoop && column ? column
                                          : at[loop];
  });
}

Value StructuredKernel::compute(TileBuilder &b, Value wanted,
                                function_ref<Value(Value, Value, Value)> finish) {
  auto first = [&](int64_t loop) { return loop == kNoLoop ? b.i32(0) : at[loop]; };
  Values tiles = {b.iota(rows, 1, first(rowLoop)), b.iota(1, columns, first(columnLoop))};
  DenseMap<unsigned, size_t> places;
  for (const auto &[number, array] : inputs) {
    Value argument = op.getBlock()->getArgument(number);
    places[number] = tiles.size();
    if (isTiled(array))
      tiles.push_back(b.loadTile(array.view, indicesOf(b, array, nullptr, nullptr),
                                 array.has(rowLoop) ? rows : 1, columns));
    else if (!array.has(columnLoop) && fitsTiles(argument.getType()))
      tiles.push_back(b.map(tiles[0], [&](Elements x) -> Value {
        return b.make<ReadOp>(array.view, indicesOf(b, array, x[0], nullptr));
      }));
    else
      places.erase(number);
  }
  return b.map(tiles, [&](Elements x) {
    IRMapping values;
    auto valueOf = [&](Value original) -> Value {
      if (values.contains(original))
        return values.lookup(original);
      if (original.getParentBlock() != op.getBlock())
        return scalarOf(b, original);
      auto argument = cast<BlockArgument>(original);
      auto array = inputs.find(argument.getArgNumber());
      if (array == inputs.end())
        return scalarOf(b, uniformValue(op.getMatchingOpOperand(argument)->get()));
      if (places.contains(array->first))
        return x[places[array->first]];
      return b.make<ReadOp>(array->second.view, indicesOf(b, array->second, x[0], x[1]));
    };
    for (Operation &each : op.getBlock()->without_terminator()) {
      if (auto index = dyn_cast<linalg::IndexOp>(each))
        values.map(
            Value(index),
            b.wide(indicesOf(b, {nullptr, {static_cast<int64_t>(index.getDim())}}, x[0], x[1])[0]));
      else if (auto extract = dyn_cast<tensor::ExtractOp>(each))
        values.map(Value(extract),
                   Value(b.make<ReadOp>(scalars.lookup(extract.getTensor()),
                                        llvm::map_to_vector(extract.getIndices(), [&](Value own) {
                                          return b.narrow(
                                              b.clamp(valueOf(own), -1, RADDLE_MAX_AXIS));
                                        }))));
      else if (&each != combiner)
        values.map(Value(each.getResult(0)),
                   emitScalar(b, &each, llvm::map_to_vector(each.getOperands(), valueOf)));
    }
    return finish(valueOf(wanted), x[0], x[1]);
  });
}

void StructuredKernel::writeElements(TileBuilder &b) {
  for (auto [out, yielded] : llvm::zip(outputs, op.getBlock()->getTerminator()->getOperands())) {
    Value tile = compute(b, yielded, [&](Value element, Value row, Value column) {
      if (isTiled(out))
        return element;
      b.make<WriteOp>(element, out.view, indicesOf(b, out, row, column));
      return row;
    });
    if (isTiled(out))
      b.storeTile(tile, out.view, indicesOf(b, out, nullptr, nullptr));
  }
}

void StructuredKernel::reduce(TileBuilder &b) {
  BlockArgument soFar = op.getRegionOutputArgs()[0];
  Value term = combiner->getOperand(combiner->getOperand(0) == soFar ? 1 : 0);
  Type real = sumTypeOf(soFar.getType());
  bool sums = isa<arith::AddFOp>(combiner),
       keepsNaN = isa<arith::MaximumFOp, arith::MinimumFOp>(combiner);
  // A minimum is the maximum of the negated terms. NaN is what that ignores.
  double sign = isa<arith::MinimumFOp, arith::MinNumFOp>(combiner) ? -1 : 1;
  double nan = std::numeric_limits<double>::quiet_NaN(),
         neutral = sums       ? 0
                   : keepsNaN ? -std::numeric_limits<double>::infinity()
                              : nan;
  Combiner kind = sums ? Combiner::Sum : Combiner::Max;
  Values state = {b.splat(rows, kPartialColumns, neutral, real),
                  b.splat(rows, kPartialColumns, 0, real)};
  state = b.stream(
      b.ceilDiv(sizes[columnLoop], columns), state, [&](Value step, ValueRange carried) -> Values {
        at[columnLoop] = b.mul(step, columns);
        Value terms = compute(b, term, [&](Value element, Value, Value column) {
          return b.select(b.lt(column, sizes[columnLoop]), b.mul(b.cast(element, real), sign),
                          neutral);
        });
        Value onlyNaN =
            b.map(terms, [&](Elements x) { return b.select(b.ne(x[0], x[0]), x[0], 0.0); });
        return {b.reduce(kind, terms, kPartialColumns, carried[0]),
                keepsNaN ? b.reduce(Combiner::Sum, onlyNaN, kPartialColumns, carried[1])
                         : carried[1]};
      });
  Value row = b.iota(rows, 1, rowLoop == kNoLoop ? b.i32(0) : at[rowLoop]);
  b.map({row, b.reduce(kind, state[0], 1), b.reduce(Combiner::Sum, state[1], 1)}, [&](Elements x) {
    Value first = start.view ? b.make<ReadOp>(start.view, indicesOf(b, start, x[0], nullptr))
                             : scalarOf(b, uniformValue(op.getDpsInits()[0]));
    Values both = {b.cast(first, real), b.add(b.mul(x[1], sign), x[2])};
    Operation *join = b.clone(*combiner);
    join->setOperands(both);
    join->getResult(0).setType(real);
    b.make<WriteOp>(b.cast(join->getResult(0), soFar.getType()), outputs[0].view,
                    indicesOf(b, outputs[0], x[0], nullptr));
    return x[0];
  });
}

void StructuredKernel::launch(Host &host) {
  auto extentOf = [&](int64_t loop) {
    return loop == rowLoop ? rows : loop == columnLoop ? columns : 1;
  };
  // The columns' loop changes fastest.
  SmallVector<int64_t> parallel =
      llvm::filter_to_vector(llvm::reverse(loopsOf(op, *op.getDpsInitOperand(0))),
                             [](int64_t loop) { return loop != kNoLoop; });
  Value items = host.i64(1);
  for (int64_t loop : parallel)
    items =
        host.min(host.mul(items, host.ceilDiv(sizes[loop], extentOf(loop))), 2 * RADDLE_MAX_ITEMS);
  ArgumentList arguments;
  for (auto &[number, array] : inputs)
    arguments.emplace_back("in", &array.view);
  arguments.emplace_back("start", &start.view);
  for (Array &array : outputs)
    arguments.emplace_back("out", &array.view);
  for (auto &[original, own] : scalars)
    arguments.emplace_back("scalar", &own);
  for (Value &size : sizes) {
    size = host.narrow(size);
    arguments.emplace_back("size", &size);
  }
  host.launch(combiner ? "reduction_kernel" : "elementwise_kernel", host.claiming(), items,
              arguments, [&](TileBuilder &b) {
                b.forWork([&](Value item) {
                  at.assign(sizes.size(), b.i32(0));
                  for (int64_t loop : parallel) {
                    Value count = b.ceilDiv(sizes[loop], extentOf(loop));
                    at[loop] = b.mul(b.rem(item, count), extentOf(loop));
                    item = b.div(item, count);
                  }
                  combiner ? reduce(b) : writeElements(b);
                });
              });
}

} // namespace

Values sizesOfLoops(LinalgOp op, Host &host) {
  Values sizes(op.getNumLoops());
  for (OpOperand &operand : op->getOpOperands()) {
    for (auto [axis, loop] : llvm::enumerate(loopsOf(op, operand))) {
      Value own = host.sizeOf(operand.get(), static_cast<int64_t>(axis));
      std::string subject = ("operand " + Twine(operand.getOperandNumber()) + " of " +
                             op->getName().getStringRef() + " has {} along axis " + Twine(axis))
                                .str();
      if (loop == kNoLoop)
        host.make<RequireOp>(op.isDpsInit(&operand) ? host.eq(own, 1) : host.gt(own, 0),
                             subject + ", whose index is always 0", own);
      else if (sizes[loop])
        host.make<RequireOp>(host.eq(own, sizes[loop]), subject + ", but an earlier one has {}",
                             Values{own, sizes[loop]});
      else
        sizes[loop] = own;
    }
  }
  return sizes;
}

Value uniformValue(Value operand) {
  auto fill = operand.getDefiningOp<linalg::FillOp>();
  Value scalar = fill ? fill.value() : operand;
  return scalar.getType() == getElementTypeOrSelf(operand) ? scalar : nullptr;
}

bool readsMemory(OpOperand &use) {
  auto op = dyn_cast<LinalgOp>(use.getOwner());
  if (!op || ((isa<linalg::TransposeOp>(op) || isProduct(op)) && op.isDpsInput(&use)))
    return !isa<tensor::DimOp>(use.getOwner());
  return llvm::is_contained(op.getOpOperandsMatchingBBargs(), &use) &&
         op.payloadUsesValueFromOperand(&use) && !uniformValue(use.get());
}

LogicalResult checkStructured(LinalgOp op) {
  constexpr size_t kMostOperands = 32, kMostOps = 1024;
  auto refuse = [&](const Twine &why) {
    return op.emitOpError("is not supported in a graph, since " + why);
  };
  if (!op.hasPureTensorSemantics() || op->getNumResults() == 0)
    return refuse("it does not work on tensors");
  if (auto plan = op->getAttrOfType<BlocksAttr>(kProductPlanAttr); plan && !isProduct(op))
    return refuse("it has a plan, but is no product of floats");
  if (op->getNumOperands() > kMostOperands || op.getBlock()->getOperations().size() > kMostOps)
    return refuse("it has more than 32 operands or 1024 ops");
  for (OpOperand &operand : op->getOpOperands()) {
    if (!hasPlainIndices(op.getMatchingIndexingMap(&operand)))
      return refuse("an index of its operand " + Twine(operand.getOperandNumber()) +
                    " is neither 0 nor a loop of its own");
    SmallVector<int64_t> loops = loopsOf(op, operand);
    for (auto [loop, kind] : llvm::enumerate(op.getIteratorTypesArray()))
      if (op.isDpsInit(&operand) && llvm::is_contained(loops, static_cast<int64_t>(loop)) !=
                                        (kind == utils::IteratorType::parallel))
        return refuse("a result's axes are not its parallel loops");
  }
  if (op.getNumReductionLoops() > 1)
    return refuse("it reduces more than one axis");
  if (op.getNumReductionLoops() == 1 && (op->getNumResults() != 1 || !combinerOf(op)))
    return refuse("its reduction is not one sum, maximum or minimum of floats");
  for (Operation &each : op.getBlock()->without_terminator())
    if (!isa<linalg::IndexOp, tensor::ExtractOp>(each) &&
        (!isGraphScalar(&each) || isa<tensor::DimOp>(each)))
      return each.emitError("'") << each.getName() << "' is not supported in a graph";
  return success();
}

void lower(LinalgOp op, Host &host) {
  // Nothing may need a fill's memory.
  if (auto plan = op->getAttrOfType<BlocksAttr>(kProductPlanAttr))
    lowerProduct(op, plan, host);
  else if (host.viewOf(op->getResult(0)))
    StructuredKernel(op, host).launch(host);
}

} // namespace raddle
