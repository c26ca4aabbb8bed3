// The loops of a warm call, which would take several microseconds in Python. _shortcuts.py uses
// them.
#include "Bindings.h"

#include <bit>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <unistd.h>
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

/// A key under construction. Its methods are false after an error.
class Summary {
public:
  Summary(PyObject *arrays, PyObject *places, PyObject *factsOf, PyObject *other)
      : arrays(arrays), places(places), factsOf(factsOf), other(other) {
    numbers.reserve(kUsualParts);
    objects.reserve(kUsualParts);
  }

  bool addAll(PyObject *tuple, bool (Summary::*addOne)(PyObject *)) {
    if (Py_EnterRecursiveCall(" in a call's arguments") != 0)
      return false;
    Py_ssize_t count = PyTuple_Size(tuple);
    bool fine = count >= 0 && note(Tag::Tuple, count);
    for (Py_ssize_t i = 0; fine && i < count; ++i)
      fine = (this->*addOne)(PyTuple_GetItem(tuple, i));
    Py_LeaveRecursiveCall();
    return fine;
  }

  bool addPart(PyObject *part) {
    if (PyLong_CheckExact(part)) {
      int overflow = 0;
      int64_t integer = PyLong_AsLongLongAndOverflow(part, &overflow);
      if (overflow == 0 && integer > -kMostInteger && integer < kMostInteger)
        return note(Tag::Integer, integer);
    } else if (part == Py_None || PyBool_Check(part)) {
      return note(part == Py_None ? Tag::None : Tag::Bool, part == Py_True ? 1 : 0);
    } else if (PyFloat_CheckExact(part)) {
      note(Tag::Real, 0);
      numbers.push_back(std::bit_cast<int64_t>(PyFloat_AsDouble(part)));
      return true;
    } else if (PyTuple_Check(part)) {
      return addAll(part, &Summary::addPart);
    }
    objects.emplace_back(Py_NewRef(part));
    return note(Tag::Object, 0);
  }

  bool addValue(PyObject *value) {
    static PyObject *ownSummary = PyUnicode_InternFromString("_summary");
    if (value == Py_None || PyLong_CheckExact(value) || PyUnicode_CheckExact(value) ||
        PyBool_Check(value) || PyFloat_CheckExact(value))
      return addPart(value);
    if (PyTuple_CheckExact(value))
      return addAll(value, &Summary::addValue);
    PyObject *facts = PyDict_GetItem(factsOf, reinterpret_cast<PyObject *>(Py_TYPE(value)));
    if (facts && facts != Py_None)
      return addArray(value, facts);
    Owned pair(facts ? PyObject_GetAttr(value, ownSummary)
                     : PyObject_CallFunctionObjArgs(other, value, nullptr));
    PyObject *more = pair ? PyTuple_GetItem(pair.get(), 1) : nullptr;
    return more && note(Tag::Summary, 0) && addPart(PyTuple_GetItem(pair.get(), 0)) &&
           addAll(more, &Summary::addValue);
  }

  /// The objects, and then the numbers as bytes.
  PyObject *finish() {
    objects.emplace_back(
        PyBytes_FromStringAndSize(reinterpret_cast<const char *>(numbers.data()),
                                  std::ssize(numbers) * Py_ssize_t{sizeof(int64_t)}));
    PyObject *key = objects.back() ? PyTuple_New(std::ssize(objects)) : nullptr;
    for (Py_ssize_t i = 0; key && i < std::ssize(objects); ++i)
      PyTuple_SetItem(key, i, objects[i].release());
    return key;
  }

private:
  /// They keep apart what Python holds equal, such as True, 1 and 1.0.
  enum class Tag : uint8_t { None, Bool, Integer, Real, Tuple, Object, Summary, Array };
  static constexpr int64_t kTags = 8, kMostInteger = INT64_MAX / kTags;
  static constexpr size_t kUsualParts = 96;

  bool note(Tag tag, int64_t number) {
    numbers.push_back(number * kTags + static_cast<int64_t>(tag));
    return true;
  }

  /// Where `array` is in `arrays`, or the length of that list. -1 after an error.
  Py_ssize_t placeOf(PyObject *array, Py_ssize_t count) const {
    if (places == Py_None) {
      Py_ssize_t place = 0;
      while (place < count && PyList_GetItem(arrays, place) != array)
        ++place;
      return place;
    }
    Owned identity(PyLong_FromVoidPtr(array)), next(PyLong_FromSsize_t(count));
    if (PyObject *known = identity ? PyDict_GetItem(places, identity.get()) : nullptr)
      return PyLong_AsSsize_t(known);
    return identity && next && PyDict_SetItem(places, identity.get(), next.get()) == 0 ? count : -1;
  }

  bool addArray(PyObject *array, PyObject *factsOfArray) {
    Py_ssize_t count = PyList_Size(arrays), place = placeOf(array, count);
    if (place != count)
      return place >= 0 && note(Tag::Array, place);
    Owned facts(PyObject_CallFunctionObjArgs(factsOfArray, array, nullptr));
    return facts && note(Tag::Array, place) && addPart(facts.get()) &&
           PyList_Append(arrays, array) == 0;
  }

  PyObject *arrays, *places, *factsOf, *other;
  std::vector<Owned> objects;
  /// Bytes are far quicker to hash and to compare than tuples of Python's numbers.
  std::vector<int64_t> numbers;
};

} // namespace

PyObject *summarize(PyObject *, PyObject *const *arguments, Py_ssize_t count) {
  if (count != 7 || !PyDict_Check(arguments[2]) || !PyList_Check(arguments[3]))
    return PyErr_Format(PyExc_TypeError, "summarize takes 7 arguments, as its stub says");
  Summary summary(arguments[3], arguments[4], arguments[5], arguments[6]);
  bool fine = summary.addPart(arguments[0]) && summary.addAll(arguments[1], &Summary::addValue);
  PyObject *name = nullptr, *value = nullptr;
  for (Py_ssize_t next = 0; fine && PyDict_Next(arguments[2], &next, &name, &value) != 0;)
    fine = summary.addPart(name) && summary.addValue(value);
  return fine ? summary.finish() : nullptr;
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

/// The variables that change what a call does. One pass is quicker than a `getenv` of
/// each, and `os.environ` takes ten times as long as that.
PyObject *settings(PyObject *, PyObject *) {
  constexpr std::string_view kPrefix = "RADDLE_";
  std::string all;
  for (char **entry = environ; entry && *entry; ++entry) {
    if (**entry != kPrefix[0] || std::strncmp(*entry, kPrefix.data(), kPrefix.size()) != 0)
      continue;
    std::string_view setting = *entry + kPrefix.size();
    for (std::string_view name : {"TARGET=", "PLAN_FOR=", "MULTIPROCESSORS=", "CHECK="})
      if (setting.starts_with(name))
        all.append(setting).push_back('\0');
  }
  return PyBytes_FromStringAndSize(all.data(), static_cast<Py_ssize_t>(all.size()));
}

} // namespace raddle::python
