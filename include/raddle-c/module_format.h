/* The contract between a compiled module and the runtime.
 *
 * A module exports a RaddleModuleTable as `raddle_module`; an object file also under other names,
 * so that several can be linked into one program (docs/runtime.md). It calls the runtime only
 * through the RaddleServices that it is handed. Every field is 8 bytes wide. A change to any
 * layout here needs a new RADDLE_MODULE_FORMAT and a runtime that still reads the older ones. */
#ifndef RADDLE_C_MODULE_FORMAT_H
#define RADDLE_C_MODULE_FORMAT_H

#include <stdint.h>

#define RADDLE_MODULE_SYMBOL "raddle_module"
#define RADDLE_MODULE_MAGIC 0x454c44444152 /* "RADDLE" */
/* Format 2 adds RaddleModuleTable::uses, and its GPU kernels wait for the launch before them
 * themselves (griddepcontrol.wait), so that they may be started early.
 * Format 3 adds the target sm_80, whose kernels do not, scalars of f64, and last axes with a
 * stride.
 * Format 4 adds arrays of bytes: int8, uint8 and three kinds of FP8; and RaddleServices::data and
 * RaddleServices::promoted_tensor_map. A kernel's launches may differ in their shared memory. */
#define RADDLE_MODULE_FORMAT 4

/* The workspace, and every array in it, starts at a multiple of this. */
#define RADDLE_WORKSPACE_ALIGNMENT 16
#define RADDLE_MAX_RANK 5
/* Kernels count in 32 bits; these limits keep sums of sizes and of items from overflowing. */
#define RADDLE_MAX_AXIS (INT64_C(1) << 29)
#define RADDLE_MAX_ITEMS (INT64_C(1) << 30)
/* The most elements that an array may have or span, so that sizes in bytes cannot overflow. */
#define RADDLE_MAX_ELEMENTS (INT64_C(1) << 48)
#define RADDLE_DYNAMIC (-1)
/* DLPack's kDLBool, which its older headers lack. Such an element has 8 bits. */
#define RADDLE_BOOL 6
/* Likewise kDLFloat8_e4m3fn, kDLFloat8_e5m2 and kDLFloat8_e8m0fnu. */
#define RADDLE_FLOAT8_E4M3FN 10
#define RADDLE_FLOAT8_E5M2 12
#define RADDLE_FLOAT8_E8M0FNU 14

/* A status word is 0, or the first fault that a kernel found in its data: a RaddleFault in the
 * low RADDLE_FAULT_BITS, and above them the low bits of the sequence's number, or of the token's
 * for a slot or a position, or of the expert's for its offsets. */
typedef enum RaddleFault {
  RADDLE_FAULT_LENGTH = 1,
  RADDLE_FAULT_START = 2,
  RADDLE_FAULT_PAGE = 3,
  RADDLE_FAULT_QUERY_OFFSETS = 4,
  RADDLE_FAULT_KEY_OFFSETS = 5,
  RADDLE_FAULT_SLOT = 6,
  RADDLE_FAULT_POSITION = 7,
  RADDLE_FAULT_COPY_LENGTH = 8,
  RADDLE_FAULT_ORIGIN = 9,
  RADDLE_FAULT_EXTENT = 10,
  RADDLE_FAULT_GROUP_OFFSETS = 11
} RaddleFault;
#define RADDLE_FAULT_BITS 4

typedef struct RaddleAxis {
  int64_t size; /* Or RADDLE_DYNAMIC. */
  /* For a dynamic axis of an output: the input, and its axis, that give the size. From format
   * 2 on, the input may be a scalar. */
  int64_t source;
  int64_t source_axis;
} RaddleAxis;

typedef struct RaddleParameter {
  const char *name;
  int64_t type_code; /* A DLDataTypeCode. */
  int64_t type_bits;
  int64_t rank; /* 0 for a scalar, which is passed on the host. */
  const RaddleAxis *axes;
} RaddleParameter;

/* The stride that an axis must have: `fixed`, plus `per_row` times the size of the last axis but
 * one. Any stride will do if `fixed` is RADDLE_DYNAMIC. Without strides, the last must be 1. */
typedef struct RaddleStride {
  int64_t fixed;
  int64_t per_row;
} RaddleStride;

/* How a function treats an array. What is written overlaps no other, unless this allows it. */
typedef struct RaddleUse {
  int64_t written;
  /* Two shared arrays may overlap, unless one lists the other in `apart`. */
  int64_t shared;
  int64_t apart_count;
  const int64_t *apart;
  /* The parameter that it may be, element for element, or -1. */
  int64_t replaces;
  const RaddleStride *strides; /* One for each axis, or null. */
} RaddleUse;

/* One call in progress. It starts with a pointer to the RaddleServices. The first service that
 * fails records its error here, and later ones do nothing. */
typedef struct RaddleCall RaddleCall;

/* Arguments reach compiled code as words. A scalar is one word: an integer, or the bits of a
 * float. An array is its address, then its sizes, then its strides in elements. */
typedef struct RaddleFunctionEntry {
  const char *name;
  int64_t input_count;
  int64_t output_count;
  const RaddleParameter *parameters; /* The inputs, then the outputs. */
  /* Checks the sizes and returns the bytes of workspace. It reads no array. */
  int64_t (*prepare)(RaddleCall *call, const int64_t *words);
  void (*run)(RaddleCall *call, const int64_t *words, void *workspace);
} RaddleFunctionEntry;

typedef struct RaddleKernelEntry {
  const char *name;
  const char *ptx;
  const void *cubin; /* May be null. */
} RaddleKernelEntry;

typedef struct RaddleModuleTable {
  int64_t magic;
  int64_t format;
  const char *target;
  int64_t cpu_level; /* The x86-64 level, from 1 to 4, that the code needs. */
  int64_t function_count;
  const RaddleFunctionEntry *functions;
  int64_t kernel_count;
  const RaddleKernelEntry *kernels;
  /* For each parameter of each function. If null, and in format 1, only outputs are written. */
  const RaddleUse *const *uses;
} RaddleModuleTable;

typedef void (*RaddleWorkItem)(const int64_t *words, int64_t item, void *tiles);

typedef struct RaddleServices {
  /* Refuses the call. Each "{}" in the message stands for the next value. */
  void (*refuse)(RaddleCall *call, const char *message, const int64_t *values);
  void (*zero)(RaddleCall *call, void *address, int64_t bytes);
  void (*parallel)(RaddleCall *call, RaddleWorkItem work, const int64_t *words, int64_t items,
                   int64_t tile_bytes);
  int64_t (*multiprocessors)(RaddleCall *call);
  /* Fills the 128 bytes at `map` for the array of 16-bit elements at `words`. Returns 0 if the
   * copy engine cannot read that array. */
  int64_t (*tensor_map)(RaddleCall *call, void *map, const int64_t *words, int64_t rank,
                        int64_t box_rows);
  void (*launch)(RaddleCall *call, int64_t kernel, int64_t blocks, int64_t threads,
                 int64_t shared_bytes, void **parameters);
  /* The status word, on the call's device. May be null. */
  uint32_t *(*status)(RaddleCall *call);
  /* Where the call's device has these bytes of the module's. */
  const void *(*data)(RaddleCall *call, const void *bytes, int64_t count);
  /* Like `tensor_map`, but the L2 cache fetches 256 bytes of a row at a time, and not 128. */
  int64_t (*promoted_tensor_map)(RaddleCall *call, void *map, const int64_t *words, int64_t rank,
                                 int64_t box_rows);
} RaddleServices;

#endif
