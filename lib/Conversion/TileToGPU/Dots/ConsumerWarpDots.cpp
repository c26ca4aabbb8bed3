// What each warp reads from a stage for its own rows: fetches, and dots. Those are mma.sync, or for
// f64 multiply-adds.
#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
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

  /// The element there, and the next one in memory.
  Values readPair(Emitter &b, Type element, int64_t side, int64_t depth) const {
    Value pair = b.load(VectorType::get(2, element), at(b, side, depth));
    return {b.make<LLVM::ExtractElementOp>(pair, b.i32(0)),
            b.make<LLVM::ExtractElementOp>(pair, b.i32(1))};
  }

  /// The registers of a block's four quarters, whose rows the lanes' places are.
  Values readBlock(Emitter &b, int64_t side, int64_t depth) const {
    return loadMatrices(b, at(b, side, depth), depthFirst);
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

/// One mma of 16 rows by 8 columns. Each register of its operands holds two terms, or one of f32.
Values multiplyBlock(Emitter &b, Type element, Values left, Values right, ValueRange sums) {
  if (element.isF16())
    for (Value &pair : llvm::concat<Value>(left, right))
      pair = b.bitcast(pair, VectorType::get(2, element));
  NVVM::MMATypes type = element.isF32()   ? NVVM::MMATypes::tf32
                        : element.isF16() ? NVVM::MMATypes::f16
                                          : NVVM::MMATypes::bf16;
  return fieldsOf(b, b.make<NVVM::MmaOp>(fourOf(b.getF32Type()), left, right, sums,
                                         ArrayRef<int64_t>{kBlock, 8, element.isF32() ? 8 : kBlock},
                                         std::nullopt, std::nullopt, std::array{type, type},
                                         std::array{NVVM::MMALayout::row, NVVM::MMALayout::col}));
}

/// The bits of some f32s as two parts, each of which the tensor cores cut to 11 bits.
struct Split {
  Split(Emitter &b, ValueRange numbers) {
    constexpr int64_t kKeptBits = -(1 << 13);
    for (Value x : numbers) {
      high.push_back(b.bitAnd(b.bitcast(x, b.getI32Type()), kKeptBits));
      low.push_back(b.bitcast(b.sub(x, b.bitcast(high.back(), x.getType())), b.getI32Type()));
    }
  }

  Values high, low;
};

/// A thread's two terms, of each 8, of an operand in shared memory.
class Terms {
public:
  Terms(Emitter &b, Value stage, Value data, bool depthFirst, Value side)
      : element(heldTile(stage.getType()).getElementType()) {
    Value first = kSums.firstColumn(b, threadIndex(b));
    for (int64_t term = 0; term < (depthFirst ? 2 : 1); ++term)
      places.emplace_back(b, stage, data, depthFirst, side, b.add(first, term));
  }

  Values read(Emitter &b, int64_t side, int64_t depth) const {
    if (places.size() == 1)
      return places[0].readPair(b, element, side, depth);
    return {b.load(element, places[0].at(b, side, depth)),
            b.load(element, places[1].at(b, side, depth))};
  }

private:
  Type element;
  SmallVector<Operand> places;
};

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

/// `a * b` is `high(a) * high(b) + (low(a) * high(b) + high(a) * low(b))`, to about 21 bits.
///
/// mma gives lane `l` of a row the terms `l` and `l + 4` of each 8. A sum's order is free, so here
/// both operands put the terms `2l` and `2l + 1` there, and a tile in registers needs no shuffle.
///
/// The tensor cores round their sums towards zero, which over many steps would add up. So the large
/// and the small products are each summed from 0, and then join `sums` by ordinary additions.
Values Consumer::multiplySingles(DotOp op, Values sums) {
  FragmentShape result = shapeOf(op.getType());
  Type element = b.getF32Type();
  std::optional<Terms> left;
  if (isa<StageType>(op.getA().getType()))
    left.emplace(b, op.getA(), stages[op.getA()].data, op.getTransposedA(), firstRow(result.type));
  Terms right(b, op.getB(), stages[op.getB()].data, !op.getTransposed(),
              b.div(b.rem(threadIndex(b), kWarpThreads), Layout::kLanesAcross));
  auto leftTerms = [&](int64_t row, int64_t k) -> Values {
    if (left)
      return left->read(b, kSums.rowOffset(row), k);
    Fragment a = fragmentOf(op.getA());
    return {a.at(row, k / 4), a.at(row, k / 4 + 1)};
  };
  // This many columns at a time keep the two partial sums within 32 registers, or within 16 beside
  // sums that take 64 themselves.
  int64_t columns = op.getType().getColumns(),
          together = (std::ssize(sums) < 64 ? 64 : 32) / result.rows;
  for (int64_t first = 0; first < columns; first += together) {
    int64_t end = std::min(first + together, columns);
    Values large(sums.size(), b.f32(0)), small = large;
    for (int64_t k = 0; k < depthOf(op); k += 8) {
      SmallVector<Split> lefts;
      for (int64_t row = 0; row < result.rows; row += 2) {
        Values upper = leftTerms(row, k), lower = leftTerms(row + 1, k);
        lefts.emplace_back(b, Values{upper[0], lower[0], upper[1], lower[1]});
      }
      for (int64_t n = first; n < end; n += 8) {
        Split y(b, right.read(b, n, k));
        for (int64_t row = 0; row < result.rows; row += 2) {
          auto add = [&](Values &to, const Values &a, const Values &c) {
            auto own = MutableArrayRef(to).slice(result.registerOf(row, n / 4), 4);
            llvm::copy(multiplyBlock(b, element, a, c, own), own.begin());
          };
          const Split &x = lefts[row / 2];
          add(small, x.low, y.high);
          add(large, x.high, y.high);
          add(small, x.high, y.low);
        }
      }
    }
    for (int64_t i = result.registerOf(0, first / 4); i < result.registerOf(0, end / 4); ++i) {
      // The low part of an infinity is NaN. A quiet NaN shows in the large sum too.
      Value product = b.add(large[i], b.select(b.eq(small[i], small[i]), small[i], 0.0));
      sums[i] = op.getInit() ? b.add(sums[i], product) : product;
    }
  }
  return sums;
}

/// Of every 8 terms, each of a row's four lanes holds a pair. A loop takes those lanes in turn.
Values Consumer::multiplyDoubles(DotOp op, Values sums) {
  FragmentShape result = shapeOf(op.getType());
  Type element = op.getType().getElementType();
  return b.loop(0, 4, 1, sums, [&](Value turn, ValueRange carried) {
    Value holder = b.bitOr(b.bitAnd(threadIndex(b), kWarpThreads - 4), turn);
    auto readPair = [&](const Operand &from, int64_t side, int64_t k) {
      return from.readPair(b, element, side, k);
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
  Type element = heldTile(op.getA().getType()).getElementType();
  Values result = element.isF64()   ? multiplyDoubles(op, sums)
                  : element.isF32() ? multiplySingles(op, sums)
                                    : multiplyHalves(op, sums);
  registers[op] = result;
}

void Consumer::lower(RowOp op) {
  TileType type = op.getType();
  Operand own(b, op.getInput(), stages[op.getInput()].data, false, b.i32(op.getRow()),
              firstColumn(type));
  Values all;
  for (int64_t column = 0; column < shapeOf(type).columns; column += 2)
    all.append(own.readPair(b, type.getElementType(), 0, kSums.columnOffset(column)));
  registers[op] = all;
}

void Consumer::lower(FetchOp op) {
  TileType type = op.getType();
  FragmentShape shape = shapeOf(type);
  const Stage &stage = stages[op.getStage()];
  // `witnesses` has a register from each read.
  Values all(shape.registerCount()), witnesses;
  if (type.getElementBytes() == 2 && type.getColumns() % kBlock == 0) {
    Value warpsFirst = b.bitAnd(firstRow(type), -Layout::kLanesDown);
    Operand blocks = blocksOf(b, op.getStage(), stage.data, false, warpsFirst, true);
    for (int64_t column = 0; column < type.getColumns(); column += kBlock) {
      for (int64_t row = 0; row < shape.rows; row += 2) {
        Values quarters = blocks.readBlock(b, kSums.rowOffset(row), column);
        for (int64_t i = 0; i < 4; ++i)
          all[shape.registerOf(row + i % 2, column / 4 + i / 2 * 2)] = quarters[i];
        witnesses.push_back(quarters[0]);
      }
    }
  } else if (type.getElementType().isInteger(8)) {
    Operand own(b, op.getStage(), stage.data, false, firstRow(type), firstColumn(type));
    all = Fragment::build(b, shape, [&](int64_t row, int64_t column) {
      return witnesses.emplace_back(
          b.load(b.getI8Type(), own.at(b, kSums.rowOffset(row), kSums.columnOffset(column))));
    });
  } else {
    Operand own(b, op.getStage(), stage.data, false, firstRow(type), firstColumn(type));
    for (int64_t column = 0; column < shape.columns; column += 2) {
      for (int64_t row = 0; row < shape.rows; ++row) {
        int64_t r = kSums.rowOffset(row), c = kSums.columnOffset(column);
        Value *to = &all[shape.registerOf(row, column)];
        if (type.getElementBytes() > 2)
          llvm::copy(own.readPair(b, type.getElementType(), r, c), to);
        else if (type.getElementBytes() == 2)
          *to = b.load(b.getI32Type(), own.at(b, r, c));
        else
          *to = b.make<arith::ExtUIOp>(b.getI32Type(), b.load(b.getI16Type(), own.at(b, r, c)));
        witnesses.push_back(*to);
      }
    }
  }
  registers[op] = all;
  awaitReads(stage, witnesses);
}

/// A release does not wait for the warp's reads of shared memory, and TMA has been seen to
/// overwrite a stage before they were done. `fence.proxy.async` would order the two, but it also
/// waits for the last item's stores. Instead the warp arrives at the stage's barrier under a
/// condition that needs every read. It never holds, but neither LLVM nor ptxas can tell.
void Consumer::awaitReads(const Stage &stage, ValueRange witnesses) {
  Value bits = b.i32(0);
  for (Value x : witnesses)
    bits = b.bitOr(bits,
                   b.narrow(b.bitcast(x, b.getIntegerType(x.getType().getIntOrFloatBitWidth()))));
  Value zero = b.make<arith::ShRSIOp>(pin(b, frame.items)[0], b.i32(31));
  predicatedArrive(b, b.ne(pin(b, b.bitAnd(bits, pin(b, zero)[0]))[0], 0), stage.free);
  b.make<NVVM::SyncWarpOp>(b.i32(-1));
}

} // namespace raddle::nvidia
