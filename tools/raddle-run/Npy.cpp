#include "Npy.h"

#include "llvm/Support/CheckedArithmetic.h"
#include "llvm/Support/Endian.h"

#include <algorithm>

using namespace llvm;

namespace raddle {

static constexpr StringLiteral kMagic = "\x93NUMPY";

/// What follows `'key':` in the header, which is a Python dictionary.
static StringRef fieldOf(StringRef header, StringRef key) {
  StringRef rest = header.split(key).second.ltrim("'\" ");
  return rest.consume_front(":") ? rest.ltrim() : "";
}

/// NumPy's names, with their byte orders. It has no bf16 or FP8, and saves most as opaque bytes.
static constexpr std::pair<StringLiteral, ElementType> kNumPyTypes[] = {
    {"<f2", ElementType::F16},  {"<f4", ElementType::F32},  {"<f8", ElementType::F64},
    {"<i4", ElementType::I32},  {"<i8", ElementType::I64},  {"|V2", ElementType::BF16},
    {"|b1", ElementType::Bool}, {"|i1", ElementType::I8},   {"|u1", ElementType::U8},
    {"|V1", ElementType::E4M3}, {"|f1", ElementType::E5M2}, {"|V1", ElementType::E8M0}};

/// `name` has no byte order.
static std::optional<DLDataType> parseType(StringRef name) {
  for (auto [known, type] : kNumPyTypes)
    if (name == known.drop_front())
      return DLDataType{static_cast<uint8_t>(infoOf(type).dlpackCode),
                        static_cast<uint8_t>(infoOf(type).bits), 1};
  return std::nullopt;
}

static std::optional<std::vector<int64_t>> parseShape(StringRef text) {
  if (!text.consume_front("("))
    return std::nullopt;
  std::vector<int64_t> shape;
  for (text = text.ltrim(); !text.starts_with(")"); text = text.ltrim("L, "))
    if (text.consumeInteger(10, shape.emplace_back()) || shape.back() < 0)
      return std::nullopt;
  return shape;
}

/// The place in a Fortran-ordered array of the element at `index` in C order.
static int64_t fortranIndex(int64_t index, ArrayRef<int64_t> shape) {
  int64_t place = 0;
  for (int64_t size : reverse(shape)) {
    place = place * size + index % size;
    index /= size;
  }
  return place;
}

Expected<HostArray> parseNpy(StringRef file) {
  if (!file.consume_front(kMagic) || file.size() < 6 || file[0] < 1 || file[0] > 3)
    return createStringError("it is not a .npy file");
  bool shortLength = file[0] == 1;
  size_t length = shortLength ? support::endian::read16le(file.data() + 2)
                              : support::endian::read32le(file.data() + 2);
  file = file.drop_front(shortLength ? 4 : 6);
  StringRef header = file.take_front(length), data = file.substr(length);

  StringRef descr =
      fieldOf(header, "descr").substr(1).take_until([](char c) { return c == '\'' || c == '"'; });
  StringRef order = fieldOf(header, "fortran_order");
  std::optional<std::vector<int64_t>> shape = parseShape(fieldOf(header, "shape"));
  if (!shape || (!order.starts_with("True") && !order.starts_with("False")))
    return createStringError("its header is damaged");
  std::optional<DLDataType> type = parseType(descr.substr(1));
  if (!type)
    return createStringError("it holds '" + descr +
                             "', expected floats, bf16, int32, int64, bytes or booleans");
  std::optional<int64_t> bytes = type->bits / 8;
  for (int64_t size : *shape)
    bytes = bytes ? checkedMul(*bytes, size) : std::nullopt;
  if (bytes != std::ssize(data))
    return createStringError("it has " + Twine(data.size()) +
                             " bytes of data, which do not fit its shape");

  Expected<HostArray> array = HostArray::create(*type, *shape);
  for (int64_t i = 0; array && i < array->size(); ++i) {
    int64_t width = array->elementBytes();
    StringRef element = data.substr((order[0] == 'T' ? fortranIndex(i, *shape) : i) * width, width);
    if (descr[0] == '>')
      std::ranges::reverse_copy(element, &array->bytes[i * width]);
    else
      std::ranges::copy(element, &array->bytes[i * width]);
  }
  return array;
}

std::string formatNpy(const HostArray &array) {
  std::string header = "{'descr': '";
  for (auto [name, type] : kNumPyTypes)
    if (type == elementTypeOf(array.type))
      header += name;
  header += "', 'fortran_order': False, 'shape': (";
  for (int64_t size : array.shape)
    header += std::to_string(size) + ",";
  header += ")}";
  // The data start at a multiple of 64 bytes, after 10 bytes of preamble and a newline.
  header.resize(alignTo(header.size() + 11, 64) - 11, ' ');
  header += '\n';
  char preamble[] = {1, 0, 0, 0};
  support::endian::write16le(preamble + 2, header.size());
  return kMagic.str() + std::string(preamble, sizeof preamble) + header + array.bytes;
}

} // namespace raddle
