#include "Conversion/RaddleToTile/Quantized/Stored.h"

#include "Conversion/Support/Codes.h"
#include "raddle/Dialect/Raddle/IR/Parts.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

static_assert(static_cast<int>(Format::E4M3) == static_cast<int>(CodeFormat::E4M3) &&
              static_cast<int>(Format::E5M2) == static_cast<int>(CodeFormat::E5M2) &&
              static_cast<int>(Format::Int8) == static_cast<int>(CodeFormat::Int8) &&
              static_cast<int>(Format::E2M1) == static_cast<int>(CodeFormat::E2M1) &&
              static_cast<int>(Format::UInt4) == static_cast<int>(CodeFormat::UInt4));

bool Part::changesAlong(Value numbers, int64_t axis) {
  auto type = numbers ? dyn_cast<ViewType>(numbers.getType()) : nullptr;
  return type && type.getShape()[axis] != 1;
}

bool Part::changesAlong(int64_t axis) const {
  return changesAlong(scales, axis) || changesAlong(zeros, axis) || changesAlong(factor, axis);
}

/// The element of `numbers` for the value at `at`. Without a `block`, each value has its own.
static Value numberAt(TileBuilder &b, Value numbers, Values at, ArrayRef<int64_t> block) {
  if (!isa<ViewType>(numbers.getType()))
    return numbers;
  for (int64_t axis = 0; axis < std::ssize(at); ++axis)
    at[axis] = Part::changesAlong(numbers, axis) ? b.div(at[axis], block.empty() ? 1 : block[axis])
                                                 : b.i32(0);
  return b.make<ReadOp>(numbers, at);
}

Value Part::scaleBitsAt(TileBuilder &b, const Values &at) const {
  Value own = numberAt(b, scales, at, block);
  if (own.getType().isF32())
    return b.make<arith::BitcastOp>(b.getI32Type(), own);
  // Kernels have no integers of 16 bits. Widening waits for the read, but takes one instruction.
  return own.getType().isInteger()
             ? own
             : b.make<arith::BitcastOp>(b.getI32Type(), b.cast(own, b.getF32Type()));
}

Value Part::scaleOf(TileBuilder &b, Value bits) const {
  if (isa<Float8E4M3FNType>(scaleType))
    return decode(b, CodeFormat::E4M3, bits);
  return isByte(scaleType) ? decodeExponent(b, bits)
                           : b.make<arith::BitcastOp>(b.getF32Type(), bits);
}

Value Part::factorAt(TileBuilder &b, const Values &at) const {
  return factor ? numberAt(b, factor, at, {}) : b.f32(1);
}

Value Part::zeroAt(TileBuilder &b, const Values &at) const {
  Value own = numberAt(b, zeros, at, block);
  return own.getType().isInteger() ? own : b.make<arith::FPToSIOp>(b.getI32Type(), own);
}

Value Part::valueAt(TileBuilder &b, const Values &at, Type real, Value element) const {
  if (!element) {
    Values place = at;
    if (packed >= 0)
      place[packed] = b.div(at[packed], 2);
    element = b.make<ReadOp>(array, place);
  }
  if (!format)
    return b.cast(element, real);
  if (packed >= 0)
    element = b.bitAnd(b.shiftRight(element, b.mul(b.rem(at[packed], 2), 4)), 0xF);
  Value value = decode(b, *format, element);
  if (zeros)
    value = b.sub(value, b.make<arith::SIToFPOp>(b.getF32Type(), zeroAt(b, at)).getResult());
  return b.cast(b.mul(b.mul(value, scaleAt(b, at)), factorAt(b, at)), real);
}

static Value valuesAlong(Host &host, const Part &part, int64_t axis) {
  return host.mul(host.size(part.array, axis), axis == part.packed ? 2 : 1);
}

static void checkNumbers(Host &host, const Part &part, Value numbers, bool blockwise,
                         StringRef name) {
  for (int64_t axis = 0; axis < part.rank(); ++axis)
    if (Part::changesAlong(numbers, axis))
      host.requireSize(
          numbers, axis,
          host.ceilDiv(valuesAlong(host, part, axis), blockwise ? part.block[axis] : 1),
          (name + " has a size of {} along axis " + Twine(axis) + ", but the codes need {}").str());
}

Part quantizedPart(Host &host, Format format, Value array, Value scales,
                   std::optional<ArrayRef<int64_t>> block, int64_t packed) {
  Part part;
  part.array = array;
  part.format = codeFormatOf(format);
  part.scales = host.viewOf(scales);
  part.scaleType = getElementTypeOrSelf(scales);
  part.block.assign(cast<ViewType>(array.getType()).getRank(), 1);
  if (block)
    part.block.assign(*block);
  part.packed = packed;
  checkNumbers(host, part, part.scales, /*blockwise=*/true, "(C5) scales");
  return part;
}

