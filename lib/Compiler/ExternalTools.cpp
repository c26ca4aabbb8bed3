#include "Compiler/ExternalTools.h"

#include "raddle/Compiler/Files.h"
#include "raddle/Compiler/Program.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/Program.h"

using namespace llvm;

namespace raddle {

static std::string contentsOf(StringRef path) {
  ErrorOr<std::unique_ptr<MemoryBuffer>> buffer = MemoryBuffer::getFile(path);
  return buffer ? (*buffer)->getBuffer().str() : "";
}

/// Runs `tool flags... INPUT -o OUTPUT` on temporary files, with no shell, and returns the output.
static Expected<std::string> runTool(StringRef tool, ArrayRef<StringRef> flags, StringRef input,
                                     StringRef inputSuffix) {
  enum File : uint8_t { kInput, kOutput, kLog };
  const StringRef suffixes[] = {inputSuffix, "out", "log"};
  SmallString<128> paths[3];
  FileRemover removers[3];
  for (File file : {kInput, kOutput, kLog}) {
    if (std::error_code code = sys::fs::createTemporaryFile("raddle", suffixes[file], paths[file]))
      return createStringError("cannot make a temporary file: " + code.message());
    removers[file].setFile(paths[file]);
  }
  if (Error error = writeFile(paths[kInput], input))
    return error;

  SmallVector<StringRef> command = {tool};
  append_range(command, flags);
  command.append({paths[kInput], "-o", paths[kOutput]});
  std::string problem;
  if (sys::ExecuteAndWait(tool, command, std::nullopt, {StringRef(), paths[kLog], paths[kLog]}, 0,
                          0, &problem) != 0)
    return createStringError(tool + " failed: " + problem + contentsOf(paths[kLog]));
  return contentsOf(paths[kOutput]);
}

std::optional<std::string> findPtxas() {
  if (std::optional<std::string> chosen = sys::Process::GetEnv("RADDLE_PTXAS"))
    return chosen->empty() ? std::nullopt : chosen;
  if (ErrorOr<std::string> onPath = sys::findProgramByName("ptxas"))
    return *onPath;
  for (const std::optional<std::string> &home :
       {sys::Process::GetEnv("CUDA_HOME"), {"/usr/local/cuda"}})
    if (home && sys::fs::can_execute(*home + "/bin/ptxas"))
      return *home + "/bin/ptxas";
  return std::nullopt;
}

Expected<std::string> assemble(StringRef ptxas, StringRef ptx, StringRef chip) {
  return runTool(ptxas, {"-arch", chip}, ptx, "ptx");
}

Expected<std::string> linkSharedObject(StringRef object) {
  for (StringRef name : {"ld", "ld.lld", "cc"})
    if (ErrorOr<std::string> linker = sys::findProgramByName(name))
      return runTool(*linker, {"-shared"}, object, "o");
  return createStringError("a shared object needs a linker, but PATH has no ld, ld.lld or cc");
}

} // namespace raddle
