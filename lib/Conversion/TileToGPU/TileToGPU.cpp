// A kernel's entry function, and its launch.
#include "Conversion/TileToGPU/Copies/Copiers.h"
#include "Conversion/TileToGPU/Limits.h"
#include "Conversion/TileToGPU/Ptx/EarlyStart.h"
#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
#include "Conversion/TileToGPU/Ptx/LongCode.h"
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Roles/Prefetches.h"
#include "Dialect/Tile/Transforms/Allocation.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Matchers.h"
#include "raddle/Conversion/Passes.h"
#include "llvm/ADT/SetVector.h"

#include <numbers>

using namespace mlir;
using namespace raddle::tile;
using namespace raddle::nvidia;

namespace raddle {
#define GEN_PASS_DEF_CONVERTTILETOGPU
#include "raddle/Conversion/Passes.h.inc"

namespace {

/// What one multiprocessor can hold.
constexpr int64_t kMostResidentBlocks = 32, kMostResidentThreads = 2048;

/// Uses the special function unit where an f32 op has an instruction there. Its tanh is `coarse`.
void useFastMath(Operation *module, bool coarse) {
  module->walk([&](Operation *op) {
    if (!isa<math::Exp2Op, math::ExpOp, math::TanhOp, arith::DivFOp>(op) ||
        !op->getResult(0).getType().isF32() || (isa<math::TanhOp>(op) && !coarse) ||
        op->hasAttr(kExactAttr))
      return;
    Emitter b(op->getLoc(), op);
    Values operands = op->getOperands();
    if (isa<math::ExpOp>(op))
      operands[0] = b.mul(operands[0], std::numbers::log2e);
    StringRef name = isa<arith::DivFOp>(op) ? "llvm.nvvm.div.full" : "llvm.nvvm.ex2.approx.ftz.f32";
    op->getResult(0).replaceAllUsesWith(
        isa<math::TanhOp>(op)
            ? approximateTanh(b, operands[0])
            : b.make<LLVM::CallIntrinsicOp>(b.getF32Type(), b.getStringAttr(name), operands)
                  .getResult(0));
    op->erase();
  });
}

/// A predicate's conjunction hides a score with one select, whatever its number of tests. Its
/// scores come from the band's branch. In that branch, whose tests are few, this makes ptxas spill.
void keepMasksWhole(Operation *root) {
  root->walk([](arith::SelectOp op) {
    if (!op.getType().isF32() || !op.getTrueValue().getDefiningOp<scf::IfOp>() ||
        !matchPattern(op.getFalseValue(), m_NegInfFloat()) ||
        !isa_and_nonnull<arith::AndIOp, arith::OrIOp>(op.getCondition().getDefiningOp()))
      return;
    Emitter b(op.getLoc(), op);
    op.replaceAllUsesWith(wholeSelect(b, op.getCondition(), op.getTrueValue(), op.getFalseValue()));
    op.erase();
  });
}

/// Unrolled, a loop needs more registers than its role has.
void forbidUnrolling(LLVM::LLVMFuncOp function) {
  MLIRContext *context = function.getContext();
  auto never =
      LLVM::LoopUnrollAttr::get(context, BoolAttr::get(context, true), {}, {}, {}, {}, {}, {});
  auto annotation = LLVM::LoopAnnotationAttr::get(context, {}, {}, {}, never, {}, {}, {}, {}, {},
                                                  {}, {}, {}, {}, {}, {});
  function.walk([&](scf::ForOp loop) { loop->setAttr("loop_annotation", annotation); });
}

bool takesBytes(KernelOp kernel) {
  return llvm::any_of(kernel.getBody()->getArgumentTypes(), [](Type type) {
    auto view = dyn_cast<ViewType>(type);
    return view && view.getElementType().isInteger(8);
  });
}

bool hasLongBlock(KernelOp kernel) {
  constexpr size_t kMostOps = 512;
  return kernel
      ->walk([](Block *block) {
        return block->getOperations().size() > kMostOps ? WalkResult::interrupt()
                                                        : WalkResult::advance();
      })
      .wasInterrupted();
}

/// One kernel on the device. Its parameters are its tensor maps, whether each is usable, its flat
/// arguments, the number of items, and the address of its counter if it has one.
class DeviceKernel {
public:
  DeviceKernel(KernelOp kernel, Target target);
  void emitModule(bool trapOnStall);
  void lowerLaunch(LaunchOp launch);

private:
  LLVM::LLVMFuncOp declare(Emitter &b);
  void emitRoles(Emitter &b, const KernelFrame &frame);
  int64_t threads() const { return layout.producerThreads + layout.consumerThreads; }

