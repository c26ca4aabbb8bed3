#include "Driver.h"

#include <dlfcn.h>

namespace raddle::runtime {

// The values of cuda.h's enumerators.
constexpr int kErrorOutOfMemory = 2, kErrorStubLibrary = 34, kErrorNoDevice = 100;

void *Driver::open() {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library)
    throw NoGpu("no CUDA driver was found, so nothing can run on a GPU (" + std::string(dlerror()) +
                ")");
  return library;
}

void *Driver::findIfPresent(const char *name) const { return dlsym(library, name); }

void *Driver::find(const char *name) const {
  void *symbol = findIfPresent(name);
  if (!symbol)
    fail(RADDLE_NO_DEVICE, "the CUDA driver has no ", name, "; it must be for CUDA 12 or later");
  return symbol;
}

std::string Driver::describe(int result) const {
  const char *text = nullptr;
  getErrorString(result, &text);
  return text ? text : "error " + std::to_string(result);
}

Driver::Driver() {
  int result = init(0);
  if (result == kErrorNoDevice || result == kErrorStubLibrary)
    throw NoGpu("the CUDA driver has no GPU to offer: " + describe(result));
  if (result != 0)
    fail(RADDLE_NO_DEVICE, "the CUDA driver failed to start: ", describe(result));
  getVersion(&version);
}

const Driver &driver() {
  static const Driver instance;
  return instance;
}

void check(int result, const char *doing) {
  if (result != 0)
    fail(result == kErrorOutOfMemory ? RADDLE_OUT_OF_MEMORY : RADDLE_DEVICE_ERROR,
         "CUDA failed to ", doing, ": ", driver().describe(result));
}

} // namespace raddle::runtime
