// Runs a compiled function on host arrays, which a GPU gets copies of.
#pragma once

#include "HostArray.h"

namespace raddle {

/// The runtime's last error, if `status` is one.
llvm::Error toError(RaddleStatus status);

DLDataType typeOf(const RaddleParameter &parameter);

class Execution {
public:
  Execution(const RaddleFunction *function, bool onGpu) : function(function), onGpu(onGpu) {}
  Execution(const Execution &) = delete;
  Execution &operator=(const Execution &) = delete;
  ~Execution();

  /// Makes the outputs and the workspace, full of NaN. `arrays` must outlive this object.
  llvm::Error prepare(llvm::MutableArrayRef<HostArray> arrays);
  /// Calls the function `count` times, and waits for the last.
  llvm::Error run(int64_t count = 1);
  llvm::Expected<llvm::ArrayRef<HostArray>> results();

private:
  llvm::Error place(HostArray &array, DLTensor &tensor);

  const RaddleFunction *function;
  bool onGpu;
  std::vector<HostArray> hostOutputs;
  HostArray hostWorkspace;
  std::vector<DLTensor> inputs, outputs;
  DLTensor workspace = {};
  uint32_t *status = nullptr;
  std::vector<void *> allocations;
};

} // namespace raddle
