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

#include <fcntl.h>
#include <link.h>
#include <sys/stat.h>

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

/// RADDLE_CACHE_BYTES: a whole number, perhaps of K, M, G or T, which are powers of 1,024.
static Expected<uint64_t> cacheBytes() {
  std::string chosen = sys::Process::GetEnv("RADDLE_CACHE_BYTES").value_or("");
  if (chosen.empty())
    return uint64_t{1} << 30;
  StringRef unit = chosen;
  uint64_t count = 0;
  if (!unit.consumeInteger(10, count)) {
    size_t power = unit.empty() ? 0 : StringRef("KMGT").find_insensitive(unit.front()) + 1;
    if (power != 0)
      (unit = unit.drop_front()).consume_front("i");
    if (unit.empty() || unit == "B")
      return SaturatingMultiply(count, uint64_t{1} << 10 * power);
  }
  return createStringError("RADDLE_CACHE_BYTES is '" + chosen +
                           "', expected a whole number of bytes, or a size such as 500M or 10G");
}

/// Empty if the user has no cache folder.
static Expected<SmallString<128>> cacheFolder() {
  SmallString<128> folder;
  std::string chosen = sys::Process::GetEnv("RADDLE_CACHE_DIR").value_or("");
  // A shell expands a tilde, but a Dockerfile, a service's unit or os.environ does not.
  sys::fs::expand_tilde(chosen, folder);
  if (folder.starts_with("~"))
    return createStringError("RADDLE_CACHE_DIR is '" + chosen +
                             "', but there is no such home folder");
  if (!folder.empty())
    return folder;
  // The XDG specification has an empty or relative XDG_CACHE_HOME ignored.
  if (sys::path::cache_directory(folder) && sys::path::is_absolute(folder))
    sys::path::append(folder, "raddle", "modules");
  else if (sys::path::home_directory(folder))
    sys::path::append(folder, ".cache", "raddle", "modules");
  else
    folder.clear();
  return folder;
}

/// Its path and its time, so that kernels are assembled again once it has been upgraded.
static std::string ptxasIdentity() {
  std::optional<Ptxas> ptxas = findPtxas();
  if (!ptxas)
    return "";
  sys::fs::file_status status;
  std::ignore = sys::fs::status(ptxas->path, status);
  return formatv("{0} {1} {2}", ptxas->path, ptxas->chosen,
                 sys::toTimeT(status.getLastModificationTime()));
}

Expected<CacheEntry> CacheEntry::find(StringRef source, const CompileOptions &options) {
  static const std::string compiler = digestOf(buildIdentity());
  CacheEntry entry;
  if (Error error = cacheBytes().moveInto(entry.folderBytes))
    return error;
  if (Error error = cacheFolder().moveInto(entry.path))
    return error;
  if (entry.path.empty())
    return entry;
  std::string ptxas = infoOf(options.target).isGpu ? ptxasIdentity() : "";
  sys::path::append(
      entry.path,
      digestOf(formatv("{0} {1} {2} {3} {4} {5} {6}\n{7}", compiler, nameOf(options.target),
                       nameOf(options.planFor), options.multiprocessors.value_or(kMultiprocessors),
                       options.cpuLevel, options.trapOnStall, ptxas, source)
                   .str()));
  return entry;
}

/// It covers the entry's name too, so that one program's object never passes for another's.
std::string CacheEntry::digestFor(StringRef object) const {
  return digestOf((sys::path::filename(path) + object).str());
}

// An entry is a digest, a newline, and the object.
std::optional<std::string> CacheEntry::read() const {
  ErrorOr<std::unique_ptr<MemoryBuffer>> file = MemoryBuffer::getFile(
      path, /*IsText=*/false, /*RequiresNullTerminator=*/false, /*IsVolatile=*/true);
  if (!file)
    return std::nullopt;
  auto [digest, object] = (*file)->getBuffer().split('\n');
  if (digest != digestFor(object))
    return std::nullopt;
  // Its time says when it was last used.
  utimensat(AT_FDCWD, std::string(path).c_str(), nullptr, 0);
  return object.str();
}

/// Removes the entries that were used least lately until the rest fit, and what killed writers
/// left.
static void trim(StringRef folder, uint64_t most) {
  constexpr size_t kDigestLength = 64;
  std::vector<std::tuple<sys::TimePoint<>, uint64_t, std::string>> entries;
  std::error_code code;
  for (sys::fs::directory_iterator file(folder, code), end; !code && file != end;
       file.increment(code)) {
    // The folder may hold other files.
    auto [name, rest] = sys::path::filename(file->path()).split('.');
    ErrorOr<sys::fs::basic_file_status> status = file->status();
    if (!status || status->type() != sys::fs::file_type::regular_file ||
        name.size() != kDigestLength || !all_of(name, isHexDigit))
      continue;
    if (rest.empty())
      entries.emplace_back(status->getLastModificationTime(), status->getSize(), file->path());
    else if (rest.ends_with(".tmp") &&
             std::chrono::system_clock::now() - status->getLastModificationTime() >
                 std::chrono::hours(1))
      std::ignore = sys::fs::remove(file->path());
  }
  sort(entries, std::greater());
  uint64_t total = 0;
  for (const auto &[time, bytes, path] : entries)
    if (total += bytes; total > most)
      std::ignore = sys::fs::remove(path);
}

void CacheEntry::write(StringRef object) const {
  if (path.empty() ||
      sys::fs::create_directories(sys::path::parent_path(path), true, sys::fs::owner_all))
    return;
  consumeError(writeFile(path, digestFor(object) + '\n' + object.str()));
  trim(sys::path::parent_path(path), folderBytes);
}

} // namespace raddle
