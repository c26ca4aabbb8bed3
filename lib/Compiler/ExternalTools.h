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

/// RADDLE_PTXAS if set, where empty means none; else the preferred one; else the first on PATH, in
/// CUDA_HOME or in /usr/local/cuda.
std::optional<Ptxas> findPtxas();
void preferPtxas(llvm::StringRef path);

struct Assembled {
  /// Empty if a ptxas that the user did not choose fails, as one from before CUDA 12 does: the
  /// driver can assemble the PTX instead.
  std::string cubin;
  /// Whether ptxas made each wgmma wait for the one before.
  bool serialized = false;
};
llvm::Expected<Assembled> assemble(const Ptxas &ptxas, llvm::StringRef ptx, llvm::StringRef chip);

} // namespace raddle
