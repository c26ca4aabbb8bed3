// The verifiers of QuantizedOps.td, whose numbers these are.
#include "Dialect/Raddle/IR/Constraints.h"
#include "raddle/Dialect/Raddle/IR/Parts.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace raddle;

using Extents = std::optional<ArrayRef<int64_t>>;

static ShapedType shapedType(Value array) { return cast<ShapedType>(array.getType()); }
static bool isCache(Value array) { return array && isa<CacheType>(array.getType()); }
static bool hasAxes(Value array) {
  return shapedType(array).getRank() >= 1 && shapedType(array).getRank() <= RADDLE_MAX_RANK;
}

static bool holdsCodes(Value array, Format format) {
  std::optional<ElementType> type = elementTypeOf(getElementTypeOrSelf(array));
  return type == ElementType::U8 || (type == ElementType::E4M3 && format == Format::E4M3) ||
         (type == ElementType::E5M2 && format == Format::E5M2) ||
         (type == ElementType::I8 && format == Format::Int8);
}

/// The number of blocks along each axis.
static SmallVector<int64_t> blocksIn(ArrayRef<int64_t> shape, Extents block) {
  SmallVector<int64_t> blocks(shape);
  for (auto [count, extent] : llvm::zip(blocks, block.value_or(ArrayRef<int64_t>())))
    count = count == kAnySize ? count : llvm::divideCeilSigned(count, extent);
  return blocks;
}

/// Whether `numbers` is a scalar, or can be broadcast to `shape`.
static bool broadcasts(Value numbers, ArrayRef<int64_t> shape) {
  auto type = dyn_cast<ShapedType>(numbers.getType());
  return !type || llvm::equal(type.getShape(), shape, [](int64_t own, int64_t wanted) {
    return own == 1 || !differ(own, wanted);
  });
}

static std::string textOf(ArrayRef<int64_t> shape) {
  auto text = [](int64_t n) { return n == kAnySize ? "?" : std::to_string(n); };
  return "[" + llvm::join(llvm::map_to_vector(shape, text), ", ") + "]";
}

/// (C4) and (C5), which `raddle.quantize` shares. `scales` may be null.
static LogicalResult verifyScales(Operation *op, ArrayRef<int64_t> shape, Extents block,
                                  Value scales) {
  if (block && (block->size() != shape.size() ||
                llvm::any_of(*block, [](int64_t n) { return n < 1 || n > RADDLE_MAX_AXIS; })))
    return op->emitOpError("(C4) block must have an extent from 1 to 2^29 for each of the ")
           << shape.size() << " axes";
  if (!scales)
    return success();
  std::optional<ElementType> type = elementTypeOf(getElementTypeOrSelf(scales));
  using enum ElementType;
  if (!type || !llvm::is_contained({F32, F16, BF16, E4M3, E8M0, U8}, *type))
    return op->emitOpError("(C5) scales must hold f32, f16, bf16, f8E4M3FN, f8E8M0FNU or ui8, got ")
           << scales.getType();
  if (!broadcasts(scales, blocksIn(shape, block)))
    return op->emitOpError("(C5) scales must broadcast to the blocks, ")
           << textOf(blocksIn(shape, block)) << ", got " << scales.getType();
  return success();
}

/// Whether the owner of `use` reads a view there, or writes it.
static bool takesViews(OpOperand &use) {
  Operation *user = use.getOwner();
  unsigned number = use.getOperandNumber();
  if (auto append = dyn_cast<AppendOp>(user))
    return number < 2 + append.getValues().size();
  return isa<ConcatOp, ChannelsOp, DequantizeOp>(user) || (isa<AttentionOp>(user) && number < 3) ||
         (isa<GroupedMatmulOp, CopyOp, TopKeysOp>(user) && number < 2);
}

static bool takesNibbles(Operation *user) {
  return isa<ConcatOp>(user) ? llvm::all_of(user->getUsers(), takesNibbles)
                             : isa<GroupedMatmulOp, DequantizeOp>(user);
}

static LogicalResult verifyUses(Operation *op, StringRef constraint) {
  for (OpOperand &use : op->getUses())
    if (!takesViews(use))
      return op->emitOpError(constraint)
             << "is a view, which '" << use.getOwner()->getName()
             << "' cannot take there; give it the result of raddle.dequantize";
  return success();
}

int64_t QuantizedOp::getPackedAxis() {
  return bitsOf(getFormat()) == 8 ? -1 : getPacked().value_or(getRank() - 1);
}

int64_t QuantizedOp::getRun(int64_t axis) {
  auto changes = [&](Value numbers) {
    auto type = numbers ? dyn_cast<ShapedType>(numbers.getType()) : nullptr;
    return type && type.getDimSize(axis) != 1;
  };
  return changes(getFactor())                          ? 1
         : changes(getScales()) || changes(getZeros()) ? getExtent(axis)
                                                       : 0;
}

