// The gradients of the operands that broadcast: the bias and the sinks.
#pragma once

#include "Conversion/RaddleToTile/Gradient/Call.h"

namespace raddle::gradient {

void sumBias(Call &call);
/// `shares` is what `launchTerms` gave.
void sumSinks(Call &call, mlir::Value shares);

} // namespace raddle::gradient
