// The CUDA driver's entry points, found when they are first needed.
#pragma once

#include "Failure.h"

#include <cstddef>
#include <cstdint>
#include <string>

namespace raddle::runtime {

// CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};
struct LaunchConfig {
  unsigned grid[3], block[3], sharedBytes;
  void *stream;
  const LaunchAttribute *attributes;
  unsigned attributeCount;
};

// CUdevResource, for multiprocessors.
struct alignas(8) Resource {
  unsigned char header[96];
  unsigned multiprocessors;
  unsigned char rest[44];
};

/// Handles and device addresses are pointers, and results are ints.
struct Driver {
  Driver();

  static void *open();
  void *find(const char *name) const;
  /// Null if the driver is too old to have it.
  void *findIfPresent(const char *name) const;
  std::string describe(int result) const;

  void *library = open();
  int version = 0;
#define RADDLE_ENTRY(member, name, ...)                                                            \
  int (*member)(__VA_ARGS__) = reinterpret_cast<int (*)(__VA_ARGS__)>(find(name))
  RADDLE_ENTRY(init, "cuInit", unsigned);
  RADDLE_ENTRY(getVersion, "cuDriverGetVersion", int *);
  RADDLE_ENTRY(getErrorString, "cuGetErrorString", int, const char **);
  RADDLE_ENTRY(countDevices, "cuDeviceGetCount", int *);
  RADDLE_ENTRY(getDevice, "cuDeviceGet", int *, int);
  RADDLE_ENTRY(getAttribute, "cuDeviceGetAttribute", int *, int, int);
  RADDLE_ENTRY(retainPrimary, "cuDevicePrimaryCtxRetain", void **, int);
  RADDLE_ENTRY(primaryState, "cuDevicePrimaryCtxGetState", int, unsigned *, int *);
  RADDLE_ENTRY(currentDevice, "cuCtxGetDevice", int *);
  RADDLE_ENTRY(pushContext, "cuCtxPushCurrent_v2", void *);
  RADDLE_ENTRY(popContext, "cuCtxPopCurrent_v2", void **);
  RADDLE_ENTRY(allocate, "cuMemAllocAsync", void **, size_t, void *);
  RADDLE_ENTRY(free, "cuMemFreeAsync", void *, void *);
  RADDLE_ENTRY(allocateNow, "cuMemAlloc_v2", void **, size_t);
  RADDLE_ENTRY(freeNow, "cuMemFree_v2", void *);
  RADDLE_ENTRY(copy, "cuMemcpyAsync", void *, const void *, size_t, void *);
  RADDLE_ENTRY(fill, "cuMemsetD8Async", void *, unsigned char, size_t, void *);
  RADDLE_ENTRY(createStream, "cuStreamCreate", void **, unsigned);
  RADDLE_ENTRY(destroyStream, "cuStreamDestroy_v2", void *);
  RADDLE_ENTRY(synchronize, "cuStreamSynchronize", void *);
  RADDLE_ENTRY(synchronizeAll, "cuCtxSynchronize", void);
  RADDLE_ENTRY(loadLibrary, "cuLibraryLoadData", void **, const void *, int *, void **, unsigned,
               int *, void **, unsigned);
  RADDLE_ENTRY(unloadLibrary, "cuLibraryUnload", void *);
  RADDLE_ENTRY(getKernel, "cuLibraryGetKernel", void **, void *, const char *);
  RADDLE_ENTRY(setKernelAttribute, "cuKernelSetAttribute", int, int, void *, int);
  RADDLE_ENTRY(launch, "cuLaunchKernelEx", const LaunchConfig *, void *, void **, void **);
  RADDLE_ENTRY(encodeMap, "cuTensorMapEncodeTiled", void *, int, uint32_t, uint64_t,
               const uint64_t *, const uint64_t *, const uint32_t *, const uint32_t *, int, int,
               int, int);
  RADDLE_ENTRY(isCapturing, "cuStreamIsCapturing", void *, int *);
  RADDLE_ENTRY(exchangeCaptureMode, "cuThreadExchangeStreamCaptureMode", int *);
  RADDLE_ENTRY(createEvent, "cuEventCreate", void **, unsigned);
  RADDLE_ENTRY(destroyEvent, "cuEventDestroy_v2", void *);
  RADDLE_ENTRY(recordEvent, "cuEventRecord", void *, void *);
  RADDLE_ENTRY(queryEvent, "cuEventQuery", void *);
  RADDLE_ENTRY(synchronizeEvent, "cuEventSynchronize", void *);
  RADDLE_ENTRY(waitForEvent, "cuStreamWaitEvent", void *, void *, unsigned);
#undef RADDLE_ENTRY

  // For green contexts, from CUDA 12.5 on.
#define RADDLE_LATER_ENTRY(member, name, ...)                                                      \
  int (*member)(__VA_ARGS__) = reinterpret_cast<int (*)(__VA_ARGS__)>(findIfPresent(name))
  RADDLE_LATER_ENTRY(streamContexts, "cuStreamGetCtx_v2", void *, void **, void **);
  RADDLE_LATER_ENTRY(greenResource, "cuGreenCtxGetDevResource", void *, Resource *, int);
#undef RADDLE_LATER_ENTRY
};

/// The machine has no driver or no GPU at all, as opposed to one that does not work.
struct NoGpu : Failure {
  explicit NoGpu(const std::string &message) : Failure(RADDLE_NO_DEVICE, message) {}
};

/// Throws unless there is a driver and a GPU.
const Driver &driver();

/// Throws "CUDA failed to <doing>" unless `result` is 0.
void check(int result, const char *doing);

/// While any thread captures a graph, CUDA by default refuses calls that allocate, wait or poll,
/// and spoils the capture. While this lives, its thread may make them on what is not captured.
class BesideCaptures {
public:
  BesideCaptures() { driver().exchangeCaptureMode(&mode); }
  BesideCaptures(const BesideCaptures &) = delete;
  BesideCaptures &operator=(const BesideCaptures &) = delete;
  ~BesideCaptures() { driver().exchangeCaptureMode(&mode); }

private:
  int mode = 2; // CU_STREAM_CAPTURE_MODE_RELAXED
};

} // namespace raddle::runtime
