// raddle._native: the C API, for Python's stable ABI. _native.pyi gives the signatures.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "raddle-c/compiler.h"

#include <deque>
#include <memory>
#include <string>
#include <vector>

namespace {

constexpr const char *kModuleCapsule = "raddle.module", *kCallCapsule = "raddle.call",
                     *kMarkCapsule = "raddle.mark";
PyObject *errorType = nullptr;

/// Runs `body` without the interpreter's lock. If it fails, raises its error and returns false.
template <typename Body> bool succeeds(Body body) {
  PyThreadState *state = PyEval_SaveThread();
  RaddleStatus status = body();
  PyEval_RestoreThread(state);
  // Ctrl-C also ends ptxas, and then the interrupt is the thing to report.
  if (status != RADDLE_OK && PyErr_CheckSignals() == 0)
    PyErr_Format(status == RADDLE_OUT_OF_MEMORY ? PyExc_MemoryError : errorType, "%s",
                 raddle_last_error());
  return status == RADDLE_OK;
}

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

/// DLTensors for a tuple of floats, ints and `Array`s.
class Tensors {
public:
  /// A converter for PyArg_ParseTuple.
  static int parse(PyObject *tuple, void *result) {
    for (Py_ssize_t i = 0, count = PyTuple_Size(tuple); i < count && !PyErr_Occurred(); ++i)
      static_cast<Tensors *>(result)->add(PyTuple_GetItem(tuple, i));
    return PyErr_Occurred() ? 0 : 1;
  }

  const DLTensor *data() const { return tensors.data(); }

  size_t size() const { return tensors.size(); }

private:
  int64_t *keep(PyObject *tuple) {
    std::vector<int64_t> &values = lists.emplace_back();
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); ++i)
      values.push_back(PyLong_AsLongLong(PyTuple_GetItem(tuple, i)));
    return values.data();
  }

  void add(PyObject *item) {
    DLTensor &tensor = tensors.emplace_back(
        DLTensor{nullptr, {kDLCPU, 0}, 0, {kDLInt, 64, 1}, nullptr, nullptr, 0});
    if (PyFloat_Check(item)) {
      tensor.dtype.code = kDLFloat;
      tensor.data = &reals.emplace_back(PyFloat_AsDouble(item));
      return;
    }
    if (PyLong_Check(item)) {
      tensor.data = lists.emplace_back(1, PyLong_AsLongLong(item)).data();
      return;
    }
    PyObject *shape = nullptr, *strides = nullptr, *owner = nullptr;
    if (!PyArg_ParseTuple(item, "K(ii)(bb)O!O!O", &tensor.data, &tensor.device.device_type,
                          &tensor.device.device_id, &tensor.dtype.code, &tensor.dtype.bits,
                          &PyTuple_Type, &shape, &PyTuple_Type, &strides, &owner))
      return;
    tensor.ndim = static_cast<int>(PyTuple_Size(shape));
    tensor.shape = keep(shape);
    tensor.strides = keep(strides);
  }

  std::vector<DLTensor> tensors;
  std::deque<std::vector<int64_t>> lists;
  std::deque<double> reals;
};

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
  RaddleModule *module = nullptr;
  if (!PyArg_ParseTuple(arguments, "s#zsz", &source.text, &source.size, &source.name, &target,
                        &planFor) ||
      !succeeds([&] { return raddle_compile(source, target, planFor, &module); }))
    return nullptr;
  return describeModule(module);
}

PyObject *load(PyObject *, PyObject *arguments) {
  const char *path = nullptr;
  RaddleModule *module = nullptr;
  if (!PyArg_ParseTuple(arguments, "y", &path) ||
      !succeeds([&] { return raddle_module_load(path, &module); }))
    return nullptr;
  return describeModule(module);
}

