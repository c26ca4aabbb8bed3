#include "Compiler/Screening.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "raddle/Compiler/Program.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace raddle {

static StringRef skipBlanks(StringRef text) {
  for (text = text.ltrim(); text.starts_with("//"); text = text.ltrim())
    text = text.substr(text.find_first_of("\r\n"));
  return text;
}

/// Skips `token`, and the blanks after it.
static bool take(StringRef &text, StringRef token) {
  bool found = text.consume_front(token);
  text = skipBlanks(text);
  return found;
}

/// Some of linalg's parsers go on after an error in such a list.
static bool isListOfAxes(StringRef text) {
  if (!take(text, "["))
    return false;
  while (!text.starts_with("]")) {
    int32_t axis = 0;
    if (text.consumeInteger(text.starts_with("0x") ? 0 : 10, axis))
      return false;
    text = skipBlanks(text);
    if (take(text, ",") == text.starts_with("]"))
      return false;
  }
  return true;
}

static bool isInName(char c) { return llvm::isAlnum(c) || StringRef("_$.").contains(c); }

/// The first token of `text`, which is not empty. A number and the letters after it are one.
static StringRef firstToken(StringRef text) {
  StringRef rest = text.drop_front();
  if (text.front() == '"') {
    while (!rest.empty() && !rest.consume_front("\""))
      rest = rest.substr(rest.front() == '\\' ? 2 : 1);
  } else if (StringRef("#!%^").contains(text.front())) {
    rest = !rest.empty() && llvm::isDigit(rest.front())
               ? rest.drop_while(llvm::isDigit)
               : rest.drop_while([](char c) { return isInName(c) || c == '-'; });
  } else if (isInName(text.front()) || text.front() == '@') {
    rest = rest.drop_while(isInName);
  } else if (text.starts_with("->")) {
    rest = rest.drop_front();
  }
  return text.drop_back(rest.size());
}

namespace {

/// Follows a text token by token, and measures what MLIR recurses on or takes quadratic time over.
class Screen {
public:
  static constexpr size_t kMaxTerms = 1024, kMaxNumberLength = 1024;

  /// What is wrong with `token`, or nothing. `rest` starts at the token after it.
  std::string problemWith(StringRef token, StringRef rest) {
    followBrackets(token);
    followAliases(token, rest);
    followAffineTerms(token);
    if (hidesText(token, rest))
      return "a comment inside a dialect's attribute or type cannot hold <, > or a quote";
    StringRef before = std::exchange(previous, token);
    if (depth > Program::kMaxNesting)
      return llvm::formatv("the text nests brackets over {0} deep{1}", Program::kMaxNesting,
                           depth > open.size() ? ", counting those in " + token.str() : "");
    if (defined && defined->bytes > Program::kMaxBytes)
      return llvm::formatv(
          "an alias is over the limit of {0} MiB once the aliases in it are written out",
          Program::kMaxBytes >> 20);
    if (terms > kMaxTerms)
      return llvm::formatv("an affine map or expression has over {0} terms and signs", kMaxTerms);
    if ((llvm::isDigit(token.front()) || token.front() == 'x') && token.size() > kMaxNumberLength)
      return llvm::formatv("a number or a shape has over {0} characters", kMaxNumberLength);
    // The parser makes room for as many results as a use counts.
    if (before.starts_with("%") && token.starts_with("#") &&
        token.drop_front().take_while(llvm::isDigit).size() > 5)
      return ("no op has as many results as " + before + token + " needs").str();
    if (before == ")" && (token == "dimensions" || token == "permutation") &&
        !(take(rest, "=") && isListOfAxes(rest)))
      return ("expected `" + token + " = [...]`, with numbers of axes").str();
    return "";
  }

private:
  /// An alias, with the aliases in it written out.
  struct Extent {
    size_t depth = 0, bytes = 0;
  };

  void followBrackets(StringRef token) {
    // In an affine set, `<` and `>` compare, and pair with nothing.
    if (StringRef(")]}").contains(token.front())) {
      open.erase(open.find_last_not_of('<') + 1);
      if (!open.empty())
        open.pop_back();
    } else if (token == ">" && open.ends_with('<')) {
      open.pop_back();
    } else if (StringRef("([{<").contains(token.front())) {
      open += token.front();
    }
    depth = open.size();
  }

