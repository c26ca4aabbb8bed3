#include "Roles.h"

#include "Conversion/RaddleToTile/Sizes.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "raddle/Dialect/Raddle/IR/Ops.h"
#include "raddle/Dialect/Raddle/IR/Parts.h"
#include "raddle/Dialect/Raddle/IR/Sequences.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/ADT/StringSwitch.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace raddle {

using enum Count;

/// The role of an array that ops call `name`. Here "q" is any array of tokens, "k" any of keys or
/// values, and "pages" a paged cache.
static Role roleOf(StringRef name, size_t rank) {
  using Axes = std::vector<Count>;
  auto rows = [&](Count count) {
    return rank == 3 ? Axes{count, Other, Other} : Axes{Sequences, Other, count, Other};
  };
  Axes tokens = rank == 1 ? Axes{Queries} : Axes{Sequences, Queries};
  Axes scores = {Sequences, Other, Queries, Keys};
  scores.erase(scores.begin(), scores.end() - std::min<ptrdiff_t>(rank, 4));
  Role role = llvm::StringSwitch<Role>(name)
                  .Case("q", {rows(Queries)})
                  .Case("k", {rows(Keys)})
                  .Case("pages", {{Pages, Other, PageSlots, Other}})
                  .Case("bias", {scores, Contents::Any, true})
                  .Case("kv_lengths", {{Sequences}, Contents::Lengths})
                  .Case("starts", {Axes(rank, Sequences), Contents::Starts})
                  .Case("page_table", {{Sequences, SequencePages}, Contents::Pages})
                  .Case("q_offsets", {{Bounds}, Contents::QueryOffsets})
                  .Case("kv_offsets", {{Bounds}, Contents::KeyOffsets})
                  .Case("offsets", {{Other}, Contents::QueryOffsets})
                  .Case("slots", {tokens, Contents::Slots})
                  .Case("positions", {tokens, Contents::Positions, true})
                  .Cases({"cos", "sin"}, {{Positions, Other}})
                  .Case("lists", {rows(Queries), Contents::Positions})
                  .Case("head_weights",
                        {rank == 2 ? Axes{Queries, Other} : Axes{Sequences, Other, Queries}})
                  .Case("x", {{Queries, Other}})
                  .Case("w", {Axes(rank, Other), Contents::Weights})
                  .Default({});
  return role.axes.size() == rank ? role : Role{Axes(rank, Other)};
}

static void noteFixed(Roles &roles, const Role &role, size_t axis, int64_t size) {
  if (size >= 0 && !role.broadcasts)
    roles.fixed.try_emplace(role.axes[axis], size);
}

static void followNames(const RaddleFunction *function, Roles &roles) {
  size_t count = raddle_function_input_count(function);
  llvm::StringSet<> names;
  for (size_t i = 0; i < count; ++i)
    names.insert(StringRef(raddle_function_parameter(function, i)->name).split("'s ").first);
  for (size_t i = 0; i < count; ++i) {
    const RaddleParameter &parameter = *raddle_function_parameter(function, i);
    // Python calls the arrays of a quantised k "k's codes" and "k's scales".
    auto [name, part] = StringRef(parameter.name).split("'s ");
    bool keys = name == "k" || name == "v";
    if (keys && names.contains("k_cache"))
      name = "q";
    else if (keys || name == "k_cache" || name == "v_cache")
      name = names.contains("page_table") ? "pages" : "k";
    Role &role = roles.inputs.emplace_back(roleOf(name, parameter.rank));
    if (part == "codes")
      role.contents = Contents::Fp8Codes;
    if (part == "scales") {
      role.contents = Contents::Scales;
      role.broadcasts = true;
    }
    for (int64_t axis = 0; axis < parameter.rank; ++axis)
      noteFixed(roles, role, axis, parameter.axes[axis].size);
  }
}

/// Makes the codes and scales of `view` stand for values as large as a plain array's in `role`.
static void followView(QuantizedOp view, const Role &role, Roles &roles) {
  auto roleAt = [&](Value value) {
    auto input = dyn_cast_if_present<BlockArgument>(value);
    return input && isa<ShapedType>(input.getType()) ? &roles.inputs[input.getArgNumber()]
                                                     : nullptr;
  };
  bool fp8 = view.getFormat() == Format::E4M3 || view.getFormat() == Format::E5M2;
  if (Role *codes = roleAt(view.getCodes()))
    codes->contents = fp8 ? Contents::Fp8Codes : Contents::IntegerCodes;
  if (Role *scales = roleAt(view.getScales())) {
    double code = fp8 ? 0.5 : view.getFormat() == Format::Int8 ? 64 : 4;
    scales->contents = Contents::Scales;
    scales->scale = (role.contents == Contents::Weights ? kWeightSize : 1) / code;
  }
  for (Value operand : view->getOperands())
    if (Role *own = roleAt(operand))
      for (auto [axis, count] : llvm::enumerate(role.axes))
        if (view.getExtent(static_cast<int64_t>(axis)) == 1 &&
            cast<ShapedType>(operand.getType()).isDynamicDim(axis))
          own->axes[axis] = count;
}

