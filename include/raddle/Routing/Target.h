#pragma once

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <cstdint>

namespace raddle {

enum class Target : uint8_t { Cpu, Sm90a, Sm80 };

/// The shared memory that one block may have. Code for sm_80 must fit every later card.
constexpr int64_t sharedBytesOf(Target target) {
  switch (target) {
  case Target::Cpu:
    return 0;
  case Target::Sm90a:
    return 227 << 10;
  case Target::Sm80:
    return 99 << 10;
  }
}

/// Those of an H100, for which the tables were measured.
inline constexpr int64_t kMultiprocessors = 132;

/// Whether TMA can copy from pages of this many slots. Each copy must fill whole periods of the
/// swizzle in shared memory, which is 8 rows.
constexpr bool tmaTakesPages(int64_t slots) { return slots % 8 == 0; }

llvm::StringRef nameOf(Target target);
llvm::Expected<Target> parseTarget(llvm::StringRef name);

} // namespace raddle
