// Views of codes and of parts, and the rule that makes codes.
#include "Reference/Ops.h"

#include "raddle/Dialect/Raddle/IR/Parts.h"

#include <cmath>

using namespace mlir;

namespace raddle::reference {

using Index = SmallVector<int64_t>;
using Extents = std::optional<ArrayRef<int64_t>>;

static Index indexOf(int64_t flat, ArrayRef<int64_t> shape) {
  Index index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; flat /= shape[axis])
    index[axis] = flat % shape[axis];
  return index;
}

/// The element of `array` for a value's index. An axis of 1 is broadcast.
static int64_t elementFor(const Array &array, ArrayRef<int64_t> index, Extents block = {}) {
  int64_t flat = 0;
  for (auto [axis, size] : llvm::enumerate(array.shape))
    flat = flat * size + (size == 1 ? 0 : index[axis] / (block ? (*block)[axis] : 1));
  return flat;
}

static float numberOf(const llvm::fltSemantics &semantics, int64_t bits) {
  unsigned width = APFloat::getSizeInBits(semantics);
  return APFloat(semantics, APInt(64, bits).trunc(width)).convertToFloat();
}

static float valueOfCode(Format format, int64_t code) {
  switch (format) {
  case Format::E4M3:
    return numberOf(APFloat::Float8E4M3FN(), code);
  case Format::E5M2:
    return numberOf(APFloat::Float8E5M2(), code);
  case Format::E2M1:
    return numberOf(APFloat::Float4E2M1FN(), code);
  case Format::Int8:
    return static_cast<int8_t>(code);
  case Format::UInt4:
    break;
  }
  return static_cast<float>(code & 15);
}

static float largestOf(Format format) {
  switch (format) {
  case Format::E4M3:
    return 448;
  case Format::E5M2:
    return 57344;
  case Format::Int8:
    return 127;
  case Format::E2M1:
  case Format::UInt4:
    break;
  }
  llvm_unreachable("no op writes four bits");
}

/// Bytes are held with their sign.
static int8_t codeOfValue(Format format, float x) {
  if (std::isnan(x))
    return format == Format::Int8 ? 0 : 0x7F;
  x = std::clamp(x, -largestOf(format), largestOf(format));
  if (format == Format::Int8)
    return static_cast<int8_t>(std::nearbyint(x));
  APFloat number(x);
  bool inexact = false;
  number.convert(format == Format::E4M3 ? APFloat::Float8E4M3FN() : APFloat::Float8E5M2(),
                 APFloat::rmNearestTiesToEven, &inexact);
  return static_cast<int8_t>(number.bitcastToAPInt().getSExtValue());
}

static float scaleFor(Value scales, ArrayRef<int64_t> index, Extents block, Environment &values) {
  const Array &array = values[scales];
  int64_t at = elementFor(array, index, block);
  Type element = getElementTypeOrSelf(scales);
  if (!isByte(element))
    return static_cast<float>(array.reals[at]);
  if (isa<Float8E4M3FNType>(element))
    return numberOf(APFloat::Float8E4M3FN(), array.integers[at]);
  auto byte = static_cast<uint8_t>(array.integers[at]);
  return byte == 255 ? NAN : std::ldexp(1.0F, byte - 127);
}

static float chooseScale(Format format, ScaleRule rule, float largest) {
  float scale = std::max(largest, 1e-4F) / largestOf(format);
  return rule == ScaleRule::Pow2
             ? static_cast<float>(std::exp2(std::ceil(std::log2(double{scale}))))
             : scale;
}

static Array valuesOf(QuantizedOp op, Environment &values) {
  const Array &codes = values[op.getCodes()];
  Array result = {codes.shape, {}, {}};
  int64_t packed = op.getPackedAxis();
  if (packed >= 0)
    result.shape[packed] *= 2;
  for (int64_t flat = 0; flat < llvm::product_of(result.shape); ++flat) {
    Index index = indexOf(flat, result.shape), place = index;
    if (packed >= 0)
      place[packed] /= 2;
    int64_t byte = codes.integers[elementFor(codes, place)];
    float value =
        valueOfCode(op.getFormat(), packed >= 0 && index[packed] % 2 != 0 ? byte >> 4 : byte);
    if (op.getZeros()) {
      const Array &zeros = values[op.getZeros()];
      value -= static_cast<float>(
          zeros.shape.empty()
              ? zeros.reals[0]
              : static_cast<uint8_t>(zeros.integers[elementFor(zeros, index, op.getBlock())]));
    }
    value *= scaleFor(op.getScales(), index, op.getBlock(), values);
    if (op.getFactor())
      value *= scaleFor(op.getFactor(), index, std::nullopt, values);
    result.reals.push_back(value);
  }
  return result;
}

