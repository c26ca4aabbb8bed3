#include "raddle/Routing/Target.h"

namespace raddle {

llvm::StringRef nameOf(Target target) {
  switch (target) {
  case Target::Cpu:
    return "cpu";
  case Target::Sm90a:
    return "sm_90a";
  case Target::Sm80:
    return "sm_80";
  }
}

llvm::Expected<Target> parseTarget(llvm::StringRef name) {
  for (Target target : {Target::Cpu, Target::Sm90a, Target::Sm80})
    if (name == nameOf(target))
      return target;
  return llvm::createStringError("target '" + name +
                                 "' is not supported; expected cpu, sm_90a or sm_80");
}

} // namespace raddle
