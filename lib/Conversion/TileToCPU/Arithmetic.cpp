// The ops of a work item that compute tiles.
#include "Conversion/TileToCPU/WorkItem.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::cpu {

void WorkItem::lower(ColumnsOp op) {
  Buffer whole = bufferOf(op.getInput());
  Value first = b.i32(op.getFrom());
  if (op.getHalved())
    first = b.add(first, b.mul(half, heldTile(op.getType()).getColumns()));
  scalars.map(op.getTile(), b.offset(whole.data, whole.element(), first));
  strides[op] = whole.stride ? whole.stride : b.i64(whole.columns());
}

void WorkItem::lower(RowOp op) {
  Buffer whole = bufferOf(op.getInput());
  fill(b, define(op), [&](Value, Value column, int64_t lanes) {
    return whole.load(b, op.getRow(), column, lanes);
  });
}

void WorkItem::lower(SplatOp op) {
  fill(b, define(op),
       [&](Value, Value, int64_t lanes) { return splat(b, scalar(op.getValue()), lanes); });
}

void WorkItem::lower(IotaOp op) {
  fill(b, define(op), [&](Value row, Value column, int64_t lanes) {
    return countFrom(b, b.add(scalar(op.getStart()), b.add(row, column)), lanes);
  });
}

Value WorkItem::readLanes(ReadOp op, const Values &indices, int64_t lanes) {
  Type bits = b.getIntegerType(op.getType().getIntOrFloatBitWidth());
  Value none = b.constant(VectorType::get(lanes, bits), 0);
  Value all = b.loop(0, lanes, 1, none, [&](Value lane, ValueRange soFar) -> Values {
    Values at = llvm::map_to_vector(
        indices, [&](Value index) -> Value { return b.make<LLVM::ExtractElementOp>(index, lane); });
    return {b.make<LLVM::InsertElementOp>(
        soFar[0], b.createOrFold<arith::BitcastOp>(bits, readAt(op, at)), lane)};
  })[0];
  return b.createOrFold<arith::BitcastOp>(VectorType::get(lanes, op.getType()), all);
}

void WorkItem::writeLanes(WriteOp op, const Values &operands, int64_t lanes) {
  b.loop(0, lanes, 1, [&](Value lane) {
    Values at = llvm::map_to_vector(
        operands, [&](Value all) -> Value { return b.make<LLVM::ExtractElementOp>(all, lane); });
    Value value = at.pop_back_val();
    writeAt(op, value, at);
  });
}

void WorkItem::lower(MapOp op) {
  Buffer result = define(op);
  fill(b, result, [&](Value row, Value column, int64_t lanes) {
    IRMapping vectors;
    for (auto [argument, input] : llvm::zip(op.getBody()->getArguments(), op.getInputs()))
      vectors.map(
          Value(argument),
          b.cast(broadcastTo(b, bufferOf(input), result, row, column, lanes), argument.getType()));
    DenseSet<Value> varying(op.getBody()->args_begin(), op.getBody()->args_end());
    auto vectorOf = [&](Value value) {
      return vectors.contains(value) ? vectors.lookup(value) : splat(b, scalar(value), lanes);
    };
    for (Operation &element : op.getBody()->without_terminator()) {
      bool uniform = llvm::none_of(element.getOperands(),
                                   [&](Value operand) { return varying.contains(operand); });
      if (uniform) {
        lowerOp(element);
        continue;
      }
      varying.insert_range(element.getResults());
      if (auto read = dyn_cast<ReadOp>(element)) {
        Values indices = llvm::map_to_vector(read.getIndices(), vectorOf);
        vectors.map(read.getValue(),
                    inlineOrCall(element, [&] { return readLanes(read, indices, lanes); }));
        continue;
      }
      if (auto write = dyn_cast<WriteOp>(element)) {
        Values operands = llvm::map_to_vector(write.getIndices(), vectorOf);
        operands.push_back(vectorOf(write.getValue()));
        writeLanes(write, operands, lanes);
        continue;
      }
      for (Value operand : element.getOperands())
        vectors.map(operand, vectorOf(operand));
      auto lift = [&]() -> Value {
        Operation *copy = b.clone(element, vectors);
        for (Value lifted : copy->getResults())
          lifted.setType(VectorType::get(lanes, lifted.getType()));
        return copy->getResult(0);
      };
      vectors.map(Value(element.getResult(0)), inlineOrCall(element, lift));
    }
    return vectorOf(op.getBody()->getTerminator()->getOperand(0));
  });
}