static Array valuesOf(ConcatOp op, Environment &values) {
  int64_t axis = op.getJoinedAxis();
  for (Value part : op.getParts())
    refresh(part, values);
  Array result = {values[op.getParts()[0]].shape, {}, {}};
  result.shape[axis] = cast<ShapedType>(op.getType()).getDimSize(axis);
  int64_t outer = llvm::product_of(ArrayRef(result.shape).take_front(axis));
  for (int64_t i = 0; i < outer; ++i) {
    for (Value part : op.getParts()) {
      ArrayRef<double> own = values[part].reals;
      llvm::append_range(result.reals, own.slice(i * (own.size() / outer), own.size() / outer));
    }
  }
  return result;
}

static Array valuesOf(ChannelsOp op, Environment &values) {
  refresh(op.getKeys(), values);
  const Array &keys = values[op.getKeys()];
  Array result = {keys.shape, {}, {}};
  result.shape.back() = sizesOf(op)[kChannel];
  for (size_t first = 0; first < keys.reals.size(); first += keys.shape.back())
    llvm::append_range(result.reals, ArrayRef(keys.reals).slice(first, result.shape.back()));
  return result;
}

void refresh(Value view, Environment &values) {
  if (auto quantized = view.getDefiningOp<QuantizedOp>())
    values[view] = valuesOf(quantized, values);
  else if (auto concat = view.getDefiningOp<ConcatOp>())
    values[view] = valuesOf(concat, values);
  else if (auto channels = view.getDefiningOp<ChannelsOp>())
    values[view] = valuesOf(channels, values);
}

static void writeCodes(QuantizedOp op, int64_t first, ArrayRef<double> given, Environment &values) {
  Array &codes = values[op.getCodes()], &scales = values[op.getScales()];
  if (std::optional<ScaleRule> rule = op.getScaling()) {
    std::map<int64_t, float> largest;
    for (int64_t i = 0; i < std::ssize(given); ++i) {
      float &own = largest[elementFor(scales, indexOf(first + i, codes.shape), op.getBlock())];
      own = std::fmax(own, std::abs(static_cast<float>(given[i])));
    }
    for (auto [at, magnitude] : largest) {
      float scale = chooseScale(op.getFormat(), *rule, magnitude);
      if (scales.integers.empty())
        scales.reals[at] = scale;
      else
        scales.integers[at] = static_cast<int8_t>(std::min(std::ilogb(scale), 128) + 127);
    }
  }
  for (int64_t i = 0; i < std::ssize(given); ++i) {
    float scale = scaleFor(op.getScales(), indexOf(first + i, codes.shape), op.getBlock(), values);
    codes.integers[first + i] = codeOfValue(op.getFormat(), static_cast<float>(given[i]) / scale);
  }
}

void writeRow(Value cache, int64_t row, ArrayRef<double> given, Environment &values) {
  for (Value part : partsOf(cache)) {
    int64_t channels = sizesOf(part)[kChannel];
    if (auto op = part.getDefiningOp<QuantizedOp>())
      writeCodes(op, row * channels, given.take_front(channels), values);
    else
      llvm::copy(given.take_front(channels), values[part].reals.begin() + row * channels);
    given = given.drop_front(channels);
  }
}

void run(QuantizeOp op, Environment &values) {
  const Array &x = values[op.getX()];
  Value scales = op.getScales() ? op.getScales() : op.getChosen();
  if (std::optional<ScaleRule> rule = op.getScaling()) {
    Array &chosen = values[scales] = {x.shape, {}, {}};
    for (auto [count, extent] :
         llvm::zip(chosen.shape, op.getBlock().value_or(ArrayRef<int64_t>())))
      count = llvm::divideCeilSigned(count, extent);
    chosen.reals.resize(llvm::product_of(chosen.shape));
    for (int64_t i = 0; i < std::ssize(x.reals); ++i) {
      double &own = chosen.reals[elementFor(chosen, indexOf(i, x.shape), op.getBlock())];
      own = std::fmax(own, std::abs(x.reals[i]));
    }
    for (double &own : chosen.reals)
      own = chooseScale(op.getFormat(), *rule, static_cast<float>(own));
  }
  Array &codes = values[op.getCodes()] = {x.shape, {}, {}};
  for (int64_t i = 0; i < std::ssize(x.reals); ++i) {
    float scale = scaleFor(scales, indexOf(i, x.shape), op.getBlock(), values);
    codes.integers.push_back(codeOfValue(op.getFormat(), static_cast<float>(x.reals[i]) / scale));
  }
}

void run(DequantizeOp op, Environment &values) { values[op] = values[op.getView()]; }

} // namespace raddle::reference
