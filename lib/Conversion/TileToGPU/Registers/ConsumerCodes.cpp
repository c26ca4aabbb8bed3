// Codes on their way to registers, and from them.
#include "Conversion/Support/Codes.h"
#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Registers/Widening.h"
#include "Conversion/TileToGPU/Roles/Consumer.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {
namespace {

/// The columns of a tile in which a row's four lanes have one pair each.
constexpr int64_t kPairColumns = Layout::kLanesAcross * kSums.run;
/// The pairs of four-bit codes in a word.
constexpr int64_t kWordPairs = 4;

int64_t firstOf(UnpackOp op) { return static_cast<int64_t>(op.getFrom().value_or(0)); }

/// A tile of scales or zeros. Its columns are dealt among a row's four lanes, each of which needs
/// all.
class Numbers {
public:
  Numbers(Emitter &b, FragmentShape shape, ValueRange registers, UnpackOp op)
      : b(b), shape(shape), registers(registers),
        run(static_cast<int64_t>(op.getRun().value_or(0))), first(firstOf(op)) {}

  /// The number for a thread's pair of values: an f32, or a vector that holds a 16-bit one twice.
  Value at(int64_t row, int64_t pair) {
    int64_t column = shape.columns == 1 ? 0 : (first + pair * kPairColumns) / run;
    Value &known = fetched[{row, column}];
    return known = known ? known : fetch(row, column);
  }

private:
  Value fetch(int64_t row, int64_t column) {
    Value own = registers[shape.registerOf(row, column / kPairColumns * 2 + column % 2)];
    if (shape.columns > 1)
      own = fromLane(b, own,
                     b.bitOr(b.bitAnd(threadIndex(b), kWarpThreads - Layout::kLanesAcross),
                             column % kPairColumns / 2));
    if (shape.type.getElementBytes() > 2)
      return b.cast(own, b.getF32Type());
    auto pair = VectorType::get(2, shape.type.getElementType());
    Value both = shape.columns > 1
                     ? b.bitcast(own, pair)
                     : b.make<LLVM::InsertElementOp>(b.make<LLVM::PoisonOp>(pair), own, b.i32(0));
    return b.make<LLVM::ShuffleVectorOp>(both, both, SmallVector<int32_t>(2, column % 2));
  }

  Emitter &b;
  FragmentShape shape;
  Values registers;
  int64_t run, first;
  DenseMap<std::pair<int64_t, int64_t>, Value> fetched;
};

/// The registers of a tile of 16-bit values: each of this thread's pairs, times its scale if any.
Values scalePairs(Emitter &b, FragmentShape shape, std::optional<Numbers> scales,
                  function_ref<Value(int64_t, int64_t)> pairAt) {
  Values all(shape.registerCount());
  for (int64_t pair = 0; pair < shape.columns / 2; ++pair) {
    for (int64_t row = 0; row < shape.rows; ++row) {
      Value values = pairAt(row, pair);
      if (scales)
        values = b.make<LLVM::FMulOp>(values, scales->at(row, pair));
      all[shape.registerOf(row, 2 * pair)] = b.bitcast(values, b.getI32Type());
    }
  }
  return all;
}

/// Whether a stage is released only after an op has taken all of `tile` from registers. The reads
/// that made the tile have then ended.
bool isTakenBeforeRelease(Value tile, Value stage) {
  Operation *user = tile.hasOneUse() ? *tile.user_begin() : nullptr;
  return isa_and_nonnull<DotOp, StartDotOp, StashOp>(user) &&
         llvm::all_of(stage.getUsers(), [&](Operation *other) {
           return !isa<ReleaseOp>(other) ||
                  (other->getBlock() == user->getBlock() && user->isBeforeInBlock(other));
         });
}

} // namespace

