// The dialects, passes and pipelines of the compiler.
#pragma once

#include "mlir/Pass/PassManager.h"
#include "raddle/Routing/Target.h"

#include <optional>

namespace raddle {

/// The x86-64 level of this processor: 4 with AVX-512, 3 with AVX2, and less without.
unsigned hostCpuLevel();

struct CompileOptions {
  /// Checks and parses the names of a target and, if not empty, of the target to plan for.
  static llvm::Expected<CompileOptions>
  forTarget(llvm::StringRef target, llvm::StringRef planFor,
            std::optional<int64_t> multiprocessors = std::nullopt);

  /// `planFor` with its count of multiprocessors, or why it cannot have that count.
  llvm::Expected<TargetInfo> planned() const { return infoOf(planFor, multiprocessors); }

  Target target = Target::Cpu;
  /// The CPU can run another target's plans.
  Target planFor = Target::Cpu;
  /// 3 or 4.
  unsigned cpuLevel = 3;
  /// Set by RADDLE_TRAP_ON_STALL=1, to find deadlocks.
  bool trapOnStall = false;
  /// Those that a GPU's plans should fill; by default `kMultiprocessors`.
  std::optional<int64_t> multiprocessors = std::nullopt;
};

/// The forms that a program takes, in order. The CPU skips `Binary`, and with its own plans
/// `Schedule` too.
enum class Level : uint8_t { Tile, Schedule, Lowered, Binary, LLVM };

/// Adds the passes that take a program from `raddle` or `rtile` to `level`.
void buildPipeline(mlir::OpPassManager &passes, const CompileOptions &options, Level level);

/// Rewrites what exporters write into the upstream ops that the other passes know.
void buildImportPipeline(mlir::OpPassManager &passes);

/// The passes that rewrite a graph before it is routed.
void buildGraphPipeline(mlir::OpPassManager &passes);

void registerDialects(mlir::DialectRegistry &registry);
/// Registers each of Raddle's passes and pipelines by name, for an opt tool.
void registerPasses();

#define GEN_PASS_DECL
#include "raddle/Compiler/Passes.h.inc"

} // namespace raddle
