#include "Dialect/Tile/IR/Syntax.h"

#include "mlir/IR/Builders.h"

using namespace mlir;

namespace raddle::tile {

using Argument = OpAsmParser::Argument;
using Operand = OpAsmParser::UnresolvedOperand;

ParseResult parseShape(AsmParser &parser, SmallVector<int64_t> &shape, Type &element) {
  return failure(parser.parseDimensionList(shape) || parser.parseType(element));
}

void printShape(AsmPrinter &printer, ArrayRef<int64_t> shape, Type element) {
  printer.printDimensionList(shape);
  printer << 'x' << element;
}

ParseResult parseStrides(AsmParser &parser, SmallVector<int64_t> &strides) {
  if (failed(parser.parseOptionalComma()))
    return success();
  auto parseStride = [&] {
    int64_t &stride = strides.emplace_back(ShapedType::kDynamic);
    return succeeded(parser.parseOptionalQuestion()) ? ParseResult(success())
                                                     : parser.parseInteger(stride);
  };
  return failure(parser.parseKeyword("strides") || parser.parseEqual() ||
                 parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseStride));
}

void printStrides(AsmPrinter &printer, ArrayRef<int64_t> strides) {
  if (strides.empty())
    return;
  printer << ", strides = [";
  llvm::interleaveComma(strides, printer, [&](int64_t stride) {
    printer << (ShapedType::isDynamic(stride) ? "?" : std::to_string(stride));
  });
  printer << ']';
}

static ParseResult parseBody(OpAsmParser &parser, Region &body, ArrayRef<Argument> arguments) {
  if (parser.parseRegion(body, arguments))
    return failure();
  if (body.empty())
    body.emplaceBlock();
  return success();
}

ParseResult parseKernelBody(OpAsmParser &parser, ScheduleAttr &schedule, Region &body) {
  SmallVector<Argument> arguments;
  if (parser.parseArgumentList(arguments, AsmParser::Delimiter::Paren, /*allowType=*/true))
    return failure();
  if (succeeded(parser.parseOptionalKeyword("schedule")) &&
      parser.parseCustomAttributeWithFallback(schedule))
    return failure();
  return parseBody(parser, body, arguments);
}

void printKernelBody(OpAsmPrinter &printer, Operation *, ScheduleAttr schedule, Region &body) {
  printer << '(';
  llvm::interleaveComma(body.getArguments(), printer,
                        [&](BlockArgument argument) { printer.printRegionArgument(argument); });
  printer << ") ";
  if (schedule) {
    printer << "schedule ";
    printer.printStrippedAttrOrType(schedule);
    printer << ' ';
  }
  printer.printRegion(body, /*printEntryBlockArgs=*/false);
}

ParseResult parseWorkBody(OpAsmParser &parser, std::optional<Operand> &queue, Type &queueType,
                          Region &body) {
  Argument item;
  item.type = parser.getBuilder().getI32Type();
  if (parser.parseArgument(item))
    return failure();
  if (succeeded(parser.parseOptionalKeyword("queue")) &&
      (parser.parseLParen() || parser.parseOperand(queue.emplace()) ||
       parser.parseColonType(queueType) || parser.parseRParen()))
    return failure();
  return parseBody(parser, body, item);
}

void printWorkBody(OpAsmPrinter &printer, Operation *, Value queue, Type queueType, Region &body) {
  printer << body.getArgument(0) << ' ';
  if (queue)
    printer << "queue(" << queue << " : " << queueType << ") ";
  printer.printRegion(body, /*printEntryBlockArgs=*/false);
}

ParseResult parseAccumulator(OpAsmParser &parser, const std::optional<Operand> &init,
                             Type &initType, Type &result) {
  if (parser.parseType(result))
    return failure();
  if (init)
    initType = heldTile(result) ? heldTile(result) : result;
  return success();
}

void printAccumulator(OpAsmPrinter &printer, Operation *, Value, Type, Type result) {
  printer << result;
}

