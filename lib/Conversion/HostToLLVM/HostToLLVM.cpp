// Builds the RaddleModuleTable of module_format.h. Fields are listed in the order of its structs.
#include "Conversion/HostToLLVM/HostFunction.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "raddle-c/module_format.h"
#include "raddle/Conversion/Passes.h"
#include "raddle/Dialect/Raddle/IR/Layout.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
#define GEN_PASS_DEF_CONVERTHOSTTOLLVM
#include "raddle/Conversion/Passes.h.inc"

namespace {

using Fields = SmallVector<Globals::Field>;

/// The input and the axis that `pair` names, if it is a valid pair.
std::optional<std::pair<int64_t, int64_t>> parseSource(Attribute pair, ArrayRef<Type> inputs) {
  auto list = dyn_cast<ArrayAttr>(pair);
  if (!list || list.size() != 2 || !llvm::all_of(list, llvm::IsaPred<IntegerAttr>))
    return std::nullopt;
  uint64_t input = cast<IntegerAttr>(list[0]).getValue().getLimitedValue();
  uint64_t axis = cast<IntegerAttr>(list[1]).getValue().getLimitedValue();
  auto view = input < inputs.size() ? dyn_cast<ViewType>(inputs[input]) : nullptr;
  bool scalar = input < inputs.size() && inputs[input].isSignlessInteger(64) && axis == 0;
  if (!scalar && (!view || axis >= view.getShape().size()))
    return std::nullopt;
  return std::pair<int64_t, int64_t>(input, axis);
}

/// Appends the RaddleParameter of argument `index`.
LogicalResult describeParameter(func::FuncOp host, unsigned index, unsigned inputs,
                                Globals &globals, Fields &fields) {
  Type type = host.getArgumentTypes()[index];
  auto view = dyn_cast<ViewType>(type);
  bool output = index >= inputs;
  auto sources = host.getArgAttrOfType<ArrayAttr>(index, kOutputAttr);
  ArrayRef<int64_t> shape = view ? view.getShape() : ArrayRef<int64_t>();
  if (!view && !isArgumentScalar(type))
    return host.emitError("argument ")
           << index << " must be a view, i32, i64, f32 or f64, got " << type;
  auto badOutput = [&] {
    return host.emitError("argument ")
           << index << " is or follows an output, so it must be a view whose rtile.out has an "
           << "[input, axis] for each dynamic axis";
  };
  if (output &&
      (!view || !sources || std::ssize(sources) != llvm::count_if(shape, ShapedType::isDynamic)))
    return badOutput();

  Fields axes;
  unsigned used = 0;
  for (int64_t size : shape) {
    bool dynamic = ShapedType::isDynamic(size);
    std::optional<std::pair<int64_t, int64_t>> source = std::pair(0, 0);
    if (output && dynamic)
      source = parseSource(sources[used++], host.getArgumentTypes().take_front(inputs));
    if (!source)
      return badOutput();
    axes.append({dynamic ? RADDLE_DYNAMIC : size, source->first, source->second});
  }
  auto name = host.getArgAttrOfType<StringAttr>(index, kNameAttr);
  std::string fallback =
      output ? "result " + std::to_string(index - inputs) : "argument " + std::to_string(index);
  // Views and scalar arguments hold only types that the table has.
  Type held = view ? view.getElementType() : type;
  if (Attribute given = host.getArgAttr(index, kHoldsAttr)) {
    if (!held.isInteger(8) || !isa<TypeAttr>(given) || !isByte(cast<TypeAttr>(given).getValue()))
      return host.emitError("argument ")
             << index << " has " << kHoldsAttr << ", so both it and that must be bytes";
    held = cast<TypeAttr>(given).getValue();
  }
  const ElementInfo &element = infoOf(*elementTypeOf(held));
  fields.append({globals.text(name ? name.getValue() : fallback), element.dlpackCode, element.bits,
                 std::ssize(shape), globals.table(axes)});
  return success();
}

/// The integers of an argument's attribute, which is one or a list of them, each below `limit`.
FailureOr<SmallVector<int64_t>> integersOf(func::FuncOp host, unsigned index, StringRef name,
                                           int64_t limit) {
  SmallVector<int64_t> integers;
  Attribute given = host.getArgAttr(index, name);
  if (!given)
    return integers;
  for (Attribute element :
       isa<ArrayAttr>(given) ? cast<ArrayAttr>(given).getValue() : ArrayRef(given)) {
    auto integer = dyn_cast<IntegerAttr>(element);
    if (!integer || !integer.getValue().ult(limit))
      return host.emitError("argument ")
             << index << "'s " << name << " must hold integers from 0 to " << limit - 1;
    integers.push_back(static_cast<int64_t>(integer.getValue().getZExtValue()));
  }
  return integers;
}

/// Appends the RaddleUse of argument `index`.
LogicalResult describeUse(func::FuncOp host, unsigned index, Globals &globals, Fields &fields) {
  std::optional<SmallVector<int64_t>> apart = integersOf(host, index, kSharedAttr,
                                                         host.getNumArguments()),
                                      replaces = integersOf(host, index, kReplacesAttr,
                                                            host.getNumArguments()),
                                      perRow = integersOf(host, index, kRowStridesAttr,
                                                          RADDLE_MAX_ELEMENTS + 1);
  if (!apart || !replaces || !perRow)
    return failure();
  Fields strides;
  auto view = dyn_cast<ViewType>(host.getArgumentTypes()[index]);
  if (view && (!view.getStrides().empty() || !perRow->empty())) {
    perRow->resize(view.getRank());
    for (auto [axis, factor] : llvm::enumerate(*perRow)) {
      int64_t fixed = view.getStride(static_cast<int64_t>(axis));
      if (ShapedType::isStatic(fixed))
        strides.append({fixed, int64_t{0}});
      else
        strides.append({int64_t{factor != 0 ? 0 : RADDLE_DYNAMIC}, factor});
    }
  }
  auto has = [&](StringRef name) { return int64_t{host.getArgAttr(index, name) != nullptr}; };
  auto tableOf = [&](const Fields &list) {
    return list.empty() ? Globals::Field(0) : globals.table(list);
  };
  fields.append({has(kOutputAttr) | has(kWrittenAttr), has(kSharedAttr), std::ssize(*apart),
                 tableOf(Fields(apart->begin(), apart->end())),
                 replaces->empty() ? -1 : replaces->front(), tableOf(strides)});
  return success();
}

/// Appends the RaddleFunctionEntry of `host`.
LogicalResult describeFunction(func::FuncOp host, Globals &globals, const KernelNumbers &kernels,
                               Fields &fields) {
  if (host.getNumResults() != 0 || !host.getBody().hasOneBlock())
    return host.emitError("a host function must have a body of one block, and no results");
  unsigned inputs = 0, count = host.getNumArguments();
  while (inputs < count && !host.getArgAttr(inputs, kOutputAttr))
    ++inputs;
  Fields parameters;
  for (unsigned index = 0; index < count; ++index)
    if (failed(describeParameter(host, index, inputs, globals, parameters)))
      return failure();
  if (failed(checkHostBody(host, kernels)))
    return failure();
  fields.append({globals.text(host.getName()), int64_t{inputs}, int64_t{count - inputs},
                 globals.table(parameters), emitHostPhase(host, Phase::Prepare, globals, kernels),
                 emitHostPhase(host, Phase::Run, globals, kernels)});
  return success();
}

/// Appends the RaddleKernelEntry of `binary`.
void describeKernel(gpu::BinaryOp binary, StringRef entry, Globals &globals, Fields &fields) {
  Globals::Field ptx = int64_t{0}, cubin = int64_t{0};
  for (auto object : binary.getObjects().getAsRange<gpu::ObjectAttr>())
    (object.getFormat() == gpu::CompilationTarget::Assembly ? ptx : cubin) =
        globals.text(object.getObject());
  fields.append({globals.text(entry), ptx, cubin});
}

struct ConvertHostToLLVM final : impl::ConvertHostToLLVMBase<ConvertHostToLLVM> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    Globals globals(module);
    KernelNumbers numbers;
    Fields kernels, functions, uses;
    module.walk([&](gpu::LaunchFuncOp launch) {
      auto binary = module.lookupSymbol<gpu::BinaryOp>(launch.getKernelModuleName());
      if (binary && numbers.try_emplace(binary.getSymNameAttr(), numbers.size()).second)
        describeKernel(binary, launch.getKernelName(), globals, kernels);
    });
    auto hosts = llvm::to_vector(module.getOps<func::FuncOp>());
    for (func::FuncOp host : hosts) {
      if (failed(describeFunction(host, globals, numbers, functions)))
        return signalPassFailure();
      Fields own;
      for (unsigned index = 0; index < host.getNumArguments(); ++index)
        if (failed(describeUse(host, index, globals, own)))
          return signalPassFailure();
      uses.push_back(globals.table(own));
    }
    globals.exportTable(RADDLE_MODULE_SYMBOL,
                        {int64_t{RADDLE_MODULE_MAGIC}, int64_t{RADDLE_MODULE_FORMAT},
                         globals.text(target), int64_t{cpuLevel}, std::ssize(hosts),
                         globals.table(functions), int64_t{numbers.size()}, globals.table(kernels),
                         globals.table(uses)});
    for (Operation &op : llvm::make_early_inc_range(module.getOps()))
      if (isa<func::FuncOp, gpu::BinaryOp>(op))
        op.erase();
    module->removeAttr(gpu::GPUDialect::getContainerModuleAttrName());
  }
};

} // namespace
} // namespace raddle