void WorkItem::lower(ConvertOp op) {
  Buffer input = bufferOf(op.getInput());
  fill(b, define(op), [&](Value row, Value column, int64_t lanes) {
    Value own = input.load(b, row, column, lanes);
    return op.getLoose() && input.element().isF32() && !op.getType().getElementType().isF64()
               ? own
               : b.cast(own, op.getType().getElementType());
  });
}

void WorkItem::lower(UnzipOp op) {
  Buffer input = bufferOf(op.getInput());
  for (OpResult half : op->getResults())
    fill(b, define(half), [&](Value row, Value column, int64_t lanes) -> Value {
      Value both = input.load(b, row, b.mul(column, 2), 2 * lanes);
      return b.make<vector::ShuffleOp>(both, both,
                                       llvm::map_to_vector(llvm::seq(lanes), [&](int64_t i) {
                                         return 2 * i + half.getResultNumber();
                                       }));
    });
}

void WorkItem::lower(StackOp op) {
  Buffer both = define(op);
  for (OpOperand &each : op->getOpOperands())
    forStackedRuns(b, both, bufferOf(each.get()), each.getOperandNumber(),
                   [&](const Buffer &inBoth, const Buffer &own) { copy(b, own, inBoth); });
}

void WorkItem::lower(UnstackOp op) {
  for (OpResult each : op->getResults())
    forStackedRuns(b, bufferOf(op.getInput()), define(each), each.getResultNumber(),
                   [&](const Buffer &inBoth, const Buffer &own) { copy(b, inBoth, own); });
}

void WorkItem::lower(ReduceOp op) {
  reduce(b, op.getCombiner(), bufferOf(op.getInput()), optionalBuffer(op.getInit()), define(op));
}

void WorkItem::lower(UnpackOp op) {
  unpack(b, op.getFormat(), bufferOf(op.getCodes()), define(op), optionalBuffer(op.getScales()),
         optionalBuffer(op.getZeros()), static_cast<int64_t>(op.getRun().value_or(0)),
         static_cast<int64_t>(op.getFrom().value_or(0)), op.getDealt());
}

Buffer WorkItem::factorOf(Value tile) {
  Buffer own = bufferOf(tile);
  if (own.element().isFloat())
    return own;
  Buffer wide = allocate(TileType::get(b.getContext(), own.type.getShape(), b.getF32Type()));
  unpack(b, CodeFormat::E4M3, own, wide);
  return wide;
}

template <typename Dot> void WorkItem::lowerDot(Dot op) {
  Buffer left = transposed(factorOf(op.getA()), op.getTransposedA()), stored = factorOf(op.getB());
  auto found = upcoming.find(op.getB());
  const Upcoming *next = found == upcoming.end() ? nullptr : &found->second;
  if (op.getTransposed() && left.rows() <= kFewRows)
    return multiplyRows(b, left, stored, optionalBuffer(op.getInit()), define(op), next);
  Buffer right = transposed(stored, op.getTransposed());
  multiply(b, left, right, optionalBuffer(op.getInit()), define(op), accumulators, next);
}

void WorkItem::lower(DotOp op) { lowerDot(op); }

void WorkItem::finish(StartDotOp op) { lowerDot(op); }

} // namespace raddle::cpu
