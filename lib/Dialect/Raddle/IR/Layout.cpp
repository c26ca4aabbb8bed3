// The cache type: its named layouts, its syntax and its checks.
#include "Dialect/Raddle/IR/Constraints.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/FunctionInterfaces.h"
#include "raddle-c/module_format.h"
#include "llvm/Support/CheckedArithmetic.h"

using namespace mlir;

namespace raddle {
namespace {

using enum Stride::Symbol;

constexpr StringLiteral kSymbolNames[] = {"kv_heads", "capacity", "page_size", "head_dim"};
constexpr Axis kSymbolAxes[] = {kHead, kRow, kRow, kChannel};

constexpr Stride product(std::initializer_list<Stride::Symbol> symbols) {
  Stride stride;
  for (Stride::Symbol symbol : symbols)
    ++stride.powers[symbol];
  return stride;
}

struct NamedLayout {
  StringLiteral name;
  std::array<Stride, 4> strides;
};

constexpr NamedLayout headMajor(StringLiteral name, Stride::Symbol slots) {
  return {
      name,
      {product({kKVHeads, slots, kHeadDim}), product({slots, kHeadDim}), product({kHeadDim}), {}}};
}

constexpr NamedLayout tokenMajor(StringLiteral name, Stride::Symbol slots) {
  return {name,
          {product({kKVHeads, slots, kHeadDim}),
           product({kHeadDim}),
           product({kKVHeads, kHeadDim}),
           {}}};
}

/// The first two are in the order of their `kv_layout`.
constexpr NamedLayout kNamedLayouts[] = {headMajor("bnsh", kCapacity),
                                         tokenMajor("bsnh", kCapacity), headMajor("hnd", kPageSize),
                                         tokenMajor("nhd", kPageSize)};

int64_t saturatingProduct(int64_t a, int64_t b) {
  return llvm::checkedMul(a, b).value_or(INT64_MAX);
}

ParseResult parseStride(AsmParser &parser, Stride &stride) {
  if (succeeded(parser.parseOptionalQuestion())) {
    stride.factor = ShapedType::kDynamic;
    return success();
  }
  do {
    SMLoc where = parser.getCurrentLocation();
    StringRef name;
    int64_t number = 0;
    if (succeeded(parser.parseOptionalKeyword(&name))) {
      const StringLiteral *symbol = llvm::find(kSymbolNames, name);
      if (symbol == std::end(kSymbolNames))
        return parser.emitError(where, "a stride has no symbol '")
               << name << "'; expected kv_heads, capacity, page_size or head_dim";
      ++stride.powers[symbol - kSymbolNames];
    } else if (parser.parseInteger(number)) {
      return failure();
    } else if (number < 0) {
      return parser.emitError(where, "a stride's constants must not be negative, got ") << number;
    } else {
      stride.factor = saturatingProduct(stride.factor, number);
    }
  } while (succeeded(parser.parseOptionalStar()));
  return success();
}

ParseResult parseLayout(AsmParser &parser, SmallVector<Stride> &strides) {
  SMLoc where = parser.getCurrentLocation();
  StringRef name;
  if (parser.parseKeyword(&name))
    return failure();
  if (name == "strides")
    return failure(parser.parseEqual() ||
                   parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&] {
                     return parseStride(parser, strides.emplace_back());
                   }));
  if (name == "kv_layout") {
    int64_t number = 0;
    if (parser.parseEqual() || parser.parseInteger(number))
      return failure();
    if (number != 0 && number != 1)
      return parser.emitError(where, "kv_layout = ")
             << number << " is not supported; expected 0 (bnsh) or 1 (bsnh)";
    name = kNamedLayouts[number].name;
  }
  const auto *named =
      llvm::find_if(kNamedLayouts, [&](const NamedLayout &layout) { return layout.name == name; });
  if (named == std::end(kNamedLayouts))
    return parser.emitError(where, "there is no layout '")
           << name << "'; expected bnsh, bsnh, hnd, nhd, kv_layout = n or strides = [...]";
  strides.assign(named->strides.begin(), named->strides.end());
  return success();
}

void printStride(AsmPrinter &printer, const Stride &stride) {
  SmallVector<std::string> factors;
  if (stride.factor != 1 || stride == Stride())
    factors.push_back(stride.isDynamic() ? "?" : std::to_string(stride.factor));
  for (auto [name, power] : llvm::zip(kSymbolNames, stride.powers))
    factors.append(power, name.str());
  llvm::interleave(factors, printer, " * ");
}

} // namespace

