#include "Dialect/Raddle/Transforms/Raising/Elements.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_RAISEMATMULS
#include "raddle/Dialect/Raddle/Transforms/Passes.h.inc"

/// Whether `op` only truncates each float of its one input.
static bool truncates(Operation *op) {
  auto generic = dyn_cast<linalg::LinalgOp>(op);
  if (generic && generic.getNumDpsInputs() == 1 && generic.getNumDpsInits() == 1 &&
      generic.getBlock()->getOperations().size() == 2 &&
      llvm::all_of(generic.getIndexingMapsArray(), std::mem_fn(&AffineMap::isIdentity))) {
    op = generic.getBlock()->getTerminator()->getOperand(0).getDefiningOp();
    if (!op || op->getOperands() != generic.getRegionInputArgs())
      return false;
  }
  return isa<arith::TruncFOp>(op) && !op->hasAttr("roundingmode");
}

static void raise(linalg::MatmulOp op) {
  if (!op.hasPureTensorSemantics())
    return;
  Value x = op.getInputs()[0], w = op.getInputs()[1], init = op.getOutputs()[0];
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  auto loops = [&](unsigned a, unsigned b) {
    return AffineMap::getMultiDimMapWithTargets(3, {a, b}, op.getContext());
  };
  bool transposed = maps[1] == loops(1, 2);
  if (maps[0] != loops(0, 2) || (!transposed && maps[1] != loops(2, 1)) || maps[2] != loops(0, 1))
    return;
  if (auto turn = w.getDefiningOp<linalg::TransposeOp>(); turn && turn.getPermutation()[0] == 1) {
    w = turn.getInput();
    transposed = !transposed;
  }
  auto xType = cast<RankedTensorType>(x.getType()), wType = cast<RankedTensorType>(w.getType()),
       type = cast<RankedTensorType>(init.getType());
  Type element = xType.getElementType();
  if (!isReal(element) || wType.getElementType() != element || !wType.hasStaticShape() ||
      xType.isDynamicDim(1) ||
      !llvm::is_contained({element, sumTypeOf(element)}, type.getElementType()))
    return;

  Operation *last = op;
  bool fromZero = constantOf(elementOf(init)) == 0.0;
  if (Operation *user = op->hasOneUse() ? *op->user_begin() : nullptr;
      user && fromZero && truncates(user) && user->getOperand(0) == op.getResult(0) &&
      user->getResult(0).getType() == type.clone(element))
    last = user;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  auto wanted = cast<RankedTensorType>(last->getResult(0).getType());
  Value group =
      tensor::ExpandShapeOp::create(b, wType.clone({1, wType.getDimSize(0), wType.getDimSize(1)}),
                                    w, ArrayRef<ReassociationIndices>{{0, 1}, {2}});
  Value product = GroupedMatmulOp::create(
      b, wanted.clone({xType.getDimSize(0), wType.getDimSize(transposed ? 0 : 1)}), x, group,
      nullptr, nullptr, nullptr, ValueRange(), nullptr, nullptr, transposed, nullptr, nullptr);
  product = b.createOrFold<tensor::CastOp>(wanted, product);
  last->getResult(0).replaceAllUsesWith(fromZero ? product
                                                 : arith::AddFOp::create(b, init, product));
}

/// The first operand has its terms along its last axis, and a batch is the first axis.
static bool suitsDots(AffineMap map, unsigned operand) {
  unsigned loops = map.getNumDims();
  auto is = [&](ArrayRef<unsigned> matrix) {
    SmallVector<unsigned> batched = {0, matrix[0], matrix[1]};
    return map == AffineMap::getMultiDimMapWithTargets(loops, matrix, map.getContext()) ||
           (loops == 4 &&
            map == AffineMap::getMultiDimMapWithTargets(4, batched, map.getContext()));
  };
  unsigned rows = loops - 3, columns = loops - 2, terms = loops - 1;
  return operand == 0   ? is({rows, terms})
         : operand == 1 ? is({terms, columns}) || is({columns, terms})
                        : is({rows, columns}) && map.getNumResults() == loops - 1;
}

bool isProduct(Operation *op) {
  if (!isa<linalg::MatmulOp, linalg::BatchMatmulOp>(op) || op->getNumResults() != 1)
    return false;
  auto product = cast<linalg::LinalgOp>(op);
  Type element = getElementTypeOrSelf(op->getOperand(0));
  return product.hasPureTensorSemantics() && isReal(element) &&
         getElementTypeOrSelf(op->getOperand(1)) == element &&
         llvm::is_contained({element, sumTypeOf(element)},
                            getElementTypeOrSelf(op->getResult(0))) &&
         llvm::all_of(llvm::seq(3U), [&](unsigned operand) {
           return suitsDots(product.getIndexingMapsArray()[operand], operand);
         });
}

static void readInPlace(linalg::LinalgOp op) {
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  for (unsigned operand : {0, 1}) {
    for (const Element &copy :
         arraysOf({op->getOperand(operand), llvm::to_vector(maps[operand].getResults())})) {
      auto map = AffineMap::get(op.getNumLoops(), 0, copy.at, op.getContext());
      // The op's verifier wants the batch in one of its inputs, and no transposed broadcast.
      if (!suitsDots(map, operand) ||
          (map.getNumResults() < maps[2].getNumResults() &&
           (operand == 0 || map.getDimPosition(0) < map.getDimPosition(1))))
        continue;
      op->setOperand(operand, copy.value);
      maps[operand] = map;
      break;
    }
  }
  op->setAttr("indexing_maps", Builder(op).getAffineMapArrayAttr(maps));
  op->removeAttr(linalg::LinalgDialect::kMemoizedIndexingMapsAttrName);
}

namespace {
struct RaiseMatmuls final : impl::RaiseMatmulsBase<RaiseMatmuls> {
  void runOnOperation() override {
    getOperation().walk(raise);
    getOperation().walk([](linalg::LinalgOp op) {
      if (isProduct(op))
        readInPlace(op);
    });
    eraseDeadTensors(getOperation());
  }
};
} // namespace
} // namespace raddle
