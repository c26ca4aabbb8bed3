// The `raddle` dialect: the graph that users write.
#pragma once

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "raddle/Dialect/Raddle/IR/Layout.h"

#include "raddle/Dialect/Raddle/IR/Dialect.h.inc"
#include "raddle/Dialect/Raddle/IR/Enums.h.inc"

#define GET_TYPEDEF_CLASSES
#include "raddle/Dialect/Raddle/IR/Types.h.inc"
#define GET_ATTRDEF_CLASSES
#include "raddle/Dialect/Raddle/IR/Attrs.h.inc"
#define GET_OP_CLASSES
#include "raddle/Dialect/Raddle/IR/Ops.h.inc"

namespace raddle {

/// Whether `op` makes a mask, a score function or an activation, which only other ops compute with.
inline bool makesFunction(mlir::Operation *op) {
  return llvm::any_of(op->getResultTypes(), llvm::IsaPred<MaskType, ScoreType, ActivationType>);
}

/// The attribute of an argument or a result whose last axis may have any stride.
inline constexpr llvm::StringLiteral kStridedAttr = "raddle.strided",
                                     kMisalignedAttr = "raddle.misaligned";

/// Whether `array` is such an argument, or a cache whose layout spaces its channels.
bool isStrided(mlir::Value array);

} // namespace raddle
