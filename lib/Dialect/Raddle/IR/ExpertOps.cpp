// The verifiers of ExpertOps.td, whose numbers these are.
#include "Dialect/Raddle/IR/Constraints.h"
#include "raddle/Dialect/Raddle/IR/Parts.h"

using namespace mlir;
using namespace raddle;

constexpr int64_t kMostExperts = 65536, kMostChoices = 256, kMostGroups = 64;

using ErrorSource = function_ref<InFlightDiagnostic(int constraint)>;

static auto errorsOf(Operation *op) {
  return [op](int n) { return op->emitOpError("(C" + Twine(n) + ") "); };
}

static RankedTensorType typeOf(Value array) { return cast<RankedTensorType>(array.getType()); }

static bool holdsFloats(Value array, ArrayRef<int64_t> shape) {
  Type element = typeOf(array).getElementType();
  return isReal(element) && llvm::equal(typeOf(array).getShape(), shape, std::not_fn(differ));
}

static bool holdsWords(Value array, ArrayRef<int64_t> shape) {
  return holdsIndices(array, shape) && typeOf(array).getElementType().isInteger(32);
}

static LogicalResult verifyMatrix(StringRef name, Value x, ErrorSource error) {
  if (!holdsFloats(x, {kAnySize, kAnySize}) || typeOf(x).isDynamicDim(1))
    return error(1) << name << " must have two axes of f16, bf16, f32 or f64, the last static, got "
                    << x.getType();
  return success();
}

static LogicalResult verifyResult(Value result, ArrayRef<int64_t> shape, Type element,
                                  int constraint, ErrorSource error) {
  if (auto wanted = RankedTensorType::get(shape, element); result.getType() != wanted)
    return error(constraint) << "result " << cast<OpResult>(result).getResultNumber() << " must be "
                             << wanted << ", got " << result.getType();
  return success();
}

static LogicalResult verifyGroups(MoeRouteOp op, int64_t experts, int64_t top) {
  if (!op.getGroups() && !op.getKeep())
    return success();
  int64_t groups = op.getGroups().value_or(0), keep = op.getKeep().value_or(0);
  if (groups < 1 || groups > kMostGroups || experts % groups != 0)
    return op.emitOpError("(C4) the number of groups must be from 1 to 64 and divide the ")
           << experts << " experts, got " << groups;
  if (keep < 1 || keep > groups || keep * (experts / groups) < top)
    return op.emitOpError("(C4) cannot choose ") << top << " experts from " << keep << " of "
                                                 << groups << " groups of " << experts / groups;
  return success();
}

LogicalResult MoeRouteOp::verify() {
  auto error = errorsOf(*this);
  if (failed(verifyMatrix("logits", getLogits(), error)))
    return failure();
  int64_t tokens = typeOf(getLogits()).getDimSize(0), experts = typeOf(getLogits()).getDimSize(1);
  if (experts > kMostExperts)
    return error(1) << "logits has " << experts << " experts, but the limit is " << kMostExperts;
  int64_t top = typeOf(getIds()).getRank() == 2 ? typeOf(getIds()).getDimSize(1) : kAnySize;
  if (top < 0 || top > std::min(experts, kMostChoices))
    return error(2) << "top_k must be static, and at most " << kMostChoices << " and the "
                    << experts << " experts, got ids of " << getIds().getType();
  Builder types(getContext());
  if (failed(verifyResult(getWeights(), {tokens, top}, types.getF32Type(), 2, error)) ||
      failed(verifyResult(getIds(), {tokens, top}, types.getI32Type(), 2, error)))
    return failure();
  if (getBias() && (!holdsFloats(getBias(), experts) || !getBias().getType().hasStaticShape()))
    return error(3) << "choice_bias must hold a float for each of the " << experts
                    << " experts, got " << getBias().getType();
  if (getByBest() && !getGroups())
    return error(4) << "ranking groups by their best expert needs groups";
  return verifyGroups(*this, experts, top);
}

