#include "Conversion/HostToLLVM/HostFunction.h"

#include "Conversion/HostToLLVM/Sections.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"
#include "raddle-c/module_format.h"
#include "raddle/Dialect/Tile/IR/Ops.h"
#include "llvm/ADT/TypeSwitch.h"

#include "llvm/Support/SaveAndRestore.h"

#include <cstddef>

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

/// The most bytes of one array in the workspace; sums of them stay far from overflow.
constexpr int64_t kMaxScratchBytes = int64_t{1} << 48;

constexpr int64_t kLineAlignment = 256;

/// A section takes the call, the call's words, the workspace, `taken`, its row, the frame and the
/// ledger.
LLVM::LLVMFunctionType sectionType(Emitter &b) {
  SmallVector<Type> parameters(7, b.pointerType());
  parameters[2] = b.getI64Type();
  return LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(b.getContext()), parameters);
}

/// Emits one LLVM function: a phase of a host function, or of one of its sections.
class HostPhase {
public:
  HostPhase(func::FuncOp host, bool running, Globals &globals, const KernelNumbers &kernels)
      : b(host.getLoc(), host.getContext()), host(host), running(running), globals(globals),
        kernels(kernels) {}

  /// Without `sections`, the function holds all of the code itself.
  StringAttr emit(const std::optional<Sections> &sections);

private:
  void callSections(const Sections &sections, Value words);
  StringAttr emitSection(const Section &section);
  Value wordAt(Value words, Term index) { return b.offset(words, b.getI64Type(), index); }
  /// Reads what stands for `original` from the words at `first`.
  void bind(Value original, Value first);
  void lowerOps(iterator_range<Block::iterator> ops);
  void lowerBlock(Block &block);
  /// Calls the member of RaddleServices at byte `member`.
  Value callService(size_t member, ValueRange arguments, Type result = nullptr);
  Value onStack(ValueRange words);
  Values lookUp(ValueRange originals);
  void require(Value condition, StringRef message, ValueRange values);

  void lower(scf::IfOp op);
  void lower(scf::ForOp op);
  void lower(DimOp op);
  void lower(StrideOp op);
  void lower(AddressOp op);
  void lower(PermuteOp op);
  void lower(ReshapeOp op);
  void lower(SliceOp op);
  void lower(ChooseOp op);
  void lower(StatusOp op);
  void lower(RequireOp op);
  /// Where `bytes` first fit between the live arrays.
  Value place(Value bytes, int64_t alignment);
  void lower(ScratchOp op);
  void lower(DataOp op);
  void lower(FreeOp op);
  void lower(MultiprocessorsOp op);
  void lower(TensorMapOp op);
  void lower(ParallelOp op);
  void lower(gpu::LaunchFuncOp op);

  Emitter b;
  func::FuncOp host;
  bool running;
  Globals &globals;
  const KernelNumbers &kernels;
  Value call, workspace;
  /// A stack slot with the most bytes of workspace that were taken so far.
  Value taken;
  struct Live {
    Value view, begin, end;
  };
  SmallVector<Live> live;
  /// Whether an array has been freed. Until then, the live ones are in order.
  bool hasGaps = false;
  /// In a section, the live arrays of earlier sections are not in `live` but in the first `entries`
  /// of the ledger. `entryOf` has the entry of each one that this section frees.
  Value ledger, entries;
  DenseMap<Value, Value> entryOf;
  IRMapping values;
  /// The words of each view: its address, sizes and strides.
  DenseMap<Value, Values> views;
};

