#pragma once

#include "Cuda.h"

#include <map>
#include <mutex>

namespace raddle::runtime {

/// A kernel of a module, loaded on each GPU at its first launch there.
class GpuKernel {
public:
  /// A kernel that `waits` for the launch before it may be started while that one still runs.
  /// One that is not for `hopper` is for sm_80.
  GpuKernel(const RaddleKernelEntry &entry, bool hopper, bool waits)
      : entry(entry), hopper(hopper), waits(waits) {}
  GpuKernel(const GpuKernel &) = delete;
  GpuKernel &operator=(const GpuKernel &) = delete;
  ~GpuKernel();

  void launch(const Gpu &gpu, int64_t blocks, int64_t threads, int64_t sharedBytes,
              void **parameters, void *stream);

private:
  void *handleFor(const Gpu &gpu, int64_t sharedBytes, void *stream);

  struct Loaded {
    void *library = nullptr;
    void *kernel = nullptr;
    /// The most that a launch may ask for.
    int64_t sharedBytes = 0;
  };
  const RaddleKernelEntry &entry;
  bool hopper, waits;
  std::mutex mutex;
  std::map<int, Loaded> loaded;
};

} // namespace raddle::runtime
