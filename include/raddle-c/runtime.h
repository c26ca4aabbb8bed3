/* libraddle_runtime: loads compiled modules and calls their functions.
 *
 * Arrays are DLTensors, used in place; strides may be null for a contiguous array. A scalar is a
 * DLTensor of no axes on the CPU. Every function here may be called from any thread, on the same
 * module too. The caller owns all memory unless a comment says otherwise. */
#ifndef RADDLE_C_RUNTIME_H
#define RADDLE_C_RUNTIME_H

#include "raddle-c/module_format.h"

#include <dlpack/dlpack.h>
#include <stddef.h>

#define RADDLE_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum RaddleStatus {
  RADDLE_OK = 0,
  RADDLE_INVALID_ARGUMENT = 1, /* The call was refused, and wrote nothing. */
  RADDLE_BAD_MODULE = 2,
  RADDLE_NO_DEVICE = 3, /* No driver, or no processor that can run the module. */
  RADDLE_DEVICE_ERROR = 4,
  RADDLE_OUT_OF_MEMORY = 5,
  RADDLE_COMPILE_ERROR = 6,
  RADDLE_BAD_DATA = 7 /* An index on the device was out of range. Other sequences are right. */
} RaddleStatus;

/* Why this thread's last failed call failed. The text lasts until its next failure. */
RADDLE_API const char *raddle_last_error(void);
/* For programs to test in place of that text: "overlap" if a written array overlaps another, the
 * number of a constraint that the call's sizes break, such as "C9", or else "". */
RADDLE_API const char *raddle_last_code(void);
/* Sets that text and returns `status`; for libraries that build on the runtime. */
RADDLE_API RaddleStatus raddle_fail(RaddleStatus status, const char *message);

typedef struct RaddleModule RaddleModule;
/* Belongs to its module. */
typedef struct RaddleFunction RaddleFunction;

/* Loads a shared object from raddle-compile. A damaged one is refused by its digest. It is
 * native code all the same: load only what you trust. The file may change once this returns. */
RADDLE_API RaddleStatus raddle_module_load(const char *path, RaddleModule **module);
/* Wraps a table that is already in memory, such as `raddle_module` of an object that you linked.
 * `release`, if not null, is called with `owner` when the module is freed or this call fails. */
RADDLE_API RaddleStatus raddle_module_adopt(const RaddleModuleTable *table, void (*release)(void *),
                                            void *owner, RaddleModule **module);
/* A module must outlive its calls, their work on the GPU, and graphs that captured them. */
RADDLE_API void raddle_module_free(RaddleModule *module);

RADDLE_API const char *raddle_module_target(const RaddleModule *module);
RADDLE_API size_t raddle_module_function_count(const RaddleModule *module);
/* Null if there is no such function. */
RADDLE_API const RaddleFunction *raddle_module_function(const RaddleModule *module, size_t index);
RADDLE_API RaddleStatus raddle_module_find(const RaddleModule *module, const char *name,
                                           const RaddleFunction **function);

RADDLE_API const char *raddle_function_name(const RaddleFunction *function);
RADDLE_API size_t raddle_function_input_count(const RaddleFunction *function);
RADDLE_API size_t raddle_function_output_count(const RaddleFunction *function);
/* Counts the inputs, then the outputs. Null past the last. */
RADDLE_API const RaddleParameter *raddle_function_parameter(const RaddleFunction *function,
                                                            size_t index);

/* Says whether that parameter is written, as a cache may be, and which strides it must have. */
RADDLE_API const RaddleUse *raddle_function_use(const RaddleFunction *function, size_t index);

/* These two check the inputs as a call would, but read no array's contents. `shape` needs room
 * for the output's axes. */
RADDLE_API RaddleStatus raddle_output_shape(const RaddleFunction *function, const DLTensor *inputs,
                                            size_t input_count, size_t output, int64_t *shape);
RADDLE_API RaddleStatus raddle_workspace_bytes(const RaddleFunction *function,
                                               const DLTensor *inputs, size_t input_count,
                                               size_t *bytes);

/* Runs a function. The workspace is on the arrays' device, starts at a multiple of
 * RADDLE_WORKSPACE_ALIGNMENT, may hold anything, and is this call's alone until its work is done.
 * On the CPU the call returns when the outputs are written. On a GPU it queues work on `stream`,
 * a CUstream, and neither allocates nor waits; after one call it can be captured in a graph. */
