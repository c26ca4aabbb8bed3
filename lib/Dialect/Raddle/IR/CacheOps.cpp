// The verifiers of CacheOps.td, whose numbers these are.
#include "Dialect/Raddle/IR/Constraints.h"
#include "raddle/Dialect/Raddle/IR/Parts.h"

using namespace mlir;
using namespace raddle;

/// Checks `x` against `cos`, `sin` and `positions`. `error` starts a message about a constraint.
static LogicalResult verifyRope(Value x, ValueRange rope,
                                function_ref<InFlightDiagnostic(int)> error) {
  if (!holdsHeads(x))
    return error(1)
           << "x must have 3 or 4 axes of f16, bf16, f32 or f64, with a static head count and "
              "head dim, got "
           << x.getType();
  auto cos = cast<ShapedType>(rope[0].getType()), sin = cast<ShapedType>(rope[1].getType());
  for (auto [name, table] : {std::pair("cos", cos), std::pair("sin", sin)})
    if (table.getRank() != 2 ||
        (!table.getElementType().isF32() && table.getElementType() != getElementTypeOrSelf(x)))
      return error(2) << name << " must be [positions, pairs], of f32 or the type of x, got "
                      << table;
  if (differ(cos.getDimSize(0), sin.getDimSize(0)) || cos.getDimSize(1) != sin.getDimSize(1))
    return error(2) << "sin is " << sin << ", but cos is " << cos;
  auto [batch, heads, length, channels] = sizesOf(x);
  if (cos.isDynamicDim(1) || cos.getDimSize(1) > channels / 2)
    return error(3) << "cos must have a static number of pairs, at most " << channels / 2
                    << " for x's head dim, got " << cos;
  Value positions = rope[2];
  if (!holdsIndices(positions, length) &&
      (isRagged(x) ||
       (!holdsIndices(positions, {batch, length}) && !holdsIndices(positions, {1, length}))))
    return error(4) << "positions must hold an i32 or i64 for each token of " << x.getType()
                    << ", got " << positions.getType();
  return success();
}

LogicalResult RopeOp::verify() {
  if (failed(verifyRope(getX(), getOperands().drop_front(),
                        [&](int n) { return emitOpError("(C" + Twine(n) + ") "); })))
    return failure();
  if (getType() != getX().getType())
    return emitOpError("(C5) out must be ") << getX().getType() << ", got " << getType();
  return success();
}

static LogicalResult verifyWritable(Operation *op, StringRef constraint, StringRef name,
                                    Value cache) {
  for (Value part : partsOf(cache)) {
    auto type = dyn_cast<CacheType>(arraysWrittenIn(part)[0].getType());
    if (!type || !isReal(getElementTypeOrSelf(part)))
      return op->emitOpError(constraint)
             << name
             << " is written, so it must be caches of floats, or a raddle.quantized of codes, got "
             << part.getType();
    if (!type.hasContiguousChannels())
      return op->emitOpError(constraint)
             << name << " is written, so its head dim must be contiguous, got " << type;
    if (type.overlapsItself())
      return op->emitOpError(constraint)
             << name << " is written, so its strides must not overlap, got " << type;
  }
  return success();
}

/// Whether one of an op's writes changes an array that the op also names elsewhere.
static bool namesAWriteTwice(ArrayRef<Value> written, Value read = nullptr) {
  SmallVector<Value> named = read ? arraysReadIn(read) : SmallVector<Value>();
  for (Value cache : written)
    named.append(arraysReadIn(cache));
  return llvm::any_of(written, [&](Value cache) {
    return llvm::any_of(arraysWrittenIn(cache),
                        [&](Value array) { return llvm::count(named, array) > 1; });
  });
}

static bool fitsCache(Value x, Value cache) {
  return isa<CacheType>(cache.getType()) && holdsHeads(x) &&
         getElementTypeOrSelf(x) == getElementTypeOrSelf(cache) &&
         sizesOf(x)[kHead] == sizesOf(cache)[kHead] &&
         sizesOf(x)[kChannel] == sizesOf(cache)[kChannel];
}

static bool differOn(Value a, Value b, ArrayRef<Axis> axes) {
  return isRagged(a) != isRagged(b) || getElementTypeOrSelf(a) != getElementTypeOrSelf(b) ||
         llvm::any_of(axes, [&](Axis axis) { return differ(sizesOf(a)[axis], sizesOf(b)[axis]); });
}

