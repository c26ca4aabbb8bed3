// Checks DLTensors against a function's parameters, and turns them into its words.
#pragma once

#include "Module.h"

#include <optional>
#include <span>

namespace raddle::runtime {

class Arguments {
public:
  /// Until `setOutputs`, the outputs have their shapes and no memory.
  Arguments(const RaddleFunction &function, std::span<const DLTensor> inputs);

  void setOutputs(std::span<const DLTensor> outputs);
  /// Checks that every array has memory, and that what is written overlaps nothing.
  void checkMemory(void *workspace, int64_t workspaceBytes) const;

  const int64_t *words() const { return flat.data(); }
  std::span<const int64_t> shape(size_t parameter) const;
  int gpu() const { return device.value_or(0); }

private:
  int64_t derivedSize(const RaddleAxis &axis) const;
  /// Until the outputs are given.
  void assumeDense(size_t index);
  void setScalar(size_t parameter, const DLTensor &tensor);
  void setArray(size_t parameter, const DLTensor &tensor);
  void checkLayout(size_t parameter) const;
  /// Whether the function lets two of its arrays overlap as they do.
  bool mayShare(size_t a, size_t b) const;
  void checkDevice(const RaddleParameter &parameter, DLDevice where);

  const RaddleFunction &function;
  std::span<const RaddleParameter> parameters;
  size_t inputCount;
  std::vector<int64_t> flat;
  /// Where in `flat` each parameter starts.
  std::vector<size_t> starts;
  std::optional<int> device;
};

} // namespace raddle::runtime
