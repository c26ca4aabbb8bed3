#include "GpuKernel.h"

#include "Driver.h"

#include <string_view>
#include <vector>

namespace raddle::runtime {
namespace {

// The values of cuda.h's enumerators.
constexpr int kMaxDynamicSharedBytes = 8, kProgrammaticSerialization = 6;
/// The first driver that can capture an early launch in a graph.
constexpr int kEarlyLaunchVersion = 12030;

/// The code of freed modules. Unloading it may wait for the GPU and spoil a graph's capture, and a
/// garbage collector frees modules at any time. So it stays until a kernel is next loaded for a
/// stream that is not being captured, which may wait anyway.
class Retired {
public:
  void add(void *library) {
    std::scoped_lock lock(mutex);
    libraries.push_back(library);
  }

  void unload() {
    for (void *library : take())
      driver().unloadLibrary(library);
  }

private:
  std::vector<void *> take() {
    std::scoped_lock lock(mutex);
    return std::move(libraries);
  }

  std::mutex mutex;
  std::vector<void *> libraries;
};

/// Never destroyed, since a program's static objects may free modules as it exits.
Retired &retired() {
  static auto *instance = new Retired;
  return *instance;
}

} // namespace

GpuKernel::~GpuKernel() {
  for (const auto &[device, code] : loaded)
    retired().add(code.library);
}

void *GpuKernel::handleFor(const Gpu &gpu, int64_t sharedBytes, void *stream) {
  std::scoped_lock lock(mutex);
  auto allow = [&](Loaded &code) {
    int result = driver().setKernelAttribute(kMaxDynamicSharedBytes, static_cast<int>(sharedBytes),
                                             code.kernel, gpu.device);
    if (result == 0)
      code.sharedBytes = sharedBytes;
    return result;
  };
  if (auto found = loaded.find(gpu.device); found != loaded.end()) {
    if (found->second.sharedBytes < sharedBytes) {
      BesideCaptures beside;
      check(allow(found->second), "give a kernel its shared memory");
    }
    return found->second.kernel;
  }
  if (std::string_view(targetOf(gpu.ordinal)) != "sm_90a" && hopper)
    fail(RADDLE_NO_DEVICE, "the module is for sm_90a, which GPU ", gpu.ordinal,
         " cannot run; compile it for sm_80");
  bool hasCubin = entry.cubin && (hopper || gpu.generation() == 8);
  BesideCaptures beside;
  if (!gpu.isCapturing(stream))
    retired().unload();
  Loaded code;
  auto load = [&](const void *image) {
    int result =
        driver().loadLibrary(&code.library, image, nullptr, nullptr, 0, nullptr, nullptr, 0);
    if (result != 0)
      return result;
    result = driver().getKernel(&code.kernel, code.library, entry.name);
    if (result == 0)
      result = allow(code);
    if (result != 0)
      retired().add(code.library);
    return result;
  };
  // A driver older than the ptxas that made the cubin can still compile the PTX.
  if (!hasCubin || load(entry.cubin) != 0)
    check(load(entry.ptx), "load a kernel");
  return (loaded[gpu.device] = code).kernel;
}

void GpuKernel::launch(const Gpu &gpu, int64_t blocks, int64_t threads, int64_t sharedBytes,
                       void **parameters, void *stream) {
  const LaunchAttribute early = {kProgrammaticSerialization, {1}};
  const LaunchConfig config = {{static_cast<unsigned>(blocks), 1, 1},
                               {static_cast<unsigned>(threads), 1, 1},
                               static_cast<unsigned>(sharedBytes),
                               stream,
                               &early,
                               waits && driver().version >= kEarlyLaunchVersion ? 1U : 0U};
  check(driver().launch(&config, handleFor(gpu, sharedBytes, stream), parameters, nullptr),
        "launch a kernel");
}

} // namespace raddle::runtime
