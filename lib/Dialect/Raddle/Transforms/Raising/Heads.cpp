#include "Dialect/Raddle/Transforms/Raising/Heads.h"

#include "Dialect/Raddle/Transforms/Raising/Sizes.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

#include <numeric>

using namespace mlir;

namespace raddle::raising {

constexpr int64_t kMostHeads = 1024, kLongestPeriod = 1 << 20;

static RankedTensorType typeOf(Value tensor) { return cast<RankedTensorType>(tensor.getType()); }

int64_t productOf(ArrayRef<int64_t> sizes) {
  int64_t product = 1;
  for (int64_t size : sizes)
    product = ShapedType::isDynamic(size) || ShapedType::isDynamic(product) ? ShapedType::kDynamic
                                                                            : product * size;
  return product;
}

/// A step of its one dimension by which `index` always grows alike, or else `kLongestPeriod`.
static int64_t periodOf(AffineExpr index) {
  auto both = dyn_cast<AffineBinaryOpExpr>(index);
  if (!both)
    return 1;
  int64_t left = periodOf(both.getLHS());
  if (both.getKind() == AffineExprKind::Add || both.getKind() == AffineExprKind::Mul)
    return std::min(std::lcm(left, periodOf(both.getRHS())), kLongestPeriod);
  auto divisor = dyn_cast<AffineConstantExpr>(both.getRHS());
  return std::min(left * (divisor ? std::clamp<int64_t>(divisor.getValue(), 1, kLongestPeriod)
                                  : kLongestPeriod),
                  kLongestPeriod);
}

SmallVector<int64_t> HeadArray::shape() const {
  return applyPermutation(typeOf(tensor).getShape(), order);
}

AffineExpr Heads::flatHead() const { return getAffineDimExpr(kFlatHead, context); }

bool Heads::agrees(AffineExpr index, AffineExpr expected) const {
  if (llvm::any_of(llvm::seq<unsigned>(kQuery, kWidth + 1),
                   [&](unsigned place) { return index.isFunctionOfDim(place); }))
    return false;
  AffineMap difference = AffineMap::get(1, 0, index - expected);
  int64_t count = periodOf(difference.getResult(0)) + 1;
  count = ShapedType::isDynamic(flatHeads) ? count : std::min(count, flatHeads);
  return count <= kLongestPeriod &&
         llvm::all_of(llvm::seq(count), [&](int64_t n) { return difference.compose(n)[0] == 0; });
}

std::optional<HeadArray> Heads::headsIn(const Element &element, Place row, Place channel) const {
  RankedTensorType own = typeOf(element.value);
  HeadArray found = {element.value, {}, 1};
  SmallVector<int64_t> last;
  for (Place place : {row, channel})
    last.push_back(llvm::find(element.at, getAffineDimExpr(place, own.getContext())) -
                   element.at.begin());
  // The index of a single query is 0.
  for (int64_t axis = own.getRank() - 1; axis >= 0 && row == kQuery && hasOneQuery; --axis)
    if (last[0] == own.getRank() && axis != last[1] && own.getDimSize(axis) == 1)
      last[0] = axis;
  if (llvm::is_contained(last, own.getRank()) || own.getDimSize(last[1]) <= 0)
    return std::nullopt;
  AffineExpr flat = getAffineConstantExpr(0, own.getContext());
  int64_t inner = 1;
  for (int64_t axis = 0; axis < own.getRank(); ++axis) {
    if (llvm::is_contained(last, axis))
      continue;
    int64_t size = own.getDimSize(axis);
    if (!found.order.empty() && (size <= 0 || size > kMostHeads || (inner *= size) > kMostHeads))
      return std::nullopt;
    if (size != 1)
      flat = found.order.empty() ? element.at[axis] : flat * size + element.at[axis];
    found.order.push_back(axis);
  }
  found.order.append(last);
  for (; found.sharing <= kMostHeads; ++found.sharing)
    if (agrees(flat, flatHead().floorDiv(found.sharing)))
      return found;
  return std::nullopt;
}

/// The earliest copy of an element that is such an array, even one before a factor of q or k.
std::optional<HeadArray> Heads::find(const Element &element, Place row, Place channel,
                                     bool mayShare) {
  auto earliest = [&](const Element &latest) -> std::optional<HeadArray> {
    for (const Element &copy : arraysOf(latest))
      if (std::optional<HeadArray> found = headsIn(copy, row, channel);
          found && (mayShare || found->sharing == 1))
        return found;
    return std::nullopt;
  };
  Element source = trailOf(element, /*casts=*/false).back();
  bool divides = source.value.getDefiningOp<arith::DivFOp>();
  if (channel == kDepth && (divides || source.value.getDefiningOp<arith::MulFOp>())) {
    for (unsigned own = 0; own < (divides ? 1 : 2); ++own) {
      std::optional<double> factor = constantOf(source.operand(1 - own));
      if (!factor || !std::isnormal(*factor) || constantOf(source.operand(own)))
        continue;
      if (std::optional<HeadArray> found = earliest(source.operand(own))) {
        scale *= divides ? 1 / *factor : *factor;
        return found;
      }
    }
  }
  return earliest(element);
}

std::optional<SmallVector<ReassociationIndices>> Heads::groupsOf(const Element &element) const {
  SmallVector<ReassociationIndices> groups;
  int64_t next = 0;
  for (auto [index, size] : llvm::zip(element.at, typeOf(element.value).getShape())) {
    auto is = [&](Place place) { return index == getAffineDimExpr(place, index.getContext()); };
    // An axis that stands for both the sequence and the head ends at the second.
    int64_t axis = size == 1                                                      ? next
                   : is(kQuery)                                                   ? kRow
                   : is(kKey)                                                     ? kChannel
                   : agrees(index, flatHead() % queryHeads) && size == queryHeads ? kHead
                   : agrees(index, flatHead().floorDiv(queryHeads))               ? kBatch
                   : next == 0 && agrees(index, flatHead())                       ? kHead
                                                                                  : -1;
    if (axis < next || axis > kChannel)
      return std::nullopt;
    groups.push_back(llvm::to_vector<2>(llvm::seq(next, axis + 1)));
    next = axis + 1;
  }
  if (groups.empty())
    return std::nullopt;
  return groups;
}

std::optional<Broadcast> Heads::broadcastOf(const Element &element) const {
  for (const Element &copy : arraysOf(element))
    if (auto groups = groupsOf(copy))
      return Broadcast{copy.value, *groups};
  return std::nullopt;
}

AffineExpr Heads::split(AffineExpr index) const {
  AffineExpr sequence = flatHead(), head = getAffineDimExpr(kDepth, context);
  if (agrees(index, flatHead().floorDiv(queryHeads)))
    return sequence;
  if (agrees(index, index.replace(flatHead(), flatHead() % queryHeads)))
    return agrees(index, flatHead() % queryHeads) ? head : index.replace(flatHead(), head);
  return index.replace(flatHead(), sequence * queryHeads + head);
}

bool Heads::reachesKeys(std::optional<int64_t> left) const {
  int64_t queries = q.shape().end()[-2], keys = k.shape().end()[-2];
  if (ShapedType::isStatic(queries) && ShapedType::isStatic(keys))
    return !left || queries - *left <= keys;
  Sizes sizes;
  return !left || (*left >= 0 &&
                   sizes.of(q.tensor, q.order.end()[-2]) == sizes.of(k.tensor, k.order.end()[-2]));
}

llvm::Expected<Heads> Heads::of(const AttentionMatch &match) {
  RankedTensorType type = typeOf(match.root->getResult(0));
  SmallVector<int64_t> shape = applyPermutation(type.getShape(), match.order);
  Heads all;
  all.context = type.getContext();
  all.flatHeads = productOf(ArrayRef(shape).drop_back(2));
  all.hasOneQuery = shape.end()[-2] == 1;
  std::optional<HeadArray> q, k, v;
  // If only one of the keys and the values can be traced back to its few heads, both stay repeated.
  for (bool mayShare : {true, false}) {
    all.scale = 1;
    q = all.find(match.terms.q, kQuery, kDepth, /*mayShare=*/false);
    k = all.find(match.terms.k, kKey, kDepth, mayShare);
    v = all.find(match.v, kKey, kWidth, mayShare);
    if (!k || !v || k->sharing == v->sharing)
      break;
  }
  if (!q || !k || !v)
    return llvm::createStringError(Twine(!q   ? "its queries"
                                         : !k ? "its keys"
                                              : "its values") +
                                   " are not an array of heads, with a static number that suits "
                                   "the others and a static head dim");
  std::tie(all.q, all.k, all.v) = std::tie(*q, *k, *v);
  // Any count that divides the flat heads will do, and one that an array has needs no reshape.
  all.queryHeads = k->sharing;
  for (const HeadArray &array : {*v, *k, *q}) {
    Type own = getElementTypeOrSelf(array.tensor);
    if (!isReal(own) || !isReal(type.getElementType()))
      return llvm::createStringError("its arrays do not hold f16, bf16, f32 or f64");
    all.element = !all.element || all.element == own ? own
                  : all.element.isF64()              ? all.element
                                                     : sumTypeOf(own);
    if (SmallVector<int64_t> sizes = array.shape(); sizes.size() > 3)
      if (int64_t count = productOf(ArrayRef(sizes).drop_front().drop_back(2)) * array.sharing;
          count % k->sharing == 0)
        all.queryHeads = count;
  }
  for (const HeadArray &array : {*q, *k, *v})
    if (int64_t count = productOf(ArrayRef<int64_t>(array.shape()).drop_back(2));
        ShapedType::isStatic(count) &&
        (count * array.sharing != all.flatHeads || all.flatHeads % all.queryHeads != 0))
      return llvm::createStringError("its queries, keys and values differ in their sequences");
  return all;
}

} // namespace raddle::raising