LogicalResult MoeSortOp::verify() {
  auto error = errorsOf(*this);
  RankedTensorType ids = getIds().getType(), offsets = getOffsets().getType();
  if (!holdsIndices(getIds(), {kAnySize, kAnySize}) || ids.isDynamicDim(1) ||
      ids.getDimSize(1) > kMostChoices)
    return error(1) << "ids must have two axes of i32 or i64, the last static and at most "
                    << kMostChoices << ", got " << ids;
  if (!holdsWords(getOffsets(), kAnySize) || offsets.getDimSize(0) < 1 ||
      offsets.getDimSize(0) > kMostExperts + 1)
    return error(2) << "offsets must hold an i32 for each of at most " << kMostExperts
                    << " experts and one more, got " << offsets;
  int64_t tokens = ids.getDimSize(0), top = ids.getDimSize(1);
  int64_t rows = tokens == kAnySize ? kAnySize : std::min(tokens, INT64_MAX / kMostChoices) * top;
  Type word = offsets.getElementType();
  return success(succeeded(verifyResult(getTokens(), rows, word, 2, error)) &&
                 succeeded(verifyResult(getChoices(), rows, word, 2, error)) &&
                 succeeded(verifyResult(getPlaces(), {top, tokens}, word, 2, error)));
}

static LogicalResult verifyGather(Value x, Value tokens, ValueRange weigh, ErrorSource error) {
  if (!tokens || !holdsWords(tokens, kAnySize))
    return error(2) << "the rows need their tokens, as one axis of i32";
  if (!weigh.empty() &&
      (weigh.size() != 2 || !holdsFloats(weigh[0], {typeOf(x).getDimSize(0), kAnySize}) ||
       weigh[1].getType() != tokens.getType()))
    return error(3) << "weigh must be a row of floats for each of " << x.getType()
                    << ", and choices like " << tokens.getType() << ", got " << weigh.getTypes();
  return success();
}

LogicalResult MoeDispatchOp::verify() {
  auto error = errorsOf(*this);
  if (failed(verifyMatrix("x", getX(), error)) ||
      failed(verifyGather(getX(), getTokens(), getWeigh(), error)))
    return failure();
  return verifyResult(getRows(), {typeOf(getTokens()).getDimSize(0), typeOf(getX()).getDimSize(1)},
                      getElementTypeOrSelf(getX()), 4, error);
}

static LogicalResult verifyActivation(Value activation, bool gated, int64_t columns, Type element,
                                      ErrorSource error) {
  auto op = activation ? activation.getDefiningOp<ActivationOp>() : nullptr;
  Block *body = op && !op.getRegion().empty() ? op.getBody() : nullptr;
  if (!body || body->getNumArguments() != (gated ? 2U : 1U) ||
      body->getArgument(0).getType().isF64() != element.isF64())
    return error(2) << "needs a raddle.activation of " << (gated ? "two " : "one ")
                    << (element.isF64() ? "f64" : "f32");
  if (gated && columns % 2 != 0)
    return error(3) << "a gate needs an even number of columns, got " << columns;
  return success();
}

LogicalResult MoeActivateOp::verify() {
  auto error = errorsOf(*this);
  RankedTensorType x = getX().getType();
  if (failed(verifyMatrix("x", getX(), error)) ||
      failed(verifyActivation(getActivation(), getGate().has_value(), x.getDimSize(1),
                              x.getElementType(), error)))
    return failure();
  return verifyResult(getOut(), {x.getDimSize(0), x.getDimSize(1) / (getGate() ? 2 : 1)},
                      x.getElementType(), 3, error);
}

static LogicalResult verifyFactors(GroupedMatmulOp op, ErrorSource error) {
  if (failed(verifyMatrix("x", op.getX(), error)))
    return failure();
  RankedTensorType x = op.getX().getType(), w = op.getW().getType();
  if (w.getRank() != 3 || !w.hasStaticShape() || op.getDepth() != x.getDimSize(1) ||
      w.getElementType() != x.getElementType())
    return error(2) << "w must be a static " << (op.getTransposed() ? "[E,N,K]" : "[E,K,N]")
                    << " with the K and the type of x, " << x << ", got " << w;
  if (op.getExperts() > kMostExperts)
    return error(2) << "w has " << op.getExperts() << " experts, but the limit is " << kMostExperts;
  if (!op.getOffsets() && op.getExperts() != 1)
    return error(3) << "w has " << op.getExperts() << " experts, so it needs offsets";
  if (op.getOffsets() && !holdsIndices(op.getOffsets(), op.getExperts() + 1))
    return error(3) << "offsets must hold an i32 or i64 for each expert of " << w
                    << " and one more, got " << op.getOffsets().getType();
  if (auto bias = op.getBias();
      bias &&
      (bias.getType().getShape() != ArrayRef{op.getExperts(), op.getColumns()} ||
       !(getElementTypeOrSelf(bias).isF32() || getElementTypeOrSelf(bias) == x.getElementType())))
    return error(4) << "bias must be [E,N] for " << w << ", of f32 or that type, got "
                    << bias.getType();
  return success();
}