/// ldmatrix gives each of a row's four lanes one word of a piece. That word holds the lane's four
/// dealt pairs, each four bits above the one before.
SmallVector<Values> Consumer::readDealtCodes(UnpackOp op) {
  constexpr int64_t kRows = 2 * Layout::kLanesDown;
  FragmentShape shape = shapeOf(op.getType());
  const Stage &stage = stages[op.getCodes()];
  Value lane = b.rem(threadIndex(b), kWarpThreads), top = firstRow(op.getType());
  SharedPlace own(b, heldTile(op.getCodes().getType()), stage.data,
                  b.add(b.bitAnd(top, -kRows), b.rem(lane, kRows)),
                  b.mul(b.div(lane, kRows), kPieceBytes));
  SmallVector<Values> codes(shape.rows);
  Values witnesses;
  for (int64_t first = 0; first < op.getType().getColumns(); first += 2 * kDealtTerms) {
    for (int64_t row = 0; row < shape.rows; row += 2) {
      Values words = loadMatrices(b, own.at(b, kSums.rowOffset(row), (firstOf(op) + first) / 2));
      witnesses.push_back(words[0]);
      for (auto [i, word] : llvm::enumerate(words))
        for (int64_t pair = 0; pair < kWordPairs; ++pair)
          codes[row + i % 2].push_back(b.shiftRight(word, 4 * pair));
    }
  }
  if (!isTakenBeforeRelease(op, op.getCodes()))
    awaitReads(stage, witnesses);
  return codes;
}

/// For each of this thread's pairs, row by row, its two codes as `widenPair` takes them.
SmallVector<Values> Consumer::readCodes(UnpackOp op) {
  if (op.getDealt())
    return readDealtCodes(op);
  TileType type = op.getType();
  FragmentShape shape = shapeOf(type);
  const Stage &stage = stages[op.getCodes()];
  bool nibbles = codesPerByte(op.getFormat()) == 2;
  SharedPlace own(b, heldTile(op.getCodes().getType()), stage.data, firstRow(type),
                  nibbles ? b.i32(0) : firstColumn(type));
  // A pair of nibbles is a byte. Each lane reads whole pieces, and picks its byte of each word.
  Value ownByte = b.bitOr(b.rem(threadIndex(b), Layout::kLanesAcross), 0x4440);
  // A byte's product with this has one code at the foot of each half.
  constexpr int64_t kSpread = 0x1001;
  SmallVector<Values> codes(shape.rows);
  Values witnesses;
  for (int64_t pair = 0; pair < shape.columns / 2; pair += nibbles ? kPieceWords : 1) {
    for (int64_t row = 0; row < shape.rows; ++row) {
      Value from =
          own.at(b, kSums.rowOffset(row), (firstOf(op) + pair * kPairColumns) / (nibbles ? 2 : 1));
      if (nibbles) {
        Value piece = b.load(VectorType::get(kPieceWords, b.getI32Type()), from);
        for (int64_t word = 0; word < kPieceWords; ++word)
          codes[row].push_back(
              b.mul(pickBytes(b, b.make<LLVM::ExtractElementOp>(piece, b.i32(word)), 0, ownByte),
                    kSpread));
      } else {
        codes[row].push_back(b.make<arith::ExtUIOp>(b.getI32Type(), b.load(b.getI16Type(), from)));
      }
      witnesses.push_back(codes[row][pair]);
    }
  }
  if (!isTakenBeforeRelease(op, op.getCodes()))
    awaitReads(stage, witnesses);
  return codes;
}

bool Consumer::isWidenedTogether(UnpackOp op) const {
  auto scales = op.getScales();
  return frame.layout.halves && op->hasOneUse() && isa<StashOp>(*op->user_begin()) &&
         op->user_begin()->getBlock() == op->getBlock() &&
         isTakenBeforeRelease(op, op.getCodes()) && codesPerByte(op.getFormat()) == 1 &&
         !op.getFrom() && op.getType().getElementBytes() == 2 &&
         (!scales || (scales.getType().getElementType().isF32() &&
                      op.getRun().value_or(0) % kPanelRowBytes == 0));
}

