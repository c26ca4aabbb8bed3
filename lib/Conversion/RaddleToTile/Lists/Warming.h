// Work items that bring listed keys and values to the L2, beside those that sort the lists.
//
// With few lists, most of a GPU idles while they are sorted, and so does its memory. The entries
// already say what will be read, in whatever order they come.
#pragma once

#include "Conversion/RaddleToTile/Lists/Sorting.h"

namespace raddle {

/// The arrays of k and v, and their page table or null.
struct Warmed {
  /// Starts to bring one head's key and value in a sequence's slot to the L2, if there is such a
  /// slot.
  void fetch(TileBuilder &b, const AttentionProblem &problem, mlir::Value batch, mlir::Value head,
             mlir::Value slot) const;

  Values arrays;
  mlir::Value pageTable;
};

/// Whether the op's plan asks for such items, and its entries alone say where their keys lie.
bool warmsKeys(AttentionOp op, const AttentionProblem &problem, const Listing &listing);

/// How many a call has: at most one for each multiprocessor that has no list.
mlir::Value countWarming(Host &host, const AttentionProblem &problem, mlir::Value lists,
                         mlir::Value entries);

/// The work of one, counted from the first of them.
void buildWarming(TileBuilder &b, const AttentionProblem &problem, const Listing &listing,
                  const SortingArguments &in, mlir::Value item);

} // namespace raddle
