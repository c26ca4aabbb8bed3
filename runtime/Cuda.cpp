#include "Cuda.h"

#include "Driver.h"
#include "Failure.h"

#include <map>
#include <memory>
#include <mutex>

namespace raddle::runtime {
namespace {

// The values of cuda.h's enumerators.
constexpr int kErrorNotSupported = 801, kErrorCaptureImplicit = 906;
constexpr int kStreamNonBlocking = 1, kResourceMultiprocessors = 1;
constexpr int kMultiprocessorCount = 16, kCapabilityMajor = 75, kCapabilityMinor = 76;
constexpr int kKilohertz = 13, kMemoryKilohertz = 36, kMemoryBusBits = 37;
constexpr int kMapUint16 = 1, kMapSwizzle128 = 3, kMapPromote128 = 2, kMapPromote256 = 3;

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

int deviceOf(int ordinal) {
  int device = 0;
  if (driver().getDevice(&device, ordinal) != 0)
    fail(RADDLE_NO_DEVICE, "there is no GPU ", ordinal);
  return device;
}

int attribute(int device, int which) {
  int value = 0;
  check(driver().getAttribute(&value, which, device), "describe the GPU");
  return value;
}

} // namespace

void requireDriver() { driver(); }

std::optional<int> gpuInUse() {
  try {
    driver();
  } catch (const NoGpu &) {
    return std::nullopt;
  }
  int count = 0, current = 0;
  check(driver().countDevices(&count), "count the GPUs");
  bool hasContext = driver().currentDevice(&current) == 0;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    unsigned flags = 0;
    int device = deviceOf(ordinal), active = 0;
    if (hasContext ? device == current
                   : driver().primaryState(device, &flags, &active) == 0 && active)
      return ordinal;
  }
  return count == 0 ? std::nullopt : std::optional(0);
}

const char *targetOf(int ordinal) {
  int device = deviceOf(ordinal);
  int major = attribute(device, kCapabilityMajor), minor = attribute(device, kCapabilityMinor);
  if (major < 8)
    fail(RADDLE_NO_DEVICE, "GPU ", ordinal, " has compute capability ", major, ".", minor,
         ", but Raddle needs 8.0 or more");
  return major == 9 && minor == 0 ? "sm_90a" : "sm_80";
}

int multiprocessorsOf(int ordinal) { return attribute(deviceOf(ordinal), kMultiprocessorCount); }

RaddleGpuInfo infoOfGpu(int ordinal) {
  auto get = [device = deviceOf(ordinal)](int which) -> int64_t {
    return attribute(device, which);
  };
  // Memory moves data twice in each cycle.
  return {driver().version, 10 * get(kCapabilityMajor) + get(kCapabilityMinor),
          1000 * get(kKilohertz), 2000 * get(kMemoryKilohertz) * get(kMemoryBusBits) / 8};
}

Gpu::Gpu(int ordinal) : ordinal(ordinal), device(deviceOf(ordinal)) {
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

int Gpu::generation() const { return attribute(device, kCapabilityMajor); }

int Gpu::multiprocessors() const {
  if (whole == 0)
    whole = attribute(device, kMultiprocessorCount);
  return whole;
}

int Gpu::multiprocessors(void *stream) const {
  const Driver &cuda = driver();
  void *context = nullptr, *green = nullptr;
  // Any count gives right results, and the launch reports a bad stream.
  if (!cuda.streamContexts || !cuda.greenResource ||
      cuda.streamContexts(stream, &context, &green) != 0 || !green)
    return multiprocessors();
  Resource share = {};
  if (cuda.greenResource(green, &share, kResourceMultiprocessors) != 0 ||
      share.multiprocessors == 0)
    return multiprocessors();
  return static_cast<int>(share.multiprocessors);
}

bool Gpu::isCapturing(void *stream) const {
  int status = 0, result = driver().isCapturing(stream, &status);
  // The legacy stream waits for all blocking streams, so it is unusable while one is captured.
  if (result == kErrorCaptureImplicit)
    return true;
  check(result, "ask whether a stream is being captured");
  return status != 0;
}

void *Gpu::allocate(size_t bytes, void *stream) const {
  if (bytes == 0)
    return nullptr;
  BesideCaptures beside;
  void *address = nullptr;
  int result = driver().allocate(&address, bytes, stream);
  // Some virtual GPUs have no memory pools, and so no allocation in a stream's order.
  if (result == kErrorNotSupported) {
    if (isCapturing(stream))
      fail(RADDLE_DEVICE_ERROR, "GPU ", ordinal,
           " has no memory pools, so a graph cannot allocate on it");
    result = driver().allocateNow(&address, bytes);
  }
  check(result, "allocate memory");
  return address;
}

void Gpu::free(void *address, void *stream) const {
  if (!address)
    return;
  BesideCaptures beside;
  int result = driver().free(address, stream);
  if (result == kErrorNotSupported) {
    synchronize(stream);
    result = driver().freeNow(address);
  }
  check(result, "free memory");
}

/// A stream that neither waits for others nor joins their captures.
static std::unique_ptr<void, int (*)(void *)> streamApart() {
  void *stream = nullptr;
  check(driver().createStream(&stream, kStreamNonBlocking), "make a stream");
  return {stream, driver().destroyStream};
}

void *Gpu::upload(const void *bytes, size_t count) const {
  BesideCaptures beside;
  auto stream = streamApart();
  void *address = allocate(count, stream.get());
  copy(address, bytes, count, stream.get());
  synchronize(stream.get());
  return address;
}

void Gpu::discard(void *address) const { free(address, streamApart().get()); }

uint32_t *Gpu::newStatus() const {
  auto stream = streamApart();
  auto *word = static_cast<uint32_t *>(allocate(sizeof(uint32_t), stream.get()));
  zero(word, sizeof *word, stream.get());
  synchronize(stream.get());
  return word;
}

uint32_t Gpu::takeStatus(uint32_t *status, void *stream) const {
  BesideCaptures beside;
  uint32_t word = 0;
  synchronize(stream);
  copy(&word, status, sizeof word, stream);
  synchronize(stream);
  if (word != 0) {
    zero(status, sizeof word, stream);
    synchronize(stream);
  }
  return word;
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
  BesideCaptures beside;
  check(driver().synchronize(stream), "finish its work");
}

void Gpu::synchronizeAll() const { check(driver().synchronizeAll(), "finish its work"); }

bool Gpu::encodeTensorMap(void *map, const int64_t *words, int64_t rank, int64_t boxRows,
                          bool promoted) const {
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
                            kMapSwizzle128, promoted ? kMapPromote256 : kMapPromote128, 0) == 0;
}

} // namespace raddle::runtime