RADDLE_API RaddleStatus raddle_call(const RaddleFunction *function, const DLTensor *inputs,
                                    size_t input_count, const DLTensor *outputs,
                                    size_t output_count, void *workspace, size_t workspace_bytes,
                                    void *stream);

/* As raddle_call, which on a GPU cannot report bad data. `status` is a word on that GPU, from
 * raddle_gpu_new_status or else set to 0; many calls may share it. On the CPU it is not used, and
 * both functions return RADDLE_BAD_DATA. */
RADDLE_API RaddleStatus raddle_call_with_status(const RaddleFunction *function,
                                                const DLTensor *inputs, size_t input_count,
                                                const DLTensor *outputs, size_t output_count,
                                                void *workspace, size_t workspace_bytes,
                                                void *stream, uint32_t *status);
/* Makes a status word, for raddle_gpu_free to free. It waits for no other work. */
RADDLE_API RaddleStatus raddle_gpu_new_status(int device, uint32_t **status);
/* Waits for all the GPU's work, then reports the word's fault, if any, and clears it. */
RADDLE_API RaddleStatus raddle_gpu_check(int device, uint32_t *status);
/* As raddle_gpu_check, but waits for `stream` alone, and so disturbs no graph's capture. While
 * `stream` itself is being captured it does nothing. */
RADDLE_API RaddleStatus raddle_gpu_check_stream(int device, uint32_t *status, void *stream);

/* The kernels that this process has launched. */
RADDLE_API int64_t raddle_launch_count(void);

/* The GPU of this thread's context, else the first on which the process has a context, else 0.
 * It is -1 on a machine with no driver or no GPU; a driver that does not work is a failure. */
RADDLE_API RaddleStatus raddle_gpu_in_use(int *device);
/* The target for GPU number `device`, or why there is none. Neither function makes a context. */
RADDLE_API RaddleStatus raddle_gpu_target(int device, const char **target);
/* The multiprocessors of the whole GPU, whatever share a green context has. It makes no context. */
RADDLE_API RaddleStatus raddle_gpu_multiprocessors(int device, int64_t *count);

typedef struct RaddleGpuInfo {
  /* The newest CUDA that the driver runs, as 12040 for 12.4; the compute capability, as 90. */
  int64_t driver_version, capability;
  /* The highest clock of a multiprocessor, and the most bytes that memory can give in a second. */
  int64_t hertz, memory_bytes_per_second;
} RaddleGpuInfo;
/* It makes no context. */
RADDLE_API RaddleStatus raddle_gpu_info(int device, RaddleGpuInfo *info);

/* For programs with no CUDA library of their own. All four are ordered on `stream`. On a GPU
 * without memory pools, freeing waits for that stream, and allocating cannot be captured. */
RADDLE_API RaddleStatus raddle_gpu_allocate(int device, size_t bytes, void *stream, void **address);
RADDLE_API RaddleStatus raddle_gpu_free(int device, void *address, void *stream);
RADDLE_API RaddleStatus raddle_gpu_copy(int device, void *to, const void *from, size_t bytes,
                                        void *stream);
RADDLE_API RaddleStatus raddle_gpu_synchronize(int device, void *stream);

/* A CUDA event: it has passed once the work that was queued before it has run. No function on
 * marks disturbs a graph that this thread or another is capturing. */
typedef struct RaddleGpuMark RaddleGpuMark;

/* Puts a mark on `stream`. While that stream is being captured nothing on it runs, so `*mark` is
 * set to null. */
RADDLE_API RaddleStatus raddle_gpu_mark(int device, void *stream, RaddleGpuMark **mark);
/* Sets `*passed` to 1 or 0, without waiting. */
RADDLE_API RaddleStatus raddle_gpu_has_passed(const RaddleGpuMark *mark, int *passed);
/* Makes later work on `stream` wait for the mark; a default stream is that of the mark's GPU. If
 * `stream` is being captured, the calling thread waits instead. */
RADDLE_API RaddleStatus raddle_gpu_wait(const RaddleGpuMark *mark, void *stream);
/* The mark may be null, and need not have passed. */
RADDLE_API void raddle_gpu_mark_free(RaddleGpuMark *mark);

#ifdef __cplusplus
}
#endif

#endif
