// Runs a compiled function on host arrays, which a GPU gets copies of.
#pragma once

#include "HostArray.h"

#include <deque>

namespace raddle {

/// The runtime's last error, if `status` is one.
llvm::Error toError(RaddleStatus status);

DLDataType typeOf(const RaddleParameter &parameter);

/// The parameters that a call writes: its outputs, then the inputs that it changes.
std::vector<size_t> writtenParameters(const RaddleFunction *function);

class Execution {
public:
  Execution(const RaddleFunction *function, bool onGpu) : function(function), onGpu(onGpu) {}
  Execution(const Execution &) = delete;
  Execution &operator=(const Execution &) = delete;
  ~Execution();

  /// Copies `arrays` into the function's layouts, and makes the outputs and the workspace, full of
  /// NaN.
  llvm::Error prepare(llvm::ArrayRef<HostArray> arrays);
  /// Calls the function `count` times, and waits for the last.
  llvm::Error run(int64_t count = 1);
  /// The arrays of `writtenParameters`.
  llvm::Expected<std::vector<HostArray>> results();

private:
  /// A parameter's array, and the same in the function's layout if it has one.
  struct Placed {
    HostArray &memory() { return strides.empty() ? array : strided; }

    HostArray array, strided;
    std::vector<int64_t> strides;
  };
  llvm::Error place(HostArray &array, DLTensor &tensor);
  llvm::Error addParameter(HostArray array, DLTensor &tensor);

  const RaddleFunction *function;
  bool onGpu;
  std::deque<Placed> parameters;
  HostArray hostWorkspace;
  std::vector<DLTensor> inputs, outputs;
  DLTensor workspace = {};
  uint32_t *status = nullptr;
  std::vector<void *> allocations;
};

} // namespace raddle
