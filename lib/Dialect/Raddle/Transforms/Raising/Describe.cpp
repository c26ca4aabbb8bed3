#include "raddle/Dialect/Raddle/Transforms/Describe.h"

#include "Dialect/Raddle/Transforms/Raising/Finding.h"
#include "Dialect/Raddle/Transforms/Raising/Regions.h"

using namespace mlir;
namespace json = llvm::json;

namespace raddle {

using namespace raising;

/// Its location's name, or else the location.
static std::string nameAt(Location loc) {
  std::string text;
  if (auto name = dyn_cast<NameLoc>(loc))
    text = name.getName().str();
  else if (auto place = loc->findInstanceOf<FileLineColLoc>())
    text = "line " + std::to_string(place.getLine());
  return json::isUTF8(text) ? text : json::fixUTF8(text);
}

static std::string nameOf(Value value) { return nameAt(value.getLoc()); }

static std::string textOf(Type type) {
  std::string text;
  llvm::raw_string_ostream(text) << type;
  return text;
}

/// What a lookup's table was before `buildScore` or `buildPredicate` gave it an axis.
static Value originOf(Value table, Operation *lastBefore) {
  for (Operation *op = table.getDefiningOp(); op && lastBefore->isBeforeInBlock(op);
       op = table.getDefiningOp())
    table = op->getOperand(0);
  return table;
}

static json::Array describeRegion(Operation *owner, Operation *lastBefore) {
  Block &body = owner->getRegion(0).front();
  DenseMap<Value, int64_t> numbers;
  for (Value argument : body.getArguments())
    numbers.try_emplace(argument, numbers.size());
  json::Array steps;
  for (Operation &op : body) {
    json::Object step{{"op", op.getName().getStringRef()}};
    json::Array operands;
    for (Value operand : op.getOperands())
      if (numbers.contains(operand))
        operands.push_back(numbers[operand]);
      else
        step["table"] = nameOf(originOf(operand, lastBefore));
    step["operands"] = std::move(operands);
    for (Value result : op.getResults()) {
      step["type"] = textOf(result.getType());
      numbers.try_emplace(result, numbers.size());
    }
    // JSON has no infinity, so a float is its bits as an f64.
    if (auto number = op.getAttrOfType<FloatAttr>("value"))
      step["value"] = llvm::bit_cast<int64_t>(number.getValueAsDouble());
    else if (auto whole = op.getAttrOfType<IntegerAttr>("value"))
      step["value"] = whole.getValue().getSExtValue();
    else if (auto compare = dyn_cast<arith::CmpIOp>(op))
      step["test"] = stringifyEnum(compare.getPredicate());
    else if (auto floats = dyn_cast<arith::CmpFOp>(op))
      step["test"] = stringifyEnum(floats.getPredicate());
    steps.push_back(std::move(step));
  }
  return steps;
}

static json::Object describe(const HeadArray &array, const Heads &heads) {
  return json::Object{{"name", nameOf(array.tensor)},
                      {"order", json::Array(array.order)},
                      {"heads", heads.queryHeads / array.sharing}};
}

static json::Object describe(const Broadcast &array) {
  return json::Object{
      {"name", nameOf(array.tensor)},
      {"axes", json::Array(llvm::map_range(
                   array.groups, [](const ReassociationIndices &group) { return group.back(); }))}};
}

static json::Object describe(const Attention &found) {
  const auto &[match, heads, recipe] = found;
  constexpr std::array kHiddenRows = {"zero", "nan", "mean"};
  json::Object all{{"softmax", nameAt(match.softmax->getLoc())},
                   {"result", nameAt(match.root->getLoc())},
                   {"order", json::Array(match.order)},
                   {"between", json::Array(llvm::map_range(match.between, nameOf))},
                   {"q", describe(heads.q, heads)},
                   {"k", describe(heads.k, heads)},
                   {"v", describe(heads.v, heads)},
                   {"type", textOf(heads.element)},
                   {"scale", recipe.scale},
                   {"factor", recipe.factor ? json::Value(nameOf(recipe.factor)) : nullptr},
                   {"softcap", recipe.softcap},
                   {"left", recipe.band.left},
                   {"right", recipe.band.right},
                   {"bias", recipe.bias ? json::Value(describe(*recipe.bias)) : nullptr},
                   {"bias_factor", recipe.biasFactor},
                   {"hidden_rows", kHiddenRows[static_cast<size_t>(recipe.hiddenRows)]}};
  json::Array arrays;
  for (const auto &[array, shows] : recipe.arrays) {
    json::Object own = describe(array);
    own["shows"] = shows;
    arrays.push_back(std::move(own));
  }
  all["arrays"] = std::move(arrays);
  ImplicitLocOpBuilder b(match.root->getLoc(), match.root);
  Operation *lastBefore = match.root->getPrevNode();
  all["predicate"] = recipe.predicate ? describeRegion(buildPredicate(b, recipe, heads), lastBefore)
                                      : json::Array();
  all["score"] =
      recipe.score ? describeRegion(buildScore(b, recipe, heads), lastBefore) : json::Array();
  return all;
}

json::Array describeAttention(ModuleOp module) {
  json::Array all;
  eraseDeadTensors(module);
  for (auto graph : module.getOps<func::FuncOp>())
    findAttention(
        graph, [&](const Attention &found) { all.push_back(describe(found)); },
        [&](Operation *softmax, StringRef reason) {
          all.push_back(
              json::Object{{"softmax", nameAt(softmax->getLoc())}, {"reason", reason.str()}});
        });
  return all;
}

} // namespace raddle
