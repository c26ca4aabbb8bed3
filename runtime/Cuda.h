// GPUs, their streams and their memory.
#pragma once

#include "raddle-c/module_format.h"
#include "raddle-c/runtime.h"

#include <cstddef>
#include <optional>

namespace raddle::runtime {

/// Throws unless there is a driver and a GPU.
void requireDriver();

/// See raddle_gpu_in_use. Nothing if the machine has no driver or no GPU.
std::optional<int> gpuInUse();

/// Throws if Raddle has no target for this GPU. It makes no context.
const char *targetOf(int ordinal);

/// Of the whole GPU. It makes no context.
int multiprocessorsOf(int ordinal);

/// It makes no context.
RaddleGpuInfo infoOfGpu(int ordinal);

/// Makes a context of one GPU current while it lives: the thread's own, or else the primary one.
class Gpu {
public:
  explicit Gpu(int ordinal);
  Gpu(const Gpu &) = delete;
  Gpu &operator=(const Gpu &) = delete;
  ~Gpu();

  /// The major number of its compute capability.
  int generation() const;
  /// Of the whole GPU.
  int multiprocessors() const;
  /// Those that work on `stream` can use: fewer, if it belongs to a green context.
  int multiprocessors(void *stream) const;
  /// Whether work on `stream` would go into a graph instead of running.
  bool isCapturing(void *stream) const;

  void *allocate(size_t bytes, void *stream) const;
  void free(void *address, void *stream) const;
  void copy(void *to, const void *from, size_t bytes, void *stream) const;
  void zero(void *address, size_t bytes, void *stream) const;
  void synchronize(void *stream) const;
  void synchronizeAll() const;

  /// New memory with a copy of `bytes`, which is ready for any stream. It joins no capture.
  void *upload(const void *bytes, size_t count) const;
  /// Frees such memory, which nothing may still use.
  void discard(void *address) const;

  uint32_t *newStatus() const;
  /// Waits for `stream`, then returns the status word and clears it.
  uint32_t takeStatus(uint32_t *status, void *stream) const;

  /// See RaddleServices::tensor_map and RaddleServices::promoted_tensor_map.
  bool encodeTensorMap(void *map, const int64_t *words, int64_t rank, int64_t boxRows,
                       bool promoted) const;

  /// Its number, and the driver's handle of it.
  const int ordinal, device;

private:
  bool pushed = false;
  /// The whole GPU's count, once it has been asked for.
  mutable int whole = 0;
};

} // namespace raddle::runtime
