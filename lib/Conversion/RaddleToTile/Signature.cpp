#include "Conversion/RaddleToTile/Signature.h"

#include "Conversion/RaddleToTile/Sizes.h"
#include "raddle-c/module_format.h"
#include "raddle/Dialect/Raddle/IR/Parts.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

static bool isConstant(const Stride &stride) {
  return !stride.isDynamic() && stride.powers == Stride().powers;
}

static Type typeFor(Value value, bool strided) {
  Type type = value.getType();
  auto error = [&] { return emitError(value.getLoc()); };
  if (type.isF32() || type.isF64() || type.isSignlessInteger(64))
    return type;
  if (!isa<RankedTensorType, CacheType>(type)) {
    error() << "a graph's argument must be a ranked tensor, a cache, an f32, an f64 or an i64, got "
            << type;
    return nullptr;
  }
  SmallVector<int64_t> strides;
  if (auto cache = dyn_cast<CacheType>(type)) {
    for (const Stride &stride : cache.getStrides().drop_back(strided ? 0 : 1)) {
      if (stride != stride.fold(cache.getShape())) {
        error() << "a cache's strides are not folded; run -raddle-specialize-layouts first";
        return nullptr;
      }
      strides.push_back(isConstant(stride) || stride.factor == 0 ? stride.factor
                                                                 : ShapedType::kDynamic);
    }
  }
  auto array = cast<ShapedType>(type);
  Type element = isByte(array.getElementType()) ? IntegerType::get(type.getContext(), 8)
                                                : array.getElementType();
  if (strided && !element.isFloat() && !element.isInteger(8)) {
    error() << "only an array of floats or bytes can be " << kStridedAttr << ", got " << type;
    return nullptr;
  }
  if (strided)
    strides.resize(array.getRank(), ShapedType::kDynamic);
  return ViewType::getChecked(error, type.getContext(), array.getShape(), element,
                              ArrayRef(strides));
}

Type hostType(Value value) {
  for (OpOperand &use : value.getUses())
    if (auto end = dyn_cast<func::ReturnOp>(use.getOwner());
        end && end.getParentOp().getResultAttr(use.getOperandNumber(), kStridedAttr))
      return typeFor(value, true);
  return typeFor(value, isStrided(value));
}

Value rotatedInput(Value result) {
  if (auto append = result.getDefiningOp<AppendOp>())
    return append.getAlso()[cast<OpResult>(result).getResultNumber()];
  auto rope = result.getDefiningOp<RopeOp>();
  return rope ? rope.getX() : nullptr;
}

SmallVector<Value> parametersOf(func::FuncOp graph) {
  SmallVector<Value> parameters(graph.getArguments());
  llvm::append_range(parameters, graph.front().getTerminator()->getOperands());
  return parameters;
}

/// The argument that `result` may overwrite: one that its op reads once, and no op later.
static BlockArgument replaceable(Value result) {
  auto x = dyn_cast_or_null<BlockArgument>(rotatedInput(result));
  if (!x)
    return nullptr;
  Operation *op = result.getDefiningOp();
  auto append = dyn_cast<AppendOp>(op);
  bool readOnce = llvm::count(op->getOperands(), x) == (append && append.getK() == x ? 2 : 1);
  // A mask reads its tables when it is used, and so is a view read, which may be at any time.
  bool last = llvm::none_of(x.getUsers(), [&](Operation *user) {
    return isa<LookupOp>(user) || standsForParts(user) || isView(user) || op->isBeforeInBlock(user);
  });
  return readOnce && last ? x : nullptr;
}

/// The array of `copy`'s past that does the job which `cache` does in its present, or null.
static Value counterpartOf(Value cache, CopyOp copy) {
  SmallVector<Value> pasts = partsOf(copy.getPast()), presents = partsOf(copy.getPresent());
  if (pasts.size() != presents.size())
    return nullptr;
  for (auto [past, present] : llvm::zip(pasts, presents)) {
    auto from = past.getDefiningOp<QuantizedOp>(), to = present.getDefiningOp<QuantizedOp>();
    // A chunk that is written must then be all that its own reads cover.
    if (!from != !to || sizesOf(past)[kChannel] != sizesOf(present)[kChannel] ||
        (to && from.getBlock() != to.getBlock()))
      return nullptr;
    if (cache == (to ? to.getCodes() : present))
      return from ? from.getCodes() : past;
    if (to && cache == to.getScales())
      return from.getScales();
  }
  return nullptr;
}

