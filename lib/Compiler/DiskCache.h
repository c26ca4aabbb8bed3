// Compiled objects, kept between processes. The cache only saves time, so a damaged entry or a
// folder that cannot be written fails no call.
#pragma once

#include "raddle/Compiler/Pipelines.h"
#include "llvm/ADT/SmallString.h"

namespace raddle {

/// The entry of one program, under one set of options, for this build of the compiler. It is in
/// RADDLE_CACHE_DIR, or else in `raddle` under the user's cache folder.
class CacheEntry {
public:
  /// Fails if RADDLE_CACHE_DIR or RADDLE_CACHE_BYTES makes no sense.
  static llvm::Expected<CacheEntry> find(llvm::StringRef source, const CompileOptions &options);

  /// Nothing if the entry is missing or damaged.
  std::optional<std::string> read() const;
  /// Others see the whole entry or none of it.
  void write(llvm::StringRef object) const;

private:
  std::string digestFor(llvm::StringRef object) const;

  uint64_t folderBytes = 0;
  /// Empty if there is no cache.
  llvm::SmallString<128> path;
};

} // namespace raddle