static LogicalResult verifyArrays(AppendOp op) {
  if (!fitsCache(op.getK(), op.getKCache()))
    return op.emitOpError(
               "(C1) k must have 3 or 4 axes, and the heads, head dim and type of k_cache, ")
           << op.getKCache().getType() << ", got " << op.getK().getType();
  if (failed(verifyWritable(op, "(C3) ", "k_cache", op.getKCache())))
    return failure();
  if (namesAWriteTwice({op.getKCache()}))
    return op.emitOpError("(C3) k_cache is written, so it cannot have one array twice");
  if (op.getValues().empty())
    return success();
  if (op.getValues().size() != 2 || !fitsCache(op.getV(), op.getVCache()) ||
      namesAWriteTwice({op.getKCache(), op.getVCache()}))
    return op.emitOpError("(C2) v must have the heads, head dim and type of v_cache, which is not "
                          "k_cache, got ")
           << op.getValues().getTypes();
  for (auto [name, v, k] : {std::tuple("v", op.getV(), Value(op.getK())),
                            std::tuple("v_cache", op.getVCache(), Value(op.getKCache()))})
    if (differOn(v, k, {kBatch, kHead, kRow}))
      return op.emitOpError("(C2) ") << name << " must be like " << k.getType()
                                     << " in all but the head dim, got " << v.getType();
  return verifyWritable(op, "(C3) ", "v_cache", op.getVCache());
}

static LogicalResult verifyPlaces(AppendOp op) {
  Value starts = op.getStarts(), slots = op.getSlots(), table = op.getPageTable(),
        offsets = op.getQOffsets();
  auto [batch, heads, length, channels] = sizesOf(op.getK());
  if (!starts == !slots)
    return op.emitOpError("(C4) needs either starts or slots");
  if (slots) {
    if (table || offsets)
      return op.emitOpError(
          "(C4) slots name each token's place, so they take no page_table or q_offsets");
    int64_t tokens = batch == kAnySize || length == kAnySize
                         ? kAnySize
                         : static_cast<int64_t>(llvm::SaturatingMultiply<uint64_t>(batch, length));
    if (!holdsIndices(slots, tokens) &&
        (isRagged(op.getK()) || !holdsIndices(slots, {batch, length})))
      return op.emitOpError("(C6) slots must hold an i32 or i64 for each token of ")
             << op.getK().getType() << ", got " << slots.getType();
    return success();
  }
  if (isRagged(op.getK()) != static_cast<bool>(offsets))
    return op.emitOpError("(C4) with starts, k must have 3 axes and q_offsets, or 4 axes and none");
  if (offsets && !isOffsets(offsets))
    return op.emitOpError(
               "(C5) q_offsets must hold an i32 or i64 for each sequence and one more, got ")
           << offsets.getType();
  batch = offsets ? sequencesOf(offsets) : batch;
  if (!starts.getType().isSignlessInteger(64) && !holdsIndices(starts, batch))
    return op.emitOpError(
               "(C5) starts must be an i64, or hold an i32 or i64 for each sequence, got ")
           << starts.getType();
  if (table && !holdsIndices(table, {batch, kAnySize}))
    return op.emitOpError("(C5) page_table must hold a row of i32 or i64 for each sequence, got ")
           << table.getType();
  if (!table && differ(sizesOf(op.getKCache())[kBatch], batch))
    return op.emitOpError("(C5) k_cache has ")
           << sizesOf(op.getKCache())[kBatch] << " sequences, but k has " << batch;
  return success();
}

LogicalResult AppendOp::verify() {
  if (failed(verifyArrays(*this)) || failed(verifyPlaces(*this)))
    return failure();
  if (getRope().size() != (getRope().empty() && getAlso().empty() && !getInterleaved() ? 0 : 3) ||
      getAlso().getTypes() != getResultTypes())
    return emitOpError("(C7) rope must be cos, sin and positions, with a result for each of also");
  if (getRope().empty())
    return success();
  SmallVector<Value> rotated(getAlso());
  rotated.push_back(getK());
  return success(llvm::all_of(rotated, [&](Value x) {
    return succeeded(verifyRope(x, getRope(), [&](int) { return emitOpError("(C8) "); }));
  }));
}

void AppendOp::getEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  addCacheEffects(*this, MemoryEffects::Write::get(), effects);
}

LogicalResult CopyOp::verify() {
  if (namesAWriteTwice({getPresent()}, getPast()) ||
      differOn(getPast(), getPresent(), {kBatch, kHead, kChannel}))
    return emitOpError("(C1) present must be another cache, like ")
           << getPast().getType() << " in all but capacity and layout, got "
           << getPresent().getType();
  if (failed(verifyWritable(*this, "(C2) ", "present", getPresent())))
    return failure();
  if (!holdsIndices(getLengths(), sizesOf(getPast())[kBatch]))
    return emitOpError("(C3) lengths must hold an i32 or i64 for each sequence, got ")
           << getLengths().getType();
  return success();
}

LogicalResult CopySlotsOp::verify() {
  CacheType type = getCache().getType();
  if (!isa<BlockArgument>(getCache()) || !type.hasContiguousChannels() || type.overlapsItself())
    return emitOpError("(C1) the cache is written, so it must be an argument whose head dim is "
                       "contiguous and whose strides do not overlap, got ")
           << type;
  if (!holdsIndices(getSources(), kAnySize) ||
      !holdsIndices(getDestinations(), getSources().getType().getShape()))
    return emitOpError(
               "(C2) sources and destinations must have one axis of as many i32 or i64, got ")
           << getSources().getType() << " and " << getDestinations().getType();
  return success();
}
