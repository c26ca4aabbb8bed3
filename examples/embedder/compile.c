/* Compiles its argument, and calls it on 1, 2 and 3. */
#include <raddle-c/compiler.h>

#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
  RaddleModule *module;
  float x[] = {1, 2, 3}, y[3];
  int64_t size = 3;
  DLTensor in = {x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, NULL, 0}, out = in;
  out.data = y;
  if (raddle_compile((RaddleSource){argv[1], strlen(argv[1]), "given"}, "cpu", NULL, &module) ||
      raddle_call(raddle_module_function(module, 0), &in, 1, &out, 1, NULL, 0, NULL)) {
    puts(raddle_last_error());
    return 1;
  }
  printf("%g %g %g\n", y[0], y[1], y[2]);
  raddle_module_free(module);
  return 0;
}
