"""An `onnx.backend`. Raddle runs a model's attention and experts, and ONNX Runtime the rest."""

import importlib.util
import os
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import onnx
from onnx.backend import base

from raddle import _native
from raddle._native import Error
from raddle.onnx._divided import Divided
from raddle.onnx._model import LATEST_OPSET, is_imported
from raddle.onnx._prepared import OnHost, Prepared, gpu_of, refuse_options

__all__ = ["Backend", "Prepared", "prepare", "run_model", "run_node", "supports_device"]


class Backend(base.Backend):  # type: ignore[misc]
    @classmethod
    def prepare(
        cls, model: onnx.ModelProto | str | os.PathLike[str], device: str = "CPU", **options: object
    ) -> Prepared:
        """Takes a `ModelProto`, or the path of one."""
        # ONNX's test runner passes its own tolerances on.
        refuse_options("prepare", options, "rtol", "atol")
        if isinstance(model, str | os.PathLike):
            try:
                model = onnx.load(model)
            except Exception as error:
                raise Error(f"cannot read the model {os.fspath(model)!r}: {error}") from error
        if not isinstance(model, onnx.ModelProto):
            raise Error(f"model must be a ModelProto or a path, got {type(model).__name__}")
        return (Prepared if all(map(is_imported, model.graph.node)) else Divided)(model, device)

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
    ) -> tuple[OnHost, ...]:
        """The outputs' types and shapes follow from the inputs, so `outputs_info` is not read."""
        refuse_options("run_node", options)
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
            gpu = gpu_of(device)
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
