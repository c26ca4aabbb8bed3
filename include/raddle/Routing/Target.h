#pragma once

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <cstdint>

namespace raddle {

enum class Target : uint8_t { Cpu, Sm90a };

/// The shared memory that one block may have on sm_90a.
inline constexpr int64_t kSm90SharedBytes = int64_t{227} * 1024;

llvm::StringRef nameOf(Target target);
llvm::Expected<Target> parseTarget(llvm::StringRef name);

} // namespace raddle
