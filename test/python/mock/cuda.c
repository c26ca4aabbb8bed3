/* A stand-in for libcuda.so.1 that keeps CUDA's rules for contexts and captures, and runs nothing.
 *
 * MOCK_GPUS lists compute capabilities, a digit for each major number: "98" is an H100 and an A100.
 * MOCK_INIT is cuInit's result, MOCK_CUDA the driver's version, and MOCK_NO_POOLS takes away the
 * memory pools. Tests read and set the variables below through ctypes. Device memory is the host's.
 *
 * GPU n has 114 - 6n multiprocessors, and stream 1000 + n is that of a green context with n. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_DEVICE = 101, NO_CONTEXT = 201, NOT_READY = 600 };
enum { NOT_SUPPORTED = 801, SPOILED = 900, RELAXED = 2 };

/* The stream that is being captured, or 0, and whether a call has spoiled that capture. */
void *captured;
int spoiled;
/* A bit for each GPU that has a context. */
int contexts;
/* Whether queued work is still running. */
int busy;
int libraries, events, allocations, stream_waits;
void *launched_on;
int launched_blocks, launched_shared_bytes;
/* Kernels write this to the status word, which is the first allocation of four bytes. */
uint32_t fault;

static uint32_t *status;
static _Thread_local int mode, depth, stack[8];

static const char *gpus(void) { return getenv("MOCK_GPUS") ? getenv("MOCK_GPUS") : "9"; }

/* For a call that no capture survives, and for one that only a relaxed thread may make. */
static int conflicts(int does) { return captured && does ? (spoiled = 1, SPOILED) : 0; }
static int unsafe(void) { return conflicts(mode != RELAXED); }

int cuInit(unsigned flags) { return getenv("MOCK_INIT") ? atoi(getenv("MOCK_INIT")) : 0; }
int cuDriverGetVersion(int *version) {
  return *version = getenv("MOCK_CUDA") ? atoi(getenv("MOCK_CUDA")) : 12040, 0;
}
int cuGetErrorString(int result, const char **text) { return *text = NULL, 1; }
int cuDeviceGetCount(int *count) { return *count = (int)strlen(gpus()), 0; }
int cuDeviceGet(int *device, int ordinal) {
  return *device = ordinal, ordinal >= 0 && ordinal < (int)strlen(gpus()) ? 0 : INVALID_DEVICE;
}
int cuDeviceGetAttribute(int *value, int which, int device) {
  /* The clocks and the bus of an H100. */
  const int values[100] = {[13] = 1980000,
                           [16] = 114 - 6 * device,
                           [36] = 2619000,
                           [37] = 5120,
                           [75] = gpus()[device] - '0'};
  return *value = which < 100 ? values[which] : 0, 0;
}

#ifndef BEFORE_GREEN_CONTEXTS
int cuStreamGetCtx_v2(intptr_t stream, void **context, intptr_t *green) {
  return *green = stream > 1000 ? stream - 1000 : 0, 0;
}
int cuGreenCtxGetDevResource(intptr_t green, unsigned *resource, int type) {
  return memset(resource, 0, 144), resource[0] = type, resource[24] = green, type != 1;
}
#endif

int cuDevicePrimaryCtxRetain(intptr_t *context, int device) {
  return contexts |= 1 << device, *context = device + 1, 0;
}
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  return *active = contexts >> device & 1, 0;
}
int cuCtxPushCurrent_v2(intptr_t context) { return stack[depth++] = (int)context - 1, 0; }
int cuCtxPopCurrent_v2(void **context) { return --depth, 0; }
int cuCtxGetDevice(int *device) { return depth ? (*device = stack[depth - 1], 0) : NO_CONTEXT; }
int cuCtxSynchronize(void) { return conflicts(1); }

int cuThreadExchangeStreamCaptureMode(int *other) {
  int old = mode;
  return mode = *other, *other = old, 0;
}
int cuStreamIsCapturing(void *stream, int *is) { return *is = captured && stream == captured, 0; }
int cuStreamCreate(void **stream, unsigned flags) { return *stream = malloc(1), 0; }
int cuStreamDestroy_v2(void *stream) { return free(stream), 0; }
int cuStreamSynchronize(void *stream) { return conflicts(stream == captured) | unsafe(); }
int cuStreamWaitEvent(void *stream, void *event, unsigned flags) {
  return ++stream_waits, conflicts(stream == captured);
}

int cuEventCreate(void **event, unsigned flags) { return depth ? (++events, 0) : NO_CONTEXT; }
int cuEventDestroy_v2(void *event) { return --events, 0; }
int cuEventRecord(void *event, void *stream) { return 0; }
int cuEventQuery(void *event) { return unsafe() ? SPOILED : busy ? NOT_READY : 0; }
int cuEventSynchronize(void *event) { return busy = 0, unsafe(); }

int cuMemAlloc_v2(void **address, size_t bytes) {
  *address = malloc(bytes);
  if (!status && bytes == sizeof *status)
    status = (uint32_t *)*address;
  return ++allocations, unsafe();
}
int cuMemFree_v2(void *address) { return free(address), --allocations, unsafe(); }
int cuMemAllocAsync(void **address, size_t bytes, void *stream) {
  return getenv("MOCK_NO_POOLS") ? NOT_SUPPORTED : cuMemAlloc_v2(address, bytes);
}
int cuMemFreeAsync(void *address, void *stream) {
  return getenv("MOCK_NO_POOLS") ? NOT_SUPPORTED : cuMemFree_v2(address);
}
int cuMemcpyAsync(void *to, const void *from, size_t bytes, void *stream) {
  return memcpy(to, from, bytes), 0;
}
int cuMemsetD8Async(void *to, unsigned char byte, size_t bytes, void *stream) {
  return memset(to, byte, bytes), 0;
}

int cuLibraryLoadData(void **library, const void *image, ...) { return ++libraries, unsafe(); }
int cuLibraryUnload(void *library) { return --libraries, unsafe(); }
/* A kernel is the most shared memory that it may have. */
int cuLibraryGetKernel(int **kernel, void *library, const char *name) {
  return *kernel = (int *)calloc(1, sizeof **kernel), 0;
}
int cuKernelSetAttribute(int which, int value, int *kernel, int device) {
  return *kernel = value, unsafe();
}
int cuTensorMapEncodeTiled(void *map, ...) { return 0; }

struct LaunchConfig {
  unsigned sizes[7];
  void *stream;
};
int cuLaunchKernelEx(const struct LaunchConfig *config, const int *kernel, ...) {
  int shared = (int)config->sizes[6];
  if (shared > *kernel)
    return INVALID_VALUE;
  launched_shared_bytes = shared ? shared : launched_shared_bytes;
  launched_on = config->stream;
  launched_blocks = (int)config->sizes[0];
  if (fault && (!captured || config->stream != captured))
    *status = fault;
  return depth ? 0 : NO_CONTEXT;
}
