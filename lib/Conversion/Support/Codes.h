// Codes and their numbers, in arithmetic that every target has. Codes may be in vectors.
#pragma once

#include "Conversion/Support/Emitter.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle {

double largestCode(tile::CodeFormat format);

/// The f32 that the low bits of an i32 stand for.
mlir::Value decode(Emitter &b, tile::CodeFormat format, mlir::Value code);
/// The nearest code of 8 bits to an f32, as the low byte of an i32; see `rtile.pack`.
mlir::Value encode(Emitter &b, tile::CodeFormat format, mlir::Value number);

/// The f32 of an E8M0 byte, and the byte of a normal power of two.
mlir::Value decodeExponent(Emitter &b, mlir::Value byte);
mlir::Value encodeExponent(Emitter &b, mlir::Value power);

/// The least power of two that is no smaller than a positive, normal f32 or f64.
mlir::Value roundUpToPowerOfTwo(Emitter &b, mlir::Value number);

} // namespace raddle
