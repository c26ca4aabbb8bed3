"""An `onnx.backend` for models of attention and expert nodes. A model becomes one Raddle graph."""

import contextlib
import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx
from onnx.backend import base

import raddle
from raddle import _native
from raddle._ir.program import plain_errors
from raddle._native import Error
from raddle._run.module import Module, chosen_multiprocessors
from raddle.onnx._model import LATEST_OPSET, Imported, check_ops, import_graph
from raddle.onnx._node import Conversion, Feeds
from raddle.onnx._writer import NeedsSizeError, Symbol

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["Backend", "Prepared", "prepare", "run_model", "run_node", "supports_device"]

_OnHost: TypeAlias = npt.NDArray[np.generic]
_OnDevice: TypeAlias = "_OnHost | Tensor"
_Inputs: TypeAlias = Sequence[npt.ArrayLike] | Mapping[str, npt.ArrayLike] | _OnHost
_DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}
_DTYPES |= {"i8": "int8", "f8E4M3FN": "float8_e4m3fn"}


def _gpu_of(device: str) -> int | None:
    kind, _, number = device.partition(":")
    if kind not in ("CPU", "CUDA") or not (number or "0").isdecimal():
        raise Error(f"device is {device!r}, expected 'CPU', 'CUDA' or 'CUDA:n'")
    return int(number or 0) if kind == "CUDA" else None


def _refuse_options(call: str, options: Mapping[str, object], *harmless: str) -> None:
    for name in options:
        if name not in harmless:
            raise Error(f"{call} has no option {name!r}")


class Prepared(base.BackendRep):  # type: ignore[misc]
    """A model that can be run. On a GPU, arrays get there and back through PyTorch."""

    def __init__(self, model: onnx.ModelProto, device: str) -> None:
        self._model, self._graph, self._gpu = model, model.graph, _gpu_of(device)
        self._target = "cpu" if self._gpu is None else _native.gpu_target(self._gpu)
        self._multiprocessors = chosen_multiprocessors(self._target, self._gpu)
        check_ops(model)
        self._stored = {x.name: onnx.numpy_helper.to_array(x) for x in self._graph.initializer}
        self._placed: dict[str, _OnDevice] = {}
        # Head counts and the like are compiled in, even where the model leaves them as symbols.
        self._needed: list[Symbol] = []
        self._functions: dict[tuple[int, ...], tuple[Imported, raddle.Function]] = {}
        with contextlib.suppress(NeedsSizeError):
            self._function({})

    def mlir(self) -> str:
        """The graph, whose function `main` takes the inputs, the initializers and the presents."""
        imported = import_graph(self._model, {})
        for conversion in imported.conversions.values():
            raise Error(
                f"Raddle repacks {conversion.source!r} itself, so no graph takes it as it is"
            )
        return imported.text

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes that text as a `.mlir` file."""
        Path(path).write_text(self.mlir())

    def run(self, inputs: _Inputs, **options: object) -> tuple[_OnHost, ...]:
        """Takes NumPy arrays, in the order of the model's inputs or by name."""
        _refuse_options("run", options)
        feeds = self._feeds(inputs)
        imported, function = self._function(feeds)
        for check in imported.checks:
            check(feeds)
        arrays = [self._place(name, feeds[name]) for name in imported.inputs]
        arrays += [self._converted(name, x, feeds) for name, x in imported.conversions.items()]
        presents = {
            name: self._to_device(np.zeros(present.shape(feeds), _DTYPES[present.tensor.element]))
            for name, present in imported.presents.items()
        }
        results = function(*arrays, *presents.values())
        if self._gpu is not None:
            raddle.check()
        outputs = presents | dict(
            zip(
                imported.results, results if isinstance(results, tuple) else (results,), strict=True
            )
        )
        names = [output.name for output in self._graph.output]
        found: tuple[_OnHost, ...] = base.namedtupledict("Outputs", names)(
            *(self._to_host(outputs[name]) for name in names)
        )
        return found

    def _feeds(self, inputs: _Inputs) -> dict[str, _OnHost]:
        declared = {x.name: x for x in self._graph.input}
        wanted = [name for name in declared if name not in self._stored]
        if not isinstance(inputs, Mapping):
            given = [inputs] if isinstance(inputs, np.ndarray) else inputs
            if len(given) != len(wanted):
                raise Error(f"the model takes {len(wanted)} inputs, got {len(given)}")
            inputs = dict(zip(wanted, given, strict=True))
        if not set(wanted) <= set(inputs) <= set(declared):
            raise Error(f"the model takes the inputs {wanted}, got {list(inputs)}")
        feeds = {name: np.asarray(x, order="C") for name, x in inputs.items()}
        for name, x in feeds.items():
            rank = len(declared[name].type.tensor_type.shape.dim)
            if x.ndim != rank and (x.size != 1 or rank):
                raise Error(f"{name} has {x.ndim} axes, expected {rank}")
        return self._stored | feeds

    def _function(self, feeds: Mapping[str, _OnHost]) -> tuple[Imported, raddle.Function]:
        while True:
            sizes = {
                symbol: feeds[symbol.input].shape[symbol.axis] for symbol in list(self._needed)
            }
            if (key := tuple(sizes.values())) in self._functions:
                return self._functions[key]
            try:
                imported = import_graph(self._model, sizes)
            except NeedsSizeError as error:
                if not feeds or not error.symbol:
                    raise
                if error.symbol not in self._needed:
                    self._needed.append(error.symbol)
                continue
            with plain_errors():
                info = _native.compile(
                    imported.text, None, self._target, None, self._multiprocessors
                )
                self._functions[key] = imported, Module(info)["main"]

    def _place(self, name: str, array: _OnHost) -> _OnDevice:
        if array is not self._stored.get(name):
            return self._to_device(array)
        if name not in self._placed:
            self._placed[name] = self._to_device(array)
        return self._placed[name]

    def _converted(self, name: str, conversion: Conversion, feeds: Feeds) -> _OnDevice:
        source = feeds[conversion.source]
        declared = conversion.declared
        if source.shape != declared.shape or source.dtype != np.uint8:
            raise Error(
                f"{conversion.source} must hold uint8, and have shape {list(declared.shape)}"
            )
        if source is not self._stored.get(conversion.source):
            return self._to_device(conversion.convert(source))
        if name not in self._placed:
            self._placed[name] = self._to_device(conversion.convert(source))
        return self._placed[name]

    def _to_device(self, array: _OnHost) -> _OnDevice:
        if self._gpu is None:
            return array
        import torch

        bits = torch.tensor(array.view(f"i{array.itemsize}"), device=f"cuda:{self._gpu}")
        return bits.view(getattr(torch, array.dtype.name))

    def _to_host(self, array: _OnDevice) -> _OnHost:
        if isinstance(array, np.ndarray):
            return array
        import torch

        bits = array.view(getattr(torch, f"int{8 * array.itemsize}")).cpu().numpy()
        return bits.view(str(array.dtype).removeprefix("torch."))