StringAttr HostPhase::emit(const std::optional<Sections> &sections) {
  Type result = running ? Type(LLVM::LLVMVoidType::get(b.getContext())) : b.getI64Type();
  SmallVector<Type> parameters(running ? 3 : 2, b.pointerType());
  LLVM::LLVMFuncOp function =
      globals.function(host.getLoc(), running ? "raddle.run" : "raddle.prepare",
                       LLVM::LLVMFunctionType::get(result, parameters));
  b.setInsertionPointToStart(function.addEntryBlock(b));
  call = function.getArgument(0);
  workspace =
      running ? b.make<LLVM::PtrToIntOp>(b.getI64Type(), function.getArgument(2)) : b.i64(0);
  taken = onStack(b.i64(0));
  if (sections) {
    callSections(*sections, function.getArgument(1));
  } else {
    int64_t count = 0;
    for (Value argument : host.getArguments()) {
      bind(argument, wordAt(function.getArgument(1), count));
      count += wordsOf(argument.getType());
    }
    lowerBlock(host.front());
  }
  b.make<LLVM::ReturnOp>(running ? Values() : Values{b.load(b.getI64Type(), taken)});
  return function.getSymNameAttr();
}

void HostPhase::callSections(const Sections &sections, Value words) {
  auto functions = llvm::map_to_vector(sections.kinds, [&](const Section &section) {
    return HostPhase(host, running, globals, kernels).emitSection(section);
  });
  SmallVector<Globals::Field> fields;
  for (auto [kind, row] : sections.order)
    fields.append({functions[kind], row});
  Value order = b.make<LLVM::AddressOfOp>(b.pointerType(), globals.table(fields).getValue());
  Value rows = b.make<LLVM::AddressOfOp>(b.pointerType(), globals.words(sections.rows).getValue());
  Value frame = b.stackSlot(b.getI64Type(), sections.frameWords);
  Value ownLedger = b.stackSlot(b.getI64Type(), 2 * sections.ledgerEntries);
  b.loop(0, fields.size(), 2, [&](Value i) {
    Value function = b.load(b.pointerType(), wordAt(order, i));
    Value row = wordAt(rows, b.load(b.getI64Type(), wordAt(order, b.add(i, 1))));
    b.make<LLVM::CallOp>(sectionType(b),
                         Values{function, call, words, workspace, taken, row, frame, ownLedger});
  });
}

StringAttr HostPhase::emitSection(const Section &section) {
  LLVM::LLVMFuncOp function = globals.function(host.getLoc(), "raddle.section", sectionType(b));
  b.setInsertionPointToStart(function.addEntryBlock(b));
  ValueRange given = function.getArguments();
  call = given[0];
  workspace = given[2];
  taken = given[3];
  ledger = given[6];
  Value words = given[1], row = given[4], frame = given[5];
  auto next = [&, count = 0]() mutable { return b.load(b.getI64Type(), wordAt(row, count++)); };

  entries = b.narrow(next());
  for (Value constant : section.constants)
    b.clone(*constant.getDefiningOp(), values);
  for (Value input : section.inputs)
    bind(input, wordAt(isa<BlockArgument>(input) ? words : frame, next()));
  Values homes = llvm::map_to_vector(section.outputs, [&](Value) { return wordAt(frame, next()); });
  for (Value array : section.freed)
    entryOf[array] = wordAt(ledger, b.mul(next(), 2));

  lowerOps(section.ops);

  for (auto [output, home] : llvm::zip(section.outputs, homes)) {
    Values own = isa<ViewType>(output.getType()) ? views[output] : lookUp(output);
    for (auto [index, word] : llvm::enumerate(own))
      b.store(word, wordAt(home, index));
  }
  assert(llvm::equal(llvm::map_range(live, std::mem_fn(&Live::view)), section.kept));
  for (const Live &array : live) {
    Value entry = wordAt(ledger, b.mul(next(), 2));
    b.store(array.begin, entry);
    b.store(array.end, wordAt(entry, 1));
  }
  b.make<LLVM::ReturnOp>(ValueRange());
  return function.getSymNameAttr();
}

void HostPhase::bind(Value original, Value first) {
  if (!isa<ViewType>(original.getType()))
    return values.map(original, b.load(original.getType(), first));
  for (int64_t i = 0; i < wordsOf(original.getType()); ++i)
    views[original].push_back(b.load(b.getI64Type(), wordAt(first, i)));
}

