// The two programs that the compiler may run: ptxas, and a linker.
#pragma once

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <optional>

namespace raddle {

struct Ptxas {
  std::string path;
  /// Whether the user named it.
  bool chosen = false;
};

/// RADDLE_PTXAS if set, where empty means none; else the first on PATH, in CUDA_HOME or in
/// /usr/local/cuda.
std::optional<Ptxas> findPtxas();

/// Returns the cubin. It is empty if a ptxas that the user did not choose fails, as one from before
/// CUDA 12 does: the driver can assemble the PTX instead.
llvm::Expected<std::string> assemble(const Ptxas &ptxas, llvm::StringRef ptx, llvm::StringRef chip);

} // namespace raddle