/// Prints `(%argument = %value, ...)`.
static void printBindings(OpAsmPrinter &printer, ValueRange arguments, ValueRange values) {
  printer << '(';
  llvm::interleaveComma(llvm::zip(arguments, values), printer, [&](auto binding) {
    printer << std::get<0>(binding) << " = " << std::get<1>(binding);
  });
  printer << ')';
}

/// Parses `%step to %steps`.
static ParseResult parseSteps(OpAsmParser &parser, Argument &step, OperationState &state) {
  Operand steps;
  step.type = parser.getBuilder().getI32Type();
  return failure(parser.parseArgument(step) || parser.parseKeyword("to") ||
                 parser.parseOperand(steps) ||
                 parser.resolveOperand(steps, step.type, state.operands));
}

ParseResult ScanOp::parse(OpAsmParser &parser, OperationState &state) {
  Argument step;
  Region &body = *state.addRegion();
  if (parseSteps(parser, step, state) || parser.parseOptionalArrowTypeList(state.types) ||
      parser.parseRegion(body, step))
    return failure();
  ensureTerminator(body, parser.getBuilder(), state.location);
  return parser.parseOptionalAttrDict(state.attributes);
}

void ScanOp::print(OpAsmPrinter &printer) {
  printer << ' ' << getBody()->getArgument(0) << " to " << getSteps() << ' ';
  bool yields = getNumResults() != 0;
  if (yields)
    printer << "-> (" << getResultTypes() << ") ";
  printer.printRegion(getRegion(), /*printEntryBlockArgs=*/false, yields);
  printer.printOptionalAttrDict((*this)->getAttrs());
}

ParseResult StreamOp::parse(OpAsmParser &parser, OperationState &state) {
  SmallVector<Argument> arguments(1);
  SmallVector<Operand> inits;
  if (parseSteps(parser, arguments[0], state))
    return failure();
  if (succeeded(parser.parseOptionalKeyword("carry")) &&
      (parser.parseAssignmentList(arguments, inits) || parser.parseArrowTypeList(state.types) ||
       parser.resolveOperands(inits, state.types, parser.getNameLoc(), state.operands)))
    return failure();
  for (auto [argument, type] : llvm::zip(llvm::drop_begin(arguments), state.types))
    argument.type = type;
  Region &body = *state.addRegion();
  if (parser.parseRegion(body, arguments))
    return failure();
  ensureTerminator(body, parser.getBuilder(), state.location);
  return parser.parseOptionalAttrDict(state.attributes);
}

void StreamOp::print(OpAsmPrinter &printer) {
  printer << ' ' << getStep() << " to " << getSteps() << ' ';
  bool carries = !getInits().empty();
  if (carries) {
    printer << "carry ";
    printBindings(printer, getCarried(), getInits());
    printer << " -> (" << getResultTypes() << ") ";
  }
  printer.printRegion(getRegion(), /*printEntryBlockArgs=*/false, carries);
  printer.printOptionalAttrDict((*this)->getAttrs());
}

ParseResult MapOp::parse(OpAsmParser &parser, OperationState &state) {
  SmallVector<Argument> arguments;
  SmallVector<Operand> inputs;
  FunctionType type;
  if (parser.parseAssignmentList(arguments, inputs) || parser.parseColonType(type) ||
      parser.resolveOperands(inputs, type.getInputs(), parser.getNameLoc(), state.operands))
    return failure();
  state.addTypes(type.getResults());
  for (auto [argument, input] : llvm::zip(arguments, type.getInputs())) {
    auto tile = dyn_cast<TileType>(input);
    if (!tile)
      return parser.emitError(parser.getNameLoc(), "expected a tile, got ") << input;
    argument.type = tile.getElementType();
  }
  return failure(parser.parseRegion(*state.addRegion(), arguments) ||
                 parser.parseOptionalAttrDict(state.attributes));
}

void MapOp::print(OpAsmPrinter &printer) {
  printer << ' ';
  printBindings(printer, getBody()->getArguments(), getInputs());
  printer << " : ";
  printer.printFunctionalType(*this);
  printer << ' ';
  printer.printRegion(getRegion(), /*printEntryBlockArgs=*/false);
  printer.printOptionalAttrDict((*this)->getAttrs());
}

} // namespace raddle::tile
