// Gives the arrays of a match the shapes that `raddle.attention` takes, and puts that in its place.
#include "Dialect/Raddle/Transforms/Raising/Finding.h"
#include "Dialect/Raddle/Transforms/Raising/Regions.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_RAISEATTENTION
#include "raddle/Dialect/Raddle/Transforms/Passes.h.inc"

namespace {

using namespace raising;
using Groups = SmallVector<ReassociationIndices>;

RankedTensorType typeOf(Value tensor) { return cast<RankedTensorType>(tensor.getType()); }

class Raiser {
public:
  explicit Raiser(const Attention &found)
      : b(found.match.root->getLoc(), found.match.root), match(found.match), heads(found.heads),
        recipe(found.recipe), real(sumTypeOf(heads.element)) {}

  void raise();

private:
  Value number(double x) { return arith::ConstantOp::create(b, b.getFloatAttr(real, x)); }
  Value emptyOf(ArrayRef<OpFoldResult> sizes, Type element) {
    return tensor::EmptyOp::create(b, sizes, element);
  }
  SmallVector<OpFoldResult> sizesOf(Value tensor) {
    return tensor::getMixedSizes(b, b.getLoc(), tensor);
  }
  Value transposed(Value tensor, ArrayRef<int64_t> order);
  Value converted(Value tensor, Type element);
  Value asFourAxes(const HeadArray &array);
  Value asFourAxes(Broadcast array);
  Value buildBias();
  Value buildMask();
  /// A lookup would clamp an index that its table lacks.
  void requireCover(Term *root, Value q, Value k);
  /// For each query head, the sum of its values.
  Value sumOfValues(Value v);
  Value fillHiddenRows(AttentionOp op);
  Value asResult(Value out);

