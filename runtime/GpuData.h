#pragma once

#include "Cuda.h"

#include <map>
#include <mutex>

namespace raddle::runtime {

/// The copies of a module's constant arrays, each made at its first use on a GPU.
class GpuData {
public:
  GpuData() = default;
  GpuData(const GpuData &) = delete;
  GpuData &operator=(const GpuData &) = delete;
  ~GpuData();

  const void *on(const Gpu &gpu, const void *bytes, size_t count);

private:
  std::mutex mutex;
  /// By the GPU's number, and the array's address in the module.
  std::map<std::pair<int, const void *>, void *> copies;
};

} // namespace raddle::runtime
