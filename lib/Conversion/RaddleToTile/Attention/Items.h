// Items: which queries a work item has.
#pragma once

#include "Conversion/RaddleToTile/Attention/Arguments.h"

namespace raddle {

/// A view, and the indices in it of a tile's first row.
struct Place {
  /// Those indices, and then `column`.
  Values at(mlir::Value column) const;

  mlir::Value view;
  Values row;
};

/// An item's share of its sequence's keys, on the split route.
struct Partition {
  /// It is number `index` of `count`.
  mlir::Value index, count;
  /// See SplitEntry. On the listed route, `cuts` is null.
  Cuts cuts;
  mlir::Value firstPartial;
};

/// An item's query and its sorted list, on the listed route.
struct ListedQuery {
  Token token;
  mlir::Value list, length;
};

struct Item {
  /// The query and the head of a row of the item's tiles, which is counted from the sequence's
  /// first.
  mlir::Value queryOf(TileBuilder &b, mlir::Value tileRow) const { return b.div(tileRow, fold); }
  /// The same, counted within the whole sequence even on the listed route.
  mlir::Value queryForMask(TileBuilder &b, mlir::Value tileRow) const {
    return listed ? listed->token.query : queryOf(b, tileRow);
  }
  mlir::Value headOf(TileBuilder &b, mlir::Value tileRow) const {
    return b.add(head, b.rem(tileRow, fold));
  }
  /// Where the item's rows lie in `view`, which is shaped like q. Unless `bounded`, a tile there
  /// may reach into another sequence's rows.
  Place placeIn(const Kernel &kernel, mlir::Value view, bool bounded) const;

  /// On the listed route, this has only the item's one query.
  Rows sequence;
  /// Its first query head, and how many heads take turns in its rows.
  mlir::Value head;
  int64_t fold = 1;
  mlir::Value kvHead;
  /// Its first row within its sequence, which may be negative.
  mlir::Value row;
  /// Its first channel of the values.
  mlir::Value channel;
  std::optional<Partition> partition;
  std::optional<ListedQuery> listed;
};

/// The item that has block number `block` of the launch, and the values from `channel` on.
Item locate(const Kernel &kernel, mlir::Value block, mlir::Value channel);

} // namespace raddle
