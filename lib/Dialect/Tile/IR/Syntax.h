// The custom directives of the dialect's assembly formats.
#pragma once

#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::tile {

mlir::ParseResult parseShape(mlir::AsmParser &parser, llvm::SmallVector<int64_t> &shape,
                             mlir::Type &element);
void printShape(mlir::AsmPrinter &printer, llvm::ArrayRef<int64_t> shape, mlir::Type element);

mlir::ParseResult parseStrides(mlir::AsmParser &parser, llvm::SmallVector<int64_t> &strides);
void printStrides(mlir::AsmPrinter &printer, llvm::ArrayRef<int64_t> strides);

mlir::ParseResult parseKernelBody(mlir::OpAsmParser &parser, ScheduleAttr &schedule,
                                  mlir::Region &body);
void printKernelBody(mlir::OpAsmPrinter &printer, mlir::Operation *, ScheduleAttr schedule,
                     mlir::Region &body);

mlir::ParseResult parseWorkBody(mlir::OpAsmParser &parser,
                                std::optional<mlir::OpAsmParser::UnresolvedOperand> &queue,
                                mlir::Type &queueType, mlir::Region &body);
void printWorkBody(mlir::OpAsmPrinter &printer, mlir::Operation *, mlir::Value queue,
                   mlir::Type queueType, mlir::Region &body);

/// A result type, which also gives the type of the optional `init`.
mlir::ParseResult parseAccumulator(mlir::OpAsmParser &parser,
                                   const std::optional<mlir::OpAsmParser::UnresolvedOperand> &init,
                                   mlir::Type &initType, mlir::Type &result);
void printAccumulator(mlir::OpAsmPrinter &printer, mlir::Operation *, mlir::Value, mlir::Type,
                      mlir::Type result);

} // namespace raddle::tile
