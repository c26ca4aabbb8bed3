// Lists of blocks, as a table of booleans.
#pragma once

#include "Conversion/RaddleToTile/Host.h"

namespace raddle {

/// Fills `table` as `raddle.block_table` does. A null count takes its whole list.
void launchBlockTable(Host &host, mlir::Value table, Values counts, Values indices);

} // namespace raddle
