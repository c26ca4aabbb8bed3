#include "Conversion/Support/KernelLowering.h"

#include "mlir/IR/Matchers.h"
#include "raddle-c/module_format.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

static bool canFault(KernelOp kernel) {
  return kernel
      .walk([](Operation *op) {
        auto rows = dyn_cast<RowsOp>(op);
        return isa<FaultOp>(op) || (rows && rows.getTable() && !rows.getGaps())
                   ? WalkResult::interrupt()
                   : WalkResult::advance();
      })
      .wasInterrupted();
}

static SmallVector<int64_t> dynamicStrides(ViewType view) {
  return llvm::filter_to_vector(llvm::seq(view.getRank()), [&](int64_t axis) {
    return ShapedType::isDynamic(view.getStride(axis));
  });
}

SmallVector<Type> flatTypes(KernelOp kernel) {
  Builder b(kernel.getContext());
  SmallVector<Type> types;
  for (Type type : kernel.getBody()->getArgumentTypes()) {
    auto view = dyn_cast<ViewType>(type);
    types.push_back(view ? b.getI64Type() : type);
    if (!view)
      continue;
    types.append(llvm::count_if(view.getShape(), ShapedType::isDynamic), b.getI32Type());
    types.append(dynamicStrides(view).size(), b.getI64Type());
  }
  if (canFault(kernel))
    types.push_back(b.getI64Type());
  return types;
}

Values flattenLaunch(LaunchOp launch, KernelOp kernel, Emitter &host) {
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
    for (int64_t axis : dynamicStrides(view))
      flat.push_back(host.make<StrideOp>(argument, axis));
  }
  if (canFault(kernel))
    flat.push_back(host.make<StatusOp>());
  assert(llvm::equal(ValueRange(flat).getTypes(), flatTypes(kernel)));
  return flat;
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
      view.strides.push_back(
          ShapedType::isDynamic(type.getStride(axis)) ? *next++ : b.i64(type.getStride(axis)));
  }
  if (next != flat.end())
    status = b.make<LLVM::IntToPtrOp>(b.pointerType(addressSpace), *next);
}

Values KernelLowering::loweredValuesOf(ValueRange originals) const {
  return llvm::map_to_vector(originals, [&](Value original) { return scalar(original); });
}

KernelLowering::View KernelLowering::viewOf(Value original) {
  auto slice = original.getDefiningOp<SliceOp>();
  if (!slice)
    return views.lookup(original);
  View view = viewOf(slice.getView());
  Value &size = view.sizes[slice.getAxis()], &stride = view.strides[slice.getAxis()];
  Value begin = scalar(slice.getBegin()), end = b.min(scalar(slice.getEnd()), size),
        step = scalar(slice.getStep());
  Value any = b.bitAnd(b.within(begin, b.max(end, 0)), b.gt(step, 0));
  size = b.select(any, b.add(b.div(b.sub(b.sub(end, begin), 1), step), 1), 0);
  view.base = b.offset(view.base, slice.getType().getElementType(), b.mul(b.wide(begin), stride));
  stride = b.mul(stride, b.wide(step));
  return view;
}

/// The matrix at the `outer` indices, which has no rows if one of them is out of range.
Window KernelLowering::matrixOf(const View &view, Type element, ValueRange outer) {
  Value zero = b.i32(0), offset = b.i64(0), rows = view.sizes[outer.size()];
  for (auto [index, size, stride] : llvm::zip(outer, view.sizes, view.strides)) {
    offset = b.add(offset, b.mul(b.wide(index), stride));
    rows = b.select(b.within(index, size), rows, 0);
  }
  return {.element = element,
          .base = b.offset(view.base, element, offset),
          .rowStride = view.strides[outer.size()],
          .firstRow = zero,
          .rows = rows,
          .columns = view.sizes.back(),
          .row = zero,
          .column = zero,
          .step = matchPattern(view.strides.back(), m_One()) ? nullptr : view.strides.back()};
}

