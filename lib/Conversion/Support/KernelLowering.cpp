#include "Conversion/Support/KernelLowering.h"

#include "raddle-c/module_format.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

SmallVector<Type> flatTypes(KernelOp kernel) {
  Builder b(kernel.getContext());
  SmallVector<Type> types;
  for (Type type : kernel.getBody()->getArgumentTypes()) {
    auto view = dyn_cast<ViewType>(type);
    types.push_back(view ? b.getI64Type() : type);
    if (!view)
      continue;
    types.append(llvm::count_if(view.getShape(), ShapedType::isDynamic), b.getI32Type());
    types.append(view.getRank() - 1, b.getI64Type());
  }
  return types;
}

Values flattenLaunch(LaunchOp launch, Emitter &host) {
  Value items = launch.getItems();
  host.make<RequireOp>(host.within(items, RADDLE_MAX_ITEMS + 1),
                       "the call has {} blocks of work, but at most 2^30 are supported", items);
  Values flat;
  for (Value argument : launch.getArguments()) {
    auto view = dyn_cast<ViewType>(argument.getType());
    flat.push_back(view ? host.make<AddressOp>(argument).getAddress() : argument);
    if (!view)
      continue;
    for (int64_t axis = 0; axis < view.getRank(); ++axis)
      if (ShapedType::isDynamic(view.getShape()[axis]))
        flat.push_back(host.make<DimOp>(argument, axis));
    for (int64_t axis = 0; axis < view.getRank() - 1; ++axis)
      flat.push_back(host.make<StrideOp>(argument, axis));
  }
  return flat;
}

Line Window::line(Emitter &b, Term r, Term c) const {
  Value i = b.add(row, r), j = b.add(column, c);
  Value start = b.offset(base, element, b.add(b.mul(b.wide(i), rowStride), b.wide(j)));
  return {element, start, j, b.select(b.within(i, rows), columns, 0)};
}

void KernelLowering::bindArguments(KernelOp kernel, ValueRange flat, unsigned addressSpace) {
  auto next = flat.begin();
  for (Value argument : kernel.getBody()->getArguments()) {
    auto type = dyn_cast<ViewType>(argument.getType());
    if (!type) {
      scalars.map(argument, *next++);
      continue;
    }
    View &view = views[argument];
    view.base = b.make<LLVM::IntToPtrOp>(b.pointerType(addressSpace), *next++);
    for (int64_t size : type.getShape())
      view.sizes.push_back(ShapedType::isDynamic(size) ? *next++ : b.i32(size));
    for (int64_t axis = 0; axis < type.getRank(); ++axis)
      view.strides.push_back(axis < type.getRank() - 1 ? *next++ : b.i64(1));
  }
}

Window KernelLowering::windowOf(Value original, ValueRange indices, bool column) {
  View view = views.lookup(original);
  Values at = llvm::map_to_vector(indices, [&](Value index) { return scalar(index); });
  // Add an axis of size 1, so that the last two are the tile's rows and columns.
  if (column || at.size() == 1) {
    int64_t place = column ? std::ssize(at) : 0;
    at.insert(at.begin() + place, b.i32(0));
    view.sizes.insert(view.sizes.begin() + place, b.i32(1));
    view.strides.insert(view.strides.begin() + place, b.i64(0));
  }
  size_t rowAxis = at.size() - 2;
  Value offset = b.i64(0), rows = view.sizes[rowAxis];
  for (size_t axis = 0; axis < rowAxis; ++axis) {
    offset = b.add(offset, b.mul(b.wide(at[axis]), view.strides[axis]));
    rows = b.select(b.within(at[axis], view.sizes[axis]), rows, 0);
  }
  Type element = cast<ViewType>(original.getType()).getElementType();
  return {.element = element,
          .base = b.offset(view.base, element, offset),
          .rowStride = view.strides[rowAxis],
          .rows = rows,
          .columns = view.sizes.back(),
          .row = at[rowAxis],
          .column = at.back()};
}

void KernelLowering::lowerBlock(Block &block) {
  for (Operation &op : block) {
    if (op.hasTrait<OpTrait::IsTerminator>())
      continue;
    if (auto dim = dyn_cast<DimOp>(op)) {
      scalars.map(Value(dim), views[dim.getView()].sizes[dim.getAxis()]);
    } else if (auto read = dyn_cast<ReadOp>(op)) {
      Line line = windowOf(read.getView(), read.getIndices()).line(b, 0, 0);
      scalars.map(read.getValue(), loadIf(line.has(b, 0), line.element, line.start));
    } else if (op.getNumRegions() != 0 || isa<TileDialect>(op.getDialect())) {
      lowerTileOp(&op);
    } else {
      b.clone(op, scalars);
    }
  }
}

} // namespace raddle