  KernelOp kernel;
  SharedLayout layout;
  bool hasCounter;
  /// PTX allows few characters in a name.
  std::string entry = "raddle_";
  llvm::SetVector<Box> boxes;
  DenseSet<Box> promoted;
};

/// Whether a push takes one panel of each row, and moves along the rows from step to step. Memory
/// gives two panels at once faster than one by one, unless the L2 drops the second before its use.
bool gainsByPromotion(PushOp push) {
  TileType tile = storedTile(push.getRing().getType().getTile());
  auto stream = push->getParentOfType<StreamOp>();
  auto kernel = push->getParentOfType<KernelOp>();
  // Only dots in FP8 come back for it soon enough under `once`.
  bool isKept = !kernel.getScheduleOrDefault().getOnce() ||
                (tile.getElementBytes() == 1 && !holds<UnpackOp>(kernel));
  return stream && isKept && tile.getColumns() == panelColumnsOf(tile) &&
         stream.getRegion().isAncestor(push.getIndices().back().getParentRegion());
}

DeviceKernel::DeviceKernel(KernelOp kernel, Target target)
    : kernel(kernel), layout(kernel, target), hasCounter(layout.claims && !queueOf(kernel)) {
  for (char c : kernel.getSymName().take_front(64))
    entry += llvm::isAlnum(c) ? c : '_';
  roleOf<ProducerOp>(kernel).walk([&](PushOp push) {
    boxes.insert(boxOf(push));
    if (gainsByPromotion(push))
      promoted.insert(boxOf(push));
  });
}

LLVM::LLVMFuncOp DeviceKernel::declare(Emitter &b) {
  SmallVector<Type> types(boxes.size(), b.pointerType());
  types.append(boxes.size(), b.getI32Type());
  types.append(flatTypes(kernel));
  types.push_back(b.getI32Type());
  if (hasCounter)
    types.push_back(b.getI64Type());
  auto function = b.make<LLVM::LLVMFuncOp>(
      entry, LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(b.getContext()), types));
  function->setAttr(gpu::GPUDialect::getKernelFuncAttrName(), b.getUnitAttr());
  function->setAttr(NVVM::NVVMDialect::getKernelFuncAttrName(), b.getUnitAttr());
  // ptxas ignores setmaxnreg without these two bounds.
  function->setAttr(NVVM::NVVMDialect::getMaxntidAttrName(),
                    b.getDenseI32ArrayAttr({static_cast<int32_t>(threads()), 1, 1}));
  function->setAttr(
      NVVM::NVVMDialect::getMinctasmAttrName(),
      b.getI32IntegerAttr(static_cast<int32_t>(kernel.getScheduleOrDefault().getResident())));
  if (hasLongBlock(kernel))
    function.setPassthroughAttr(b.getStrArrayAttr({kLongCodeAttr}));
  for (unsigned i = 0; i < boxes.size(); ++i) {
    function.setArgAttr(i, LLVM::LLVMDialect::getByValAttrName(),
                        TypeAttr::get(LLVM::LLVMArrayType::get(b.getI8Type(), 128)));
    function.setArgAttr(i, LLVM::LLVMDialect::getAlignAttrName(), b.getI64IntegerAttr(64));
    function.setArgAttr(i, NVVM::NVVMDialect::getGridConstantAttrName(), b.getUnitAttr());
  }
  return function;
}

void DeviceKernel::emitRoles(Emitter &b, const KernelFrame &frame) {
  Value thread = threadIndex(b);
  bool leads = kernel->hasAttr(kLeadsAttr),
       follows = kernel->hasAttr(kFollowsAttr) && !leads && layout.producerThreads != 0;
  auto start = leads ? leadNextLaunch : follows ? followEarlierLaunch : awaitEarlierLaunch;
  // Codes and matmuls are short of instructions. Elsewhere bytes are booleans, which ptxas would
  // test at once in a wide register, and so wait for a tile's loads one by one.
  auto widenBytes = [&, function = b.getInsertionBlock()->getParentOp()] {
    if (takesBytes(kernel) || layout.inStep)
      widenByteLoads(function);
  };
  if (layout.producerThreads == 0) {
    if (hasRings(kernel)) {
      b.when(b.eq(thread, 0), [&] { RingCursors::initialize(b, layout, frame.memory); });
      synchronize(b, kStartBarrier, threads());
    }
    auto work = [&] {
      emitConsumer(b, frame, roleOf<ConsumersOp>(kernel), b.div(thread, kGroupThreads));
      // Here, since a late wait then rewrites the defaults of these loads.
      widenBytes();
    };
    // Launches overlap on the GPUs that have TMA.
    bool overlaps = infoOf(layout.target).hasTma;
    if (overlaps && !hasRings(kernel) && !leads)
      return awaitEarlierLaunchLate(b, work);
    if (overlaps)
      start(b);
    return work();
  }
  auto changesRegisters = [&](auto role) {
    return role.getRegisters().value_or(registersAtLaunch(kernel)) !=
           static_cast<uint64_t>(registersAtLaunch(kernel));
  };
  auto setRegisters = [&](auto role, NVVM::SetMaxRegisterAction action) {
    if (changesRegisters(role))
      b.make<NVVM::SetMaxRegisterOp>(*role.getRegisters(), action);
  };
  Value warp = uniform(b, b.div(thread, kWarpThreads));
  Value group = b.div(warp, kGroupThreads / kWarpThreads);
  int64_t groups = layout.producerThreads / kGroupThreads;
  int64_t firstConsumerWarp = layout.producerThreads / kWarpThreads;
  // Only at the very start of the code are these reads far enough ahead of the producer's.
  bool brief = kernel->hasAttr(kBriefAttr);
  if (brief)
    b.when(b.eq(warp, firstConsumerWarp + 1), [&] {
      start(b);
      readIndicesEarly(b, frame);
    });
  // The first warp sets up the rings, and waits for no other: its first loads are the critical
  // path.
  int64_t startThreads = kWarpThreads + layout.consumerThreads;
  auto produce = [&] {
    b.when(b.eq(thread, 0), [&] { RingCursors::initialize(b, layout, frame.memory); });
    b.make<NVVM::SyncWarpOp>(b.i32(-1));
    arrive(b, kStartBarrier, startThreads);
    arrive(b, kCopierStartBarrier, layout.producerThreads);
    start(b);
    emitProducer(b, frame, roleOf<ProducerOp>(kernel));
    // The next launch waits for this one alone. The other blocks leave their places at once.
    if (follows)
      b.when(b.eq(b.make<NVVM::BlockIdXOp>(b.getI32Type()), 0), [&] { awaitGrid(b); });
  };
  auto copy = [&] {
    synchronize(b, kCopierStartBarrier, layout.producerThreads);
    start(b);
    if (!layout.widened)
      return emitCopiers(b, frame);
    b.when(b.eq(group, 0), [&] { emitCopiers(b, frame); }, [&] { emitWideners(b, frame); });
  };
  auto load = [&] {
    setRegisters(roleOf<ProducerOp>(kernel), NVVM::SetMaxRegisterAction::decrease);
    b.when(b.eq(warp, 0), produce, copy);
  };
  auto consume = [&] {
    b.when(b.eq(warp, firstConsumerWarp), [&] { emitPrefetches(b, frame); });
    if (brief)
      b.when(b.gt(warp, firstConsumerWarp + 1), [&] {
        constexpr int64_t kBusy = 2 * kWarpThreads;
        start(b);
        prefetchFirstStep(b, frame, b.sub(thread, layout.producerThreads + kBusy),
                          layout.consumerThreads - kBusy);
      });
    synchronize(b, kStartBarrier, startThreads);
    setRegisters(roleOf<ConsumersOp>(kernel), NVVM::SetMaxRegisterAction::increase);
    start(b);
    emitConsumer(b, frame, roleOf<ConsumersOp>(kernel), b.sub(group, groups));
  };
  // A short launch pays about 1 us for code that lies past its first 60 KB or so. So the copiers,
  // most of whose code seldom runs, come last, unless they must set their registers with the
  // producer.
  if (changesRegisters(roleOf<ProducerOp>(kernel)))
    b.when(layout.widened ? b.lt(group, groups) : b.eq(group, 0), load, consume);
  else
    b.when(b.eq(warp, 0), produce, [&] { b.when(b.gt(group, groups - 1), consume, copy); });
  widenBytes();
}

void DeviceKernel::emitModule(bool trapOnStall) {
  Emitter b(kernel.getLoc(), kernel);
  b.setInsertionPointToStart(
      b.make<gpu::GPUModuleOp>(kernel.getSymName(), ArrayRef<Attribute>(NVVM::NVVMTargetAttr::get(
                                                        b.getContext(), 2, "nvptx64-nvidia-cuda",
                                                        nameOf(layout.target))))
          .getBody());
  auto memory = b.make<LLVM::GlobalOp>(LLVM::LLVMArrayType::get(b.getI8Type(), 0),
                                       /*isConstant=*/false, LLVM::Linkage::External, "rings",
                                       Attribute(), kStageAlignment, kSharedSpace);
  LLVM::LLVMFuncOp function = declare(b);
  b.setInsertionPointToStart(function.addEntryBlock(b));

  ValueRange parameters = function.getArguments();
  ValueRange flat = parameters.slice(2 * boxes.size(), flatTypes(kernel).size());
  ValueRange extra = parameters.drop_front(2 * boxes.size() + flat.size());
  KernelFrame frame = {kernel, layout,  trapOnStall, b.make<LLVM::AddressOfOp>(memory),
                       flat,   extra[0]};
  // The address has the block's place in its cluster above these bits, and that is 0. Without them
  // ptxas knows it as a constant, and a kernel that needs every register spends none on it.
  constexpr int64_t kOffsetBits = 0xffffff;
  if (layout.widened || (layout.producerThreads != 0 && kernel.getScheduleOrDefault().getDefer()))
    frame.memory = b.make<LLVM::IntToPtrOp>(
        frame.memory.getType(),
        b.bitAnd(b.make<LLVM::PtrToIntOp>(b.getI32Type(), frame.memory), kOffsetBits));
  if (hasCounter)
    frame.counter = b.make<LLVM::IntToPtrOp>(b.pointerType(kGlobalSpace), extra[1]);
  for (auto [i, box] : llvm::enumerate(boxes))
    frame.tensorMaps[box] = {parameters[i], b.ne(parameters[boxes.size() + i], 0)};
  emitRoles(b, frame);
  b.make<LLVM::ReturnOp>(ValueRange());
  useFastMath(function->getParentOp(), takesCoarseTanh(kernel));
  keepMasksWhole(function);
  forbidUnrolling(function);
}

void DeviceKernel::lowerLaunch(LaunchOp launch) {
  Emitter b(launch.getLoc(), launch);
  Values operands, usable;
  for (auto [view, rows] : boxes) {
    Value argument = launch.getArguments()[cast<BlockArgument>(view).getArgNumber()];
    auto map = b.make<TensorMapOp>(b.pointerType(), b.getI1Type(), argument, rows,
                                   promoted.contains({view, rows}));
    operands.push_back(map.getMap());
    usable.push_back(b.cast(map.getUsable(), b.getI32Type()));
  }
  operands.append(usable);
  operands.append(flattenLaunch(launch, kernel, b));
  operands.push_back(b.cast(launch.getItems(), b.getI32Type()));

  int64_t resident = layout.producerThreads != 0
                         ? kernel.getScheduleOrDefault().getResident()
                         : std::min(kMostResidentBlocks, kMostResidentThreads / threads());
  Value one = b.i64(1), blocks = launch.getItems();
  if (layout.producerThreads != 0 || !hasBlockForEachItem(kernel))
    blocks = b.min(b.mul(b.make<MultiprocessorsOp>(), resident), blocks);
  // A launch without blocks is left out, and the next one would then follow another.
  if (kernel->hasAttr(kLeadsAttr))
    blocks = b.max(blocks, 1);
  // A planning launch keeps some multiprocessors busy, and the GPU would give their blocks to
  // others with room for a second. So a launch of several waves leaves no such room in shared
  // memory.
  Value bytes = b.i32(layout.bytes);
  if (int64_t half = infoOf(layout.target).sharedBytesEach(2);
      layout.producerThreads != 0 && resident == 1 && queueOf(kernel) && layout.bytes <= half)
    bytes = b.select(b.lt(blocks, launch.getItems()), half + kStageAlignment, bytes);
  // Clearing the counter takes 2 us, and a block for each item never reads it.
  auto run = [&](Value counter) {
    Values all = operands;
    if (counter)
      all.push_back(b.make<AddressOp>(counter));
    b.make<gpu::LaunchFuncOp>(SymbolRefAttr::get(kernel.getSymNameAttr(),
                                                 {FlatSymbolRefAttr::get(b.getContext(), entry)}),
                              gpu::KernelDim3{blocks, one, one},
                              gpu::KernelDim3{b.i64(threads()), one, one}, bytes, all);
  };
  auto count = [&](bool zeroed) {
    run(b.make<ScratchOp>(ViewType::get(b.getContext(), {1}, b.getI32Type()), ValueRange(),
                          zeroed));
  };
  if (hasCounter)
    b.when(b.lt(blocks, launch.getItems()), [&] { count(true); }, [&] { count(false); });
  else
    run(nullptr);
  launch.erase();
}

struct ConvertTileToGPU final : impl::ConvertTileToGPUBase<ConvertTileToGPU> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    Target chosen = llvm::expectedToStdOptional(parseTarget(target)).value_or(Target::Cpu);
    if (chosen == Target::Cpu) {
      emitError(module.getLoc(), "target '" + target + "' is no GPU; expected sm_90a or sm_80");
      return signalPassFailure();
    }
    module->setAttr(gpu::GPUDialect::getContainerModuleAttrName(), UnitAttr::get(&getContext()));
    SymbolTableCollection tables;
    SymbolUserMap users(tables, module);
    for (KernelOp kernel : llvm::make_early_inc_range(module.getOps<KernelOp>())) {
      if (failed(requireRoles(kernel)))
        return signalPassFailure();
      // Scheduled IR that was stored before these two passes existed lacks their results.
      chooseCopies(kernel);
      allocate(kernel);
      if (failed(checkKernel(kernel, chosen)))
        return signalPassFailure();
      DeviceKernel device(kernel, chosen);
      device.emitModule(trapOnStall);
      for (Operation *user : users.getUsers(kernel))
        if (auto launch = dyn_cast<LaunchOp>(user))
          device.lowerLaunch(launch);
      kernel.erase();
    }
  }
};

} // namespace
} // namespace raddle
