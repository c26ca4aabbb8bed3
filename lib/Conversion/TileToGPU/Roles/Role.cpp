#include "Conversion/TileToGPU/Roles/Role.h"

#include "Conversion/TileToGPU/Ptx/EarlyStart.h"
#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Registers/Fragment.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

bool hasBlockForEachItem(KernelOp kernel) {
  return loadsItsOwnTiles(kernel) || kernel.getScheduleOrDefault().getClaim();
}

bool takesCoarseTanh(KernelOp kernel) {
  return multiplies(kernel,
                    [](Type type) { return type.isF16() || type.isBF16() || type.isInteger(8); });
}

Role::Role(Emitter &builder, const KernelFrame &frame)
    : KernelLowering(builder, kPredicated,
                     {.hasExp = true, .hasTanh = takesCoarseTanh(frame.kernel)}),
      frame(frame), rings(builder, frame.layout, frame.memory, frame.trapOnStall) {}

void Role::lower(Block &body) {
  KernelOp kernel = frame.kernel;
  bindArguments(kernel, frame.arguments, kGlobalSpace);
  lowerBlock(*kernel.getBody());
  lowerBlock(body);
}

std::pair<Value, Value> Role::work() {
  Value queue = queueOf(frame.kernel);
  return queue ? readQueue(queue, frame.items) : std::pair(frame.items, frame.counter);
}

Value Role::workingBlocks() {
  Value queue = queueOf(frame.kernel), all = blockCount(b);
  if (!queue || !frame.layout.claims || !frame.kernel->hasAttr(kLeadsAttr))
    return all;
  Line limit = windowAt(queue, {b.i32(2)}).line(b, 0, 0);
  Value given = limit.has(b, 0);
  return b.select(given, b.clamp(predicatedLoad(b, given, b.getI32Type(), limit.start), 1, all),
                  all);
}

bool Role::claimsFirst() const {
  bool follows = frame.kernel->hasAttr(kFollowsAttr) && !frame.kernel->hasAttr(kLeadsAttr);
  return frame.layout.claims && queueOf(frame.kernel) &&
         (follows || accumulatesInOrder(frame.kernel));
}

std::pair<Value, Value> Role::countAt(Value view, Value index) {
  Line line = windowOf(view, index).line(b, 0, 0);
  return {line.start, line.has(b, 0)};
}

void Role::lower(AwaitOp op) {
  auto [address, exists] = countAt(op.getView(), op.getIndex());
  b.when(exists, [&] {
    awaitCount(b, address, scalar(op.getAmount()), frame.trapOnStall);
    // TMA reads through another proxy than the stores went.
    if (frame.layout.producerThreads != 0)
      b.make<NVVM::FenceProxyOp>(NVVM::ProxyKind::async_global, nullptr);
  });
}

Value Role::unlessPast(Value item) {
  Value queue = queueOf(frame.kernel);
  if (!queue)
    return item;
  auto check = [&] { return Values{b.select(b.lt(item, work().first), item, frame.items)}; };
  if (!frame.kernel->hasAttr(kBriefAttr) || !infoOf(frame.layout.target).hasTma)
    return check()[0];
  // Even a load that is switched off would follow the wait for the launch before, and with it all
  // the addresses that depend on the item.
  return b.choose(isGiven(queue), check, [&] { return Values{item}; })[0];
}

Values Role::flatten(ValueRange originals) {
  Values flat;
  for (Value original : originals) {
    if (isa<TileType>(original.getType()))
      flat.append(registers[original]);
    else
      flat.push_back(scalar(original));
  }
  return flat;
}

void Role::bind(ValueRange originals, ValueRange flat) {
  for (Value original : originals) {
    auto tile = dyn_cast<TileType>(original.getType());
    size_t count = tile ? frame.layout.shapeOf(tile).registerCount() : 1;
    if (tile)
      registers[original] = flat.take_front(count);
    else
      scalars.map(original, flat.front());
    flat = flat.drop_front(count);
  }
}

void Role::lowerTileOp(Operation *op) {
  if (auto branch = dyn_cast<scf::IfOp>(op)) {
    bind(op->getResults(), lowerBranches(branch));
  } else if (auto stream = dyn_cast<StreamOp>(op)) {
    bind(op->getResults(), b.loop(0, scalar(stream.getSteps()), 1, flatten(stream.getInits()),
                                  [&](Value step, ValueRange carried) {
                                    scalars.map(Value(stream.getStep()), step);
                                    bind(stream.getCarried(), carried);
                                    return lowerBranch(stream.getBody());
                                  }));
  } else if (auto scan = dyn_cast<ScanOp>(op)) {
    lower(scan);
  } else if (auto await = dyn_cast<AwaitOp>(op)) {
    lower(await);
  } else if (auto local = dyn_cast<LocalOp>(op)) {
    scalars.map(local.getView(),
                b.offset(frame.memory, b.getI8Type(), frame.layout.locals.lookup(local)));
  } else if (auto loop = dyn_cast<ForWorkOp>(op)) {
    Value block = b.make<NVVM::BlockIdXOp>(b.getI32Type());
    Value first = claimsFirst() ? claimNext(b.sub(block, blockCount(b))) : unlessPast(block);
    if (frame.kernel->hasAttr(kLeadsAttr))
      first = b.select(b.lt(block, workingBlocks()), first, frame.items);
    if (loadsItsOwnTiles(frame.kernel)) {
      scalars.map(Value(loop.getBody()->getArgument(0)), first);
      return b.when(b.lt(first, frame.items), [&] { lowerBlock(*loop.getBody()); });
    }
    b.loopWhile(
        first, [&](ValueRange item) { return b.lt(item[0], frame.items); },
        [&](ValueRange item) {
          scalars.map(Value(loop.getBody()->getArgument(0)), item[0]);
          lowerBlock(*loop.getBody());
          return Values{frame.layout.claims ? claimNext(item[0])
                                            : unlessPast(b.add(item[0], blockCount(b)))};
        });
  } else if (!isa<RingOp, ProducerOp, ConsumersOp>(op)) {
    lowerLeaf(op);
  }
}

} // namespace raddle::nvidia
