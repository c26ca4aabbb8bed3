// The router's rules for latent attention, whose values are part of its keys.
#pragma once

#include "raddle/Routing/Router.h"

namespace raddle {

/// Sets `shared`, `parts` and `halves` where they serve. With `halves`, the tile sizes change too.
Tiling withSharing(const AttentionProblem &problem, Tiling tiling, const TargetInfo &target);

} // namespace raddle
