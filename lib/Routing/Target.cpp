#include "raddle/Routing/Target.h"

namespace raddle {

llvm::StringRef nameOf(Target target) { return target == Target::Cpu ? "cpu" : "sm_90a"; }

llvm::Expected<Target> parseTarget(llvm::StringRef name) {
  for (Target target : {Target::Cpu, Target::Sm90a})
    if (name == nameOf(target))
      return target;
  return llvm::createStringError("target '" + name + "' is not supported; expected cpu or sm_90a");
}

} // namespace raddle
