#include "Execution.h"

using namespace llvm;

namespace raddle {

Error toError(RaddleStatus status) {
  return status == RADDLE_OK ? Error::success() : createStringError(Twine(raddle_last_error()));
}

DLDataType typeOf(const RaddleParameter &parameter) {
  return {static_cast<uint8_t>(parameter.type_code), static_cast<uint8_t>(parameter.type_bits), 1};
}

Execution::~Execution() {
  for (void *address : allocations)
    raddle_gpu_free(0, address, nullptr);
}

Error Execution::place(HostArray &array, DLTensor &tensor) {
  tensor = array.describe();
  if (!onGpu || array.shape.empty())
    return Error::success();
  tensor.device = {kDLCUDA, 0};
  if (Error error = toError(raddle_gpu_allocate(0, array.bytes.size(), nullptr, &tensor.data)))
    return error;
  allocations.push_back(tensor.data);
  return toError(raddle_gpu_copy(0, tensor.data, array.bytes.data(), array.bytes.size(), nullptr));
}

Error Execution::prepare(MutableArrayRef<HostArray> arrays) {
  if (onGpu) {
    if (Error error = toError(raddle_gpu_new_status(0, &status)))
      return error;
    allocations.push_back(status);
  }
  for (HostArray &array : arrays)
    if (Error error = place(array, inputs.emplace_back()))
      return error;
  size_t bytes = 0;
  if (Error error = toError(raddle_workspace_bytes(function, inputs.data(), inputs.size(), &bytes)))
    return error;
  if (Error error =
          HostArray::create({kDLInt, 8, 1}, static_cast<int64_t>(bytes)).moveInto(hostWorkspace))
    return error;

  hostOutputs.resize(raddle_function_output_count(function));
  for (auto [index, output] : enumerate(hostOutputs)) {
    const RaddleParameter &parameter = *raddle_function_parameter(function, inputs.size() + index);
    std::vector<int64_t> shape(parameter.rank);
    if (Error error = toError(
            raddle_output_shape(function, inputs.data(), inputs.size(), index, shape.data())))
      return error;
    if (Error error = HostArray::create(typeOf(parameter), shape).moveInto(output))
      return error;
    if (Error error = place(output, outputs.emplace_back()))
      return error;
  }
  return place(hostWorkspace, workspace);
}

Error Execution::run(int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    if (Error error = toError(raddle_call_with_status(
            function, inputs.data(), inputs.size(), outputs.data(), outputs.size(), workspace.data,
            hostWorkspace.bytes.size(), nullptr, status)))
      return error;
  return onGpu ? toError(raddle_gpu_check(0, status)) : Error::success();
}

Expected<ArrayRef<HostArray>> Execution::results() {
  if (!onGpu)
    return hostOutputs;
  for (auto [array, tensor] : zip(hostOutputs, outputs))
    if (Error error = toError(
            raddle_gpu_copy(0, array.bytes.data(), tensor.data, array.bytes.size(), nullptr)))
      return error;
  if (Error error = toError(raddle_gpu_synchronize(0, nullptr)))
    return error;
  return hostOutputs;
}

} // namespace raddle
