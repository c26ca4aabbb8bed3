#include "Module.h"

#include "Failure.h"

#include <cstring>
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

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

namespace {

/// A shared object, opened through a descriptor: dlopen would answer a path that it has seen
/// before with the old code, even if the file has been replaced since.
struct SharedObject {
  SharedObject() = default;
  SharedObject(const SharedObject &) = delete;
  SharedObject &operator=(const SharedObject &) = delete;

  ~SharedObject() {
    if (handle)
      dlclose(handle);
    // While another module has the same file loaded, the descriptor's name must not be reused.
    if (void *still = handle ? dlopen(name().c_str(), RTLD_NOW | RTLD_NOLOAD) : nullptr)
      dlclose(still);
    else if (descriptor >= 0)
      close(descriptor);
  }

  std::string name() const { return "/proc/self/fd/" + std::to_string(descriptor); }

  int descriptor = -1;
  void *handle = nullptr;
};

/// dlopen crashes on a file that was cut short.
void checkWhole(int descriptor, const char *path) {
  struct stat file = {};
  Elf64_Ehdr header = {};
  if (fstat(descriptor, &file) != 0 ||
      pread(descriptor, &header, sizeof header, 0) != sizeof header ||
      std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_type != ET_DYN)
    fail(RADDLE_BAD_MODULE, path, " is not a shared object; make one with --emit=shared");
  if (header.e_shoff + uint64_t{header.e_shnum} * header.e_shentsize >
      static_cast<uint64_t>(file.st_size))
    fail(RADDLE_BAD_MODULE, path, " is cut short");
}

} // namespace

std::unique_ptr<RaddleModule> RaddleModule::load(const char *path) {
  auto object = std::make_shared<SharedObject>();
  object->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (object->descriptor < 0)
    fail(RADDLE_BAD_MODULE, "cannot open ", path, ": ", std::strerror(errno));
  checkWhole(object->descriptor, path);
  object->handle = dlopen(object->name().c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!object->handle)
    fail(RADDLE_BAD_MODULE, "cannot load ", path, ": ", dlerror());
  const void *table = dlsym(object->handle, RADDLE_MODULE_SYMBOL);
  if (!table)
    fail(RADDLE_BAD_MODULE, path, " is not a Raddle module");
  return std::make_unique<RaddleModule>(*static_cast<const RaddleModuleTable *>(table), object);
}
