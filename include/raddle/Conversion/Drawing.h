#pragma once

#include "raddle/Dialect/Raddle/IR/Ops.h"
#include "raddle/Routing/Router.h"

namespace raddle {

/// The blocks that an op's mask skips, fills or cuts, as lines of text. It is for the first head of
/// the first sequence, and for any contents of the mask's tables.
std::string drawBlocks(AttentionOp op, const AttentionPlan &plan);

} // namespace raddle