Window KernelLowering::matrixOf(RowsOp op) {
  View view = viewOf(op.getView());
  Values outer = loweredValuesOf(op.getIndices());
  Value sequence = outer[0], pageCount = view.sizes[0];
  if (op.hasPages()) {
    outer[0] = b.i32(0);
    view.sizes[0] = b.i32(1);
  } else if (op.getTable()) {
    outer.erase(outer.begin());
  }
  Window matrix = matrixOf(view, op.getType().getElementType(), outer);
  Value rows = b.wide(matrix.rows);
  if (op.getTable()) {
    Window table = matrixOf(viewOf(op.getTable()), op.getTable().getType().getElementType(), {});
    Line entries = table.line(b, sequence, 0);
    matrix.period = b.i32(op.getPageSize());
    matrix.runStride = op.hasPages() ? view.strides[0] : matrix.rowStride;
    matrix.pages = {
        &target, table.element, entries.start, pageCount, op.getGaps() ? nullptr : status,
        sequence};
    if (op.getSlots()) {
      matrix.pages->count =
          op.hasPages() ? b.narrow(b.min(b.mul(rows, b.wide(pageCount)), INT32_MAX)) : matrix.rows;
      matrix.pages->slotsEach = op.hasPages() ? op.getMatrixRows() : 0;
      rows = b.min(rows, 1);
    }
    rows = b.mul(rows, b.wide(b.select(entries.present, entries.columns, 0)));
  } else if (std::optional<uint64_t> fold = op.getFold()) {
    size_t axis = outer.size() - 1;
    rows = b.select(b.le(outer[axis], b.sub(view.sizes[axis], *fold)), b.mul(rows, *fold), 0);
    matrix.period = b.i32(*fold);
    matrix.runStride = std::exchange(matrix.rowStride, view.strides[axis]);
  }
  matrix.rows =
      b.cast(b.min(b.wide(b.clamp(scalar(op.getEnd()), 0, RADDLE_MAX_AXIS)), rows), b.getI32Type());
  matrix.firstRow = b.clamp(scalar(op.getBegin()), 0, matrix.rows);
  return matrix;
}

Window KernelLowering::windowOf(Value view, ValueRange indices, bool column) {
  return windowAt(view, loweredValuesOf(indices), column);
}

Window KernelLowering::windowAt(Value original, Values at, bool column) {
  Window window;
  if (auto rows = original.getDefiningOp<RowsOp>()) {
    window = matrixOf(rows);
  } else {
    View view = viewOf(original);
    // Add an axis of size 1, so that the last two are the tile's rows and columns.
    if (column || at.size() == 1) {
      int64_t place = column ? std::ssize(at) : 0;
      at.insert(at.begin() + place, b.i32(0));
      view.sizes.insert(view.sizes.begin() + place, b.i32(1));
      view.strides.insert(view.strides.begin() + place, b.i64(1));
    }
    window = matrixOf(view, cast<ViewType>(original.getType()).getElementType(),
                      ArrayRef(at).drop_back(2));
  }
  window.column = at.pop_back_val();
  window.row = at.back();
  return window;
}

Value KernelLowering::sizeOf(Value view, uint64_t axis) {
  auto rows = view.getDefiningOp<RowsOp>();
  return !rows       ? viewOf(view).sizes[axis]
         : axis == 0 ? matrixOf(rows).rows
                     : matrixOf(rows).columns;
}

std::pair<Value, Value> KernelLowering::readQueue(Value queue, Value items) {
  View view = viewOf(queue);
  Value given = b.gt(view.sizes[0], 1), count = target.load(b, given, b.getI32Type(), view.base);
  Value counter = b.make<LLVM::SelectOp>(given, b.offset(view.base, b.getI32Type(), 1),
                                         b.make<LLVM::ZeroOp>(view.base.getType()));
  return {b.select(given, b.min(count, items), items), counter};
}

/// Whether a prefix serves only to make the maximum of all steps a result.
static bool givesOnlyTheGreatest(PrefixOp op) {
  auto both = op->hasOneUse() ? dyn_cast<arith::MaxSIOp>(*op->user_begin()) : nullptr;
  return both && op.getCombiner() == Combiner::Max &&
         llvm::is_contained(both->getOperands(), op.getValue()) && both->hasOneUse() &&
         *both->user_begin() == op->getBlock()->getTerminator();
}

Value join(Emitter &b, Combiner combiner, Value x, Value y) {
  return combiner == Combiner::Sum ? b.add(x, y) : b.max(x, y);
}

Value fromEarlierLane(Emitter &b, LaneRead read, Value lane, Value value, int64_t distance) {
  return b.select(b.lt(lane, distance), 0, read(b, value, b.sub(lane, distance)));
}

Value joinLanes(Emitter &b, LaneRead read, Value lane, int64_t count, Combiner combiner,
                Value value) {
  for (int64_t distance = 1; distance < count; distance *= 2)
    value = join(b, combiner, value, fromEarlierLane(b, read, lane, value, distance));
  return value;
}

