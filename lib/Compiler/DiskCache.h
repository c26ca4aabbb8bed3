// Compiled objects, kept between processes. The cache only saves time: it never fails a call.
#pragma once

#include "raddle/Compiler/Pipelines.h"
#include "llvm/ADT/SmallString.h"

namespace raddle {

/// The entry of one program, under one set of options, for this build of the compiler. It is in
/// RADDLE_CACHE_DIR, or else in `raddle` under the user's cache folder.
class CacheEntry {
public:
  CacheEntry(llvm::StringRef source, const CompileOptions &options);

  /// Nothing if the entry is missing or damaged.
  std::optional<std::string> read() const;
  /// Others see the whole entry or none of it.
  void write(llvm::StringRef object) const;

private:
  /// Empty if there is no cache.
  llvm::SmallString<128> path;
};

} // namespace raddle
