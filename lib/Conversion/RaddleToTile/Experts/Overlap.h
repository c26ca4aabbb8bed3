// A layer whose second matmul starts before its first has ended.
//
// A matmul's last wave of items leaves multiprocessors idle. So the first matmul counts the items
// that it has stored for each expert, and an item of the second waits only for its own expert's
// count. Both claim their items, so that the experts are finished in order. The sort clears the
// counts and the queues.
#pragma once

#include "Conversion/RaddleToTile/Host.h"

namespace raddle {

/// The first matmul of such a layer that has `sort`, or null. Each of these takes null.
GroupedMatmulOp leaderOf(MoeSortOp sort);
/// The second matmul, if `first` is such a one, or null.
GroupedMatmulOp followerOf(GroupedMatmulOp first);
/// Whether the two overlap in their plans of number `plan`.
bool overlapsIn(GroupedMatmulOp first, size_t plan);

/// Makes room for the layer's `host.progress`, and returns those arrays.
Values placeProgress(Host &host, GroupedMatmulOp first);
Host::Progress progressOf(Host &host, GroupedMatmulOp matmul);

} // namespace raddle
