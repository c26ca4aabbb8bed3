// The kernel that turns each list of a `raddle.mask.select` into the ascending set of its keys.
#pragma once

#include "Conversion/RaddleToTile/Attention/Sequence.h"
#include "raddle/Routing/Listed.h"

namespace raddle {

/// Each has a row for each list. Those that the Listing does not keep are null.
struct SortedLists {
  /// By ListField.
  mlir::Value headers;
  /// Slots, or if a step takes adjacent keys, the numbers of such runs within their sequence.
  mlir::Value numbers;
  /// Each key's page times the page size, plus its row there. It is -1 for a page that is missing.
  mlir::Value places;
};

struct SortingArguments : SequenceArguments {
  ArgumentList list();

  /// `indices` has four axes, and `pages` counts those of the pool.
  mlir::Value indices, qOffsets, pageTable, pages;
  SortedLists lists;
  /// If the items from `count` on are those of Warming.h, the arrays of k and v. Otherwise none.
  Values warmed;
  mlir::Value count;
};

/// A work item is one list. It leaves out the keys that the mask's band hides.
void buildSorting(TileBuilder &b, AttentionOp op, const Listing &listing,
                  const SortingArguments &arguments);

} // namespace raddle
