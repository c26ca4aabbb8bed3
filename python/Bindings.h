// What the files of raddle._native share.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "raddle-c/compiler.h"

#include <deque>
#include <vector>

namespace raddle::python {

/// `raddle.Error`.
inline PyObject *errorType = nullptr;

inline void raiseLastError(RaddleStatus status) {
  if (status == RADDLE_OUT_OF_MEMORY) {
    PyErr_Format(PyExc_MemoryError, "%s", raddle_last_error());
    return;
  }
  // A step that fails gives null, and leaves its own error.
  PyObject *code = PyUnicode_FromFormat("%s", raddle_last_code());
  PyObject *error =
      code ? PyObject_CallFunction(errorType, "N", PyUnicode_FromFormat("%s", raddle_last_error()))
           : nullptr;
  if (error && PyObject_SetAttrString(error, "code", code) == 0)
    PyErr_SetObject(errorType, error);
  Py_XDECREF(error);
  Py_XDECREF(code);
}

/// Runs `body` without the interpreter's lock. If it fails, raises its error and returns false.
template <typename Body> bool succeeds(Body body) {
  PyThreadState *state = PyEval_SaveThread();
  RaddleStatus status = body();
  PyEval_RestoreThread(state);
  // Ctrl-C also ends ptxas, and then the interrupt is the thing to report.
  if (status != RADDLE_OK && PyErr_CheckSignals() == 0)
    raiseLastError(status);
  return status == RADDLE_OK;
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

// Shortcuts.cpp has these.
PyObject *summarize(PyObject *, PyObject *const *arguments, Py_ssize_t count);
PyObject *firstEqualAddresses(PyObject *, PyObject *arrays);
PyObject *remember(PyObject *, PyObject *arguments);
PyObject *repeat(PyObject *, PyObject *arguments);
PyObject *settings(PyObject *, PyObject *);

} // namespace raddle::python
