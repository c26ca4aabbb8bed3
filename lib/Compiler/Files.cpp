#include "raddle/Compiler/Files.h"

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"

#include <filesystem>
#include <map>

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

namespace {

/// A file's new contents, which wait beside it until all are written.
class Replacement {
public:
  std::error_code prepare(StringRef path, StringRef contents) {
    std::error_code code;
    target = std::filesystem::weakly_canonical(path.str(), code);
    // Only a link to a file that does not exist yet is left. A loop of links has failed above.
    while (!code && sys::fs::is_symlink_file(target.string()))
      target = target.parent_path() / std::filesystem::read_symlink(target, code);
    if (code)
      return code;
    // The disk cache knows its leftovers by how they start, and a whole name may leave no room.
    constexpr size_t kMostKept = 200;
    sys::fs::createUniquePath(".%%%%%%%%.tmp", temporary, /*MakeAbsolute=*/false);
    std::string start = target.filename().string().substr(0, kMostKept);
    temporary = (target.parent_path() / (start + temporary.c_str())).string();
    remover.setFile(temporary);
    code = writeInPlace(temporary, contents);
    ErrorOr<sys::fs::perms> mode = sys::fs::getPermissions(target.string());
    return code || !mode ? code : sys::fs::setPermissions(temporary, *mode);
  }

  std::error_code commit() { return sys::fs::rename(temporary, target.string()); }

private:
  std::filesystem::path target;
  SmallString<128> temporary;
  FileRemover remover;
};

} // namespace

Error writeFiles(ArrayRef<std::pair<StringRef, StringRef>> files) {
  auto failure = [](StringRef path, std::error_code code) {
    return createStringError("cannot write " + path + ": " + code.message());
  };
  std::map<StringRef, Replacement> waiting;
  for (const auto &[path, contents] : files) {
    bool stream = path == "-" || (sys::fs::exists(path) && !sys::fs::is_regular_file(path));
    if (std::error_code code =
            stream ? writeInPlace(path, contents) : waiting[path].prepare(path, contents))
      return failure(path, code);
  }
  for (auto &[path, replacement] : waiting)
    if (std::error_code code = replacement.commit())
      return failure(path, code);
  return Error::success();
}

Error writeFile(StringRef path, StringRef contents) { return writeFiles({{path, contents}}); }

bool overwrites(StringRef output, StringRef input) {
  StringRef read = input == "-" ? "/dev/stdin" : input;
  return sys::fs::is_regular_file(read) &&
         sys::fs::equivalent(read, output == "-" ? "/dev/stdout" : output);
}

} // namespace raddle
