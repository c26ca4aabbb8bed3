// Inside the runtime a failure is an exception. None crosses the C API or compiled code.
#pragma once

#include "raddle-c/runtime.h"

#include <array>
#include <sstream>
#include <stdexcept>

namespace raddle::runtime {

struct Failure : std::runtime_error {
  Failure(RaddleStatus status, const std::string &message, std::string_view code = "")
      : std::runtime_error(message), status(status) {
    code.copy(this->code.data(), this->code.size() - 1);
  }

  RaddleStatus status;
  /// See raddle_last_code. It is no string, since copying an exception must not throw.
  std::array<char, 16> code = {};
};

template <typename... Parts> [[noreturn]] void fail(RaddleStatus status, const Parts &...parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Failure(status, message.str());
}

template <typename... Parts> [[noreturn]] void refuse(const Parts &...parts) {
  fail(RADDLE_INVALID_ARGUMENT, parts...);
}

} // namespace raddle::runtime