static void describeCache(NamedAttrList &attributes, BlockArgument cache) {
  Builder builder(cache.getContext());
  SmallVector<int64_t> apart, rowStrides;
  SmallVector<Value> pasts;
  for (Operation *writer : writersOf(cache)) {
    auto copy = dyn_cast<CopyOp>(writer);
    attributes.set(kWrittenAttr, builder.getUnitAttr());
    pasts.push_back(copy ? dyn_cast_or_null<BlockArgument>(counterpartOf(cache, copy)) : nullptr);
    for (Value operand : writer->getOperands())
      for (Value other : arraysReadIn(operand))
        if (other != cache && isa<CacheType>(other.getType()))
          apart.push_back(cast<BlockArgument>(other).getArgNumber());
  }
  attributes.set(kSharedAttr, builder.getI64ArrayAttr(apart));
  // Copying a cache to itself does no harm, unless the two also meet in an append.
  for (Value past : pasts)
    if (past &&
        llvm::count(apart, cast<BlockArgument>(past).getArgNumber()) == llvm::count(pasts, past))
      attributes.set(kReplacesAttr,
                     builder.getI64IntegerAttr(cast<BlockArgument>(past).getArgNumber()));
  for (const Stride &stride :
       cast<CacheType>(cache.getType()).getStrides().drop_back(isStrided(cache) ? 0 : 1))
    rowStrides.push_back(stride.isDynamic() || isConstant(stride) ? 0 : stride.factor);
  if (llvm::any_of(rowStrides, std::identity()))
    attributes.set(kRowStridesAttr, builder.getI64ArrayAttr(rowStrides));
}

static bool holdsWork(Value argument) {
  return llvm::any_of(argument.getUsers(), [&](Operation *user) {
    auto op = dyn_cast<AttentionOp>(user);
    return op && !op.getWork().empty() && op.getWork()[0] == argument;
  });
}

static void describeOutput(NamedAttrList &attributes, Value result) {
  Builder builder(result.getContext());
  SmallVector<Attribute> sizes;
  for (int64_t axis : dynamicAxes(result)) {
    SizeSource from = sizeSource(result, axis);
    sizes.push_back(
        builder.getI64ArrayAttr({cast<BlockArgument>(from.source).getArgNumber(), from.axis}));
  }
  attributes.set(kOutputAttr, builder.getArrayAttr(sizes));
  if (BlockArgument x = replaceable(result))
    attributes.set(kReplacesAttr, builder.getI64IntegerAttr(x.getArgNumber()));
}

func::FuncOp declareHost(func::FuncOp graph) {
  SmallVector<Value> parameters = parametersOf(graph);
  OpBuilder builder(graph);
  auto host =
      func::FuncOp::create(builder, graph.getLoc(), graph.getName(),
                           builder.getFunctionType(llvm::map_to_vector(parameters, hostType), {}));
  host.addEntryBlock();
  unsigned inputs = graph.getNumArguments();
  // Setting one argument's attribute copies those of all, so they are set together.
  SmallVector<DictionaryAttr> all;
  for (unsigned i = 0; i < parameters.size(); ++i) {
    NamedAttrList attributes;
    auto name = i < inputs ? graph.getArgAttrOfType<StringAttr>(i, kNameAttr)
                           : graph.getResultAttrOfType<StringAttr>(i - inputs, kNameAttr);
    if (name) {
      attributes.set(kNameAttr, name);
      host.getArgument(i).setLoc(NameLoc::get(name, parameters[i].getLoc()));
    }
    if (Type element = getElementTypeOrSelf(parameters[i]);
        isByte(element) && !element.isSignlessInteger())
      attributes.set(kHoldsAttr, TypeAttr::get(element));
    if (i >= inputs)
      describeOutput(attributes, parameters[i]);
    else if (isa<CacheType>(parameters[i].getType()))
      describeCache(attributes, graph.getArgument(i));
    else if (holdsWork(parameters[i]))
      attributes.set(kWrittenAttr, builder.getUnitAttr());
    all.push_back(attributes.getDictionary(graph.getContext()));
  }
  host.setAllArgAttrs(all);
  return host;
}

} // namespace raddle
