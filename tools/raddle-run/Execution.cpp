#include "Execution.h"

using namespace llvm;

namespace raddle {

Error toError(RaddleStatus status) {
  return status == RADDLE_OK ? Error::success() : createStringError(Twine(raddle_last_error()));
}

DLDataType typeOf(const RaddleParameter &parameter) {
  return {static_cast<uint8_t>(parameter.type_code), static_cast<uint8_t>(parameter.type_bits), 1};
}

std::vector<size_t> writtenParameters(const RaddleFunction *function) {
  std::vector<size_t> written;
  size_t inputs = raddle_function_input_count(function),
         count = inputs + raddle_function_output_count(function);
  for (size_t i = inputs; i < inputs + count; ++i)
    if (raddle_function_use(function, i % count)->written)
      written.push_back(i % count);
  return written;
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

Error Execution::addParameter(HostArray array, DLTensor &tensor) {
  const RaddleStride *layout = raddle_function_use(function, parameters.size())->strides;
  int64_t rank = raddle_function_parameter(function, parameters.size())->rank;
  Placed &own = parameters.emplace_back(Placed{std::move(array), {}, {}});
  // The call will refuse an array of another rank.
  if (!layout || std::ssize(own.array.shape) != rank)
    return place(own.array, tensor);
  own.strides = own.array.stridesFor(layout);
  if (Error error = HostArray::create(own.array.type, extentOf(own.array.shape, own.strides))
                        .moveInto(own.strided))
    return error;
  own.array.scatter(own.strided, own.strides);
  Error error = place(own.strided, tensor);
  tensor.ndim = static_cast<int>(rank);
  tensor.shape = own.array.shape.data();
  tensor.strides = own.strides.data();
  return error;
}

Error Execution::prepare(ArrayRef<HostArray> arrays) {
  if (onGpu) {
    if (Error error = toError(raddle_gpu_new_status(0, &status)))
      return error;
    allocations.push_back(status);
  }
  for (const HostArray &array : arrays)
    if (Error error = addParameter(array, inputs.emplace_back()))
      return error;
  size_t bytes = 0;
  if (Error error = toError(raddle_workspace_bytes(function, inputs.data(), inputs.size(), &bytes)))
    return error;
  if (Error error =
          HostArray::create({kDLInt, 8, 1}, static_cast<int64_t>(bytes)).moveInto(hostWorkspace))
    return error;

  for (size_t index = 0; index < raddle_function_output_count(function); ++index) {
    HostArray output;
    const RaddleParameter &parameter = *raddle_function_parameter(function, inputs.size() + index);
    std::vector<int64_t> shape(parameter.rank);
    if (Error error = toError(
            raddle_output_shape(function, inputs.data(), inputs.size(), index, shape.data())))
      return error;
    if (Error error = HostArray::create(typeOf(parameter), shape).moveInto(output))
      return error;
    if (Error error = addParameter(std::move(output), outputs.emplace_back()))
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

Expected<std::vector<HostArray>> Execution::results() {
  std::vector<HostArray> arrays;
  for (size_t index : writtenParameters(function)) {
    Placed &own = parameters[index];
    if (onGpu) {
      const void *data =
          (index < inputs.size() ? inputs[index] : outputs[index - inputs.size()]).data;
      if (Error error = toError(raddle_gpu_copy(0, own.memory().bytes.data(), data,
                                                own.memory().bytes.size(), nullptr)))
        return error;
      if (Error error = toError(raddle_gpu_synchronize(0, nullptr)))
        return error;
    }
    if (!own.strides.empty())
      own.array.gather(own.strided, own.strides);
    arrays.push_back(own.array);
  }
  return arrays;
}

} // namespace raddle
