// NumPy's .npy format. It has no name for bf16, which NumPy saves as two opaque bytes.
#pragma once

#include "HostArray.h"

namespace raddle {

/// Reads any version, either byte order, and C or Fortran order.
llvm::Expected<HostArray> parseNpy(llvm::StringRef file);
std::string formatNpy(const HostArray &array);

} // namespace raddle
