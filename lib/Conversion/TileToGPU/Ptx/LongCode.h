// What the GPU lowering tells LLVM's back end about a kernel.
#pragma once

#include "llvm/ADT/StringRef.h"

namespace raddle {

/// An LLVM attribute of a kernel that has many hundreds of scalar ops in one block.
inline constexpr llvm::StringLiteral kLongCodeAttr = "raddle-long-code";

} // namespace raddle
