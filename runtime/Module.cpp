#include "Module.h"

#include "Failure.h"
#include "SharedObject.h"

#include <cstring>
#include <dlfcn.h>

using namespace raddle::runtime;

static int64_t cpuLevel() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2"))
    return 1;
  bool wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
              __builtin_cpu_supports("avx512vl");
  return wide ? 4 : 3;
}

static std::vector<RaddleUse> usesOf(const RaddleModuleTable &table, int64_t function) {
  const RaddleFunctionEntry &entry = table.functions[function];
  int64_t count = entry.input_count + entry.output_count;
  if (table.format >= 2 && table.uses)
    return {table.uses[function], table.uses[function] + count};
  std::vector<RaddleUse> uses(count, {0, 0, 0, nullptr, -1, nullptr});
  for (int64_t i = entry.input_count; i < count; ++i)
    uses[i].written = 1;
  return uses;
}

RaddleModule::RaddleModule(const RaddleModuleTable &table, std::shared_ptr<void> owner)
    : owner(std::move(owner)), table(table) {
  if (table.magic != RADDLE_MODULE_MAGIC)
    fail(RADDLE_BAD_MODULE, "this is not a Raddle module's table");
  if (table.format < 1 || table.format > RADDLE_MODULE_FORMAT)
    fail(RADDLE_BAD_MODULE, "the module has format ", table.format,
         ", but this runtime reads formats 1 to ", RADDLE_MODULE_FORMAT, "; upgrade Raddle");
  bool hopper = std::strcmp(table.target, "sm_90a") == 0;
  onGpu = hopper || std::strcmp(table.target, "sm_80") == 0;
  if (!onGpu && std::strcmp(table.target, "cpu") != 0)
    fail(RADDLE_BAD_MODULE, "the module is for ", table.target, ", which this runtime cannot run");
  if (table.cpu_level > cpuLevel())
    fail(RADDLE_NO_DEVICE, "the module needs an x86-64-v", table.cpu_level,
         " processor, and this is none");
  for (int64_t i = 0; i < table.function_count; ++i)
    functions.push_back({this, &table.functions[i], usesOf(table, i)});
  for (int64_t i = 0; i < table.kernel_count; ++i)
    kernels.emplace_back(table.kernels[i], hopper, /*waits=*/hopper && table.format >= 2);
}

std::unique_ptr<RaddleModule> RaddleModule::load(const char *path) {
  std::shared_ptr<void> object = openSharedObject(path);
  const void *table = dlsym(object.get(), RADDLE_MODULE_SYMBOL);
  if (!table)
    fail(RADDLE_BAD_MODULE, path, " is not a Raddle module");
  return std::make_unique<RaddleModule>(*static_cast<const RaddleModuleTable *>(table), object);
}
