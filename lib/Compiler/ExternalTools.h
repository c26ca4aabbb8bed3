// The two programs that the compiler may run: ptxas, and a linker.
#pragma once

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <optional>

namespace raddle {

/// RADDLE_PTXAS if set, where empty means none; else the first on PATH, in CUDA_HOME or in
/// /usr/local/cuda.
std::optional<std::string> findPtxas();

/// Returns the cubin.
llvm::Expected<std::string> assemble(llvm::StringRef ptxas, llvm::StringRef ptx,
                                     llvm::StringRef chip);

} // namespace raddle