SmallVector<BlocksAttr> GroupedMatmulOp::getPlans() {
  SmallVector<BlocksAttr> plans;
  if (getFew())
    llvm::append_range(plans, getFew()->getAsRange<BlocksAttr>());
  if (getPlan())
    plans.push_back(getPlanAttr());
  return plans;
}

LogicalResult GroupedMatmulOp::verify() {
  auto error = errorsOf(*this);
  Type element = getElementTypeOrSelf(getX());
  if (failed(verifyFactors(*this, error)) ||
      ((getGather() || !getWeigh().empty()) &&
       failed(verifyGather(getX(), getGather(), getWeigh(), [&](int) { return error(5); }))) ||
      ((getActivation() || getGate()) &&
       failed(verifyActivation(getActivation(), getGate().has_value(), getColumns(), element,
                               [&](int) { return error(6); }))))
    return failure();
  int64_t rows = typeOf(getGather() ? getGather() : getX()).getDimSize(0);
  if (getType().getElementType() == sumTypeOf(element))
    element = sumTypeOf(element);
  if (failed(verifyResult(getOut(), {rows, getColumns() / (getGate() ? 2 : 1)}, element, 7, error)))
    return failure();
  if (getFew() && (!getPlan() || getFew()->size() > 32))
    return error(8) << "few needs a plan, and has at most 32 of its own";
  for (BlocksAttr plan : getPlans())
    if (plan.getSlice() != 0 && (plan.getFp8() || codeBitsOfWeights(*this) == 0))
      return error(8)
             << "a slice excludes fp8, and needs quantised weights whose scales follow the tiles";
  for (BlocksAttr plan : getPlans())
    if (plan.getFp8() && (plan.getDepth() != kFp8Depth || !suitsFp8(*this)))
      return error(8) << "fp8 needs a depth of 128, and x and w of E4M3 whose scales change along "
                         "K only every 128";
  if (llvm::any_of(getPlans(), std::mem_fn(&BlocksAttr::getDealt)) && !suitsDealing(*this))
    return error(8) << "dealt needs weights of four bits whose scales change along K only every 32";
  return success();
}

LogicalResult BlocksAttr::verify(function_ref<InFlightDiagnostic()> error, int64_t rows,
                                 int64_t columns, int64_t depth, int64_t stages, bool, bool,
                                 int64_t, bool, int64_t slice, int64_t resident, bool dealt, bool,
                                 bool) {
  for (auto [size, unit] : {std::pair(rows, 8), std::pair(columns, 16), std::pair(depth, 8)})
    if (size < unit || size > 1024 || size % unit != 0)
      return error() << "blocks need rows and a depth that are multiples of 8, and columns of 16, "
                        "each up to 1024";
  if (slice != 0 && (slice < 0 || slice % 32 != 0 || depth % slice != 0))
    return error() << "blocks need a slice that is a multiple of 32 and divides their depth, got "
                   << slice;
  if (dealt && (slice != 0 ? slice : depth) % 64 != 0)
    return error() << "dealt blocks need a slice, or else a depth, that is a multiple of 64";
  if (stages < 1 || stages > 8)
    return error() << "blocks need 1 to 8 stages, got " << stages;
  if (resident < 1 || resident > 4)
    return error() << "a multiprocessor takes 1 to 4 resident blocks, got " << resident;
  return success();
}

LogicalResult MoeCombineOp::verify() {
  auto error = errorsOf(*this);
  if (failed(verifyMatrix("rows", getRows(), error)))
    return failure();
  RankedTensorType places = getPlaces().getType();
  if (!holdsWords(getPlaces(), {kAnySize, kAnySize}) || places.isDynamicDim(0))
    return error(2) << "places must have two axes of i32, the first static, got " << places;
  if (getWeights() && !holdsFloats(getWeights(), {places.getDimSize(1), places.getDimSize(0)}))
    return error(3) << "weights must hold a float for each of " << places << ", transposed, got "
                    << getWeights().getType();
  return verifyResult(getOut(), {places.getDimSize(1), typeOf(getRows()).getDimSize(1)},
                      getElementTypeOrSelf(getRows()), 4, error);
}