static Part partOf(Host &host, Value original) {
  auto op = original.getDefiningOp<QuantizedOp>();
  if (!op) {
    Part plain;
    plain.array = host.viewOf(original);
    plain.block.assign(cast<ShapedType>(original.getType()).getRank(), 1);
    return plain;
  }
  Part part = quantizedPart(host, op.getFormat(), host.viewOf(op.getCodes()), op.getScales(),
                            op.getBlock(), op.getPackedAxis());
  part.zeros = host.viewOf(op.getZeros());
  part.factor = host.viewOf(op.getFactor());
  part.scaling = op.getScaling();
  checkNumbers(host, part, part.zeros, /*blockwise=*/true, "(C6) zeros");
  checkNumbers(host, part, part.factor, /*blockwise=*/false, "(C7) factor");
  if (Value zero = part.zeros; zero && zero.getType().isF32()) {
    Value whole = host.make<arith::FPToSIOp>(host.getI32Type(), host.clamp(zero, 0.0, 16.0));
    host.make<RequireOp>(
        host.eq(zero, host.make<arith::SIToFPOp>(zero.getType(), whole).getResult()),
        "(C6) zeros must be an integer from 0 to 16", ValueRange());
  }
  return part;
}

Stored::Stored(Host &host, Value original) : element(getElementTypeOrSelf(original)) {
  auto concat = original.getDefiningOp<ConcatOp>();
  axis = concat ? concat.getJoinedAxis() : cast<ShapedType>(original.getType()).getRank() - 1;
  for (Value each : partsOf(original)) {
    Part part = partOf(host, each);
    part.begin = parts.empty() ? 0 : parts.back().begin + parts.back().size;
    part.size = cast<ShapedType>(each.getType()).getDimSize(axis);
    for (int64_t other = 0; !parts.empty() && other < part.rank(); ++other) {
      Values sizes = {valuesAlong(host, part, other), valuesAlong(host, parts[0], other)};
      if (other != axis)
        host.make<RequireOp>(
            host.eq(sizes[0], sizes[1]),
            ("(C2) a part has a size of {} along axis " + Twine(other) + ", but the first has {}")
                .str(),
            sizes);
    }
    parts.push_back(part);
  }
}

Stored Stored::permuted(Host &host, ArrayRef<int64_t> axes) const {
  auto placeOf = [&](int64_t old) { return llvm::find(axes, old) - axes.begin(); };
  Stored result = *this;
  result.axis = placeOf(axis);
  for (Part &part : result.parts) {
    for (Value *array : {&part.array, &part.scales, &part.zeros, &part.factor})
      if (*array && isa<ViewType>(array->getType()))
        *array = host.permute(*array, axes);
    part.block =
        llvm::map_to_vector(axes, [&](int64_t old) { return old < 0 ? 1 : part.block[old]; });
    part.packed = part.packed < 0 ? -1 : placeOf(part.packed);
  }
  return result;
}

ArgumentList Stored::list(StringRef name) {
  ArgumentList all;
  for (Part &part : parts)
    all.append({{name, &part.array},
                {"scales", &part.scales},
                {"zeros", &part.zeros},
                {"factor", &part.factor}});
  return all;
}

Value Stored::select(TileBuilder &b, const Values &at, Type real,
                     function_ref<Value(size_t, const Values &)> valueIn) const {
  Value value = b.constant(real, 0);
  for (auto [index, part] : llvm::enumerate(parts)) {
    Values own = at;
    own[axis] = b.sub(at[axis], part.begin);
    Value size = ShapedType::isStatic(part.size) ? b.i32(part.size) : b.dim(part.array, axis);
    value = b.select(b.within(own[axis], size), valueIn(index, own), value);
  }
  return value;
}

Value Stored::valueAt(TileBuilder &b, const Values &at) const {
  Type real = sumTypeOf(element);
  return select(b, at, real,
                [&](size_t part, const Values &own) { return parts[part].valueAt(b, own, real); });
}

Value Stored::loadValues(TileBuilder &b, const Values &at, int64_t rows, int64_t columns) const {
  if (isPlain())
    return b.convert(b.loadTile(first(), at, rows, columns), sumTypeOf(element));
  return b.mapPlaces(at, rows, columns, [&](const Values &own) { return valueAt(b, own); });
}

} // namespace raddle
