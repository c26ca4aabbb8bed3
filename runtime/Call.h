// One call of a compiled function, and the services that its code asks for.
#pragma once

#include "Arguments.h"

#include <exception>

namespace raddle::runtime {

/// Throws the fault of a status word, if it has one.
void raiseFault(uint32_t status);

class Call {
public:
  Call(const RaddleFunction &function, std::span<const DLTensor> inputs);

  /// Runs the function's own checks, and returns the bytes of workspace that it needs.
  int64_t prepare();
  void run(std::span<const DLTensor> outputs, void *workspace, size_t workspaceBytes, void *stream,
           uint32_t *gpuStatus);

  const Arguments &arguments() const { return given; }
  static int64_t launchCount();

private:
  friend struct Services;
  RaddleCall *handle();

  /// What compiled code sees as a RaddleCall.
  struct Handle {
    const RaddleServices *services;
    Call *call;
  } self = {};
  const RaddleFunction &function;
  Arguments given;
  std::optional<Gpu> gpu;
  void *stream = nullptr;
  bool running = false;
  /// Those of `stream`, once a launch has asked.
  int multiprocessors = 0;
  uint32_t *status = nullptr;
  std::exception_ptr failure;
};

} // namespace raddle::runtime
