// raddle._native: the C API, for Python's stable ABI. _native.pyi gives the signatures.
#include "Bindings.h"
#include "Tools.h"

#include <string_view>

using namespace raddle::python;

namespace {

constexpr const char *kModuleCapsule = "raddle.module", *kMarkCapsule = "raddle.mark";

/// A tuple of `count` new references, or null if one of them is.
template <typename Item> PyObject *tupleOf(size_t count, Item item) {
  PyObject *tuple = PyTuple_New(static_cast<Py_ssize_t>(count));
  for (size_t i = 0; tuple && i < count; ++i) {
    PyObject *value = item(i);
    if (!value || PyTuple_SetItem(tuple, static_cast<Py_ssize_t>(i), value) != 0)
      Py_CLEAR(tuple);
  }
  return tuple;
}

PyObject *integers(const int64_t *values, size_t count) {
  return tupleOf(count, [&](size_t i) { return PyLong_FromLongLong(values[i]); });
}

PyObject *describeFunction(const RaddleFunction *function) {
  size_t inputs = raddle_function_input_count(function);
  PyObject *parameters = tupleOf(inputs + raddle_function_output_count(function), [&](size_t i) {
    const RaddleParameter *parameter = raddle_function_parameter(function, i);
    return Py_BuildValue("s(LL)LL", parameter->name, parameter->type_code, parameter->type_bits,
                         parameter->rank, raddle_function_use(function, i)->written);
  });
  return Py_BuildValue("KsnN", function, raddle_function_name(function), inputs, parameters);
}

PyObject *describeModule(RaddleModule *module) {
  PyObject *capsule = PyCapsule_New(module, kModuleCapsule, [](PyObject *self) {
    raddle_module_free(static_cast<RaddleModule *>(PyCapsule_GetPointer(self, kModuleCapsule)));
  });
  PyObject *functions = tupleOf(raddle_module_function_count(module), [&](size_t i) {
    return describeFunction(raddle_module_function(module, i));
  });
  return Py_BuildValue("NsN", capsule, raddle_module_target(module), functions);
}

PyObject *compile(PyObject *, PyObject *arguments) {
  RaddleSource source = {};
  const char *target = nullptr, *planFor = nullptr;
  int multiprocessors = 0;
  RaddleModule *module = nullptr;
  if (!PyArg_ParseTuple(arguments, "s#zsz|i", &source.text, &source.size, &source.name, &target,
                        &planFor, &multiprocessors) ||
      !succeeds([&] {
        return raddle_compile_with_multiprocessors(source, target, planFor, multiprocessors,
                                                   &module);
      }))
    return nullptr;
  return describeModule(module);
}

PyObject *compileToFile(PyObject *, PyObject *arguments) {
  RaddleSource source = {};
  const char *path = nullptr, *target = nullptr, *planFor = nullptr;
  int multiprocessors = 0;
  if (!PyArg_ParseTuple(arguments, "ys#zszi", &path, &source.text, &source.size, &source.name,
                        &target, &planFor, &multiprocessors) ||
      !succeeds(
          [&] { return raddle_compile_to_file(source, target, planFor, multiprocessors, path); }))
    return nullptr;
  return Py_NewRef(Py_None);
}

PyObject *remarks(PyObject *, PyObject *) {
  return PyUnicode_FromFormat("%s", raddle_last_remarks());
}

PyObject *preferPtxas(PyObject *, PyObject *arguments) {
  const char *path = nullptr;
  if (!PyArg_ParseTuple(arguments, "y", &path))
    return nullptr;
  raddle_prefer_ptxas(path);
  return Py_NewRef(Py_None);
}

PyObject *hasPtxas(PyObject *, PyObject *) { return PyBool_FromLong(raddle_has_ptxas()); }

PyObject *runTool(PyObject *, PyObject *arguments) {
  std::vector<char *> words;
  for (Py_ssize_t i = 0; i < PyTuple_Size(arguments); ++i)
    if (!words.emplace_back(PyBytes_AsString(PyTuple_GetItem(arguments, i))))
      return nullptr;
  auto count = static_cast<int>(words.size());
  std::string_view name = words.empty() ? "" : words[0];
  words.push_back(nullptr);
  auto *tool = name == "raddle-compile" ? raddle::compileMain
               : name == "raddle-opt"   ? raddle::optMain
               : name == "raddle-run"   ? raddle::runMain
                                        : nullptr;
  return tool ? PyLong_FromLong(tool(count, words.data()))
              : PyErr_Format(errorType, "there is no such tool");
}

PyObject *load(PyObject *, PyObject *arguments) {
  const char *path = nullptr;
  RaddleModule *module = nullptr;
  if (!PyArg_ParseTuple(arguments, "y", &path) ||
      !succeeds([&] { return raddle_module_load(path, &module); }))
    return nullptr;
  return describeModule(module);
}

PyObject *findAttention(PyObject *, PyObject *arguments) {
  RaddleSource source = {nullptr, 0, "<text>"};
  int asWritten = 0;
  char *json = nullptr;
  if (!PyArg_ParseTuple(arguments, "s#p", &source.text, &source.size, &asWritten) ||
      !succeeds([&] { return raddle_find_attention(source, asWritten, &json); }))
    return nullptr;
  PyObject *text = PyUnicode_FromString(json);
  std::free(json);
  return text;
}

PyObject *plan(PyObject *, PyObject *arguments) {
  RaddleSource source = {};
  const char *target = nullptr, *planFor = nullptr;
  int multiprocessors = 0;
  char *json = nullptr;
  if (!PyArg_ParseTuple(arguments, "s#sz|i", &source.text, &source.size, &target, &planFor,
                        &multiprocessors) ||
      !succeeds([&] {
        return raddle_plan_with_multiprocessors(source, target, planFor, multiprocessors, &json);
      }))
    return nullptr;
  PyObject *text = PyUnicode_FromString(json);
  std::free(json);
  return text;
}

PyObject *prepare(PyObject *, PyObject *arguments) {
  const RaddleFunction *function = nullptr;
  Tensors inputs;
  size_t bytes = 0;
  if (!PyArg_ParseTuple(arguments, "KO&", &function, Tensors::parse, &inputs) || !succeeds([&] {
        return raddle_workspace_bytes(function, inputs.data(), inputs.size(), &bytes);
      }))
    return nullptr;
  PyObject *shapes = tupleOf(raddle_function_output_count(function), [&](size_t i) -> PyObject * {
    int64_t shape[RADDLE_MAX_RANK];
    if (!succeeds(
            [&] { return raddle_output_shape(function, inputs.data(), inputs.size(), i, shape); }))
      return nullptr;
    return integers(shape, raddle_function_parameter(function, inputs.size() + i)->rank);
  });
  return Py_BuildValue("nN", bytes, shapes);
}

PyObject *call(PyObject *, PyObject *arguments) {
  const RaddleFunction *function = nullptr;
  Tensors inputs, outputs;
  void *workspace = nullptr, *stream = nullptr;
  uint32_t *status = nullptr;
  size_t bytes = 0;
  if (!PyArg_ParseTuple(arguments, "KO&O&KnKK", &function, Tensors::parse, &inputs, Tensors::parse,
                        &outputs, &workspace, &bytes, &stream, &status) ||
      !succeeds([&] {
        return raddle_call_with_status(function, inputs.data(), inputs.size(), outputs.data(),
                                       outputs.size(), workspace, bytes, stream, status);
      }))
    return nullptr;
  return Py_NewRef(Py_None);
}

PyObject *readDLPack(PyObject *, PyObject *capsule) {
  // DLPack 1's DLManagedTensorVersioned; the older capsule starts with its tensor.
  struct Versioned {
    uint32_t major, minor;
    void *context, *deleter;
    uint64_t flags;
    DLTensor tensor;
  };
  bool versioned = PyCapsule_IsValid(capsule, "dltensor_versioned") != 0;
  const void *contents =
      PyCapsule_GetPointer(capsule, versioned ? "dltensor_versioned" : "dltensor");
  if (!contents)
    return nullptr;
  const auto *header = static_cast<const Versioned *>(contents);
  if (versioned && header->major != 1)
    return PyErr_Format(errorType, "an array has DLPack version %u, expected 1", header->major);
  const DLTensor *tensor = versioned ? &header->tensor : static_cast<const DLTensor *>(contents);
  // The lowest two flags mean read-only, and a copy.
  bool writable = !versioned || (header->flags & 3) == 0;
  return Py_BuildValue(
      "K(ii)(ii)NNN", static_cast<char *>(tensor->data) + tensor->byte_offset,
      tensor->device.device_type, tensor->device.device_id, tensor->dtype.code,
      tensor->dtype.bits * tensor->dtype.lanes, integers(tensor->shape, tensor->ndim),
      tensor->strides ? integers(tensor->strides, tensor->ndim) : Py_NewRef(Py_None),
      PyBool_FromLong(writable));
}

PyObject *gpuInUse(PyObject *, PyObject *) {
  int device = 0;
  if (!succeeds([&] { return raddle_gpu_in_use(&device); }))
    return nullptr;
  return device < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(device);
}

PyObject *gpuTarget(PyObject *, PyObject *arguments) {
  int device = 0;
  const char *target = nullptr;
  if (!PyArg_ParseTuple(arguments, "i", &device) ||
      !succeeds([&] { return raddle_gpu_target(device, &target); }))
    return nullptr;
  return PyUnicode_FromString(target);
}

PyObject *gpuMultiprocessors(PyObject *, PyObject *arguments) {
  int device = 0;
  int64_t count = 0;
  if (!PyArg_ParseTuple(arguments, "i", &device) ||
      !succeeds([&] { return raddle_gpu_multiprocessors(device, &count); }))
    return nullptr;
  return PyLong_FromLongLong(count);
}

PyObject *gpuInfo(PyObject *, PyObject *arguments) {
  int device = 0;
  RaddleGpuInfo info = {};
  if (!PyArg_ParseTuple(arguments, "i", &device) ||
      !succeeds([&] { return raddle_gpu_info(device, &info); }))
    return nullptr;
  return Py_BuildValue("LLLL", info.driver_version, info.capability, info.hertz,
                       info.memory_bytes_per_second);
}

PyObject *gpuAllocate(PyObject *, PyObject *arguments) {
  int device = 0;
  size_t bytes = 0;
  void *stream = nullptr, *address = nullptr;
  if (!PyArg_ParseTuple(arguments, "inK", &device, &bytes, &stream) ||
      !succeeds([&] { return raddle_gpu_allocate(device, bytes, stream, &address); }))
    return nullptr;
  return PyLong_FromVoidPtr(address);
}

PyObject *gpuFree(PyObject *, PyObject *arguments) {
  int device = 0;
  void *stream = nullptr, *address = nullptr;
  if (!PyArg_ParseTuple(arguments, "iKK", &device, &address, &stream) ||
      !succeeds([&] { return raddle_gpu_free(device, address, stream); }))
    return nullptr;
  return Py_NewRef(Py_None);
}

PyObject *gpuNewStatus(PyObject *, PyObject *arguments) {
  int device = 0;
  uint32_t *status = nullptr;
  if (!PyArg_ParseTuple(arguments, "i", &device) ||
      !succeeds([&] { return raddle_gpu_new_status(device, &status); }))
    return nullptr;
  return PyLong_FromVoidPtr(status);
}

PyObject *gpuCheck(PyObject *, PyObject *arguments) {
  int device = 0;
  uint32_t *status = nullptr;
  if (!PyArg_ParseTuple(arguments, "iK", &device, &status) ||
      !succeeds([&] { return raddle_gpu_check(device, status); }))
    return nullptr;
  return Py_NewRef(Py_None);
}

PyObject *gpuCheckStream(PyObject *, PyObject *arguments) {
  int device = 0;
  uint32_t *status = nullptr;
  void *stream = nullptr;
  if (!PyArg_ParseTuple(arguments, "iKK", &device, &status, &stream) ||
      !succeeds([&] { return raddle_gpu_check_stream(device, status, stream); }))
    return nullptr;
  return Py_NewRef(Py_None);
}

/// A converter for PyArg_ParseTuple.
int parseMark(PyObject *capsule, void *result) {
  void *mark = *static_cast<void **>(result) = PyCapsule_GetPointer(capsule, kMarkCapsule);
  return mark ? 1 : 0;
}

PyObject *gpuMark(PyObject *, PyObject *arguments) {
  int device = 0;
  void *stream = nullptr;
  RaddleGpuMark *mark = nullptr;
  if (!PyArg_ParseTuple(arguments, "iK", &device, &stream) ||
      !succeeds([&] { return raddle_gpu_mark(device, stream, &mark); }))
    return nullptr;
  if (!mark)
    return Py_NewRef(Py_None);
  return PyCapsule_New(mark, kMarkCapsule, [](PyObject *self) {
    raddle_gpu_mark_free(static_cast<RaddleGpuMark *>(PyCapsule_GetPointer(self, kMarkCapsule)));
  });
}

PyObject *gpuHasPassed(PyObject *, PyObject *arguments) {
  RaddleGpuMark *mark = nullptr;
  int passed = 0;
  if (!PyArg_ParseTuple(arguments, "O&", parseMark, &mark) ||
      !succeeds([&] { return raddle_gpu_has_passed(mark, &passed); }))
    return nullptr;
  return PyBool_FromLong(passed);
}

PyObject *gpuWait(PyObject *, PyObject *arguments) {
  RaddleGpuMark *mark = nullptr;
  void *stream = nullptr;
  if (!PyArg_ParseTuple(arguments, "O&K", parseMark, &mark, &stream) ||
      !succeeds([&] { return raddle_gpu_wait(mark, stream); }))
    return nullptr;
  return Py_NewRef(Py_None);
}

PyObject *counts(PyObject *, PyObject *) {
  const int64_t values[] = {raddle_compile_count(), raddle_cache_hit_count(),
                            raddle_launch_count()};
  return integers(values, std::size(values));
}

PyMethodDef methods[] = {{"compile", compile, METH_VARARGS, nullptr},
                         {"compile_to_file", compileToFile, METH_VARARGS, nullptr},
                         {"remarks", remarks, METH_NOARGS, nullptr},
                         {"prefer_ptxas", preferPtxas, METH_VARARGS, nullptr},
                         {"has_ptxas", hasPtxas, METH_NOARGS, nullptr},
                         {"run_tool", runTool, METH_VARARGS, nullptr},
                         {"load", load, METH_VARARGS, nullptr},
                         {"plan", plan, METH_VARARGS, nullptr},
                         {"find_attention", findAttention, METH_VARARGS, nullptr},
                         {"prepare", prepare, METH_VARARGS, nullptr},
                         {"call", call, METH_VARARGS, nullptr},
                         {"remember", remember, METH_VARARGS, nullptr},
                         {"repeat", repeat, METH_VARARGS, nullptr},
                         {"settings", settings, METH_NOARGS, nullptr},
                         {"summarize",
                          reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(summarize)),
                          METH_FASTCALL, nullptr},
                         {"first_equal_addresses", firstEqualAddresses, METH_O, nullptr},
                         {"read_dlpack", readDLPack, METH_O, nullptr},
                         {"gpu_in_use", gpuInUse, METH_NOARGS, nullptr},
                         {"gpu_target", gpuTarget, METH_VARARGS, nullptr},
                         {"gpu_multiprocessors", gpuMultiprocessors, METH_VARARGS, nullptr},
                         {"gpu_info", gpuInfo, METH_VARARGS, nullptr},
                         {"gpu_allocate", gpuAllocate, METH_VARARGS, nullptr},
                         {"gpu_free", gpuFree, METH_VARARGS, nullptr},
                         {"gpu_new_status", gpuNewStatus, METH_VARARGS, nullptr},
                         {"gpu_check", gpuCheck, METH_VARARGS, nullptr},
                         {"gpu_check_stream", gpuCheckStream, METH_VARARGS, nullptr},
                         {"gpu_mark", gpuMark, METH_VARARGS, nullptr},
                         {"gpu_has_passed", gpuHasPassed, METH_VARARGS, nullptr},
                         {"gpu_wait", gpuWait, METH_VARARGS, nullptr},
                         {"counts", counts, METH_NOARGS, nullptr},
                         {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          "raddle._native",
                          nullptr,
                          -1,
                          methods,
                          nullptr,
                          nullptr,
                          nullptr,
                          nullptr};

} // namespace

PyMODINIT_FUNC PyInit__native() {
  PyObject *module = PyModule_Create(&definition);
  PyObject *defaults = Py_BuildValue("{ss}", "code", "");
  errorType = PyErr_NewExceptionWithDoc("raddle.Error", "A call or a program that Raddle refuses.",
                                        PyExc_ValueError, defaults);
  Py_XDECREF(defaults);
  if (module && PyModule_AddObjectRef(module, "Error", errorType) != 0)
    Py_CLEAR(module);
  return module;
}