void KernelLowering::lowerScan(ScanOp op, const Lanes &lanes) {
  Block &body = *op.getBody();
  auto prefixes = llvm::to_vector(body.getOps<PrefixOp>());
  // The loop carries each prefix's total so far, then the results.
  Values zeros;
  for (PrefixOp prefix : prefixes)
    zeros.push_back(b.constant(prefix.getType(), 0));
  for (Type type : op.getResultTypes())
    zeros.push_back(b.constant(type, 0));
  Value steps = scalar(op.getSteps());
  auto round = [&](Value first, ValueRange totals) {
    // Lanes past the last step repeat it, and so write what it writes.
    Value lastLane = b.sub(b.min(b.sub(steps, first), lanes.count), 1),
          lane = b.min(lanes.index, lastLane);
    scalars.map(Value(body.getArgument(0)), b.add(first, lane));
    hasStep = lanes.joinAll ? b.le(lanes.index, lastLane) : nullptr;
    Values next;
    for (Operation &nested : body.without_terminator()) {
      auto prefix = dyn_cast<PrefixOp>(nested);
      if (!prefix) {
        lowerOp(nested);
        continue;
      }
      Combiner combiner = prefix.getCombiner();
      Value total = totals[next.size()], soFar = scalar(prefix.getValue());
      if (lanes.joinAll) {
        auto [before, all] = lanes.joinAll(combiner, b.select(hasStep, soFar, 0));
        scalars.map(prefix.getBefore(), join(b, combiner, total, before));
        next.push_back(join(b, combiner, total, all));
      } else if (lanes.greatest && givesOnlyTheGreatest(prefix)) {
        next.push_back(join(b, combiner, total, lanes.greatest(b, soFar)));
        scalars.map(prefix.getBefore(), next.back());
      } else {
        soFar = joinLanes(b, lanes.read, lane, lanes.count, combiner, soFar);
        scalars.map(prefix.getBefore(),
                    join(b, combiner, total, fromEarlierLane(b, lanes.read, lane, soFar, 1)));
        next.push_back(join(b, combiner, total, lanes.read(b, soFar, lastLane)));
      }
    }
    hasStep = nullptr;
    for (Value yielded : body.getTerminator()->getOperands())
      next.push_back(lanes.read(b, scalar(yielded), lastLane));
    return next;
  };
  // Outside a loop, what scans have in common is computed once.
  APInt count;
  bool once = matchPattern(steps, m_ConstantInt(&count)) && count.isStrictlyPositive() &&
              count.sle(lanes.count);
  Values last = once ? round(b.i32(0), zeros) : b.loop(0, steps, lanes.count, zeros, round);
  scalars.map(op.getResults(), ArrayRef(last).drop_front(prefixes.size()));
}

static int64_t wordsOf(Value local) { return cast<ViewType>(local.getType()).getShape()[0]; }

Value KernelLowering::readLocal(Value local, Value index) {
  Value inside = b.within(index, wordsOf(local));
  Value address = b.offset(scalar(local), b.getI32Type(), b.select(inside, index, 0));
  return b.select(inside, b.load(b.getI32Type(), address), 0);
}

Value KernelLowering::changeLocal(Value local, Value index, function_ref<Value(Value)> access) {
  return b.choose(
      ifStepping(b.within(index, wordsOf(local))),
      [&] { return Values{access(b.offset(scalar(local), b.getI32Type(), index))}; },
      [&] { return Values{b.i32(0)}; })[0];
}

Value KernelLowering::update(UpdateOp op) {
  bool adds = op.getKind() == Update::Add;
  Value value = scalar(op.getValue());
  return changeLocal(op.getView(), scalar(op.getIndex()), [&](Value address) -> Value {
    // With one lane, nothing else can touch the array.
    if (hasStep)
      return b.make<LLVM::AtomicRMWOp>(adds ? LLVM::AtomicBinOp::add : LLVM::AtomicBinOp::_or,
                                       address, value, LLVM::AtomicOrdering::monotonic, "block");
    Value old = b.load(b.getI32Type(), address);
    b.store(adds ? b.add(old, value) : b.bitOr(old, value), address);
    return old;
  });
}