class Backend(base.Backend):  # type: ignore[misc]
    @classmethod
    def prepare(
        cls, model: onnx.ModelProto | str | os.PathLike[str], device: str = "CPU", **options: object
    ) -> Prepared:
        """Takes a `ModelProto`, or the path of one."""
        # ONNX's test runner passes its own tolerances on.
        _refuse_options("prepare", options, "rtol", "atol")
        if isinstance(model, str | os.PathLike):
            try:
                model = onnx.load(model)
            except Exception as error:
                raise Error(f"cannot read the model {os.fspath(model)!r}: {error}") from error
        if not isinstance(model, onnx.ModelProto):
            raise Error(f"model must be a ModelProto or a path, got {type(model).__name__}")
        return Prepared(model, device)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Sequence[npt.ArrayLike],
        device: str = "CPU",
        outputs_info: object = None,
        *,
        opset_version: int = LATEST_OPSET,
        **options: object,
    ) -> tuple[_OnHost, ...]:
        """The outputs' types and shapes follow from the inputs, so `outputs_info` is not read."""
        _refuse_options("run_node", options)
        names, helper = [name for name in node.input if name], onnx.helper
        feeds = dict(zip(names, map(np.asarray, inputs), strict=False))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        model = helper.make_model(
            helper.make_graph([node], "node", declared, outputs),
            opset_imports=[helper.make_opsetid("", opset_version)],
        )
        return cls.prepare(model, device).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            gpu = _gpu_of(device)
            return gpu is None or bool(
                _native.gpu_target(gpu) and importlib.util.find_spec("torch")
            )
        except Error:
            return False


prepare, run_model, run_node, supports_device = (
    Backend.prepare,
    Backend.run_model,
    Backend.run_node,
    Backend.supports_device,
)
