#include "Compiler/DiskCache.h"

#include "Compiler/ExternalTools.h"
#include "raddle/Compiler/Files.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/SHA256.h"

#include <link.h>

using namespace llvm;

namespace raddle {

static std::string digestOf(StringRef bytes) {
  return toHex(SHA256::hash(arrayRefFromStringRef(bytes)), /*LowerCase=*/true);
}

/// The ELF notes of the file that this code is in. They hold the linker's hash of that file.
static std::string buildIdentity() {
  auto visit = [](dl_phdr_info *file, size_t, void *result) {
    ArrayRef segments(file->dlpi_phdr, file->dlpi_phnum);
    uintptr_t here = reinterpret_cast<uintptr_t>(&buildIdentity) - file->dlpi_addr;
    if (none_of(segments, [&](const Elf64_Phdr &segment) {
          return segment.p_type == PT_LOAD && here - segment.p_vaddr < segment.p_memsz;
        }))
      return 0;
    for (const Elf64_Phdr &segment : segments)
      if (segment.p_type == PT_NOTE)
        static_cast<std::string *>(result)->append(
            reinterpret_cast<const char *>(file->dlpi_addr + segment.p_vaddr), segment.p_memsz);
    return 1;
  };
  std::string notes;
  dl_iterate_phdr(visit, &notes);
  return notes;
}

CacheEntry::CacheEntry(StringRef source, const CompileOptions &options) {
  static const std::string compiler = digestOf(buildIdentity());
  if (std::optional<std::string> chosen = sys::Process::GetEnv("RADDLE_CACHE_DIR");
      chosen && !chosen->empty())
    path = *chosen;
  else if (sys::path::cache_directory(path))
    sys::path::append(path, "raddle", "modules");
  else
    return;
  std::string ptxas = options.target == Target::Cpu ? "" : findPtxas().value_or("");
  sys::path::append(path, digestOf(formatv("{0} {1} {2} {3} {4} {5}\n{6}", compiler,
                                           nameOf(options.target), nameOf(options.planFor),
                                           options.cpuLevel, options.trapOnStall, ptxas, source)
                                       .str()));
}

// An entry is the digest of the object, a newline, and the object.
std::optional<std::string> CacheEntry::read() const {
  ErrorOr<std::unique_ptr<MemoryBuffer>> file = MemoryBuffer::getFile(
      path, /*IsText=*/false, /*RequiresNullTerminator=*/false, /*IsVolatile=*/true);
  if (!file)
    return std::nullopt;
  auto [digest, object] = (*file)->getBuffer().split('\n');
  return digest == digestOf(object) ? std::optional(object.str()) : std::nullopt;
}

void CacheEntry::write(StringRef object) const {
  if (path.empty() ||
      sys::fs::create_directories(sys::path::parent_path(path), true, sys::fs::owner_all))
    return;
  consumeError(writeFile(path, digestOf(object) + '\n' + object.str()));
}

} // namespace raddle
