// Gives the arrays of a match the shapes that `raddle.attention` takes, and puts that in its place.
#include "Dialect/Raddle/Transforms/AttentionMatch.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

#include <numeric>

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_RAISEATTENTION
#include "raddle/Dialect/Raddle/Transforms/Passes.h.inc"

namespace {

constexpr int64_t kMostHeads = 1024, kLongestPeriod = 1 << 20;

RankedTensorType typeOf(Value tensor) { return cast<RankedTensorType>(tensor.getType()); }

/// A product of sizes, of which only the first may be dynamic.
int64_t productOf(ArrayRef<int64_t> sizes) {
  int64_t product = 1;
  for (int64_t size : sizes)
    product = ShapedType::isDynamic(size) || ShapedType::isDynamic(product) ? ShapedType::kDynamic
                                                                            : product * size;
  return product;
}

/// A step of its one dimension by which `index` always grows alike, or else `kLongestPeriod`.
int64_t periodOf(AffineExpr index) {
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

/// A tensor that holds q, k or v.
struct Heads {
  Value tensor;
  /// Its axes, in the order of the heads' own, the rows and the channels.
  SmallVector<int64_t> order;
  /// The query heads that share each of its heads.
  int64_t sharing;

  SmallVector<int64_t> shape() const { return applyPermutation(typeOf(tensor).getShape(), order); }
};

class Raiser {
public:
  Raiser(linalg::LinalgOp root, const AttentionMatch &match)
      : b(root.getLoc(), root), root(root), match(match), type(typeOf(root->getResult(0))),
        flatHeads(productOf(type.getShape().drop_back(2))) {}

  void raise();

private:
  AffineExpr flatHead() const { return getAffineDimExpr(kFlatHead, type.getContext()); }
  /// Whether the two are equal for each flat head.
  bool agrees(AffineExpr index, AffineExpr expected) const;
  std::optional<Heads> headsIn(const Element &element, Place row, Place channel) const;
  /// The earliest copy of an element that is such an array.
  std::optional<Heads> findHeads(const Element &element, Place row, Place channel) const;
  Value asFourAxes(const Heads &array, int64_t count);
  /// The axes of `[B,Hq,Lq,Lk]` that each axis of a bias or a mask is.
  std::optional<SmallVector<ReassociationIndices>> groupsOf(const Element &element) const;
  /// The earliest copy of an element that has them, with four axes. With `dry`, as it is.
  Value asBroadcast(const Element &element, bool dry);
  Value buildMask();
  Value asResult(Value out);

  ImplicitLocOpBuilder b;
  linalg::LinalgOp root;
  const AttentionMatch &match;
  RankedTensorType type;
  int64_t flatHeads, queryHeads = 1;
};

bool Raiser::agrees(AffineExpr index, AffineExpr expected) const {
  if (llvm::any_of(llvm::seq<unsigned>(kQuery, kWidth + 1),
                   [&](unsigned place) { return index.isFunctionOfDim(place); }))
    return false;
  AffineMap difference = AffineMap::get(1, 0, index - expected);
  int64_t count = periodOf(difference.getResult(0)) + 1;
  count = ShapedType::isDynamic(flatHeads) ? count : std::min(count, flatHeads);
  return count <= kLongestPeriod &&
         llvm::all_of(llvm::seq(count), [&](int64_t n) { return difference.compose(n)[0] == 0; });
}

std::optional<Heads> Raiser::headsIn(const Element &element, Place row, Place channel) const {
  RankedTensorType own = typeOf(element.value);
  Heads found = {element.value, {}, 1};
  SmallVector<int64_t> last;
  for (Place place : {row, channel})
    last.push_back(llvm::find(element.at, getAffineDimExpr(place, own.getContext())) -
                   element.at.begin());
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
    flat = found.order.empty() ? element.at[axis] : flat * size + element.at[axis];
    found.order.push_back(axis);
  }
  found.order.append(last);
  for (; found.sharing <= kMostHeads; ++found.sharing)
    if (agrees(flat, flatHead().floorDiv(found.sharing)))
      return found;
  return std::nullopt;
}

std::optional<Heads> Raiser::findHeads(const Element &element, Place row, Place channel) const {
  SmallVector<Element> trail = trailOf(element, /*casts=*/false);
  for (const Element &copy : llvm::reverse(trail))
    if (isa<RankedTensorType>(copy.value.getType()))
      if (std::optional<Heads> found = headsIn(copy, row, channel);
          found && (row == kKey || found->sharing == 1))
        return found;
  return std::nullopt;
}

Value Raiser::asFourAxes(const Heads &array, int64_t count) {
  Value tensor = array.tensor;
  if (!isIdentityPermutation(array.order)) {
    Value room = tensor::EmptyOp::create(
        b, applyPermutation(tensor::getMixedSizes(b, b.getLoc(), tensor), array.order),
        getElementTypeOrSelf(tensor));
    tensor = linalg::TransposeOp::create(b, tensor, room, array.order)->getResult(0);
  }
  SmallVector<int64_t> shape = array.shape();
  int64_t outer = std::ssize(shape) - 2, all = productOf(ArrayRef(shape).drop_back(2));
  if (outer == 2 && shape[1] == count)
    return tensor;
  if (outer > 1)
    tensor = tensor::CollapseShapeOp::create(
        b, tensor,
        ArrayRef<ReassociationIndices>{llvm::to_vector<2>(llvm::seq(outer)), {outer}, {outer + 1}});
  auto wanted = typeOf(tensor).clone(
      {ShapedType::isDynamic(all) ? all : all / count, count, shape[outer], shape.back()});
  using Groups = SmallVector<ReassociationIndices>;
  return tensor::ExpandShapeOp::create(
      b, wanted, tensor, outer == 0 ? Groups{{0, 1, 2}, {3}} : Groups{{0, 1}, {2}, {3}});
}

std::optional<SmallVector<ReassociationIndices>> Raiser::groupsOf(const Element &element) const {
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

Value Raiser::asBroadcast(const Element &element, bool dry) {
  SmallVector<Element> trail = trailOf(element, /*casts=*/true);
  for (const Element &copy : llvm::reverse(trail)) {
    auto groups = isa<RankedTensorType>(copy.value.getType()) ? groupsOf(copy) : std::nullopt;
    if (!groups)
      continue;
    if (dry || groups->size() == 4)
      return copy.value;
    SmallVector<int64_t> shape(4, 1);
    for (auto [group, size] : llvm::zip(*groups, typeOf(copy.value).getShape())) {
      shape[group.back()] = size;
      if (group.back() == kHead && size != 1 && size != queryHeads) {
        shape[kBatch] = ShapedType::isDynamic(size) ? size : size / queryHeads;
        shape[kHead] = queryHeads;
      }
    }
    llvm::append_range(groups->back(), llvm::seq<int64_t>(groups->back().back() + 1, 4));
    return tensor::ExpandShapeOp::create(b, typeOf(copy.value).clone(shape), copy.value, *groups);
  }
  return nullptr;
}

Value Raiser::buildMask() {
  Value mask;
  auto side = [&](std::optional<int64_t> n) {
    return n ? b.getIntegerAttr(b.getIntegerType(64, true), *n) : nullptr;
  };
  if (match.band.left || match.band.right)
    mask = BandMaskOp::create(b, side(match.band.left), side(match.band.right));
  for (const auto &[array, shows] : match.masks) {
    Value own = ArrayMaskOp::create(b, asBroadcast(array, /*dry=*/false));
    own = shows ? own : NotMaskOp::create(b, own);
    mask = mask ? AndMaskOp::create(b, mask, own) : own;
  }
  return mask;
}

Value Raiser::asResult(Value out) {
  using Groups = SmallVector<ReassociationIndices>;
  int64_t outer = type.getRank() - 2;
  if (outer != 2 || type.getDimSize(1) != queryHeads) {
    out = tensor::CollapseShapeOp::create(
        b, out, outer == 0 ? Groups{{0, 1, 2}, {3}} : Groups{{0, 1}, {2}, {3}});
    if (outer > 1) {
      out = b.createOrFold<tensor::CastOp>(
          typeOf(out).clone({flatHeads, type.getDimSize(outer), type.getShape().back()}), out);
      out = tensor::ExpandShapeOp::create(
          b, typeOf(out).clone(type.getShape()), out,
          Groups{llvm::to_vector<2>(llvm::seq(outer)), {outer}, {outer + 1}});
    }
  }
  out = b.createOrFold<tensor::CastOp>(typeOf(out).clone(type.getShape()), out);
  return out.getType() == type ? out : arith::ExtFOp::create(b, type, out);
}

void Raiser::raise() {
  std::optional<Heads> q = findHeads(match.q, kQuery, kDepth), k = findHeads(match.k, kKey, kDepth),
                       v = findHeads(match.v, kKey, kWidth);
  if (!q || !k || !v || k->sharing != v->sharing)
    return;
  Type element = getElementTypeOrSelf(q->tensor), real = sumTypeOf(element);
  if (!isReal(element) || getElementTypeOrSelf(k->tensor) != element ||
      getElementTypeOrSelf(v->tensor) != element ||
      !llvm::is_contained({element, real}, type.getElementType()))
    return;
  // Any count that divides the flat heads will do, and one that an array has needs no reshape.
  queryHeads = k->sharing;
  for (const Heads &array : {*v, *k, *q})
    if (SmallVector<int64_t> shape = array.shape(); shape.size() > 3)
      if (int64_t count = productOf(ArrayRef(shape).drop_front().drop_back(2)) * array.sharing;
          count % k->sharing == 0)
        queryHeads = count;
  for (const Heads &array : {*q, *k, *v})
    if (int64_t all = productOf(ArrayRef<int64_t>(array.shape()).drop_back(2));
        ShapedType::isStatic(all) &&
        (all * array.sharing != flatHeads || flatHeads % queryHeads != 0))
      return;
  auto lacksForm = [&](const Element &array) { return !asBroadcast(array, /*dry=*/true); };
  if ((match.bias && (lacksForm(*match.bias) ||
                      !isReal(getElementTypeOrSelf(asBroadcast(*match.bias, /*dry=*/true))))) ||
      llvm::any_of(llvm::make_first_range(match.masks), lacksForm))
    return;

  SmallVector<Value> arrays = {asFourAxes(*q, queryHeads), asFourAxes(*k, queryHeads / k->sharing),
                               asFourAxes(*v, queryHeads / k->sharing)};
  SmallVector<int64_t> shape(typeOf(arrays[0]).getShape());
  shape.back() = v->shape().back();
  Value scale = arith::ConstantOp::create(b, b.getFloatAttr(real, match.scale));
  if (match.factor)
    scale = b.createOrFold<arith::MulFOp>(
        convertScalarToDtype(b, b.getLoc(), match.factor, real, false), scale);
  Value mask = buildMask(), bias = match.bias ? asBroadcast(*match.bias, /*dry=*/false) : nullptr;
  Value origin = mask ? arith::ConstantIntOp::create(b, 0, 64) : Value();
  auto op = AttentionOp::create(b, RankedTensorType::get(shape, element), nullptr, arrays[0],
                                arrays[1], arrays[2], mask, scale, origin, nullptr, nullptr,
                                nullptr, nullptr, nullptr, nullptr, nullptr, bias, nullptr,
                                ValueRange(), false, nullptr, nullptr, nullptr, nullptr, nullptr);
  root->getResult(0).replaceAllUsesWith(asResult(op.getOut()));
}

struct RaiseAttention final : impl::RaiseAttentionBase<RaiseAttention> {
  void runOnOperation() override {
    for (auto graph : getOperation().getOps<func::FuncOp>())
      for (linalg::LinalgOp op : llvm::to_vector(graph.getOps<linalg::LinalgOp>()))
        if (std::optional<AttentionMatch> match = matchAttention(op))
          Raiser(op, *match).raise();
    eraseDeadTensors(getOperation());
  }
};

} // namespace
} // namespace raddle