static void followOps(func::FuncOp graph, Roles &roles) {
  auto label = [&](StringRef name, ArrayRef<Value> values) {
    for (Value value : llvm::make_filter_range(values, std::identity())) {
      auto type = dyn_cast<ShapedType>(value.getType());
      Role role = roleOf(name, type ? type.getRank() : 0);
      if (auto input = dyn_cast<BlockArgument>(value)) {
        roles.inputs[input.getArgNumber()].contents = role.contents;
        roles.inputs[input.getArgNumber()].broadcasts = role.broadcasts;
      }
      for (Value part : partsOf(value))
        if (auto view = part.getDefiningOp<QuantizedOp>())
          followView(view, role, roles);
      for (auto [axis, count] : llvm::enumerate(role.axes)) {
        noteFixed(roles, role, axis, type.getDimSize(axis));
        SizeSource from = sizeSource(value, static_cast<int64_t>(axis));
        auto input = dyn_cast<BlockArgument>(from.source);
        if (input && isa<ShapedType>(input.getType()) && from.factor == from.divisor)
          roles.inputs[input.getArgNumber()].axes[from.axis] = count;
      }
    }
  };
  // An append by slots does not say whether its cache has pages.
  llvm::DenseSet<Value> paged;
  for (AttentionOp op : graph.getOps<AttentionOp>())
    if (op.getPageTable())
      paged.insert_range(ArrayRef<Value>{op.getK(), op.getV()});
  auto labelSequences = [&](const struct Sequences &op) {
    label("q", {op.q});
    label(op.pageTable ? "pages" : "k", {op.k});
    label("bias", {op.bias});
    label("kv_lengths", {op.lengths});
    label("page_table", {op.pageTable});
    label("q_offsets", {op.qOffsets});
    label("kv_offsets", {op.kvOffsets});
  };
  for (Operation &any : graph.getOps())
    llvm::TypeSwitch<Operation *>(&any)
        .Case([&](AttentionOp op) {
          labelSequences(op);
          label(op.getPageTable() ? "pages" : "k", {sourceOf(op.getV())});
        })
        .Case([&](AttentionGradOp op) {
          labelSequences(op);
          label("k", {op.getV()});
          label("q", {op.getOut(), op.getDOut()});
          label("head_weights", {op.getLse(), op.getDLse()});
        })
        .Case([&](TopKeysOp op) {
          labelSequences(op);
          label("head_weights", {op.getWeights()});
        })
        .Case([&](SelectMaskOp op) { label("lists", {op.getIndices()}); })
        .Case([&](AppendOp op) {
          label("q", {op.getK(), op.getV()});
          label(op.getPageTable() || paged.contains(op.getKCache()) ? "pages" : "k",
                {op.getKCache(), op.getVCache()});
          label("starts", {op.getStarts()});
          label("slots", {op.getSlots()});
          label("page_table", {op.getPageTable()});
          label("q_offsets", {op.getQOffsets()});
        })
        .Case([&](RopeOp op) {
          label("q", {op.getX()});
          label("cos", {op.getCos(), op.getSin()});
          label("positions", {op.getPositions()});
        })
        .Case([&](CopyOp op) {
          label("k", {op.getPast(), op.getPresent()});
          label("kv_lengths", {op.getLengths()});
        })
        .Case([&](CopySlotsOp op) { label("pages", {op.getCache()}); })
        .Case([&](ArrayMaskOp op) { label("bias", {op.getData()}); })
        .Case([&](GroupedMatmulOp op) {
          label("w", {op.getW()});
          if (isa_and_present<BlockArgument>(op.getOffsets())) {
            label("x", {op.getX()});
            label("offsets", {op.getOffsets()});
          }
        })
        .Case([&](linalg::MatmulOp op) { label("w", {op.getInputs()[1]}); });
}

Roles findRoles(const RaddleFunction *function, func::FuncOp graph) {
  Roles roles;
  followNames(function, roles);
  // A hand-written host function also lists its outputs as arguments.
  if (graph && graph.getNumArguments() == roles.inputs.size())
    followOps(graph, roles);
  for (auto [index, role] : llvm::enumerate(roles.inputs))
    for (auto [axis, count] : llvm::enumerate(role.axes))
      if (count == Other &&
          raddle_function_parameter(function, index)->axes[axis].size == RADDLE_DYNAMIC)
        count = axis == 0 && role.axes.size() != 2 ? Sequences : Queries;
  return roles;
}

} // namespace raddle
