#pragma once

#include "mlir/Pass/Pass.h"

namespace raddle {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "raddle/Conversion/Passes.h.inc"

} // namespace raddle
