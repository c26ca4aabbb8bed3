// A plan for attention, in words.
#pragma once

#include "Routing/Table.h"

namespace raddle {

/// Adds to `plan.reasons`. `why` is the reason for the tiled route's tiles.
void explain(const AttentionProblem &problem, const Table &table, bool gpu, const char *why,
             AttentionPlan &plan);

} // namespace raddle
