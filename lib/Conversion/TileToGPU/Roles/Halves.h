// Two consumers as the halves of one item.
#pragma once

#include "Conversion/Support/Emitter.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::nvidia {

/// The results of a lead that the second half needs: those that do more than reach other leads.
Values handedOver(tile::LeadOp lead);

} // namespace raddle::nvidia
