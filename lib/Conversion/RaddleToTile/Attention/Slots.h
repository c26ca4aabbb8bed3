// One head of a cache, as a kernel reads it: in place, behind a page table, or through a list.
#pragma once

#include "Conversion/RaddleToTile/Quantized/Stored.h"

namespace raddle {

/// The slots that may be read. The others may hold anything, and read as 0.
struct Slots {
  /// `sequence` is an index of the cache, or of `pageTable` if there is one.
  mlir::Value sequence, head;
  mlir::Value pageTable;
  int64_t pageSize = 0;
  /// Both are null if all slots may be read.
  mlir::Value begin = nullptr, end = nullptr;
  /// If given, key `n` is the one that `lists[list, n]` names, as in `rtile.rows` with `slots`.
  /// `begin` and `end` then count in that list.
  mlir::Value lists = nullptr, list = nullptr;
};

class SlotReader {
public:
  using Value = mlir::Value;

  /// `name` is that of its views in printed IR.
  SlotReader(TileBuilder &b, const Stored &stored, const Slots &slots, llvm::StringRef name);

  /// A tile of one part as it is stored, which may be codes.
  Value loadPart(size_t part, Value key, Value channel, int64_t rows, int64_t columns) const;
  /// A tile of the values, each worked out alone.
  Value loadElements(mlir::Type real, Value key, Value channel, int64_t rows,
                     int64_t columns) const;
  /// The first part's scale and factor for a key's channel.
  Value scaleAt(mlir::Type real, Value key, Value channel) const;
  /// The same, but anything for a key that may not be read. Nothing need then wait for the read,
  /// which suits one that is made a step ahead.
  Value anyScaleAt(mlir::Type real, Value key, Value channel) const;
  /// `value` if the key may be read, else 0.
  Value ifLive(Value key, Value value) const;

  const Stored &stored;

private:
  /// The indices of a key's channel in the cache itself, and in a view of `live`.
  Values placeOf(Value key, Value channel) const;
  Values placeInLive(Value key, Value channel) const;

  TileBuilder &b;
  Slots slots;
  /// For each part, a view of what may be read.
  Values live;
};

} // namespace raddle
