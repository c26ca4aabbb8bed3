#include "Arguments.h"

#include "Failure.h"
#include "Overlap.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace raddle::runtime {
namespace {

std::string typeName(int64_t code, int64_t bits) {
  switch (code) {
  case RADDLE_BOOL:
    return "bool";
  case RADDLE_FLOAT8_E4M3FN:
    return "f8E4M3FN";
  case RADDLE_FLOAT8_E5M2:
    return "f8E5M2";
  case RADDLE_FLOAT8_E8M0FNU:
    return "f8E8M0FNU";
  default:
    break;
  }
  const char *kind = code == kDLInt      ? "i"
                     : code == kDLUInt   ? "u"
                     : code == kDLFloat  ? "f"
                     : code == kDLBfloat ? "bf"
                                         : nullptr;
  return kind ? kind + std::to_string(bits) : "DLPack type " + std::to_string(code);
}

std::string shapeText(std::span<const int64_t> shape) {
  std::string text;
  for (int64_t size : shape)
    text += (text.empty() ? "" : ", ") + (size == RADDLE_DYNAMIC ? "?" : std::to_string(size));
  return "[" + text + "]";
}

int64_t addressOf(const DLTensor &tensor) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset);
}

template <typename Number> Number read(const DLTensor &tensor) {
  Number value;
  std::memcpy(&value, static_cast<const char *>(tensor.data) + tensor.byte_offset, sizeof value);
  return value;
}

} // namespace

Arguments::Arguments(const RaddleFunction &function, std::span<const DLTensor> inputs)
    : function(function), parameters(function.entry->parameters,
                                     function.entry->input_count + function.entry->output_count),
      inputCount(function.entry->input_count) {
  if (inputs.size() != inputCount)
    refuse(function.entry->name, " takes ", inputCount, " inputs, got ", inputs.size());
  size_t words = 0;
  starts.reserve(parameters.size());
  for (const RaddleParameter &parameter : parameters)
    starts.push_back(std::exchange(words, words + 1 + 2 * parameter.rank));
  flat.resize(words);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const RaddleParameter &parameter = parameters[i];
    for (int64_t axis = 0; axis < parameter.rank; ++axis) {
      RaddleAxis wanted = parameter.axes[axis];
      bool derived = i >= inputCount && wanted.size == RADDLE_DYNAMIC;
      flat[starts[i] + 1 + axis] = derived ? derivedSize(wanted) : wanted.size;
    }
    if (i < inputCount && parameter.rank == 0)
      setScalar(i, inputs[i]);
    else if (i < inputCount)
      setArray(i, inputs[i]);
    else
      assumeDense(i);
  }
}

void Arguments::assumeDense(size_t index) {
  std::span<const int64_t> sizes = shape(index);
  int64_t elements = std::ranges::count(sizes, 0) == 0 ? 1 : 0;
  for (size_t axis = sizes.size(); axis-- > 0;) {
    flat[starts[index] + 1 + sizes.size() + axis] = sizes[axis] == 1 ? 0 : elements;
    if (__builtin_mul_overflow(elements, sizes[axis], &elements) || elements > RADDLE_MAX_ELEMENTS)
      refuse(parameters[index].name, " has or spans more than 2^48 elements");
  }
}

int64_t Arguments::derivedSize(const RaddleAxis &axis) const {
  const RaddleParameter &source = parameters[axis.source];
  int64_t size =
      source.rank == 0 ? flat[starts[axis.source]] : shape(axis.source)[axis.source_axis];
  if (size < 0 || size > RADDLE_MAX_AXIS)
    refuse(source.name, " is ", size, ", but a size must be from 0 to ", RADDLE_MAX_AXIS);
  return size;
}

std::span<const int64_t> Arguments::shape(size_t parameter) const {
  return std::span(flat).subspan(starts[parameter] + 1, parameters[parameter].rank);
}

void Arguments::setOutputs(std::span<const DLTensor> outputs) {
  if (inputCount + outputs.size() != parameters.size())
    refuse(function.entry->name, " has ", parameters.size() - inputCount, " outputs, got ",
           outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i)
    setArray(inputCount + i, outputs[i]);
}