  ImplicitLocOpBuilder b;
  const AttentionMatch &match;
  const Heads &heads;
  const Recipe &recipe;
  Type real;
};

Value Raiser::transposed(Value tensor, ArrayRef<int64_t> order) {
  if (isIdentityPermutation(order))
    return tensor;
  Value room = emptyOf(applyPermutation(sizesOf(tensor), order), getElementTypeOrSelf(tensor));
  return linalg::TransposeOp::create(b, tensor, room, order)->getResult(0);
}

Value Raiser::converted(Value tensor, Type element) {
  Type own = getElementTypeOrSelf(tensor);
  if (own == element)
    return tensor;
  if (own.getIntOrFloatBitWidth() == element.getIntOrFloatBitWidth())
    return converted(converted(tensor, b.getF32Type()), element);
  Type type = typeOf(tensor).clone(element);
  return own.getIntOrFloatBitWidth() < element.getIntOrFloatBitWidth()
             ? Value(arith::ExtFOp::create(b, type, tensor))
             : arith::TruncFOp::create(b, type, tensor);
}

Value Raiser::asFourAxes(const HeadArray &array) {
  int64_t count = heads.queryHeads / array.sharing;
  Value tensor = transposed(converted(array.tensor, heads.element), array.order);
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
  return tensor::ExpandShapeOp::create(
      b, wanted, tensor, outer == 0 ? Groups{{0, 1, 2}, {3}} : Groups{{0, 1}, {2}, {3}});
}

Value Raiser::asFourAxes(Broadcast array) {
  if (array.groups.size() == 4)
    return array.tensor;
  SmallVector<int64_t> shape(4, 1);
  for (auto [group, size] : llvm::zip(array.groups, typeOf(array.tensor).getShape())) {
    shape[group.back()] = size;
    if (group.back() == kHead && size != 1 && size != heads.queryHeads) {
      shape[kBatch] = ShapedType::isDynamic(size) ? size : size / heads.queryHeads;
      shape[kHead] = heads.queryHeads;
    }
  }
  llvm::append_range(array.groups.back(), llvm::seq<int64_t>(array.groups.back().back() + 1, 4));
  return tensor::ExpandShapeOp::create(b, typeOf(array.tensor).clone(shape), array.tensor,
                                       array.groups);
}

Value Raiser::buildBias() {
  Value bias = recipe.bias ? asFourAxes(*recipe.bias) : nullptr;
  if (recipe.biasFactor == 1)
    return bias;
  Value factors = linalg::FillOp::create(b, number(recipe.biasFactor), emptyOf(sizesOf(bias), real))
                      .getResult(0);
  return arith::MulFOp::create(b, converted(bias, real), factors);
}

Value Raiser::buildMask() {
  Value mask;
  auto add = [&](Value own) { mask = mask ? AndMaskOp::create(b, mask, own) : own; };
  auto side = [&](std::optional<int64_t> n) {
    return n ? b.getIntegerAttr(b.getIntegerType(64, true), *n) : nullptr;
  };
  if (recipe.band.left || recipe.band.right)
    add(BandMaskOp::create(b, side(recipe.band.left), side(recipe.band.right)));
  for (const auto &[array, shows] : recipe.arrays) {
    Value own = ArrayMaskOp::create(b, asFourAxes(array));
    add(shows ? own : NotMaskOp::create(b, own));
  }
  if (recipe.predicate)
    add(buildPredicate(b, recipe, heads));
  return mask;
}

void Raiser::requireCover(Term *root, Value q, Value k) {
  for (Term *x : inOrder(root)) {
    if (!x->array || !x->isRead() || x->isPart)
      continue;
    Element table = arraysOf(*x->array).front();
    for (auto [axis, index] : llvm::enumerate(table.at)) {
      auto place = dyn_cast<AffineDimExpr>(heads.split(index));
      if (!place || !typeOf(table.value).isDynamicDim(axis))
        continue;
      unsigned along = place.getPosition();
      Value size = tensor::DimOp::create(b, along == kKey ? k : q,
                                         along == kFlatHead ? kBatch
                                         : along == kDepth  ? kHead
                                                            : kRow);
      cf::AssertOp::create(b,
                           arith::CmpIOp::create(b, arith::CmpIPredicate::eq, size,
                                                 tensor::DimOp::create(b, table.value, axis)),
                           "an array that is combined with the scores has another size than they");
    }
  }
}

Value Raiser::sumOfValues(Value v) {
  SmallVector<OpFoldResult> sizes = sizesOf(v);
  sizes.erase(sizes.begin() + kRow);
  Value zeros = linalg::FillOp::create(b, number(0), emptyOf(sizes, real)).getResult(0);
  auto add = [&](OpBuilder &in, Location loc, ValueRange x) {
    Value term = convertScalarToDtype(in, loc, x[0], real, /*isUnsignedCast=*/false);
    linalg::YieldOp::create(in, loc, arith::AddFOp::create(in, loc, term, x[1]).getResult());
  };
  Value sums = linalg::ReduceOp::create(b, v, zeros, int64_t{kRow}, add).getResult(0);
  if (heads.v.sharing == 1)
    return sums;
  sizes.insert(sizes.end() - 1, b.getIndexAttr(heads.v.sharing));
  sums = linalg::BroadcastOp::create(b, sums, emptyOf(sizes, real), int64_t{2})->getResult(0);
  return tensor::CollapseShapeOp::create(b, sums, Groups{{0}, {1, 2}, {3}});
}

Value Raiser::fillHiddenRows(AttentionOp op) {
  Value out = op.getOut();
  Value keys = b.createOrFold<arith::IndexCastOp>(b.getI64Type(),
                                                  b.createOrFold<tensor::DimOp>(op.getV(), kRow));
  keys = b.createOrFold<arith::SIToFPOp>(real, keys);
  // Without any keys, the product with the values is 0.
  Value hasKeys = b.createOrFold<arith::CmpFOp>(arith::CmpFPredicate::OGT, keys, number(0));
  bool takesMean = recipe.hiddenRows == HiddenRows::Mean;
  Value fill = takesMean ? b.createOrFold<arith::DivFOp>(number(1), keys) : number(NAN);
  fill = b.createOrFold<arith::SelectOp>(hasKeys, fill, number(0));

  auto along = [&](ArrayRef<unsigned> axes) {
    return AffineMap::getMultiDimMapWithTargets(4, axes, b.getContext());
  };
  SmallVector<Value> inputs = {out, op.getLse()};
  SmallVector<AffineMap> maps = {b.getMultiDimIdentityMap(4), along({kBatch, kHead, kRow})};
  if (takesMean) {
    inputs.push_back(sumOfValues(op.getV()));
    maps.push_back(along({kBatch, kHead, kChannel}));
  }
  maps.push_back(b.getMultiDimIdentityMap(4));
  Value hidden = number(-std::numeric_limits<double>::infinity());
  auto choose = [&](OpBuilder &in, Location loc, ValueRange x) {
    Value own = takesMean ? arith::MulFOp::create(in, loc, x[2], fill) : fill;
    own = convertScalarToDtype(in, loc, own, heads.element, /*isUnsignedCast=*/false);
    Value isHidden = arith::CmpFOp::create(in, loc, arith::CmpFPredicate::OEQ, x[1], hidden);
    linalg::YieldOp::create(in, loc,
                            arith::SelectOp::create(in, loc, isHidden, own, x[0]).getResult());
  };
  return linalg::GenericOp::create(b, out.getType(), inputs, emptyOf(sizesOf(out), heads.element),
                                   maps, SmallVector(4, utils::IteratorType::parallel), choose)
      .getResult(0);
}

Value Raiser::asResult(Value out) {
  RankedTensorType type = typeOf(match.root->getResult(0));
  SmallVector<int64_t> shape = applyPermutation(type.getShape(), match.order);
  int64_t outer = type.getRank() - 2;
  if (outer != 2 || shape[1] != heads.queryHeads) {
    out = tensor::CollapseShapeOp::create(
        b, out, outer == 0 ? Groups{{0, 1, 2}, {3}} : Groups{{0, 1}, {2}, {3}});
    if (outer > 1) {
      out = b.createOrFold<tensor::CastOp>(
          typeOf(out).clone({heads.flatHeads, shape[outer], shape.back()}), out);
      out = tensor::ExpandShapeOp::create(
          b, typeOf(out).clone(shape), out,
          Groups{llvm::to_vector<2>(llvm::seq(outer)), {outer}, {outer + 1}});
    }
  }
  out = b.createOrFold<tensor::CastOp>(typeOf(out).clone(shape), out);
  return converted(transposed(out, invertPermutationVector(match.order)), type.getElementType());
}

void Raiser::raise() {
  Value q = asFourAxes(heads.q), k = asFourAxes(heads.k), v = asFourAxes(heads.v);
  SmallVector<int64_t> shape(typeOf(q).getShape());
  shape.back() = heads.v.shape().back();
  for (Term *root : {recipe.predicate, recipe.score})
    if (root)
      requireCover(root, q, k);
  Value scale = number(recipe.scale);
  if (recipe.factor)
    scale = b.createOrFold<arith::MulFOp>(
        convertScalarToDtype(b, b.getLoc(), recipe.factor, real, false), scale);
  Value mask = buildMask(), bias = buildBias(),
        softcap = recipe.softcap ? number(*recipe.softcap) : nullptr,
        score = recipe.score ? buildScore(b, recipe, heads) : Value();
  Value origin = mask || score ? arith::ConstantIntOp::create(b, 0, 64) : Value();
  Type lse = recipe.hiddenRows == HiddenRows::Zero
                 ? nullptr
                 : RankedTensorType::get(ArrayRef(shape).drop_back(), real);
  auto op = AttentionOp::create(b, RankedTensorType::get(shape, heads.element), lse, q, k, v, mask,
                                scale, origin, nullptr, nullptr, nullptr, nullptr, nullptr, softcap,
                                score, bias, nullptr, ValueRange(), false, nullptr, nullptr,
                                nullptr, nullptr, nullptr);
  match.root->getResult(0).replaceAllUsesWith(asResult(lse ? fillHiddenRows(op) : op.getOut()));
}

struct RaiseAttention final : impl::RaiseAttentionBase<RaiseAttention> {
  void runOnOperation() override {
    eraseDeadTensors(getOperation());
    for (auto graph : getOperation().getOps<func::FuncOp>())
      findAttention(
          graph, [](const Attention &found) { Raiser(found).raise(); },
          [](Operation *softmax, StringRef reason) {
            emitRemark(softmax->getLoc(),
                       "this softmax is not raised to attention, since " + reason);
          });
    eraseDeadTensors(getOperation());
  }
};

} // namespace
} // namespace raddle
