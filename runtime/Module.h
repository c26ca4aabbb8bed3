#pragma once

#include "GpuData.h"
#include "GpuKernel.h"
#include "raddle-c/runtime.h"

#include <deque>
#include <memory>
#include <vector>

struct RaddleFunction {
  RaddleModule *module;
  const RaddleFunctionEntry *entry;
  std::vector<RaddleUse> uses;
};

struct RaddleModule {
  /// Refuses a table that this runtime or this processor cannot run. `owner` keeps it in memory.
  RaddleModule(const RaddleModuleTable &table, std::shared_ptr<void> owner);

  static std::unique_ptr<RaddleModule> load(const char *path);

  std::shared_ptr<void> owner;
  const RaddleModuleTable &table;
  bool onGpu = false;
  std::vector<RaddleFunction> functions;
  std::deque<raddle::runtime::GpuKernel> kernels;
  raddle::runtime::GpuData data;
};