std::array<int64_t, 4> sizesOf(Value array) {
  ArrayRef<int64_t> s = cast<ShapedType>(array.getType()).getShape();
  return s.size() == 3 ? std::array<int64_t, 4>{1, s[1], s[0], s[2]}
                       : std::array{s[0], s[1], s[2], s[3]};
}

bool isStrided(Value array) {
  auto cache = dyn_cast<CacheType>(array.getType());
  if (cache && !cache.hasContiguousChannels())
    return true;
  auto argument = dyn_cast<BlockArgument>(array);
  auto graph =
      argument ? dyn_cast<FunctionOpInterface>(argument.getOwner()->getParentOp()) : nullptr;
  return graph && argument.getOwner()->isEntryBlock() &&
         graph.getArgAttr(argument.getArgNumber(), kStridedAttr);
}

Stride Stride::fold(ArrayRef<int64_t> shape) const {
  Stride folded = *this;
  for (auto [axis, power] : llvm::zip(kSymbolAxes, folded.powers))
    for (; power > 0 && ShapedType::isStatic(shape[axis]); --power)
      folded.factor = saturatingProduct(folded.factor, shape[axis]);
  return folded;
}

llvm::hash_code hash_value(const Stride &stride) {
  return llvm::hash_combine(stride.factor, llvm::hash_combine_range(stride.powers));
}

Type CacheType::parse(AsmParser &parser) {
  SMLoc where = parser.getCurrentLocation();
  SmallVector<int64_t> shape;
  SmallVector<Stride> strides;
  Type element;
  if (parser.parseLess() || parser.parseDimensionList(shape) || parser.parseType(element) ||
      parser.parseComma() || parseLayout(parser, strides) || parser.parseGreater())
    return nullptr;
  return getChecked(function_ref<InFlightDiagnostic()>([&] { return parser.emitError(where); }),
                    parser.getContext(), ArrayRef(shape), element, ArrayRef(strides));
}

void CacheType::print(AsmPrinter &printer) const {
  printer << '<';
  printer.printDimensionList(getShape());
  printer << 'x' << getElementType() << ", ";
  for (const NamedLayout &layout : kNamedLayouts) {
    if (getStrides() == ArrayRef(layout.strides)) {
      printer << layout.name << '>';
      return;
    }
  }
  printer << "strides = [";
  llvm::interleaveComma(getStrides(), printer,
                        [&](const Stride &stride) { printStride(printer, stride); });
  printer << "]>";
}

LogicalResult CacheType::verify(function_ref<InFlightDiagnostic()> error, ArrayRef<int64_t> shape,
                                Type element, ArrayRef<Stride> strides) {
  if (shape.size() != 4 || strides.size() != 4)
    return error() << "a cache must have 4 axes and 4 strides, got " << shape.size() << " and "
                   << strides.size();
  if (shape[kHead] == kAnySize || shape[kChannel] == kAnySize)
    return error() << "a cache must have a static head count and head dim";
  if (!isReal(element) && !isByte(element))
    return error() << "a cache must hold f16, bf16, f32, f64 or bytes, got " << element;
  for (const Stride &stride : strides) {
    Stride folded = stride.fold(shape);
    if (folded.powers[kPageSize] != 0)
      return error() << "a layout that names page_size needs a static page size";
    if (stride.powers[kCapacity] > 1 || folded.factor > RADDLE_MAX_ELEMENTS)
      return error() << "a stride may name capacity once, and be at most 2^48 times it";
  }
  return success();
}

ShapedType CacheType::cloneWith(std::optional<ArrayRef<int64_t>> shape, Type element) const {
  return get(getContext(), shape.value_or(getShape()), element, getStrides());
}

bool CacheType::hasContiguousChannels() const {
  Stride last = getStrides().back().fold(getShape());
  return last.isDynamic() || last == Stride() || getShape().back() <= 1;
}

bool CacheType::overlapsItself() const {
  // A dynamic size counts as 2 here, and the call checks the real one.
  SmallVector<int64_t> shape(getShape());
  llvm::replace(shape, kAnySize, int64_t{2});
  SmallVector<std::pair<int64_t, int64_t>> axes;
  for (auto [stride, size] : llvm::zip(getStrides(), shape))
    if (!stride.isDynamic() && size > 1)
      axes.emplace_back(stride.fold(shape).factor, size);
  llvm::sort(axes);
  uint64_t extent = 1;
  for (auto [stride, size] : axes) {
    if (std::cmp_less(stride, extent))
      return !llvm::is_contained(shape, 0);
    extent = llvm::SaturatingMultiplyAdd<uint64_t>(stride, size - 1, extent);
  }
  return false;
}

} // namespace raddle