void Arguments::setScalar(size_t index, const DLTensor &tensor) {
  const RaddleParameter &parameter = parameters[index];
  bool wide = tensor.dtype.bits == 64;
  if (tensor.ndim != 0 || tensor.device.device_type != kDLCPU || !tensor.data ||
      tensor.dtype.code != parameter.type_code || (!wide && tensor.dtype.bits != 32))
    refuse(parameter.name, " must be one ", typeName(parameter.type_code, parameter.type_bits),
           " on the CPU, got ", typeName(tensor.dtype.code, tensor.dtype.bits), " with ",
           tensor.ndim, " axes");
  int64_t &word = flat[starts[index]];
  if (parameter.type_code == kDLFloat) {
    double real = wide ? read<double>(tensor) : read<float>(tensor);
    word = parameter.type_bits == 64 ? std::bit_cast<int64_t>(real)
                                     : std::bit_cast<uint32_t>(static_cast<float>(real));
    return;
  }
  word = wide ? read<int64_t>(tensor) : read<int32_t>(tensor);
  if (parameter.type_bits == 32 && word != static_cast<int32_t>(word))
    refuse(parameter.name, " is ", word, ", which does not fit an i32");
}

void Arguments::checkDevice(const RaddleParameter &parameter, DLDevice where) {
  bool onGpu = where.device_type == kDLCUDA || where.device_type == kDLCUDAManaged;
  bool onCpu = where.device_type == kDLCPU || where.device_type == kDLCUDAHost;
  if (function.module->onGpu ? !onGpu : !onCpu)
    refuse(parameter.name, " is on ",
           onGpu   ? "a GPU"
           : onCpu ? "the CPU"
                   : "another kind of device",
           ", but the function was compiled for ", function.module->table.target);
  if (onGpu && device && *device != where.device_id)
    refuse(parameter.name, " is on GPU ", where.device_id, ", but earlier arrays are on GPU ",
           *device);
  if (onGpu)
    device = where.device_id;
}

void Arguments::setArray(size_t index, const DLTensor &tensor) {
  const RaddleParameter &parameter = parameters[index];
  const char *name = parameter.name;
  checkDevice(parameter, tensor.device);
  if (tensor.dtype.code != parameter.type_code || tensor.dtype.bits != parameter.type_bits ||
      tensor.dtype.lanes != 1)
    refuse(name, " holds ", typeName(tensor.dtype.code, tensor.dtype.bits), ", expected ",
           typeName(parameter.type_code, parameter.type_bits));
  if (tensor.ndim != parameter.rank || !tensor.shape)
    refuse(name, " has ", tensor.ndim, " axes, expected ", shapeText(shape(index)));
  std::span<const int64_t> given(tensor.shape, tensor.ndim);
  auto fits = [](int64_t size, int64_t wanted) {
    return wanted == RADDLE_DYNAMIC || size == wanted;
  };
  if (!std::ranges::equal(given, shape(index), fits))
    refuse(name, " has shape ", shapeText(given), ", expected ", shapeText(shape(index)));

  int64_t *sizes = &flat[starts[index] + 1], *strides = sizes + parameter.rank;
  bool empty = std::ranges::count(given, 0) != 0;
  const RaddleStride *layout = function.uses[index].strides;
  bool contiguous = !layout || layout[parameter.rank - 1].fixed == 1;
  int64_t elements = 1;
  for (int64_t axis = parameter.rank - 1; axis >= 0; --axis) {
    int64_t size = sizes[axis] = given[axis];
    if (size < 0 || size > RADDLE_MAX_AXIS)
      refuse(name, " has an axis of ", size, " elements; the limit is ", RADDLE_MAX_AXIS);
    // A stride that is never followed may be anything, so it is dropped.
    if (empty || size == 1)
      continue;
    int64_t stride = strides[axis] = tensor.strides ? tensor.strides[axis] : elements;
    int64_t most = RADDLE_MAX_ELEMENTS / size;
    if (elements > most || stride > most || stride < -most)
      refuse(name, " has or spans more than 2^48 elements");
    if (axis == parameter.rank - 1 && stride != 1 && contiguous)
      refuse(name, " has a stride of ", stride, " along its last axis, which must be contiguous");
    elements *= size;
  }
  flat[starts[index]] = tensor.data ? addressOf(tensor) : 0;
  if (!empty && addressOf(tensor) % (parameter.type_bits / 8) != 0)
    refuse(name, " is not aligned to the size of its elements");
  if (!empty)
    checkLayout(index);
}

