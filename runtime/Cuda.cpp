#include "Cuda.h"

#include "Driver.h"
#include "Failure.h"

#include <string_view>

namespace raddle::runtime {
namespace {

// The values of cuda.h's enumerators.
constexpr int kErrorCaptureImplicit = 906;
constexpr int kMultiprocessorCount = 16, kCapabilityMajor = 75, kCapabilityMinor = 76;
constexpr int kMaxDynamicSharedBytes = 8;
constexpr int kMapUint16 = 1, kMapSwizzle128 = 3, kMapPromote128 = 2;

constexpr int kProgrammaticSerialization = 6;
/// The first driver that can capture an early launch in a graph.
constexpr int kEarlyLaunchVersion = 12030;

/// Retained once, for the life of the process.
void *primaryContext(int device) {
  static std::mutex mutex;
  static std::map<int, void *> contexts;
  std::scoped_lock lock(mutex);
  void *&context = contexts[device];
  if (!context)
    check(driver().retainPrimary(&context, device), "make a context");
  return context;
}

} // namespace

void requireDriver() { driver(); }

Gpu::Gpu(int ordinal) : ordinal(ordinal) {
  if (driver().getDevice(&device, ordinal) != 0)
    fail(RADDLE_NO_DEVICE, "there is no GPU ", ordinal);
  int current = 0;
  if (driver().currentDevice(&current) == 0 && current == device)
    return;
  check(driver().pushContext(primaryContext(device)), "enter a context");
  pushed = true;
}

Gpu::~Gpu() {
  void *context = nullptr;
  if (pushed)
    driver().popContext(&context);
}

int Gpu::attribute(int which) const {
  int value = 0;
  check(driver().getAttribute(&value, which, device), "describe the GPU");
  return value;
}

const char *Gpu::target() const {
  int major = attribute(kCapabilityMajor), minor = attribute(kCapabilityMinor);
  if (major < 8)
    fail(RADDLE_NO_DEVICE, "GPU ", ordinal, " has compute capability ", major, ".", minor,
         ", but Raddle needs 8.0 or more");
  return major == 9 && minor == 0 ? "sm_90a" : "sm_80";
}

int Gpu::multiprocessors() const { return attribute(kMultiprocessorCount); }

bool Gpu::isCapturing(void *stream) const {
  int status = 0, result = driver().isCapturing(stream, &status);
  // The legacy stream waits for all blocking streams, so it is unusable while one is captured.
  if (result == kErrorCaptureImplicit)
    return true;
  check(result, "ask whether a stream is being captured");
  return status != 0;
}

void *Gpu::allocate(size_t bytes, void *stream) const {
  void *address = nullptr;
  if (bytes != 0)
    check(driver().allocate(&address, bytes, stream), "allocate memory");
  return address;
}

void Gpu::free(void *address, void *stream) const {
  if (address)
    check(driver().free(address, stream), "free memory");
}

void Gpu::copy(void *to, const void *from, size_t bytes, void *stream) const {
  if (bytes != 0)
    check(driver().copy(to, from, bytes, stream), "copy memory");
}

void Gpu::zero(void *address, size_t bytes, void *stream) const {
  if (bytes != 0)
    check(driver().fill(address, 0, bytes, stream), "clear memory");
}

void Gpu::synchronize(void *stream) const {
  check(driver().synchronize(stream), "finish its work");
}

void Gpu::synchronizeAll() const { check(driver().synchronizeAll(), "finish its work"); }

bool Gpu::encodeTensorMap(void *map, const int64_t *words, int64_t rank, int64_t boxRows) const {
  constexpr int64_t kAlignment = 16, kElementBytes = 2, kMaxStride = int64_t{1} << 40;
  // The driver lists axes from the innermost, and takes no stride for that one.
  uint64_t sizes[RADDLE_MAX_RANK], strides[RADDLE_MAX_RANK];
  for (int64_t axis = 0; axis < rank; ++axis) {
    int64_t size = words[rank - axis];
    int64_t stride = size == 1 || axis == 0 ? kAlignment : words[2 * rank - axis] * kElementBytes;
    if (size == 0 || stride < 0 || stride >= kMaxStride || stride % kAlignment != 0)
      return false;
    sizes[axis] = size;
    strides[axis] = stride;
  }
  const uint32_t box[RADDLE_MAX_RANK] = {64, static_cast<uint32_t>(boxRows), 1, 1, 1};
  const uint32_t steps[RADDLE_MAX_RANK] = {1, 1, 1, 1, 1};
  return words[0] % kAlignment == 0 &&
         driver().encodeMap(map, kMapUint16, rank, words[0], sizes, strides + 1, box, steps, 0,
                            kMapSwizzle128, kMapPromote128, 0) == 0;
}

GpuKernel::~GpuKernel() {
  for (const auto &[device, code] : loaded)
    driver().unloadLibrary(code.library);
}

void *GpuKernel::handleFor(const Gpu &gpu, int64_t sharedBytes) {
  std::scoped_lock lock(mutex);
  if (auto found = loaded.find(gpu.device); found != loaded.end())
    return found->second.kernel;
  if (std::string_view(gpu.target()) != "sm_90a" && hopper)
    fail(RADDLE_NO_DEVICE, "the module is for sm_90a, which GPU ", gpu.ordinal,
         " cannot run; compile it for sm_80");
  bool hasCubin = entry.cubin && (hopper || gpu.attribute(kCapabilityMajor) == 8);
  Loaded code;
  auto load = [&](const void *image) {
    int result =
        driver().loadLibrary(&code.library, image, nullptr, nullptr, 0, nullptr, nullptr, 0);
    if (result != 0)
      return result;
    result = driver().getKernel(&code.kernel, code.library, entry.name);
    if (result == 0)
      result = driver().setKernelAttribute(kMaxDynamicSharedBytes, static_cast<int>(sharedBytes),
                                           code.kernel, gpu.device);
    if (result != 0)
      driver().unloadLibrary(code.library);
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
  check(driver().launch(&config, handleFor(gpu, sharedBytes), parameters, nullptr),
        "launch a kernel");
}

} // namespace raddle::runtime
