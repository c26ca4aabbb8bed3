#include "raddle/Routing/Target.h"

#include "llvm/Support/FormatVariadic.h"

#include <algorithm>

namespace raddle {

static_assert(std::ranges::all_of(kTargets,
                                  [](const TargetInfo &row) {
                                    return &infoOf(row.target) == &row;
                                  }),
              "the rows must be in the order of the enum");

llvm::Expected<TargetInfo> infoOf(Target target, std::optional<int64_t> multiprocessors) {
  TargetInfo info = infoOf(target);
  if (!multiprocessors)
    return info;
  if (*multiprocessors < 1 || *multiprocessors > kMostMultiprocessors)
    return llvm::createStringError(llvm::formatv("multiprocessors must be from 1 to {0}, got {1}",
                                                 kMostMultiprocessors, *multiprocessors));
  if (!info.isGpu)
    return llvm::createStringError("multiprocessors needs a GPU's plans, but these are for " +
                                   info.name);
  info.multiprocessors = *multiprocessors;
  return info;
}

llvm::StringRef nameOf(Target target) { return infoOf(target).name; }

llvm::Expected<Target> parseTarget(llvm::StringRef name) {
  for (const TargetInfo &info : kTargets)
    if (name == info.name)
      return info.target;
  return llvm::createStringError("target '" + name +
                                 "' is not supported; expected cpu, sm_90a or sm_80");
}

} // namespace raddle
