#include "raddle/Dialect/Raddle/IR/Parts.h"

using namespace mlir;

namespace raddle {

SmallVector<Value> partsOf(Value array) {
  auto concat = array.getDefiningOp<ConcatOp>();
  return concat ? SmallVector<Value>(concat.getParts()) : SmallVector<Value>{array};
}

Value sourceOf(Value array) {
  auto channels = array.getDefiningOp<ChannelsOp>();
  if (!channels)
    return array;
  Value first = partsOf(channels.getKeys())[0];
  return sizesOf(array)[kChannel] <= sizesOf(first)[kChannel] ? first : channels.getKeys();
}

SmallVector<Value> arraysReadIn(Value array) {
  SmallVector<Value> arrays;
  for (Value part : partsOf(sourceOf(array))) {
    if (auto op = part.getDefiningOp<QuantizedOp>())
      llvm::copy_if(op->getOperands(), std::back_inserter(arrays),
                    [](Value operand) { return isa<ShapedType>(operand.getType()); });
    else
      arrays.push_back(part);
  }
  return arrays;
}

SmallVector<Value> arraysWrittenIn(Value array) {
  SmallVector<Value> arrays;
  for (Value part : partsOf(array)) {
    auto op = part.getDefiningOp<QuantizedOp>();
    arrays.push_back(op ? op.getCodes() : part);
    if (op && op.getScaling())
      arrays.push_back(op.getScales());
  }
  return arrays;
}

static void addWriters(Value view, Value cache, SmallVector<Operation *> &writers) {
  for (Operation *user : view.getUsers()) {
    if (standsForParts(user))
      addWriters(user->getResult(0), cache, writers);
    else if (hasEffect<MemoryEffects::Write>(user, view) &&
             llvm::is_contained(arraysWrittenIn(view), cache))
      writers.push_back(user);
  }
}

SmallVector<Operation *> writersOf(Value cache) {
  SmallVector<Operation *> writers;
  addWriters(cache, cache, writers);
  return writers;
}

Storage storageOfHeads(Value array) {
  array = sourceOf(array);
  if (isPlain(array))
    return Storage::Plain;
  auto op = array.getDefiningOp<QuantizedOp>();
  return op && op.getRun(op.getRank() - 1) == 0 ? Storage::Codes : Storage::Elements;
}

/// Whether each tile of the matmul's weights lies in one part.
static bool hasWholeParts(GroupedMatmulOp op) {
  SmallVector<Value> parts = partsOf(op.getW());
  if (parts.size() == 1)
    return true;
  int64_t across = op.getTransposed() ? 1 : 2;
  return parts.size() == 2 && (op.getGate() == Gate::First || op.getGate() == Gate::Second) &&
         op.getW().getDefiningOp<ConcatOp>().getJoinedAxis() == across &&
         2 * cast<ShapedType>(parts[0].getType()).getDimSize(across) == op.getColumns();
}

/// Whether a factor can wait until the sums are done, so that the codes meet only their scales.
static bool hasLateFactor(QuantizedOp op, int64_t depthAxis) {
  if (!op.getFactor())
    return true;
  auto factor = dyn_cast<ShapedType>(op.getFactor().getType());
  // Without the factor, other scales could take the values out of the range of f16.
  bool fits = !getElementTypeOrSelf(op.getType()).isF16() || op.getRun(depthAxis) == 0 ||
              isa<Float8E4M3FNType>(getElementTypeOrSelf(op.getScales()));
  return fits && (!factor || factor.getDimSize(depthAxis) == 1);
}

Storage storageOfWeights(GroupedMatmulOp op) {
  if (isPlain(op.getW()))
    return Storage::Plain;
  int64_t depthAxis = op.getTransposed() ? 2 : 1;
  auto comesInTiles = [&](Value part) {
    auto own = part.getDefiningOp<QuantizedOp>();
    return !own || (own.getRun(depthAxis) % 8 == 0 && hasLateFactor(own, depthAxis) &&
                    (bitsOf(own.getFormat()) == 8 || own.getPackedAxis() == depthAxis));
  };
  // Every other row of the codes is an array of its own only if their last axis is contiguous.
  bool separates = op.getGate() != Gate::Interleaved ||
                   (op.getTransposed() && !isStrided(arraysReadIn(op.getW())[0]));
  return hasWholeParts(op) && separates && llvm::all_of(partsOf(op.getW()), comesInTiles)
             ? Storage::Codes
             : Storage::Elements;
}

int64_t codeBitsOfWeights(GroupedMatmulOp op) {
  int64_t bits = 0;
  for (Value part : partsOf(op.getW())) {
    if (isPlain(part))
      return 0;
    bits = std::max(bits, bitsOf(part.getDefiningOp<QuantizedOp>().getFormat()));
  }
  return storageOfWeights(op) == Storage::Codes ? bits : 0;
}

bool suitsDealing(GroupedMatmulOp op) {
  return codeBitsOfWeights(op) == 4 && llvm::all_of(partsOf(op.getW()), [&](Value part) {
           return part.getDefiningOp<QuantizedOp>().getRun(op.getTransposed() ? 2 : 1) % 32 == 0;
         });
}

/// Whether `array` is E4M3, and its scales along `axis` change only every `run` values, or never.
static bool isE4M3(Value array, int64_t axis, std::optional<int64_t> run) {
  auto op = array.getDefiningOp<QuantizedOp>();
  return op && op.getFormat() == Format::E4M3 && !getElementTypeOrSelf(array).isF64() &&
         (run ? op.getRun(axis) % *run : op.getRun(axis)) == 0;
}

static bool hasE4M3Heads(Value array) {
  return isE4M3(sourceOf(array), isRagged(array) ? 2 : 3, std::nullopt);
}

bool suitsFp8(AttentionOp op) {
  return llvm::all_of(op->getOperands().take_front(3), hasE4M3Heads);
}

bool suitsCodePairs(AttentionOp op) {
  return storageOfHeads(op.getQ()) == Storage::Plain && getElementTypeOrSelf(op.getQ()).isBF16() &&
         hasE4M3Heads(op.getK()) && hasE4M3Heads(op.getV());
}

bool suitsFp8(TopKeysOp op) { return hasE4M3Heads(op.getQ()) && hasE4M3Heads(op.getK()); }

bool suitsParts(AttentionOp op) {
  // A GPU's tiles are cut into rows of 128 bytes: 64 floats, or 128 codes.
  constexpr int64_t kFloats = 64, kCodes = 128;
  auto comesInTiles = [](Value array, bool mayHaveCodes) {
    SmallVector<Value> parts = partsOf(array);
    auto first = parts[0].getDefiningOp<QuantizedOp>();
    return (!first || (mayHaveCodes && !first.getFactor() &&
                       first.getRun(first.getRank() - 1) % kCodes == 0)) &&
           llvm::all_of(llvm::drop_begin(parts), isPlain) &&
           llvm::none_of(parts, [](Value part) { return sizesOf(part)[kChannel] == 0; }) &&
           llvm::all_of(llvm::drop_end(parts),
                        [](Value part) { return sizesOf(part)[kChannel] % kFloats == 0; });
  };
  return !getElementTypeOrSelf(op.getQ()).isF64() &&
         comesInTiles(op.getQ(), /*mayHaveCodes=*/false) &&
         comesInTiles(op.getK(), /*mayHaveCodes=*/true);
}

bool suitsFp8(GroupedMatmulOp op) {
  return isE4M3(op.getX(), 1, kFp8Depth) && storageOfWeights(op) == Storage::Codes &&
         llvm::all_of(partsOf(op.getW()), [&](Value part) {
           return isE4M3(part, op.getTransposed() ? 2 : 1, kFp8Depth);
         });
}

} // namespace raddle