static LogicalResult verifyValues(QuantizedOp op) {
  Value codes = op.getCodes();
  if (!hasAxes(codes) || !holdsCodes(codes, op.getFormat()))
    return op.emitOpError("(C1) codes must have 1 to 5 axes of ui8, or of the type of ")
           << stringifyFormat(op.getFormat()) << ", got " << codes.getType();
  SmallVector<int64_t> shape(shapedType(codes).getShape());
  bool nibbles = bitsOf(op.getFormat()) == 4;
  int64_t packed = op.getPacked().value_or(std::ssize(shape) - 1);
  if (nibbles ? packed < 0 || packed >= std::ssize(shape) || shape[packed] == kAnySize ||
                    shape[packed] > RADDLE_MAX_AXIS
              : op.getPacked().has_value())
    return op.emitOpError("(C2) only codes of four bits are packed, along a static axis of ")
           << codes.getType();
  if (nibbles)
    shape[packed] *= 2;
  if (!isReal(getElementTypeOrSelf(op.getType())) || shapedType(op).getShape() != ArrayRef(shape))
    return op.emitOpError("(C3) the result must be ")
           << textOf(shape) << " of f16, bf16, f32 or f64, got " << op.getType();
  if (isCache(op) != isCache(codes) || isCache(op) != llvm::any_of(op->getOperands(), isCache))
    return op.emitOpError("(C3) the result is a cache exactly if the codes are, and only then can "
                          "another operand be one");
  return success();
}

static LogicalResult verifyWritten(QuantizedOp op) {
  if (op.getFactor())
    return op.emitOpError("(C9) is written, so it cannot have a factor");
  if (!op.getScaling())
    return success();
  Value scales = op.getScales();
  Type element = getElementTypeOrSelf(scales);
  bool exponents = element.isUnsignedInteger(8) || isa<Float8E8M0FNUType>(element);
  if (!isCache(scales) || !(element.isF32() || (exponents && op.getScaling() == ScaleRule::Pow2)))
    return op.emitOpError("(C9) a write chooses its scales, so they must be a cache of f32, or of "
                          "E8M0 for pow2, got ")
           << scales.getType();
  for (int64_t axis : {kBatch, kHead, kRow})
    if (op.getExtent(axis) != 1 ||
        (shapedType(scales).getDimSize(axis) == 1 && shapedType(op).getDimSize(axis) != 1))
      return op.emitOpError("(C9) a write chooses its scales, so each slot and head needs its own, "
                            "got ")
             << scales.getType();
  return success();
}

LogicalResult QuantizedOp::verify() {
  ArrayRef<int64_t> shape = shapedType(*this).getShape();
  if (failed(verifyValues(*this)) || failed(verifyScales(*this, shape, getBlock(), getScales())))
    return failure();
  Value zeros = getZeros(), factor = getFactor();
  if (static_cast<bool>(zeros) != (getFormat() == Format::UInt4))
    return emitOpError("(C6) uint4 needs zeros, and no other format takes them");
  if (zeros && isa<ShapedType>(zeros.getType()) &&
      (!getElementTypeOrSelf(zeros).isUnsignedInteger(8) ||
       !broadcasts(zeros, blocksIn(shape, getBlock()))))
    return emitOpError("(C6) zeros must hold ui8, and broadcast to the blocks, ")
           << textOf(blocksIn(shape, getBlock())) << ", got " << zeros.getType();
  if (factor && (!getElementTypeOrSelf(factor).isF32() || !broadcasts(factor, shape)))
    return emitOpError("(C7) factor must hold f32, and broadcast to ")
           << textOf(shape) << ", got " << factor.getType();
  if (failed(verifyUses(*this, "(C8) ")))
    return failure();
  if (bitsOf(getFormat()) == 4 && !llvm::all_of((*this)->getUsers(), takesNibbles))
    return emitOpError(
        "(C8) has codes of four bits, which only a matmul and raddle.dequantize take");
  auto writes = [](Value view) {
    return llvm::any_of(view.getUsers(), [&](Operation *user) {
      return isa<AppendOp, CopyOp>(user) && hasEffect<MemoryEffects::Write>(user, view);
    });
  };
  bool written =
      writes(*this) || llvm::any_of((*this)->getUsers(), [&](Operation *user) {
        return isa<ConcatOp>(user) && user->getNumResults() == 1 && writes(user->getResult(0));
      });
  return written && isCache(*this) ? verifyWritten(*this) : success();
}

