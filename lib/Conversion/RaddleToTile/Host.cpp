#include "Conversion/RaddleToTile/Host.h"

#include "Conversion/RaddleToTile/Sizes.h"
#include "raddle-c/module_format.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

Host::Host(Block &body, SymbolTable &symbols)
    : TileBuilder(body.getParentOp()->getLoc(), &body, body.begin()), symbols(symbols),
      function(body.getParentOp()) {}

Values Host::viewsOf(ValueRange originals) const {
  return llvm::map_to_vector(originals, [&](Value original) { return viewOf(original); });
}

Value Host::rowsOf(Value original) {
  Value view = viewOf(original);
  return view && isRagged(original) ? permute(view, {-1, 1, 0, 2}) : view;
}

Value Host::logsOf(Value original) {
  Value view = viewOf(original);
  if (!view)
    return nullptr;
  return llvm::cast<ViewType>(view.getType()).getRank() == 2 ? permute(view, {-1, 1, 0, -1})
                                                             : permute(view, {0, 1, 2, -1});
}

void Host::requireSize(Value view, int64_t axis, Value wanted, StringRef message) {
  if (!view || !isa<ViewType>(view.getType()))
    return;
  Values sizes = {size(view, axis), wanted};
  make<RequireOp>(eq(sizes[0], wanted), message, sizes);
}

Value Host::sequencesOf(Value offsets, StringRef name) {
  make<RequireOp>(gt(dim(offsets, 0), 0),
                  (name + " is empty, but needs one entry more than there are sequences").str(),
                  ValueRange());
  return max(sub(size(offsets, 0), 1), 0);
}

Value Host::scratch(StringRef name, ArrayRef<int64_t> shape, Type element, const Values &sizes,
                    bool aligned) {
  // A size past the limit is refused, so it must not wrap to one within it.
  auto narrowed =
      llvm::map_to_vector(sizes, [&](Value n) { return narrow(min(n, 2 * RADDLE_MAX_AXIS)); });
  Value array = named(name, make<ScratchOp>(ViewType::get(getContext(), shape,
                                                          isByte(element) ? getI8Type() : element),
                                            narrowed,
                                            /*zeroed=*/false, aligned));
  if (array.getParentBlock()->getParentOp() == function)
    temporaries.push_back(array);
  return array;
}

Value Host::sizeOf(Value tensor, int64_t axis) {
  if (Value own = viewOf(tensor))
    return isa<ViewType>(own.getType()) ? size(own, axis) : max(own, -1);
  if (int64_t known = llvm::cast<ShapedType>(tensor.getType()).getDimSize(axis);
      ShapedType::isStatic(known))
    return i64(known);
  SizeSource from = sizeStep(tensor, axis);
  return mul(min(sizeOf(from.source, from.axis), 2 * RADDLE_MAX_AXIS), from.factor);
}

ScheduleAttr Host::claiming() { return ScheduleAttr::get(getContext(), {.claim = true}); }

static ScheduleAttr scheduleOf(Attribute given) {
  if (auto blocks = dyn_cast_or_null<BlocksAttr>(given))
    return ScheduleAttr::get(
        given.getContext(),
        {.stages = blocks.getStages(), .once = blocks.getOnce(), .resident = blocks.getResident()});
  auto plan = dyn_cast_or_null<PlanAttr>(given);
  if (!plan)
    return cast_or_null<ScheduleAttr>(given);
  return ScheduleAttr::get(given.getContext(), {.stages = plan.getStages(),
                                                .prefetch = plan.getPrefetch(),
                                                .overlap = plan.getOverlap(),
                                                .hold = plan.getHold(),
                                                .turns = plan.getTurns(),
                                                .claim = plan.getClaim(),
                                                .once = plan.getOnce(),
                                                .ahead = plan.getAhead(),
                                                .resident = plan.getResident(),
                                                .stagger = plan.getStagger()});
}

static Values operandsOf(const ArgumentList &arguments) {
  Values operands;
  for (Value *value : llvm::make_second_range(arguments))
    if (*value)
      operands.push_back(*value);
  return operands;
}

KernelOp Host::launch(StringRef name, Attribute plan, Value items, const ArgumentList &arguments,
                      function_ref<void(TileBuilder &)> build) {
  TileBuilder builder(getLoc(), getContext());
  auto kernel = builder.make<KernelOp>(name, scheduleOf(plan));
  symbols.insert(kernel, Block::iterator(function));
  Block *body = builder.createBlock(&kernel.getRegion());
  Values operands = operandsOf(arguments);
  for (auto [argumentName, value] : arguments)
    if (*value)
      *value = builder.named(argumentName, body->addArgument(value->getType(), builder.getLoc()));
  build(builder);
  make<LaunchOp>(kernel.getSymName(), named("items", items), operands);
  return kernel;
}

KernelOp Host::launchFor(const Outline &outline, StringRef name, Attribute plan, Value items,
                         const ArgumentList &arguments, function_ref<void(TileBuilder &)> build) {
  Outline key = outline;
  key.push_back(getStringAttr(name).getAsOpaquePointer());
  for (Value *value : llvm::make_second_range(arguments))
    key.push_back(*value ? value->getType().getAsOpaquePointer() : nullptr);
  KernelOp &kernel = written[key];
  if (kernel)
    make<LaunchOp>(kernel.getSymName(), named("items", items), operandsOf(arguments));
  else
    kernel = launch(name, plan, items, arguments, build);
  return kernel;
}

} // namespace raddle