void HostPhase::lowerBlock(Block &block) {
  llvm::SaveAndRestore outerArrays(live);
  llvm::SaveAndRestore outerGaps(hasGaps);
  lowerOps(block.without_terminator());
}

void HostPhase::lowerOps(iterator_range<Block::iterator> ops) {
  for (Operation &op : ops)
    llvm::TypeSwitch<Operation *>(&op)
        .Case<scf::IfOp, scf::ForOp, DimOp, StrideOp, AddressOp, PermuteOp, ReshapeOp, SliceOp,
              FreeOp, ChooseOp, StatusOp, RequireOp, ScratchOp, DataOp, MultiprocessorsOp,
              TensorMapOp, ParallelOp, gpu::LaunchFuncOp>([&](auto known) { lower(known); })
        .Default([&](Operation *scalar) { b.clone(*scalar, values); });
}

Value HostPhase::callService(size_t member, ValueRange arguments, Type result) {
  Value services = b.load(b.pointerType(), call);
  Values operands = {b.load(b.pointerType(), b.offset(services, b.getI8Type(), member)), call};
  llvm::append_range(operands, arguments);
  auto type = LLVM::LLVMFunctionType::get(
      result ? result : LLVM::LLVMVoidType::get(b.getContext()),
      llvm::to_vector_of<Type>(ValueRange(operands).drop_front().getTypes()));
  return b.make<LLVM::CallOp>(type, operands).getResult();
}

Value HostPhase::onStack(ValueRange words) {
  Value slot = b.stackSlot(b.getI64Type(), std::ssize(words));
  for (auto [index, word] : llvm::enumerate(words))
    b.store(word, b.offset(slot, b.getI64Type(), index));
  return slot;
}

Values HostPhase::lookUp(ValueRange originals) {
  return llvm::map_to_vector(originals, [&](Value value) { return values.lookup(value); });
}

void HostPhase::require(Value condition, StringRef message, ValueRange shown) {
  if (running)
    return;
  b.when(b.eq(condition, 0), [&] {
    Value text = b.make<LLVM::AddressOfOp>(b.pointerType(), globals.text(message).getValue());
    callService(offsetof(RaddleServices, refuse), {text, onStack(shown)});
  });
}

void HostPhase::lower(scf::IfOp op) {
  auto run = [&](Block *block) {
    if (!block)
      return Values();
    lowerBlock(*block);
    return lookUp(block->getTerminator()->getOperands());
  };
  values.map(op.getResults(),
             b.choose(
                 values.lookup(Value(op.getCondition())), [&] { return run(op.thenBlock()); },
                 [&] { return run(op.elseBlock()); }));
}

void HostPhase::lower(scf::ForOp op) {
  Values bounds = lookUp(op->getOperands());
  b.loop(bounds[0], bounds[1], b.max(bounds[2], 1), [&](Value index) {
    values.map(op.getInductionVar(), index);
    lowerBlock(*op.getBody());
  });
}

void HostPhase::lower(DimOp op) {
  values.map(Value(op), b.cast(views[op.getView()][1 + op.getAxis()], b.getI32Type()));
}

void HostPhase::lower(StrideOp op) {
  values.map(Value(op), views[op.getView()][1 + op.getView().getType().getRank() + op.getAxis()]);
}

void HostPhase::lower(AddressOp op) { values.map(Value(op), views[op.getView()][0]); }

void HostPhase::lower(PermuteOp op) {
  Values source = views[op.getView()], words = {source[0]};
  for (int64_t first : {int64_t{1}, 1 + op.getView().getType().getRank()})
    for (int64_t axis : op.getAxes())
      words.push_back(axis < 0 ? b.i64(1) : source[first + axis]);
  views[op] = words;
}

