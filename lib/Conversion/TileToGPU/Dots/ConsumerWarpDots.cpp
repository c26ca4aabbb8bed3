// Dots that each warp does for its own rows: mma.sync on 16 bits, and otherwise multiply-adds.
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Roles/Consumer.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {
namespace {

/// An operand is read in blocks of this many rows and columns.
constexpr int64_t kBlock = 16;

Values fieldsOf(Emitter &b, Value all) {
  return llvm::map_to_vector(llvm::seq<int64_t>(4), [&](int64_t i) -> Value {
    return b.make<LLVM::ExtractValueOp>(all, i);
  });
}

Type fourOf(Type type) {
  return LLVM::LLVMStructType::getLiteral(type.getContext(), SmallVector<Type>(4, type));
}

/// An operand in shared memory, as `side` by `depth` whichever way round it is stored.
class Operand {
public:
  /// `side` and `depth` are this thread's own place in it.
  Operand(Emitter &b, Value stage, Value data, bool depthFirst, Value side, Value depth)
      : depthFirst(depthFirst), place(b, heldTile(stage.getType()), data, depthFirst ? depth : side,
                                      depthFirst ? side : depth) {}

  Value at(Emitter &b, int64_t side, int64_t depth) const {
    return depthFirst ? place.at(b, depth, side) : place.at(b, side, depth);
  }

  /// The registers of a block's four quarters, whose rows the lanes' places are.
  Values readBlock(Emitter &b, int64_t side, int64_t depth) const {
    return fieldsOf(
        b, b.make<NVVM::LdMatrixOp>(fourOf(b.getI32Type()), at(b, side, depth), 4,
                                    depthFirst ? NVVM::MMALayout::col : NVVM::MMALayout::row,
                                    NVVM::LdStMatrixShapeAttr::get(b.getContext(), 8, 8),
                                    NVVM::LdStMatrixEltType::B16));
  }

private:
  bool depthFirst;
  SharedPlace place;
};

/// For ldmatrix, in which eight lanes give the rows of each quarter. mma wants the quarters of its
/// first operand along the side first, and those of its second along the depth.
Operand blocksOf(Emitter &b, Value stage, Value data, bool depthFirst, Value firstSide,
                 bool sideFirst) {
  Value lane = threadIndex(b), row = b.rem(lane, 8);
  Value side = b.bitAnd(lane, 8), depth = b.div(b.bitAnd(lane, 16), 2);
  if (!sideFirst)
    std::swap(side, depth);
  return {b,
          stage,
          data,
          depthFirst,
          b.add(firstSide, depthFirst ? side : b.add(side, row)),
          depthFirst ? b.add(depth, row) : depth};
}

Values multiplyBlock(Emitter &b, Type element, Values left, Values right, ValueRange sums) {
  if (element.isF16())
    for (Value &pair : llvm::concat<Value>(left, right))
      pair = b.bitcast(pair, VectorType::get(2, element));
  NVVM::MMATypes type = element.isF16() ? NVVM::MMATypes::f16 : NVVM::MMATypes::bf16;
  return fieldsOf(b, b.make<NVVM::MmaOp>(fourOf(b.getF32Type()), left, right, sums,
                                         ArrayRef<int64_t>{kBlock, 8, kBlock}, std::nullopt,
                                         std::nullopt, std::array{type, type},
                                         std::array{NVVM::MMALayout::row, NVVM::MMALayout::col}));
}

int64_t depthOf(DotOp op) {
  return heldTile(op.getB().getType()).getShape()[op.getTransposed() ? 1 : 0];
}

} // namespace

Values Consumer::multiplyHalves(DotOp op, Values sums) {
  FragmentShape result = shapeOf(op.getType());
  TileType a = heldTile(op.getA().getType());
  std::optional<Operand> left;
  if (isa<StageType>(op.getA().getType()))
    left = blocksOf(b, op.getA(), stages[op.getA()].data, op.getTransposedA(),
                    b.mul(b.div(threadIndex(b), kWarpThreads), 8 * result.rows), true);
  Operand right =
      blocksOf(b, op.getB(), stages[op.getB()].data, !op.getTransposed(), b.i32(0), false);
  for (int64_t k = 0; k < depthOf(op); k += kBlock) {
    SmallVector<Values> lefts;
    for (int64_t row = 0; row < result.rows; row += 2) {
      auto held = [&](int64_t i) {
        return registers[op.getA()][shapeOf(a).registerOf(row + i % 2, k / 4 + i / 2 * 2)];
      };
      lefts.push_back(left ? left->readBlock(b, 8 * row, k)
                           : Values{held(0), held(1), held(2), held(3)});
    }
    for (int64_t n = 0; n < op.getType().getColumns(); n += kBlock) {
      Values block = right.readBlock(b, n, k);
      for (int64_t half : {0, 1}) {
        for (int64_t row = 0; row < result.rows; row += 2) {
          auto own = MutableArrayRef(sums).slice(result.registerOf(row, n / 4 + 2 * half), 4);
          llvm::copy(multiplyBlock(b, a.getElementType(), lefts[row / 2],
                                   {block[2 * half], block[2 * half + 1]}, own),
                     own.begin());
        }
      }
    }
  }
  return sums;
}

/// Of every 8 terms, each of a row's four lanes holds a pair. A loop takes those lanes in turn.
Values Consumer::multiplyWide(DotOp op, Values sums) {
  FragmentShape result = shapeOf(op.getType());
  Type element = op.getType().getElementType();
  return b.loop(0, 4, 1, sums, [&](Value turn, ValueRange carried) {
    Value holder = b.bitOr(b.bitAnd(threadIndex(b), kWarpThreads - 4), turn);
    // Adjacent elements come with one load, and those of two rows with two.
    auto readPair = [&](const Operand &from, int64_t side, int64_t k) -> Values {
      Value pair = b.load(VectorType::get(2, element), from.at(b, side, k));
      return {b.make<LLVM::ExtractElementOp>(pair, b.i32(0)),
              b.make<LLVM::ExtractElementOp>(pair, b.i32(1))};
    };
    auto operand = [&](Value stage, bool depthFirst, Value side, int64_t term) {
      return Operand(b, stage, stages[stage].data, depthFirst, side, b.add(b.mul(turn, 2), term));
    };
    auto leftPair = [&](int64_t row, int64_t k) -> Values {
      Value a = op.getA();
      if (isa<StageType>(a.getType()) && !op.getTransposedA())
        return readPair(operand(a, false, firstRow(result.type), 0), 8 * row, k);
      return llvm::map_to_vector(llvm::seq<int64_t>(2), [&](int64_t term) {
        return op.getTransposedA()
                   ? b.load(element,
                            operand(a, true, firstRow(result.type), term).at(b, 8 * row, k))
                   : fromLane(b, fragmentOf(a).at(row, k / 4 + term), holder);
      });
    };
    Value column = firstColumn(result.type);
    bool transposed = op.getTransposed();
    Operand rights[] = {operand(op.getB(), !transposed, column, 0),
                        transposed ? operand(op.getB(), false, b.add(column, 1), 0)
                                   : operand(op.getB(), true, column, 1)};
    Values next = carried;
    for (int64_t k = 0; k < depthOf(op); k += 8) {
      auto lefts = llvm::map_to_vector(llvm::seq(result.rows),
                                       [&](int64_t row) { return leftPair(row, k); });
      for (int64_t c = 0; c < result.columns; c += 2) {
        Values block[] = {readPair(rights[0], 4 * c, k), readPair(rights[1], 4 * c, k)};
        for (int64_t i = 0; i < 4 * result.rows; ++i) {
          int64_t row = i / 4, term = i / 2 % 2, odd = i % 2;
          Value &sum = next[result.registerOf(row, c + odd)];
          sum = b.fma(lefts[row][term], transposed ? block[odd][term] : block[term][odd], sum);
        }
      }
    }
    return next;
  });
}

void Consumer::lower(DotOp op) {
  Values sums = op.getInit() ? registers[op.getInit()]
                             : Values(shapeOf(op.getType()).registerCount(),
                                      b.constant(op.getType().getElementType(), 0));
  bool halves = heldTile(op.getA().getType()).getElementType().getIntOrFloatBitWidth() == 16;
  Values result = halves ? multiplyHalves(op, sums) : multiplyWide(op, sums);
  registers[op] = result;
}

} // namespace raddle::nvidia