/// Whether a map reads for a stream's next step. LLVM would sink a load without effects to the
/// step's last branch.
static bool readsAhead(Operation *map) {
  return isa<MapOp>(map) && map->hasOneUse() && isa<YieldOp>(*map->user_begin()) &&
         isa<StreamOp>(map->user_begin()->getParentOp());
}

Value KernelLowering::readAt(ReadOp op, const Values &at) {
  if (op.getView().getDefiningOp<LocalOp>())
    return readLocal(op.getView(), at[0]);
  Line line = windowAt(op.getView(), at).line(b, 0, 0);
  Operation *parent = op->getParentOp();
  auto *load = isa<MapOp, ScanOp>(parent) && !readsAhead(parent) ? target.loadElement : target.load;
  if (line.element.isInteger(1))
    return b.ne(load(b, line.has(b, 0), b.getI8Type(), line.start), 0);
  if (line.element.isInteger(8))
    return b.make<arith::ExtUIOp>(b.getI32Type(),
                                  load(b, line.has(b, 0), line.element, line.start));
  // As bits, since x86-64 needs a library to move a bf16 through a branch.
  Type bits = b.getIntegerType(line.element.getIntOrFloatBitWidth());
  return b.createOrFold<arith::BitcastOp>(line.element, load(b, line.has(b, 0), bits, line.start));
}

void KernelLowering::writeAt(WriteOp op, Value value, const Values &at) {
  if (op.getView().getDefiningOp<LocalOp>()) {
    changeLocal(op.getView(), at[0], [&](Value address) {
      b.store(value, address);
      return value;
    });
    return;
  }
  Line line = windowAt(op.getView(), at).line(b, 0, 0);
  // As bits, for the same reason as above.
  Type bits = b.getIntegerType(std::max(line.element.getIntOrFloatBitWidth(), 8U));
  target.store(b, ifStepping(line.has(b, 0)),
               bits.isInteger(8) ? b.cast(value, bits)
                                 : b.createOrFold<arith::BitcastOp>(bits, value),
               line.start);
}

void KernelLowering::lowerBlock(Block &block) {
  for (Operation &op : block)
    lowerOp(op);
}

Values KernelLowering::lowerBranch(Block *block) {
  if (!block)
    return {};
  lowerBlock(*block);
  return flatten(block->getTerminator()->getOperands());
}

Values KernelLowering::lowerBranches(scf::IfOp op) {
  return b.choose(
      scalar(op.getCondition()), [&] { return lowerBranch(op.thenBlock()); },
      [&] { return lowerBranch(op.elseBlock()); });
}

void KernelLowering::lowerOp(Operation &op) {
  // A view is worked out where it is used, so that it holds no registers in between.
  if (op.hasTrait<OpTrait::IsTerminator>() || isa<RowsOp, SliceOp>(op))
    return;
  if (auto dim = dyn_cast<DimOp>(op)) {
    scalars.map(Value(dim), sizeOf(dim.getView(), dim.getAxis()));
  } else if (auto read = dyn_cast<ReadOp>(op)) {
    Values at = loweredValuesOf(read.getIndices());
    scalars.map(read.getValue(), inlineOrCall(op, [&] { return readAt(read, at); }));
  } else if (auto write = dyn_cast<WriteOp>(op)) {
    writeAt(write, scalar(write.getValue()), loweredValuesOf(write.getIndices()));
  } else if (auto fault = dyn_cast<FaultOp>(op)) {
    emitFault(b, target, status, fault.getKind(), scalar(fault.getSequence()),
              ifStepping(scalar(fault.getCondition())));
  } else if (auto hint = dyn_cast<PrefetchOp>(op)) {
    prefetch(hint);
  } else if (auto change = dyn_cast<UpdateOp>(op)) {
    scalars.map(change.getBefore(), update(change));
  } else if (op.getNumRegions() != 0 || isa<TileDialect>(op.getDialect())) {
    lowerTileOp(&op);
  } else if (costs.isCostly(op)) {
    scalars.map(Value(op.getResult(0)),
                inlineOrCall(op, [&]() -> Value { return b.clone(op, scalars)->getResult(0); }));
  } else {
    b.clone(op, scalars);
  }
}

Value KernelLowering::inlineOrCall(Operation &op, function_ref<Value()> emit) {
  if (!costs.isCostly(op))
    return emit();
  auto [known, isNew] = isLong.try_emplace(op.getBlock());
  if (isNew)
    known->second = costs.isLong(*op.getBlock());
  return known->second ? subroutines.call(b, emit) : emit();
}

} // namespace raddle