void HostPhase::lower(ReshapeOp op) {
  int64_t rank = op.getView().getType().getRank(), axis = static_cast<int64_t>(op.getAxis());
  auto [taken, made] = op.getCounts();
  Values source = views[op.getView()], given = lookUp(op.getSizes());
  ArrayRef<Value> all = source;
  Values sizes(all.slice(1, rank)), strides(all.take_back(rank));
  // The stride of an axis of one element means nothing, nor any of an empty array.
  Value count = b.i64(1), stride = b.i64(1), joins = b.constant(b.getI1Type(), 1);
  for (int64_t i = axis + taken - 1; i >= axis; --i) {
    stride = b.select(b.eq(count, 1), strides[i], stride);
    joins = b.bitAnd(joins, b.bitOr(b.eq(sizes[i], 1), b.eq(strides[i], b.mul(stride, count))));
    count = b.mul(count, sizes[i]);
  }
  if (axis + taken == rank && !op.getType().isStrided())
    joins = b.bitAnd(joins, b.bitOr(b.eq(count, 1), b.eq(stride, 1)));
  for (Value size : sizes)
    joins = b.bitOr(joins, b.eq(size, 0));
  require(joins, "a reshape joins axes of an array that do not follow each other in memory", {});

  for (Values *list : {&sizes, &strides})
    list->erase(list->begin() + axis, list->begin() + axis + taken);
  Value product = b.i64(1);
  for (int64_t size : llvm::reverse(op.getType().getShape().slice(axis, made))) {
    Value own = ShapedType::isDynamic(size) ? b.wide(given.pop_back_val()) : b.i64(size);
    require(
        b.within(own,
                 b.add(b.min(b.div(RADDLE_MAX_ELEMENTS, b.max(product, 1)), RADDLE_MAX_AXIS), 1)),
        "a reshape cannot make an axis of {}", own);
    sizes.insert(sizes.begin() + axis, own);
    strides.insert(strides.begin() + axis, b.mul(stride, product));
    product = b.mul(product, own);
  }
  require(b.eq(product, count), "a reshape cannot turn {} elements into {}", {count, product});
  Values &words = views[op] = {source[0]};
  words.append(sizes);
  words.append(strides);
}

void HostPhase::lower(SliceOp op) {
  Values words = views[op.getView()];
  Value &size = words[1 + op.getAxis()], &stride = words[1 + op.getType().getRank() + op.getAxis()];
  Values given = lookUp(op->getOperands().drop_front());
  Value begin = b.wide(given[0]), end = b.min(b.wide(given[1]), size), step = b.wide(given[2]);
  Value any = b.bitAnd(b.within(begin, b.max(end, 0)), b.gt(step, 0));
  size = b.select(any, b.ceilDiv(b.sub(end, begin), step), 0);
  words[0] = b.add(words[0], b.mul(b.mul(begin, stride), op.getType().getElementBytes()));
  stride = b.mul(stride, step);
  // Its type says that its last axis is contiguous.
  Value fits = b.bitOr(b.eq(words.back(), 1), b.eq(words[op.getType().getRank()], 1));
  for (Value each : ArrayRef(words).slice(1, op.getType().getRank()))
    fits = b.bitOr(fits, b.eq(each, 0));
  require(fits, "a slice of an array needs a contiguous last axis", {});
  views[op] = words;
}

void HostPhase::lower(ChooseOp op) {
  Values words, second = views[op.getSecond()];
  for (auto [x, y] : llvm::zip(views[op.getFirst()], second))
    words.push_back(b.select(values.lookup(Value(op.getCondition())), x, y));
  views[op] = words;
}

void HostPhase::lower(StatusOp op) {
  values.map(Value(op), callService(offsetof(RaddleServices, status), {}, b.getI64Type()));
}

void HostPhase::lower(RequireOp op) {
  require(values.lookup(Value(op.getCondition())), op.getMessage(), lookUp(op.getValues()));
}

