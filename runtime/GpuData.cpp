#include "GpuData.h"

#include "Failure.h"

namespace raddle::runtime {

GpuData::~GpuData() {
  for (const auto &[key, address] : copies) {
    try {
      Gpu(key.first).discard(address);
    } catch (const std::exception &) {
      // The driver has shut down or the context has failed, and the memory went with it.
      return;
    }
  }
}

const void *GpuData::on(const Gpu &gpu, const void *bytes, size_t count) {
  std::scoped_lock lock(mutex);
  void *&copy = copies[{gpu.ordinal, bytes}];
  if (!copy)
    copy = gpu.upload(bytes, count);
  return copy;
}

} // namespace raddle::runtime
