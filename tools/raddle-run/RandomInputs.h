// Makes up inputs that a function accepts, and that hold no bad data.
#pragma once

#include "HostArray.h"
#include "Roles.h"

namespace raddle {

/// Appends to `inputs` the rest of the function's. The next arrays get `shapes`. An array with an
/// empty one, or none, gets sizes that fit the earlier ones.
llvm::Error addRandomInputs(const RaddleFunction *function, const Roles &roles,
                            llvm::ArrayRef<std::vector<int64_t>> shapes,
                            std::vector<HostArray> &inputs);

} // namespace raddle