/// A row belongs to four lanes in each half, so each of the eight takes one piece of every panel of
/// its codes. All of a panel then has one scale, whichever half takes it.
Stage Consumer::widenTogether(UnpackOp op, function_ref<Stage()> awaitFree) {
  TileType type = op.getType();
  Type element = type.getElementType(), piece = VectorType::get(kPieceWords, b.getI32Type());
  // The first half takes pieces 0, 2, 5 and 7. Two rows' lanes then meet in no bank, whether they
  // load codes or store values.
  Value lane = b.rem(threadIndex(b), Layout::kLanesAcross);
  Value column = b.mul(b.add(b.mul(lane, 2), b.bitXor(index, b.div(lane, 2))), kPieceBytes);
  SharedPlace from(b, heldTile(op.getCodes().getType()), stages[op.getCodes()].data, firstRow(type),
                   column);
  std::optional<Numbers> scales;
  if (Value tile = op.getScales())
    scales.emplace(b, shapeOf(tile.getType()), registers[tile], op);

  struct Piece {
    int64_t row, left;
    Value codes, scale;
  };
  SmallVector<Piece> pieces;
  auto read = [&](int64_t begin, int64_t end) {
    for (int64_t left = begin; left < std::min(end, type.getColumns()); left += kPanelRowBytes)
      for (int64_t row = 0; row < shapeOf(type).rows; ++row)
        pieces.push_back({kSums.rowOffset(row), left,
                          b.load(piece, from.at(b, kSums.rowOffset(row), left)),
                          scales ? scales->at(row, left / kPairColumns) : nullptr});
  };
  auto widen = [&](const Piece &own, int64_t pair) {
    Value word = b.make<LLVM::ExtractElementOp>(own.codes, b.i32(pair / 2));
    Value values =
        widenPair(b, frame.layout.target, op.getFormat(), b.shiftRight(word, 16 * (pair % 2)),
                  own.scale ? b.getF16Type() : element);
    if (own.scale) {
      std::array<Value, 2> singles = singlesOf(b, values);
      values = b.make<LLVM::PoisonOp>(VectorType::get(2, element));
      for (auto [i, single] : llvm::enumerate(singles))
        values = b.make<LLVM::InsertElementOp>(values, b.cast(b.mul(single, own.scale), element),
                                               b.i32(i));
    }
    return b.bitcast(values, b.getI32Type());
  };

  // There are registers for two panels to come during the wait.
  read(0, 2 * kPanelRowBytes);
  Stage stage = awaitFree();
  read(2 * kPanelRowBytes, type.getColumns());
  SharedPlace to(b, type, stage.data, firstRow(type), column);
  for (const Piece &own : pieces) {
    // A piece of codes makes two of values.
    auto store = [&] {
      for (int64_t half : {0, 1}) {
        Value wide = own.codes;
        for (int64_t i = 0; i < kPieceWords; ++i)
          wide = b.make<LLVM::InsertElementOp>(wide, widen(own, half * kPieceWords + i), b.i32(i));
        b.store(wide, to.at(b, own.row, own.left + half * kPieceBytes / 2));
      }
    };
    if (int64_t room = storedTile(type).getColumns() - own.left; room < kPanelRowBytes)
      b.when(b.lt(column, room), store);
    else
      store();
  }
  return stage;
}

/// One product both scales a pair and makes up for its shortfall. That factor would overflow for a
/// scale above 2, which weights seldom have, so such a scale's excess takes a second product.
Values Consumer::widenScaledE2M1(UnpackOp op) {
  FragmentShape shape = shapeOf(op.getType()), ofScales = shapeOf(op.getScales().getType());
  Type element = op.getType().getElementType();
  Values given = registers[op.getScales()];
  auto mapScales = [&](function_ref<Value(Value)> change) -> Values {
    return llvm::map_to_vector(given, [&](Value own) {
      return b.bitcast(change(b.bitcast(own, VectorType::get(2, element))), b.getI32Type());
    });
  };
  auto constant = [&](double x) { return b.constant(VectorType::get(2, element), x); };
  auto clamped = [&](Value scales) -> Value {
    return b.make<LLVM::MaximumOp>(b.make<LLVM::MinimumOp>(scales, constant(2)), constant(-2));
  };
  auto scaled = [&](const Values &scales, function_ref<Value(int64_t, int64_t)> pairAt) {
    return scalePairs(b, shape, Numbers(b, ofScales, scales, op), pairAt);
  };
  SmallVector<Values> codes = readCodes(op);
  Values values =
      scaled(mapScales([&](Value own) -> Value {
               return b.make<LLVM::FMulOp>(clamped(own), constant(e2m1Shortfall(element)));
             }),
             [&](int64_t row, int64_t pair) {
               if (!op.getDealt())
                 return widenTinyE2M1(b, codes[row][pair], element);
               int64_t own = pair % kWordPairs;
               return widenTinyDealtE2M1(b, ArrayRef(codes[row]).slice(pair - own, kWordPairs), own,
                                         element);
             });
  Value changed = b.i32(0);
  for (auto [own, within] : llvm::zip(given, mapScales(clamped)))
    changed = b.bitOr(changed, b.bitXor(own, within));
  auto withExcess = [&] {
    Values excess = mapScales([&](Value own) -> Value {
      Value halved = b.make<LLVM::FMulOp>(b.make<LLVM::FAbsOp>(own), constant(0.5));
      return b.make<LLVM::MaximumOp>(halved, constant(1));
    });
    return scaled(excess, [&](int64_t row, int64_t pair) {
      return b.bitcast(values[shape.registerOf(row, 2 * pair)], VectorType::get(2, element));
    });
  };
  return b.choose(inEveryLane(b, b.eq(changed, 0)), [&] { return values; }, withExcess);
}