  void followAliases(StringRef token, StringRef rest) {
    bool isAlias = token.front() == '#' || token.front() == '!';
    if (open.empty() && isAlias && rest.starts_with("=")) {
      defined = &(aliases[token] = {});
      return;
    }
    // Nothing marks the end of a definition but the start of an op.
    if (open.empty() &&
        (token == "module" || (llvm::isAlpha(token.front()) && token.contains('.')) ||
         (token.front() == '"' && rest.starts_with("("))))
      defined = nullptr;
    Extent used = isAlias ? aliases.lookup(token) : Extent();
    // A function type nests its result without a bracket, and so does an attribute its type.
    depth += used.depth + (isAlias && defined && (previous == "->" || previous == ":") ? 1 : 0);
    if (defined)
      *defined = {std::max(defined->depth, depth),
                  defined->bytes + std::max(used.bytes, token.size())};
  }

  /// Affine ops have expressions outside any map, so operators are counted everywhere, up to a
  /// token that no expression holds. A map's dimensions and results count towards one total.
  void followAffineTerms(StringRef token) {
    if (token == "<" && (previous == "affine_map" || previous == "affine_set"))
      mapDepth = open.size();
    if (open.size() < mapDepth)
      mapDepth = 0;
    if (mapDepth == 0 && StringRef(",:={}").contains(token.front()))
      terms = 0;
    else if (llvm::is_contained({"+", "-", "*", ","}, token) || token.ends_with("mod") ||
             token.ends_with("div"))
      ++terms;
  }

  /// MLIR finds the end of `#name<...>` without skipping comments. It would then parse text that
  /// this class has skipped.
  bool hidesText(StringRef token, StringRef rest) {
    if (open.size() < bodyDepth)
      bodyDepth = 0;
    if (bodyDepth == 0 && token == "<" && (previous.starts_with("#") || previous.starts_with("!")))
      bodyDepth = open.size();
    StringRef gap(token.end(), rest.begin() - token.end());
    return bodyDepth != 0 &&
           (gap.find_first_of("<\"") != gap.npos || gap.count('>') != gap.count("->"));
  }

  StringRef previous;
  /// The brackets that are open, and how deep the last token reaches.
  std::string open;
  size_t depth = 0;
  llvm::StringMap<Extent> aliases;
  /// The alias whose definition this is, if any.
  Extent *defined = nullptr;
  size_t terms = 0;
  /// The depth of the affine map, and of the dialect's attribute or type, that is open; or 0.
  size_t mapDepth = 0, bodyDepth = 0;
};

} // namespace

llvm::Error screenText(StringRef text, StringRef name, size_t firstLine) {
  Screen screen;
  size_t data = 0;
  auto isTooLong = [&](StringRef rest) {
    return text.size() - rest.size() - data > Program::kMaxBytes;
  };
  for (StringRef rest = skipBlanks(text); !rest.empty();) {
    StringRef token = firstToken(rest);
    rest = skipBlanks(rest.drop_front(token.size()));
    data += token.starts_with("\"0x") ? token.size() : 0;
    if (isTooLong(rest))
      break;
    if (std::string problem = screen.problemWith(token, rest); !problem.empty()) {
      size_t line = firstLine + std::count(text.begin(), token.begin(), '\n');
      return llvm::createStringError(name + ":" + Twine(line) + ": error: " + problem);
    }
  }
  if (isTooLong(""))
    return llvm::createStringError(name + " is over the limit of " +
                                   llvm::Twine(Program::kMaxBytes >> 20) +
                                   " MiB, not counting constants in hexadecimal");
  return llvm::Error::success();
}

/// Bytecode has not been through `screenText`, and MLIR's own walks recurse.
static bool nestsTooDeep(Operation *op, int depth) {
  return depth > Program::kMaxNesting || llvm::any_of(op->getRegions(), [&](Region &region) {
           return llvm::any_of(region.getOps(),
                               [&](Operation &nested) { return nestsTooDeep(&nested, depth + 1); });
         });
}

LogicalResult screenOps(ModuleOp module) {
  if (nestsTooDeep(module, 0))
    return emitError(module.getLoc(), "the program nests ops over ")
           << Program::kMaxNesting << " deep";
  WalkResult result = module.walk([](Operation *op) -> WalkResult {
    auto groups = isa<tensor::CollapseShapeOp, tensor::ExpandShapeOp>(op)
                      ? op->getAttrOfType<ArrayAttr>("reassociation")
                      : nullptr;
    if (groups && llvm::is_contained(groups, ArrayAttr::get(op->getContext(), {})))
      return emitError(op->getLoc(), "a reshape has a group without axes");
    return WalkResult::advance();
  });
  return failure(result.wasInterrupted());
}

} // namespace raddle
