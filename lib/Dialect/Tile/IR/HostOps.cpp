// The verifiers of a host function's ops.
#include "Dialect/Tile/IR/Constraints.h"
#include "mlir/Interfaces/FunctionInterfaces.h"

using namespace mlir;
using namespace raddle::tile;

LogicalResult StrideOp::verify() { return verifyAxis(*this, getView().getType(), getAxis()); }

LogicalResult PermuteOp::verify() {
  ViewType view = getView().getType();
  SmallVector<int64_t> named =
      llvm::filter_to_vector(getAxes(), [](int64_t axis) { return axis != -1; });
  llvm::sort(named);
  if (!llvm::equal(named, llvm::seq(view.getRank())))
    return emitOpError("(C1) must name each axis once");
  if (std::ssize(getAxes()) != getType().getRank() || getType() != view.permuted(getAxes()))
    return emitOpError("(C2) cannot turn ") << view << " into " << getType();
  return success();
}

LogicalResult ReshapeOp::verify() {
  ViewType from = getView().getType(), to = getType();
  auto [taken, made] = getCounts();
  uint64_t axis = getAxis();
  if (axis > static_cast<uint64_t>(from.getRank() - taken) ||
      from.getElementType() != to.getElementType() ||
      from.getShape().take_front(axis) != to.getShape().take_front(axis) ||
      from.getShape().drop_front(axis + taken) != to.getShape().drop_front(axis + made))
    return emitOpError("(C1) cannot turn ") << from << " into " << to;
  if (llvm::count_if(to.getShape().slice(axis, made), ShapedType::isDynamic) !=
      std::ssize(getSizes()))
    return emitOpError("(C2) needs a size for each dynamic axis that it makes");
  if (std::ssize(to.getStrides()) != (from.isStrided() ? to.getRank() : 0) ||
      !llvm::all_of(to.getStrides(), ShapedType::isDynamic))
    return emitOpError("(C3) cannot give the strides of ") << to;
  return success();
}

LogicalResult FreeOp::verify() {
  Block *block = (*this)->getBlock();
  if (!getView().getDefiningOp<ScratchOp>() || getView().getParentBlock() != block)
    return emitOpError("(C1) needs a scratch array of its own block");
  SmallVector<Operation *> users = viewUsers(getView());
  while (!users.empty()) {
    Operation *user = users.pop_back_val();
    if (isa<ChooseOp>(user))
      users.append(viewUsers(user->getResult(0)));
    else if (!isa<DimOp>(user) && (*this)->isBeforeInBlock(block->findAncestorOpInBlock(*user)))
      return emitOpError("(C2) frees an array that is used later");
  }
  return success();
}

LogicalResult RequireOp::verify() {
  size_t holes = getMessage().count("{}");
  if (holes != getValues().size())
    return emitOpError("(C1) message has ")
           << holes << " holes for " << getValues().size() << " values";
  return success();
}

LogicalResult DataOp::verify() {
  auto bytes = static_cast<uint64_t>(getType().getElementBytes());
  for (int64_t size : getType().getShape())
    bytes = llvm::SaturatingMultiply(bytes, static_cast<uint64_t>(size));
  if (!ShapedType::isStaticShape(getType().getShape()) || !getType().getStrides().empty() ||
      std::cmp_not_equal(getBytes().size(), bytes))
    return emitOpError("(C1) needs a static type without strides, and all of its bytes");
  return success();
}

LogicalResult ScratchOp::verify() {
  size_t dynamic = llvm::count_if(getType().getShape(), ShapedType::isDynamic);
  if (getSizes().size() != dynamic)
    return emitOpError("(C1) needs ") << dynamic << " sizes, got " << getSizes().size();
  if (!getType().getStrides().empty())
    return emitOpError("(C2) chooses its own strides, but its type has some");
  return success();
}

static bool comesFromSlice(Value view) {
  auto reshape = view.getDefiningOp<ReshapeOp>();
  return isSliced(reshape ? reshape.getView() : view);
}

static bool holdsSums(OpOperand &use) {
  auto sum = dyn_cast<AccumulateOp>(use.getOwner());
  return isa<CollectOp>(use.getOwner()) || (sum && sum.getSums() == use.get());
}

LogicalResult LaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto kernel = symbols.lookupNearestSymbolFrom<KernelOp>(*this, getKernelAttr());
  if (!kernel)
    return emitOpError("(C1) ") << getKernelAttr() << " is not an rtile.kernel";
  if (!llvm::equal(getArguments().getTypes(), kernel.getBody()->getArgumentTypes()))
    return emitOpError("(C2) arguments must have the types of ") << getKernelAttr();
  auto host =
      dyn_cast<FunctionOpInterface>((*this)->getParentWithTrait<OpTrait::IsIsolatedFromAbove>());
  for (auto [given, inside] : llvm::zip(getArguments(), kernel.getBody()->getArguments())) {
    if (llvm::any_of(inside.getUses(), holdsSums) && !given.getDefiningOp<ScratchOp>())
      return emitOpError("(C2) the kernel keeps sums in its argument ")
             << inside.getArgNumber() << ", which must be an rtile.scratch";
    if (!isa<ViewType>(inside.getType()) || !isWritten(inside))
      continue;
    auto argument = dyn_cast<BlockArgument>(rootView(given));
    bool input = rootView(given).getDefiningOp<ChooseOp>() ||
                 (argument && host && argument.getOwner()->getParentOp() == host &&
                  !host.getArgAttr(argument.getArgNumber(), kOutputAttr) &&
                  !host.getArgAttr(argument.getArgNumber(), kWrittenAttr));
    auto uses = llvm::filter_to_vector(
        getArguments(), [&](Value other) { return rootView(other) == rootView(given); });
    if (input || (uses.size() != 1 && !llvm::all_of(uses, comesFromSlice)))
      return emitOpError("(C3) the kernel stores to its argument ")
             << inside.getArgNumber() << ", which "
             << (input ? "is an input here" : "is passed twice");
  }
  return success();
}
