#include "SharedObject.h"

#include "Failure.h"
#include "raddle/Support/Seal.h"

#include <cstdio>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <zlib.h>

namespace raddle::runtime {
namespace {

struct OpenFile {
  OpenFile(int descriptor, const char *mode)
      : stream(descriptor < 0 ? nullptr : fdopen(descriptor, mode)) {
    if (stream)
      fstat(descriptor, &status);
  }
  OpenFile(const OpenFile &) = delete;
  OpenFile &operator=(const OpenFile &) = delete;
  ~OpenFile() {
    if (stream)
      std::fclose(stream);
  }

  FILE *stream;
  struct stat status = {};
};

uint32_t crc(uint32_t soFar, std::string_view bytes) {
  return crc32_z(soFar, reinterpret_cast<const Bytef *>(bytes.data()), bytes.size());
}

/// A file without a seal is checked by its table of sections alone, which linkers write last.
bool hasSections(std::string_view file, const Elf64_Ehdr &header) {
  return header.e_shnum == 0 || file.find_first_not_of('\0', header.e_shoff) != file.npos;
}

/// dlopen trusts its file, and crashes on one that is damaged.
std::string readChecked(const char *path) {
  OpenFile file(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), "r");
  if (!file.stream)
    fail(RADDLE_BAD_MODULE, "cannot open ", path, ": ", std::strerror(errno));
  Elf64_Ehdr header = {};
  if (!S_ISREG(file.status.st_mode) || std::fread(&header, sizeof header, 1, file.stream) != 1 ||
      std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_type != ET_DYN)
    fail(RADDLE_BAD_MODULE, path, " is not a shared object; make one with --emit=shared");
  std::string bytes(file.status.st_size, '\0');
  std::rewind(file.stream);
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.stream));
  if (bytes.size() < std::max<uint64_t>(sizeof header, header.e_shoff + uint64_t{header.e_shnum} *
                                                                            header.e_shentsize))
    fail(RADDLE_BAD_MODULE, path, " is cut short");
  if (Seal(bytes, crc).isBroken())
    fail(RADDLE_BAD_MODULE, path, " is damaged: it does not match its digest");
  if (!hasSections(bytes, header))
    fail(RADDLE_BAD_MODULE, path, " is damaged: its end has been zeroed");
  return bytes;
}

/// dlopen answers a path that it has seen before with the old code, and descriptors' numbers are
/// reused. So the path also spells out the bits of the file's inode, in steps that lead nowhere.
std::string uniquePath(const OpenFile &file) {
  std::string path = "/proc/self/fd/";
  for (ino_t bits = file.status.st_ino; bits != 0; bits /= 2)
    path += bits % 2 == 0 ? "/" : "./";
  return path + std::to_string(fileno(file.stream));
}

} // namespace

std::shared_ptr<void> openSharedObject(const char *path) {
  std::string bytes = readChecked(path);
  OpenFile copy(memfd_create("raddle module", MFD_CLOEXEC), "w");
  if (!copy.stream || std::fwrite(bytes.data(), bytes.size(), 1, copy.stream) != 1 ||
      std::fflush(copy.stream) != 0)
    fail(RADDLE_BAD_MODULE, "cannot load ", path, ": ", std::strerror(errno));
  void *handle = dlopen(uniquePath(copy).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle)
    fail(RADDLE_BAD_MODULE, "cannot load ", path, ": ", dlerror());
  return {handle, dlclose};
}

} // namespace raddle::runtime
