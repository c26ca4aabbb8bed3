#include "Compiler/ExternalTools.h"

#include "raddle/Compiler/Files.h"
#include "raddle/Compiler/Program.h"
#include "raddle/Support/Seal.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CRC.h"
#include "llvm/Support/Errno.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/Program.h"

#include <mutex>
#include <sys/wait.h>

using namespace llvm;

namespace raddle {

static std::string contentsOf(StringRef path) {
  ErrorOr<std::unique_ptr<MemoryBuffer>> buffer = MemoryBuffer::getFile(path);
  return buffer ? (*buffer)->getBuffer().str() : "";
}

namespace {
struct Interrupted : ErrorInfo<Interrupted, StringError> {
  using ErrorInfo::ErrorInfo;
  static inline char ID = 0;
};
} // namespace

/// TMPDIR often names a folder that is gone, as it does after a batch job. Compilers then use /tmp.
static SmallString<128> temporaryFolder() {
  SmallString<128> folder;
  sys::path::system_temp_directory(/*erasedOnReboot=*/true, folder);
  return sys::fs::is_directory(folder) && sys::fs::can_write(folder) ? folder.str() : "/tmp";
}

static bool isWholeElf(StringRef file) {
  Elf64_Ehdr header;
  if (!file.starts_with(ELFMAG) || file.size() < sizeof header)
    return false;
  std::memcpy(&header, file.data(), sizeof header);
  return file.size() >= std::max(header.e_shoff + uint64_t{header.e_shnum} * header.e_shentsize,
                                 header.e_phoff + uint64_t{header.e_phnum} * header.e_phentsize);
}

/// The child's wait status. It is 0 in a program that ignores SIGCHLD or reaps all children itself,
/// where sys::Wait would report a failure. The output alone then tells how the tool ended.
static int statusOf(const sys::ProcessInfo &child) {
  int status = 0;
  sys::RetryAfterSignal(-1, waitpid, child.Pid, &status, 0);
  return status;
}

/// Runs `tool flags... INPUT -o OUTPUT` on temporary files, with no shell, and returns the output,
/// an ELF file.
static Expected<std::string> runTool(StringRef tool, ArrayRef<StringRef> flags, StringRef input,
                                     StringRef inputSuffix, std::string *log = nullptr) {
  enum File : uint8_t { kInput, kOutput, kLog };
  const StringRef suffixes[] = {inputSuffix, "out", "log"};
  SmallString<128> folder = temporaryFolder(), paths[3];
  FileRemover removers[3];
  for (File file : {kInput, kOutput, kLog}) {
    if (std::error_code code =
            sys::fs::createUniqueFile(folder + "/raddle-%%%%%%%%." + suffixes[file], paths[file],
                                      sys::fs::owner_read | sys::fs::owner_write))
      return createStringError("cannot make a temporary file in " + folder + ": " + code.message());
    removers[file].setFile(paths[file]);
  }
  if (Error error = writeFile(paths[kInput], input))
    return error;

  SmallVector<StringRef> command = {tool};
  append_range(command, flags);
  command.append({paths[kInput], "-o", paths[kOutput]});
  std::string problem;
  sys::ProcessInfo child = sys::ExecuteNoWait(tool, command, std::nullopt,
                                              {StringRef(), paths[kLog], paths[kLog]}, 0, &problem);
  if (child.Pid == sys::ProcessInfo::InvalidPid)
    return createStringError(tool + " failed: " + problem);
  int status = statusOf(child);
  if (WIFSIGNALED(status) && WTERMSIG(status) == SIGINT)
    return make_error<Interrupted>(tool + " was interrupted", inconvertibleErrorCode());
  if (WIFSIGNALED(status))
    problem = strsignal(WTERMSIG(status)) + std::string("\n");
  std::string output = contentsOf(paths[kOutput]);
  if (status != 0 || !isWholeElf(output))
    return createStringError(tool + " failed: " + problem + contentsOf(paths[kLog]));
  if (log)
    *log = contentsOf(paths[kLog]);
  return output;
}

static std::mutex preferring;
static std::string preferredPtxas;

void preferPtxas(StringRef path) {
  std::scoped_lock lock(preferring);
  preferredPtxas = path;
}

std::optional<Ptxas> findPtxas() {
  if (std::optional<std::string> chosen = sys::Process::GetEnv("RADDLE_PTXAS")) {
    if (chosen->empty())
      return std::nullopt;
    SmallString<128> path;
    sys::fs::expand_tilde(*chosen, path);
    ErrorOr<std::string> found = sys::findProgramByName(path);
    return Ptxas{found ? *found : *chosen, /*chosen=*/true};
  }
  if (std::scoped_lock lock(preferring); sys::fs::can_execute(preferredPtxas))
    return Ptxas{preferredPtxas};
  if (ErrorOr<std::string> onPath = sys::findProgramByName("ptxas"))
    return Ptxas{*onPath};
  for (const std::optional<std::string> &home :
       {sys::Process::GetEnv("CUDA_HOME"), {"/usr/local/cuda"}})
    if (home && sys::fs::can_execute(*home + "/bin/ptxas"))
      return Ptxas{*home + "/bin/ptxas"};
  return std::nullopt;
}

Expected<Assembled> assemble(const Ptxas &ptxas, StringRef ptx, StringRef chip) {
  std::string log;
  Expected<std::string> cubin = runTool(ptxas.path, {"-arch", chip}, ptx, "ptx", &log);
  if (cubin)
    return Assembled{*cubin, StringRef(log).contains("instructions are serialized")};
  if (cubin.errorIsA<Interrupted>())
    return cubin.takeError();
  std::string problem = toString(cubin.takeError());
  if (!ptxas.chosen)
    return Assembled();
  return createStringError(problem + "\nSet RADDLE_PTXAS to a ptxas of CUDA 12 or later, or to "
                                     "nothing to leave assembly to the driver.");
}

static uint32_t crc(uint32_t soFar, std::string_view bytes) {
  return crc32(soFar, arrayRefFromStringRef(bytes));
}

Expected<std::string> linkSharedObject(StringRef object) {
  for (StringRef name : {"ld", "ld.lld", "cc"}) {
    if (ErrorOr<std::string> linker = sys::findProgramByName(name)) {
      Expected<std::string> file = runTool(*linker, {"-shared"}, object, "o");
      return file ? Seal(*file, crc).sealedFile() : std::move(file);
    }
  }
  return createStringError("a shared object needs a linker, but PATH has no ld, ld.lld or cc");
}

} // namespace raddle
