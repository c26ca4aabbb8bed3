#include "Compiler/Screening.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "raddle/Compiler/Program.h"
#include "llvm/ADT/StringExtras.h"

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

static bool isInName(char c) { return llvm::isAlnum(c) || StringRef("_$.%@#!^").contains(c); }

llvm::Error screenText(StringRef text, StringRef name) {
  auto refuse = [&](StringRef rest, const Twine &why) {
    size_t line = text.drop_back(rest.size()).count('\n') + 1;
    return llvm::createStringError(name + ":" + Twine(line) + ": error: " + why);
  };
  int depth = 0;
  for (StringRef rest = skipBlanks(text); !rest.empty(); rest = skipBlanks(rest)) {
    if (StringRef word = rest.take_while(isInName); !word.empty()) {
      rest = rest.drop_front(word.size());

      // The parser makes room for as many results as a use counts.
      if (word.split('#').second.take_while(llvm::isDigit).size() > 5)
        return refuse(rest, "no op has as many results as " + word + " needs");
    } else if (rest.consume_front("\"")) {
      while (!rest.empty() && !rest.consume_front("\""))
        rest = rest.substr(rest.front() == '\\' ? 2 : 1);
    } else if (!rest.consume_front("->") && !rest.consume_front(">=")) {
      // The parser recurses on brackets.
      depth += StringRef("([{<").contains(rest.front()) ? 1 : 0;
      depth -= StringRef(")]}>").contains(rest.front()) && depth > 0 ? 1 : 0;
      if (depth > Program::kMaxNesting)
        return llvm::createStringError(name + " nests brackets over " +
                                       Twine(Program::kMaxNesting) + " deep");
      bool closes = rest.front() == ')';
      rest = skipBlanks(rest.drop_front());
      StringRef key = rest.take_while(isInName), list = rest;
      if (closes && (key == "dimensions" || key == "permutation") && take(list, key) &&
          !(take(list, "=") && isListOfAxes(list)))
        return refuse(rest, "expected `" + key + " = [...]`, with numbers of axes");
    }
  }
  return llvm::Error::success();
}

LogicalResult screenOps(ModuleOp module) {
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
