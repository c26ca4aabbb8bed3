// GPUs, their memory and their kernels.
#pragma once

#include "raddle-c/module_format.h"

#include <cstddef>
#include <map>
#include <mutex>

namespace raddle::runtime {

/// Throws unless there is a driver and a GPU.
void requireDriver();

/// Makes a context of one GPU current while it lives: the thread's own, or else the primary one.
class Gpu {
public:
  explicit Gpu(int ordinal);
  Gpu(const Gpu &) = delete;
  Gpu &operator=(const Gpu &) = delete;
  ~Gpu();

  /// Throws if Raddle has no target for this GPU.
  const char *target() const;
  int multiprocessors() const;
  /// Whether work on `stream` would go into a graph instead of running.
  bool isCapturing(void *stream) const;

  void *allocate(size_t bytes, void *stream) const;
  void free(void *address, void *stream) const;
  void copy(void *to, const void *from, size_t bytes, void *stream) const;
  void zero(void *address, size_t bytes, void *stream) const;
  void synchronize(void *stream) const;
  void synchronizeAll() const;

  /// See RaddleServices::tensor_map.
  bool encodeTensorMap(void *map, const int64_t *words, int64_t rank, int64_t boxRows) const;

private:
  friend class GpuKernel;
  int attribute(int which) const;

  int ordinal;
  int device = 0;
  bool pushed = false;
};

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
  void *handleFor(const Gpu &gpu, int64_t sharedBytes);

  struct Loaded {
    void *library = nullptr;
    void *kernel = nullptr;
  };
  const RaddleKernelEntry &entry;
  bool hopper, waits;
  std::mutex mutex;
  std::map<int, Loaded> loaded;
};

} // namespace raddle::runtime
