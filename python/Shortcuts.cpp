// The loops of a warm call, which would take several microseconds in Python. _shortcuts.py uses
// them.
#include "Bindings.h"

#include <memory>
#include <string>
#include <unordered_map>

namespace raddle::python {
namespace {

constexpr const char *kCallCapsule = "raddle.call";

struct Release {
  void operator()(PyObject *object) const { Py_DECREF(object); }
};
/// A new reference, or null after an error.
using Owned = std::unique_ptr<PyObject, Release>;

/// A call's arguments, and for each array among them its place in a list of arrays.
struct Remembered {
  const RaddleFunction *function = nullptr;
  Tensors inputs, outputs;
  std::vector<Py_ssize_t> order;
};

/// The address of an array of PyTorch's, NumPy's or CuPy's. Null for None and after an error.
void *addressOf(PyObject *array) {
  static PyObject *ofTorch = PyUnicode_InternFromString("data_ptr"),
                  *ofNumPy = PyUnicode_InternFromString("__array_struct__"),
                  *memory = PyUnicode_InternFromString("data"),
                  *pointer = PyUnicode_InternFromString("ptr");
  // The start of NumPy's PyArrayInterface.
  struct Interface {
    int two, axes;
    char kind;
    int itemBytes, flags;
    intptr_t *shape, *strides;
    void *data;
  };
  enum Library : uint8_t { Torch, NumPy, CuPy };
  if (!array || array == Py_None)
    return nullptr;
  // Only a few types get here, and each lives as long as its library.
  static std::unordered_map<PyTypeObject *, Library> libraries;
  auto known = libraries.find(Py_TYPE(array));
  if (known == libraries.end()) {
    Library library = PyObject_HasAttr(array, ofTorch)   ? Torch
                      : PyObject_HasAttr(array, ofNumPy) ? NumPy
                                                         : CuPy;
    known = libraries.emplace(Py_TYPE(array), library).first;
  }
  Library library = known->second;
  Owned found(library == Torch ? PyObject_CallMethodObjArgs(array, ofTorch, nullptr)
                               : PyObject_GetAttr(array, library == NumPy ? ofNumPy : memory));
  if (found && library == NumPy) {
    const auto *interface = static_cast<Interface *>(PyCapsule_GetPointer(found.get(), nullptr));
    return interface ? interface->data : nullptr;
  }
  if (found && library == CuPy)
    found.reset(PyObject_GetAttr(found.get(), pointer));
  return found ? PyLong_AsVoidPtr(found.get()) : nullptr;
}

/// The arguments of `summarize` after the first. Its methods are false after an error.
struct Summary {
  bool addAll(PyObject *tuple) {
    if (Py_EnterRecursiveCall(" in a call's arguments") != 0)
      return false;
    bool fine = true;
    for (Py_ssize_t i = 0, count = PyTuple_Size(tuple); fine && i < count; ++i)
      fine = add(PyTuple_GetItem(tuple, i));
    Py_LeaveRecursiveCall();
    return fine && !PyErr_Occurred();
  }

  bool append(PyObject *part) const { return part && PyList_Append(key, part) == 0; }

  bool add(PyObject *value) {
    static PyObject *ownSummary = PyUnicode_InternFromString("_summary");
    auto *type = reinterpret_cast<PyObject *>(Py_TYPE(value));
    if (value == Py_None || PyLong_CheckExact(value) || PyUnicode_CheckExact(value))
      return append(value);
    // True, 1 and 1.0 are equal, and so are 0.0 and -0.0, but they mean different things.
    if (PyBool_Check(value))
      return append(type) && append(value);
    if (PyFloat_CheckExact(value)) {
      double real = PyFloat_AsDouble(value);
      return append(
          Owned(PyBytes_FromStringAndSize(reinterpret_cast<char *>(&real), sizeof real)).get());
    }
    if (PyTuple_CheckExact(value))
      return append(type) && addAll(value) && append(Py_Ellipsis);
    PyObject *facts = PyDict_GetItem(factsOf, type);
    if (facts && facts != Py_None)
      return addArray(value, facts);
    Owned pair(facts ? PyObject_GetAttr(value, ownSummary)
                     : PyObject_CallFunctionObjArgs(other, value, nullptr));
    return pair && append(PyTuple_GetItem(pair.get(), 0)) && addAll(PyTuple_GetItem(pair.get(), 1));
  }

  bool addArray(PyObject *array, PyObject *factsOfArray) const {
    Owned identity(PyLong_FromVoidPtr(array));
    if (PyObject *part = identity ? PyDict_GetItem(seen, identity.get()) : nullptr)
      return append(part);
    Owned facts(identity ? PyObject_CallFunctionObjArgs(factsOfArray, array, nullptr) : nullptr);
    Owned part(facts ? Py_BuildValue("nO", PyList_Size(arrays), facts.get()) : nullptr);
    return append(part.get()) && PyDict_SetItem(seen, identity.get(), part.get()) == 0 &&
           PyList_Append(arrays, array) == 0;
  }

  PyObject *key, *arrays, *seen, *factsOf, *other;
};

} // namespace

PyObject *summarize(PyObject *, PyObject *arguments) {
  PyObject *values = nullptr;
  Summary summary = {};
  if (!PyArg_ParseTuple(arguments, "O!O!O!O!O!O", &PyTuple_Type, &values, &PyList_Type,
                        &summary.key, &PyList_Type, &summary.arrays, &PyDict_Type, &summary.seen,
                        &PyDict_Type, &summary.factsOf, &summary.other) ||
      !summary.addAll(values))
    return nullptr;
  return PyList_AsTuple(summary.key);
}

PyObject *firstEqualAddresses(PyObject *, PyObject *arrays) {
  std::unordered_map<void *, int32_t> first;
  std::vector<int32_t> places;
  for (Py_ssize_t i = 0, count = PyList_Size(arrays); i < count && !PyErr_Occurred(); ++i)
    places.push_back(
        first.try_emplace(addressOf(PyList_GetItem(arrays, i)), places.size()).first->second);
  if (PyErr_Occurred())
    return nullptr;
  return PyBytes_FromStringAndSize(reinterpret_cast<char *>(places.data()),
                                   static_cast<Py_ssize_t>(places.size() * sizeof(int32_t)));
}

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

} // namespace raddle::python