void Arguments::checkLayout(size_t index) const {
  const RaddleStride *layout = function.uses[index].strides;
  std::span<const int64_t> sizes = shape(index);
  for (size_t axis = 0; layout && axis < sizes.size(); ++axis) {
    int64_t given = flat[starts[index] + 1 + sizes.size() + axis], wanted = 0;
    if (layout[axis].fixed == RADDLE_DYNAMIC || sizes[axis] == 1)
      continue;
    int64_t rows = sizes[std::max<size_t>(sizes.size(), 2) - 2];
    if (__builtin_mul_overflow(layout[axis].per_row, rows, &wanted) || wanted > RADDLE_MAX_ELEMENTS)
      refuse(parameters[index].name, "'s layout spans more than 2^48 elements");
    if (wanted += layout[axis].fixed; given != wanted)
      refuse(parameters[index].name, " has a stride of ", given, " along axis ", axis,
             ", but the layout that the function was compiled for has ", wanted);
  }
}

bool Arguments::mayShare(size_t a, size_t b) const {
  auto wordsOf = [&](size_t i) {
    return std::span(flat).subspan(starts[i], 1 + 2 * parameters[i].rank);
  };
  auto replaces = [&](size_t i, size_t other) {
    return std::cmp_equal(function.uses[i].replaces, other);
  };
  auto sharesWith = [&](size_t i, size_t other) {
    const RaddleUse &use = function.uses[i];
    return use.shared && std::count(use.apart, use.apart + use.apart_count, other) == 0;
  };
  return (sharesWith(a, b) && sharesWith(b, a)) ||
         ((replaces(a, b) || replaces(b, a)) && std::ranges::equal(wordsOf(a), wordsOf(b)));
}

void Arguments::checkMemory(void *workspace, int64_t workspaceBytes) const {
  // The workspace comes after the parameters.
  auto nameOf = [&](size_t i) {
    return i < parameters.size() ? parameters[i].name : "the workspace";
  };
  auto isWritten = [&](size_t i) { return i == parameters.size() || function.uses[i].written; };
  std::vector<std::pair<size_t, Footprint>> all;
  all.reserve(parameters.size() + 1);
  auto add = [&](size_t i, const Footprint &memory) {
    if (isWritten(i) && memory.mayOverlapItself())
      refuse(nameOf(i), " is written, so its elements must not overlap each other");
    all.emplace_back(i, memory);
  };
  for (size_t i = 0; i < parameters.size(); ++i) {
    const RaddleParameter &parameter = parameters[i];
    const int64_t *words = &flat[starts[i]];
    if (parameter.rank == 0)
      continue;
    if (words[0] == 0 && std::ranges::count(shape(i), 0) == 0)
      refuse(parameter.name, " has a null address");
    add(i,
        {words[0], parameter.type_bits / 8, parameter.rank, words + 1, words + 1 + parameter.rank});
  }
  const int64_t contiguous = 1;
  add(parameters.size(),
      {reinterpret_cast<intptr_t>(workspace), 1, 1, &workspaceBytes, &contiguous});

  // In the order of their addresses, an array meets only those that begin before its end. So a
  // graph of many layers is not checked pair by pair.
  std::ranges::sort(all, {}, [](const auto &each) { return each.second.begin(); });
  for (auto one = all.begin(); one != all.end(); ++one) {
    int64_t end = one->second.end();
    for (auto other = one + 1; other != all.end() && other->second.begin() < end; ++other) {
      const auto &[later, earlier] =
          one->first > other->first ? std::pair(one, other) : std::pair(other, one);
      size_t i = later->first, j = earlier->first;
      if ((isWritten(i) || isWritten(j)) && (i == parameters.size() || !mayShare(i, j)) &&
          later->second.mayOverlap(earlier->second))
        throw Failure(RADDLE_INVALID_ARGUMENT,
                      std::string(nameOf(isWritten(i) ? i : j)) +
                          " is written, so it must not overlap " + nameOf(isWritten(i) ? j : i),
                      "overlap");
    }
  }
}

} // namespace raddle::runtime
