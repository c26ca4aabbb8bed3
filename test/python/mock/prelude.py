"""What each script of test_driver.py starts with."""

import ctypes

import numpy as np

import raddle

cuda = ctypes.CDLL("libcuda.so.1")
TEXT = """func.func @f(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = arith.mulf %x, %x : tensor<?xf32>
  return %y : tensor<?xf32>
}"""


def variable(name):
    kind = ctypes.c_ssize_t if name in ("captured", "launched_on") else ctypes.c_int
    return kind.in_dll(cuda, name)


def get(name):
    return variable(name).value


def put(name, value):
    variable(name).value = value


class OnGpu:
    """A NumPy array that says that it is on a GPU."""

    def __init__(self, shape=8, dtype=np.float32, gpu=0):
        self.array, self.gpu = np.zeros(shape, dtype), gpu

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        (ctypes.c_int * 2).from_address(pointer(capsule, b"dltensor") + 8)[:] = 2, self.gpu
        return capsule


def called(stream=7):
    """A new module, after one call."""
    module = raddle.compile(TEXT, "sm_90a")
    module.f(OnGpu(), out=OnGpu(), stream=stream)
    return module