PyObject *plan(PyObject *, PyObject *arguments) {
  RaddleSource source = {};
  const char *target = nullptr, *planFor = nullptr;
  char *json = nullptr;
  if (!PyArg_ParseTuple(arguments, "s#sz", &source.text, &source.size, &target, &planFor) ||
      !succeeds([&] { return raddle_plan(source, target, planFor, &json); }))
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

/// A call's arguments, and for each array among them its place in a list of torch tensors.
struct Remembered {
  const RaddleFunction *function = nullptr;
  Tensors inputs, outputs;
  std::vector<Py_ssize_t> order;
};

PyObject *remember(PyObject *, PyObject *arguments) {
  auto call = std::make_unique<Remembered>();
  PyObject *order = nullptr;
  if (!PyArg_ParseTuple(arguments, "KO&O&O!", &call->function, Tensors::parse, &call->inputs,
                        Tensors::parse, &call->outputs, &PyTuple_Type, &order))
    return nullptr;
  for (Py_ssize_t i = 0; i < PyTuple_Size(order); ++i)
    call->order.push_back(PyLong_AsSsize_t(PyTuple_GetItem(order, i)));
  return PyCapsule_New(call.release(), kCallCapsule, [](PyObject *self) {
    delete static_cast<Remembered *>(PyCapsule_GetPointer(self, kCallCapsule));
  });
}

/// The address of a torch tensor, or the one that an int holds. Null for None and after an error.
void *addressOf(PyObject *tensor) {
  static PyObject *name = PyUnicode_InternFromString("data_ptr");
  if (tensor && PyLong_CheckExact(tensor))
    return PyLong_AsVoidPtr(tensor);
  PyObject *number =
      tensor && tensor != Py_None ? PyObject_CallMethodObjArgs(tensor, name, nullptr) : nullptr;
  void *address = number ? PyLong_AsVoidPtr(number) : nullptr;
  Py_XDECREF(number);
  return address;
}

PyObject *repeat(PyObject *, PyObject *arguments) {
  PyObject *capsule = nullptr, *tensors = nullptr, *scratch = nullptr;
  void *stream = nullptr;
  uint32_t *status = nullptr;
  size_t bytes = 0;
  if (!PyArg_ParseTuple(arguments, "OO!KOnK", &capsule, &PyList_Type, &tensors, &stream, &scratch,
                        &bytes, &status))
    return nullptr;
  const auto *call = static_cast<Remembered *>(PyCapsule_GetPointer(capsule, kCallCapsule));
  if (!call)
    return nullptr;
  size_t inputs = call->inputs.size(), next = 0;
  std::vector<DLTensor> all;
  all.reserve(inputs + call->outputs.size());
  for (const Tensors *some : {&call->inputs, &call->outputs})
    all.insert(all.end(), some->data(), some->data() + some->size());
  for (DLTensor &tensor : all)
    if (tensor.ndim != 0 && next < call->order.size() && !PyErr_Occurred())
      tensor.data = addressOf(PyList_GetItem(tensors, call->order[next++]));
  void *workspace = PyErr_Occurred() ? nullptr : addressOf(scratch);
  if (PyErr_Occurred() || !succeeds([&] {
        return raddle_call_with_status(call->function, all.data(), inputs, all.data() + inputs,
                                       all.size() - inputs, workspace, bytes, stream, status);
      }))
    return nullptr;
  return Py_NewRef(Py_None);
}

/// The variables that change what a call does. `os.environ` takes ten times as long to ask.
PyObject *settings(PyObject *, PyObject *) {
  std::string all;
  for (const char *name : {"RADDLE_TARGET", "RADDLE_PLAN_FOR", "RADDLE_CHECK"}) {
    const char *value = std::getenv(name);
    all.append(value ? value : "").push_back('\0');
  }
  return PyBytes_FromStringAndSize(all.data(), static_cast<Py_ssize_t>(all.size()));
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
                         {"load", load, METH_VARARGS, nullptr},
                         {"plan", plan, METH_VARARGS, nullptr},
                         {"prepare", prepare, METH_VARARGS, nullptr},
                         {"call", call, METH_VARARGS, nullptr},
                         {"remember", remember, METH_VARARGS, nullptr},
                         {"repeat", repeat, METH_VARARGS, nullptr},
                         {"settings", settings, METH_NOARGS, nullptr},
                         {"read_dlpack", readDLPack, METH_O, nullptr},
                         {"gpu_in_use", gpuInUse, METH_NOARGS, nullptr},
                         {"gpu_target", gpuTarget, METH_VARARGS, nullptr},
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
  errorType = PyErr_NewExceptionWithDoc("raddle.Error", "A call or a program that Raddle refuses.",
                                        PyExc_ValueError, nullptr);
  if (module && PyModule_AddObjectRef(module, "Error", errorType) != 0)
    Py_CLEAR(module);
  return module;
}
