/* Calls attention.mlir, compiled ahead of time for the CPU, with the runtime alone:
 *
 *   raddle-compile attention.mlir --target=cpu --emit=shared -o attention.so
 *   cc call.c -I$RADDLE/include -L$RADDLE/lib -Wl,-rpath,$RADDLE/lib -lraddle_runtime -o call
 *   ./call attention.so
 *
 * RADDLE is the folder that Raddle is installed in.
 */
#include <raddle-c/runtime.h>

#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 4, DIM = 128 };

static void check(RaddleStatus status) {
  if (status != RADDLE_OK) {
    fprintf(stderr, "%s\n", raddle_last_error());
    exit(1);
  }
}

int main(int argc, char **argv) {
  RaddleModule *module;
  const RaddleFunction *prefill;
  check(raddle_module_load(argc > 1 ? argv[1] : "attention.so", &module));
  check(raddle_module_find(module, "prefill", &prefill));

  /* With q = 0 every score is 0, so a row's lse is the log of the number of keys that it sees. */
  static uint16_t q[8][ROWS][DIM], kv[2][ROWS][DIM], out[8][ROWS][DIM];
  static float lse[8][ROWS];
  int64_t q_shape[] = {1, 8, ROWS, DIM}, kv_shape[] = {1, 2, ROWS, DIM};
  const DLDevice cpu = {kDLCPU, 0};
  const DLDataType bf16 = {kDLBfloat, 16, 1}, f32 = {kDLFloat, 32, 1};
  DLTensor inputs[] = {{q, cpu, 4, bf16, q_shape, NULL, 0},
                       {kv, cpu, 4, bf16, kv_shape, NULL, 0},
                       {kv, cpu, 4, bf16, kv_shape, NULL, 0}};
  DLTensor outputs[] = {{out, cpu, 4, bf16, q_shape, NULL, 0},
                        {lse, cpu, 3, f32, q_shape, NULL, 0}};

  size_t bytes;
  check(raddle_workspace_bytes(prefill, inputs, 3, &bytes));
  void *workspace = malloc(bytes);
  check(raddle_call(prefill, inputs, 3, outputs, 2, workspace, bytes, NULL));
  printf("lse: %.4f %.4f %.4f %.4f\n", lse[0][0], lse[0][1], lse[0][2], lse[0][3]);

  free(workspace);
  raddle_module_free(module);
  return 0;
}