Value HostPhase::place(Value bytes, int64_t alignment) {
  auto after = [&](const Live &array) { return b.mul(b.ceilDiv(array.end, alignment), alignment); };
  if (!ledger && (!hasGaps || live.empty()))
    return live.empty() ? b.i64(0) : after(live.back());
  auto avoid = [&](Value start, const Live &array) {
    return b.select(b.lt(b.max(start, array.begin), b.min(b.add(start, bytes), array.end)),
                    after(array), start);
  };
  auto dodge = [&](ValueRange state) -> Values {
    Value start = state[0];
    if (ledger)
      start = b.loop(0, b.mul(entries, 2), 2, start, [&](Value i, ValueRange soFar) -> Values {
        Value entry = wordAt(ledger, i);
        return {avoid(soFar[0], {nullptr, b.load(b.getI64Type(), entry),
                                 b.load(b.getI64Type(), wordAt(entry, 1))})};
      })[0];
    for (const Live &array : live)
      start = avoid(start, array);
    return {start, state[0]};
  };
  return b.loopWhile(
      {b.i64(0), b.i64(-1)}, [&](ValueRange state) { return b.gt(state[0], state[1]); }, dodge)[0];
}

void HostPhase::lower(FreeOp op) {
  llvm::erase_if(live, [&](const Live &array) { return array.view == op.getView(); });
  hasGaps = true;
  // An array that ends at 0 is in no other's way.
  if (Value entry = entryOf.lookup(op.getView()))
    b.store(b.i64(0), wordAt(entry, 1));
}

void HostPhase::lower(ScratchOp op) {
  ViewType type = op.getType();
  Values dynamic = lookUp(op.getSizes()), sizes, strides;
  Value elements = b.i64(1);
  for (int64_t size : llvm::reverse(type.getShape())) {
    sizes.push_back(ShapedType::isDynamic(size) ? b.wide(dynamic.pop_back_val()) : b.i64(size));
    strides.push_back(elements);
    Value room = b.div(kMaxScratchBytes / type.getElementBytes(), b.max(elements, 1));
    require(b.within(sizes.back(), b.add(b.min(room, RADDLE_MAX_AXIS), 1)),
            "an intermediate array cannot have an axis of {}: the limits are 2^29 an axis and "
            "2^48 bytes",
            sizes.back());
    elements = b.mul(elements, sizes.back());
  }
  Value bytes = b.mul(elements, type.getElementBytes());
  Value padded = b.mul(b.ceilDiv(bytes, RADDLE_WORKSPACE_ALIGNMENT), RADDLE_WORKSPACE_ALIGNMENT);
  Value start = place(padded, op.getAligned() ? kLineAlignment : RADDLE_WORKSPACE_ALIGNMENT);
  live.push_back({op, start, b.add(start, padded)});
  b.store(b.max(b.load(b.getI64Type(), taken), live.back().end), taken);

  Values &words = views[op];
  words = {b.add(workspace, start)};
  words.append(sizes.rbegin(), sizes.rend());
  words.append(strides.rbegin(), strides.rend());
  if (running && op.getZeroed())
    callService(offsetof(RaddleServices, zero),
                {b.make<LLVM::IntToPtrOp>(b.pointerType(), words[0]), bytes});
}

void HostPhase::lower(DataOp op) {
  DenseElementsAttr bytes = op.getBytes();
  // Both phases must see an address with the same alignment.
  Values &words = views[op] = {b.i64(0)};
  if (running) {
    StringAttr symbol = globals.data(bytes);
    words[0] = callService(
        offsetof(RaddleServices, data),
        {b.make<LLVM::AddressOfOp>(b.pointerType(), symbol.getValue()), b.i64(bytes.size())},
        b.getI64Type());
  }
  ArrayRef<int64_t> shape = op.getType().getShape();
  for (int64_t size : shape)
    words.push_back(b.i64(size));
  for (size_t axis = 0; axis < shape.size(); ++axis)
    words.push_back(b.i64(llvm::product_of(shape.drop_front(axis + 1))));
}

