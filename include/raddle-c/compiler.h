/* The compiler's C API. Failures are reported as in runtime.h. Any thread may call it. */
#ifndef RADDLE_C_COMPILER_H
#define RADDLE_C_COMPILER_H

#include "raddle-c/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct RaddleSource {
  /* MLIR text or bytecode. */
  const char *text;
  size_t size;
  /* The file name in error messages. With null, they give no place. */
  const char *name;
} RaddleSource;

/* Compiles a program and links it into this process, through the disk cache. `plan_for` is null,
 * or with the target "cpu" the target whose plans to run. */
RADDLE_API RaddleStatus raddle_compile(RaddleSource source, const char *target,
                                       const char *plan_for, RaddleModule **module);

/* The plans of a program's ops, as a JSON list. The caller frees it with free(). Each has its "op",
 * its "line", its "route", a "text" that explains it, and "slow_paths", each with a "name", a
 * "cause" and a "remedy". */
RADDLE_API RaddleStatus raddle_plan(RaddleSource source, const char *target, const char *plan_for,
                                    char **json);

/* As those two, with a GPU's plans made to fill `multiprocessors`, from 1 to 1024, such as the
 * count of raddle_gpu_multiprocessors. 0 is the default, 132. A module runs on any count. */
RADDLE_API RaddleStatus raddle_compile_with_multiprocessors(RaddleSource source, const char *target,
                                                            const char *plan_for,
                                                            int64_t multiprocessors,
                                                            RaddleModule **module);
RADDLE_API RaddleStatus raddle_plan_with_multiprocessors(RaddleSource source, const char *target,
                                                         const char *plan_for,
                                                         int64_t multiprocessors, char **json);

/* As raddle_compile_with_multiprocessors, but writes a shared object for raddle_module_load. It
 * needs a system linker. */
RADDLE_API RaddleStatus raddle_compile_to_file(RaddleSource source, const char *target,
                                               const char *plan_for, int64_t multiprocessors,
                                               const char *path);

/* The remarks of this thread's last compilation, a line each; none if it came from the disk cache.
 * Those that start with "warning: " are about the speed of its code. */
RADDLE_API const char *raddle_last_remarks(void);

/* Has later compilations use this ptxas, unless RADDLE_PTXAS is set. Null undoes that. */
RADDLE_API void raddle_prefer_ptxas(const char *path);
/* 0 if no ptxas is found, so that the driver will assemble the kernels. */
RADDLE_API int raddle_has_ptxas(void);

/* What becomes of each softmax, as a JSON list of objects. The caller frees it with free(). Each
 * has the place of its "softmax", and a "reason" if it is not raised to attention.
 *
 * A front end that rewrites a graph of its own passes `as_written`, and gives each value a name as
 * its location. The others' fields then say how to compute each attention from those values:
 * python/raddle/_raising/found.py describes them. */
RADDLE_API RaddleStatus raddle_find_attention(RaddleSource source, int as_written, char **json);

/* The programs that this process has compiled, and those that it found in the disk cache. */
RADDLE_API int64_t raddle_compile_count(void);
RADDLE_API int64_t raddle_cache_hit_count(void);

#ifdef __cplusplus
}
#endif

#endif
