#include "raddle/Compiler/Files.h"

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"

using namespace llvm;

namespace raddle {

Expected<std::string> readFile(StringRef path) {
  ErrorOr<std::unique_ptr<MemoryBuffer>> buffer = MemoryBuffer::getFileOrSTDIN(path);
  if (!buffer)
    return createStringError("cannot read " + path + ": " + buffer.getError().message());
  return (*buffer)->getBuffer().str();
}

static std::error_code writeInPlace(StringRef path, StringRef contents) {
  std::error_code code;
  raw_fd_ostream out(path, code);
  if (code)
    return code;
  out << contents;
  out.flush();
  code = out.error();
  out.clear_error();
  return code;
}

static std::error_code replace(StringRef path, StringRef contents) {
  SmallString<128> target, temporary;
  if (sys::fs::real_path(path, target))
    target = path;
  sys::fs::createUniquePath(".%%%%%%%%.tmp", temporary, /*MakeAbsolute=*/false);
  temporary.insert(temporary.begin(), target.begin(), target.end());
  FileRemover remover(temporary);
  std::error_code code = writeInPlace(temporary, contents);
  return code ? code : sys::fs::rename(temporary, target);
}

Error writeFile(StringRef path, StringRef contents) {
  bool stream = path == "-" || (sys::fs::exists(path) && !sys::fs::is_regular_file(path));
  if (std::error_code code = stream ? writeInPlace(path, contents) : replace(path, contents))
    return createStringError("cannot write " + path + ": " + code.message());
  return Error::success();
}

bool overwrites(StringRef output, StringRef input) {
  StringRef read = input == "-" ? "/dev/stdin" : input;
  return sys::fs::is_regular_file(read) &&
         sys::fs::equivalent(read, output == "-" ? "/dev/stdout" : output);
}

} // namespace raddle