void Consumer::lower(UnpackOp op) {
  if (isWidenedTogether(op))
    return;
  FragmentShape shape = shapeOf(op.getType());
  Type element = op.getType().getElementType();
  auto numbersOf = [&](Value tile) -> std::optional<Numbers> {
    if (!tile)
      return std::nullopt;
    return Numbers(b, shapeOf(tile.getType()), registers[tile], op);
  };
  std::optional<Numbers> scales = numbersOf(op.getScales()), zeros = numbersOf(op.getZeros());
  bool isHalf = op.getType().getElementBytes() == 2;
  bool inPairs = isHalf && (!scales || op.getScales().getType().getElementType() == element);
  if (inPairs && scales && op.getFormat() == CodeFormat::E2M1 &&
      op.getScales().getType().getColumns() > 1) {
    Values values = widenScaledE2M1(op);
    registers[op] = values;
    return;
  }
  Type half = inPairs || (isHalf && zeros) ? element : b.getF16Type();
  SmallVector<Values> codes = readCodes(op);
  auto pairAt = [&](int64_t row, int64_t pair) {
    Value values = widenPair(b, frame.layout.target, op.getFormat(), codes[row][pair], half);
    if (!zeros)
      return values;
    Value bias = b.constant(values.getType(), nibbleBias(half));
    return b
        .make<LLVM::FSubOp>(values,
                            isHalf ? b.make<LLVM::FAddOp>(zeros->at(row, pair), bias) : bias)
        .getResult();
  };
  if (!inPairs) {
    SmallVector<std::array<Value, 2>> singles(shape.rows);
    return define(op, [&](int64_t row, int64_t column) {
      if (column % 2 == 0)
        singles[row] = singlesOf(b, pairAt(row, column / 2));
      Value value = singles[row][column % 2];
      if (zeros && !isHalf)
        value = b.sub(value, zeros->at(row, column / 2));
      return b.cast(scales ? b.mul(value, scales->at(row, column / 2)) : value, element);
    });
  }
  registers[op] = scalePairs(b, shape, scales, pairAt);
}

void Consumer::lower(PackOp op) {
  Fragment input = fragmentOf(op.getInput());
  FragmentShape shape = shapeOf(op.getType());
  if (!infoOf(frame.layout.target).hasFp8 || op.getFormat() == CodeFormat::Int8 ||
      !shape.packsFour())
    return define(op, [&](int64_t row, int64_t column) {
      return b.cast(encode(b, op.getFormat(), input.at(row, column)), b.getI8Type());
    });
  Values all(shape.registerCount());
  for (int64_t column = 0; column < shape.columns; column += 4)
    for (int64_t row = 0; row < shape.rows; ++row)
      all[shape.registerOf(row, column)] =
          narrowToFp8(b, op.getFormat(),
                      llvm::map_to_vector(llvm::seq(column, column + 4),
                                          [&](int64_t c) { return input.at(row, c); }));
  registers[op] = all;
}

} // namespace raddle::nvidia
