// Dropout: which softmax weights are kept. `raddle.attention` defines the hash.
#pragma once

#include "Conversion/RaddleToTile/Host.h"
#include "Conversion/RaddleToTile/Masks/FormulaEmitter.h"

namespace raddle {

/// All members are null in an op without dropout.
struct Dropout {
  Dropout() = default;
  /// From an op's operands. A call with a bad probability is refused.
  Dropout(Host &host, mlir::ValueRange originals);

  ArgumentList list() { return {{"seed", &seed}, {"threshold", &threshold}, {"boost", &boost}}; }
  mlir::Value readSeed(TileBuilder &b) const;
  mlir::Value keeps(TileBuilder &b, mlir::Value readSeed, const Variables &pair) const;

  mlir::Value seed;
  /// A pair is dropped if its hash is below this, both taken as unsigned.
  mlir::Value threshold;
  /// What the other weights are multiplied by.
  mlir::Value boost;
};

} // namespace raddle