void HostPhase::lower(MultiprocessorsOp op) {
  values.map(Value(op), callService(offsetof(RaddleServices, multiprocessors), {}, b.getI64Type()));
}

void HostPhase::lower(TensorMapOp op) {
  Value map = b.stackSlot(b.getI8Type(), 128, /*alignment=*/128);
  Value usable = b.constant(b.getI1Type(), 0);
  if (running) {
    // The runtime maps elements of two bytes, so the last size and the strides are given in those.
    ViewType type = op.getView().getType();
    int64_t rank = type.getRank(), bytes = type.getElementBytes();
    Values words = views[op.getView()];
    Value odd = b.i64(0);
    for (int64_t word = rank; word < 2 * rank; ++word) {
      if (bytes == 1)
        odd = b.bitOr(odd, word == rank ? words[word]
                                        : b.select(b.eq(words[word - rank], 1), 0, words[word]));
      words[word] = bytes == 1 ? b.make<arith::ShRSIOp>(words[word], b.i64(1)).getResult()
                               : b.mul(words[word], bytes / 2);
    }
    Value mapped =
        callService(op.getPromoted() ? offsetof(RaddleServices, promoted_tensor_map)
                                     : offsetof(RaddleServices, tensor_map),
                    {map, onStack(words), b.i64(rank), b.i64(op.getRows())}, b.getI64Type());
    usable = b.bitAnd(b.ne(mapped, 0), b.eq(b.bitAnd(odd, 1), 0));
  }
  values.map(op.getResults(), Values{map, usable});
}

void HostPhase::lower(ParallelOp op) {
  if (running)
    callService(offsetof(RaddleServices, parallel),
                {b.make<LLVM::AddressOfOp>(b.pointerType(), op.getCallee()),
                 onStack(lookUp(op.getWords())), values.lookup(Value(op.getItems())),
                 b.i64(op.getTileBytes())});
}

void HostPhase::lower(gpu::LaunchFuncOp op) {
  if (!running)
    return;
  // The driver wants each parameter's address, and a tensor map is already one.
  Values addresses = lookUp(op.getKernelOperands());
  for (Value &address : addresses)
    if (!isa<LLVM::LLVMPointerType>(address.getType()))
      address = onStack(address);
  Values shape = lookUp({op.getGridSizeX(), op.getBlockSizeX(), op.getDynamicSharedMemorySize()});
  callService(offsetof(RaddleServices, launch),
              {b.i64(kernels.lookup(op.getKernelModuleName())), shape[0], shape[1],
               b.wide(shape[2]), onStack(addresses)});
}

} // namespace

LogicalResult checkHostBody(func::FuncOp host, const KernelNumbers &kernels) {
  WalkResult result = host.front().walk([&](Operation *op) -> WalkResult {
    if (auto launch = dyn_cast<gpu::LaunchFuncOp>(op))
      return kernels.contains(launch.getKernelModuleName())
                 ? success()
                 : op->emitOpError("needs a gpu.binary; run -raddle-assemble-kernels first");
    if (isa<LaunchOp>(op))
      return op->emitOpError("must be lowered for a target first");
    if (isHostOp(op) || isa<DimOp, SliceOp, func::ReturnOp>(op) || isScalarOp(op))
      return success();
    if (isa<scf::IfOp, scf::YieldOp>(op) && llvm::all_of(op->getResultTypes(), isScalar))
      return success();
    if (isa<scf::ForOp>(op) && op->getNumResults() == 0 && isScalar(op->getOperand(0).getType()))
      return success();
    return op->emitOpError("cannot be in a host function");
  });
  return failure(result.wasInterrupted());
}

StringAttr emitHostPhase(func::FuncOp host, Phase phase, Globals &globals,
                         const KernelNumbers &kernels) {
  return HostPhase(host, phase == Phase::Run, globals, kernels).emit(Sections::cut(host));
}

} // namespace raddle
