#pragma once

#include <memory>

namespace raddle::runtime {

/// Checks the file and loads a private copy of it, so that nothing that later happens to the file
/// reaches the code. Returns a handle for dlsym, which holds no descriptor.
std::shared_ptr<void> openSharedObject(const char *path);

} // namespace raddle::runtime
