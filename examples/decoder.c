/* Runs decoder.mlir, compiled ahead of time for the CPU, with the runtime alone:
 *
 *   raddle-compile decoder.mlir --target=cpu --emit=shared -o decoder.so
 *   cc decoder.c -I$RADDLE/include -L$RADDLE/lib -Wl,-rpath,$RADDLE/lib -lraddle_runtime -o decoder
 *   ./decoder decoder.so TOKENS < inputs > output
 *
 * It takes one prompt. `inputs` has the bytes of each array of floats, in the order of the
 * arguments; the caches start empty, and the indices are made here. */
#include <raddle-c/runtime.h>

#include <stdio.h>
#include <stdlib.h>

enum { INPUTS = 19, K_CACHE = 10, V_CACHE, COS, SIN, POSITIONS, SLOTS, OFFSETS, LENGTHS, TABLE };
enum { PAGE = 16, MOST_TOKENS = 4096 };

static void require(int holds, const char *otherwise) {
  if (!holds) {
    fprintf(stderr, "%s\n", otherwise ? otherwise : raddle_last_error());
    exit(1);
  }
}

int main(int argc, char **argv) {
  int64_t tokens = argc == 3 ? strtol(argv[2], NULL, 10) : 0, pages = (tokens + PAGE - 1) / PAGE;
  require(tokens > 0 && tokens <= MOST_TOKENS, "usage: decoder MODULE TOKENS, with 1 to 4096");
  RaddleModule *module;
  const RaddleFunction *layer;
  require(raddle_module_load(argv[1], &module) == RADDLE_OK, NULL);
  require(raddle_module_find(module, "layer", &layer) == RADDLE_OK, NULL);
  require(raddle_function_input_count(layer) == INPUTS, "the module is not decoder.mlir");

  /* The module says what each array holds, and the sizes that are static. The output comes last. */
  static DLTensor arrays[INPUTS + 1];
  static int64_t shapes[INPUTS + 1][RADDLE_MAX_RANK], nhd[] = {PAGE * 128L, 64, 128, 1};
  size_t count = 0;
  for (int i = 0; i <= INPUTS; ++i) {
    const RaddleParameter *p = raddle_function_parameter(layer, i);
    int is_cache = i == K_CACHE || i == V_CACHE;
    int64_t dynamic = is_cache ? pages : i == OFFSETS ? 2 : i == LENGTHS || i == TABLE ? 1 : tokens;
    count = 1;
    for (int axis = 0; axis < p->rank; ++axis) {
      int64_t size = p->axes[axis].size;
      count *= shapes[i][axis] = size != RADDLE_DYNAMIC ? size : axis == 0 ? dynamic : pages;
    }
    void *data = calloc(count, p->type_bits / 8);
    require(data != NULL, "out of memory");
    if (i < POSITIONS && !is_cache)
      require(fread(data, p->type_bits / 8, count, stdin) == count, "the inputs are cut short");
    for (size_t n = 0; p->type_code == kDLInt && n < count; ++n)
      ((int32_t *)data)[n] = (int32_t)(i == LENGTHS ? tokens : i == OFFSETS ? n * tokens : n);
    DLDataType type = {p->type_code, p->type_bits, 1};
    arrays[i] =
        (DLTensor){data, {kDLCPU, 0}, (int)p->rank, type, shapes[i], is_cache ? nhd : NULL, 0};
  }

  size_t bytes;
  require(raddle_workspace_bytes(layer, arrays, INPUTS, &bytes) == RADDLE_OK, NULL);
  void *workspace = malloc(bytes);
  RaddleStatus status =
      raddle_call(layer, arrays, INPUTS, &arrays[INPUTS], 1, workspace, bytes, NULL);
  require(status == RADDLE_OK, NULL);
  require(fwrite(arrays[INPUTS].data, 2, count, stdout) == count, "cannot write the output");
  free(workspace);
  raddle_module_free(module);
  return 0;
}
