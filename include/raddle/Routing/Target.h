#pragma once

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <cstdint>

namespace raddle {

enum class Target : uint8_t { Cpu, Sm90a, Sm80 };

/// The shared memory that one block may have. Code for sm_80 must fit every later card.
constexpr int64_t sharedBytesOf(Target target) {
  return (target == Target::Sm90a ? 227 : 99) * int64_t{1024};
}

/// Those of an H100, for which the tables were measured.
inline constexpr int64_t kMultiprocessors = 132;

llvm::StringRef nameOf(Target target);
llvm::Expected<Target> parseTarget(llvm::StringRef name);

} // namespace raddle
