// The targets, and what the compiler knows of each.
#pragma once

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <cstdint>
#include <optional>

namespace raddle {

enum class Target : uint8_t { Cpu, Sm90a, Sm80 };

/// The default count: that of an H100, for which the tables were measured.
inline constexpr int64_t kMultiprocessors = 132;
/// Far more than any GPU has. The router's search for a matmul's plans grows with the count.
inline constexpr int64_t kMostMultiprocessors = 1024;

/// Code asks this record, so that a new target is a new row. The CPU has none of the features.
struct TargetInfo {
  /// The shared memory of each of `blocks` on one multiprocessor. The system keeps 1 KiB a block.
  constexpr int64_t sharedBytesEach(int64_t blocks) const {
    return (sharedBytes + 1024) / blocks - 1024;
  }

  Target target = Target::Cpu;
  llvm::StringRef name;
  bool isGpu = false;
  /// The shared memory, and the 32-bit registers, that one block may have.
  int64_t sharedBytes = 0, registers = 0;
  /// Those that plans should fill. A launch asks the driver, so any count gives right results.
  int64_t multiprocessors = 0;
  bool hasTma = false, hasWgmma = false;
  /// Whether it converts to and from FP8, and multiplies it.
  bool hasFp8 = false;
};

/// In the order of `Target`.
inline constexpr TargetInfo kTargets[] = {
    {.target = Target::Cpu, .name = "cpu"},
    {.target = Target::Sm90a,
     .name = "sm_90a",
     .isGpu = true,
     .sharedBytes = 227 << 10,
     .registers = 64 << 10,
     .multiprocessors = kMultiprocessors,
     .hasTma = true,
     .hasWgmma = true,
     .hasFp8 = true},
    // Its code must fit every later card, and some have less shared memory than an A100.
    {.target = Target::Sm80,
     .name = "sm_80",
     .isGpu = true,
     .sharedBytes = 99 << 10,
     .registers = 64 << 10,
     .multiprocessors = kMultiprocessors},
};

constexpr const TargetInfo &infoOf(Target target) { return kTargets[static_cast<size_t>(target)]; }

/// The target's record with this count of multiprocessors, if one is given, or why it is wrong.
llvm::Expected<TargetInfo> infoOf(Target target, std::optional<int64_t> multiprocessors);

constexpr int64_t sharedBytesOf(Target target) { return infoOf(target).sharedBytes; }

/// Whether TMA can copy from pages of this many slots. Each copy must fill whole periods of the
/// swizzle in shared memory, which is 8 rows.
constexpr bool tmaTakesPages(int64_t slots) { return slots % 8 == 0; }

llvm::StringRef nameOf(Target target);
llvm::Expected<Target> parseTarget(llvm::StringRef name);

} // namespace raddle
