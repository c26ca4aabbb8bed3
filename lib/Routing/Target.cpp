#include "raddle/Routing/Target.h"

namespace raddle {

llvm::StringRef nameOf(Target target) {
  return target == Target::Cpu ? "cpu" : target == Target::Sm80 ? "sm_80" : "sm_90a";
}

llvm::Expected<Target> parseTarget(llvm::StringRef name) {
  for (Target target : {Target::Cpu, Target::Sm90a, Target::Sm80})
    if (name == nameOf(target))
      return target;
  return llvm::createStringError("target '" + name +
                                 "' is not supported; expected cpu, sm_90a or sm_80");
}

} // namespace raddle