LogicalResult ConcatOp::verify() {
  Type element = getElementTypeOrSelf(getType());
  if (getParts().empty() || getParts().size() > 4 || !isReal(element) ||
      llvm::any_of(getParts(), [&](Value part) {
        return getElementTypeOrSelf(part) != element || part.getDefiningOp<ConcatOp>();
      }))
    return emitOpError("(C1) needs 1 to 4 parts that hold the result's floats, and are no concats");
  SmallVector<int64_t> shape(shapedType(getParts()[0]).getShape());
  int64_t axis = getJoinedAxis(), total = 0;
  for (Value part : getParts()) {
    SmallVector<int64_t> own(shapedType(part).getShape());
    bool fits = hasAxes(part) && own.size() == shape.size() && axis >= 0 &&
                axis < std::ssize(own) && own[axis] != kAnySize && own[axis] <= RADDLE_MAX_AXIS;
    if (fits)
      total += std::exchange(own[axis], shape[axis]);
    if (!fits || !llvm::equal(own, shape, std::not_fn(differ)))
      return emitOpError("(C2) the parts must be static along axis ")
             << axis << ", and agree on the others, got " << getParts().getTypes();
  }
  shape[axis] = total;
  if (shapedType(*this).getShape() != ArrayRef(shape) ||
      isCache(*this) != llvm::any_of(getParts(), isCache))
    return emitOpError("(C3) the result must be ")
           << textOf(shape) << ", and a cache exactly if a part is, got " << getType();
  for (OpOperand &use : (*this)->getUses()) {
    bool isWeights = isa<GroupedMatmulOp>(use.getOwner()) && use.getOperandNumber() == 1;
    if (!isa<DequantizeOp>(use.getOwner()) && axis < std::ssize(shape) - (isWeights ? 2 : 1))
      return emitOpError("(C4) joins along axis ")
             << axis << ", which '" << use.getOwner()->getName() << "' cannot take";
  }
  return verifyUses(*this, "(C4) ");
}

LogicalResult ChannelsOp::verify() {
  ArrayRef<int64_t> from = shapedType(getKeys()).getShape(), to = shapedType(*this).getShape();
  if ((from.size() != 3 && from.size() != 4) || to.size() != from.size() ||
      from.drop_back() != to.drop_back() || to.back() < 1 || to.back() > from.back() ||
      getElementTypeOrSelf(getKeys()) != getElementTypeOrSelf(getType()) ||
      isCache(*this) != isCache(getKeys()) || getKeys().getDefiningOp<ChannelsOp>())
    return emitOpError("(C1) cannot take ") << getType() << " from " << getKeys().getType();
  for (OpOperand &use : (*this)->getUses())
    if (!isa<AttentionOp>(use.getOwner()) || use.getOperandNumber() != 2)
      return emitOpError("(C2) can only be the v of raddle.attention");
  return success();
}

LogicalResult QuantizeOp::verify() {
  RankedTensorType x = getX().getType();
  if (!hasAxes(getX()) || !isReal(x.getElementType()) || x.getShape().back() == kAnySize ||
      bitsOf(getFormat()) != 8)
    return emitOpError("(C1) needs a format of 8 bits, and 1 to 5 axes of f16, bf16, f32 or f64, "
                       "the last static, got ")
           << x;
  if (getCodes().getType().getShape() != x.getShape() || !holdsCodes(getCodes(), getFormat()))
    return emitOpError("(C2) codes must be ")
           << textOf(x.getShape()) << " of ui8, or of the type of " << stringifyFormat(getFormat())
           << ", got " << getCodes().getType();
  if (static_cast<bool>(getScales()) == getScaling().has_value() || !getScales() == !getChosen())
    return emitOpError("(C3) needs scales, or else a scaling and a second result");
  if (failed(verifyScales(*this, x.getShape(), getBlock(), getScales())))
    return failure();
  if (!getChosen())
    return success();
  auto chosen =
      RankedTensorType::get(blocksIn(x.getShape(), getBlock()), Float32Type::get(getContext()));
  bool known = llvm::all_of(llvm::seq(x.getRank()), [&](int64_t axis) {
    return !x.isDynamicDim(axis) || !getBlock() || (*getBlock())[axis] == 1;
  });
  if (!known || getChosen().getType() != chosen)
    return emitOpError("(C6) blocks may span only static axes, and the second result must be ")
           << chosen << ", got " << getChosen().getType();
  return success();
}

LogicalResult DequantizeOp::verify() {
  if (isPlain(getView()))
    return emitOpError("(C1) needs the result of raddle.quantized or raddle.concat");
  if (getType().getShape() != shapedType(getView()).getShape() ||
      !isReal(getType().getElementType()))
    return emitOpError("(C2) the result must be ")
           << textOf(shapedType(getView()).getShape()) << " of f16, bf16, f32 or f64, got "
           << getType();
  return success();
}

void DequantizeOp::getEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  addCacheEffects(*this, MemoryEffects::Read::get(), effects);
}
