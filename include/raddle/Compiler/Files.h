#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

namespace raddle {

/// Reads a file, or standard input for "-". Errors name the path.
llvm::Expected<std::string> readFile(llvm::StringRef path);

/// Replaces a file whole, or leaves it as it was; "-" is standard output. Unlike LLVM's own
/// writers, it installs no signal handlers in the host program.
llvm::Error writeFile(llvm::StringRef path, llvm::StringRef contents);

/// The same for several paths, each with its contents. If one cannot be written, none is replaced.
llvm::Error writeFiles(llvm::ArrayRef<std::pair<llvm::StringRef, llvm::StringRef>> files);

/// Whether writing `output` would change the file `input`, under whatever names and links. "-" is
/// the file that standard input or output has been redirected to.
bool overwrites(llvm::StringRef output, llvm::StringRef input);

} // namespace raddle
