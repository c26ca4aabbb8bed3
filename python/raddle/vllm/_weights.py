"""The formats of experts' weights: the parameters that vLLM's loaders fill, and what those mean."""

from typing import TypeAlias

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.utils import set_weight_attrs

import raddle
from raddle._arguments.views import View
from raddle._native import Error

Sizes: TypeAlias = tuple[int, int, int, int]
"""This worker's experts, 2 with a gate or else 1, the experts' inner size, and the hidden size."""
_Parameters: TypeAlias = dict[str, tuple[tuple[int, ...], torch.dtype]]
Weights: TypeAlias = "tuple[Tensor | View[Tensor], Tensor | View[Tensor]]"


class Format:
    """Weights in the model's own type. vLLM calls the first matrix w13, and the second w2."""

    name = "unquantized"
    unit = 1
    """The inner size is padded to a multiple of this."""
    quantize: str | None = None
    """What `moe` may quantise the rows to."""
    _scaled_by = "block"

    def _parameters(self, sizes: Sizes, dtype: torch.dtype) -> _Parameters:
        experts, halves, inner, hidden = sizes
        return {
            "w13_weight": ((experts, halves * inner, hidden), dtype),
            "w2_weight": ((experts, hidden, inner), dtype),
        }

    def create(
        self,
        layer: RoutedExperts,
        sizes: Sizes,
        dtype: torch.dtype,
        biased: bool,
        attributes: dict[str, object],
    ) -> None:
        experts, halves, inner, hidden = sizes
        parameters = self._parameters(sizes, dtype)
        if biased:
            parameters["w13_bias"] = (experts, halves * inner), dtype
            parameters["w2_bias"] = (experts, hidden), dtype
        for name, (shape, kind) in parameters.items():
            parameter = torch.nn.Parameter(torch.zeros(shape, dtype=kind), requires_grad=False)
            layer.register_parameter(name, parameter)
            scaled = {"quant_method": self._scaled_by} if "weight_scale" in name else {}
            set_weight_attrs(parameter, attributes | scaled)

    def views(self, layer: RoutedExperts) -> Weights:
        """`moe`'s `w_in` and `w_out`."""
        return layer.w13_weight.mT, layer.w2_weight.mT


class _Fp8Blocks(Format):
    name, quantize = "fp8", "e4m3"

    def __init__(self, block: tuple[int, int]) -> None:
        self._block = block

    def _parameters(self, sizes: Sizes, dtype: torch.dtype) -> _Parameters:
        inner = sizes[2]
        if any(inner % extent for extent in self._block):
            raise Error(
                f"each worker has {inner} of an expert's inner channels, which are no whole FP8 "
                f"blocks of {self._block}; use expert parallelism, or fewer workers"
            )
        parameters = super()._parameters(sizes, torch.float8_e4m3fn)
        for name, ((experts, *matrix), _) in list(parameters.items()):
            blocks = (-(-n // extent) for n, extent in zip(matrix, self._block, strict=True))
            parameters[f"{name}_scale_inv"] = (experts, *blocks), torch.float32
        return parameters

    def views(self, layer: RoutedExperts) -> Weights:
        return (
            raddle.Quantized(layer.w13_weight, layer.w13_weight_scale_inv, block=self._block).mT,
            raddle.Quantized(layer.w2_weight, layer.w2_weight_scale_inv, block=self._block).mT,
        )


class _Fp8Matrices(Format):
    """One scale for each matrix. The rows get scales of their own, in the place of stored ones."""

    name, quantize, _scaled_by = "fp8", "e4m3", "tensor"

    def __init__(self, stores_input_scales: bool) -> None:
        self._inputs = ("w13_input_scale", "w2_input_scale") if stores_input_scales else ()

    def _parameters(self, sizes: Sizes, dtype: torch.dtype) -> _Parameters:
        experts, halves = sizes[:2]
        parameters = super()._parameters(sizes, torch.float8_e4m3fn)
        parameters["w13_weight_scale"] = (experts, halves), torch.float32
        for name in ("w2_weight_scale", *self._inputs):
            parameters[name] = (experts,), torch.float32
        return parameters

    def views(self, layer: RoutedExperts) -> Weights:
        scales = layer.w13_weight_scale
        halves = layer.w13_weight.chunk(scales.shape[1], 1)
        parts = [raddle.Quantized(w, scales[:, i, None, None]).mT for i, w in enumerate(halves)]
        return raddle.concat(parts), raddle.Quantized(
            layer.w2_weight, layer.w2_weight_scale[:, None, None]
        ).mT


class _Mxfp4(Format):
    name, unit = "gpt_oss_mxfp4", 32

    def _parameters(self, sizes: Sizes, dtype: torch.dtype) -> _Parameters:
        parameters: _Parameters = {}
        for name, ((*rows, terms), _) in super()._parameters(sizes, dtype).items():
            parameters[name] = (*rows, terms // 2), torch.uint8
            parameters[f"{name}_scale"] = (*rows, terms // self.unit), torch.uint8
        return parameters

    def views(self, layer: RoutedExperts) -> Weights:
        def view(codes: Tensor, scales: Tensor) -> "raddle.Quantized[Tensor]":
            return raddle.Quantized(codes, scales, format="e2m1", block=(self.unit,)).mT

        return view(layer.w13_weight, layer.w13_weight_scale), view(
            layer.w2_weight, layer.w2_weight_scale
        )


def format_of(config: QuantizationConfig | None, prefix: str) -> Format:
    """That of the experts at `prefix`, in a checkpoint that is quantised as `config` says."""
    if config is None:
        return Format()
    name = config.get_name()
    if name in ("mxfp4", "gpt_oss_mxfp4"):
        return _Mxfp4()
    if name != "fp8" or not config.is_checkpoint_fp8_serialized or config.store_dtype:
        raise Error(
            f"Raddle's experts take checkpoints that store FP8 or MXFP4, or are not quantised, but "
            f"this one has the quantisation {name!r}; unset VLLM_RADDLE_EXPERTS"
        )
    if is_layer_skipped(prefix, config.ignored_layers, config.packed_modules_mapping):
        return Format()
    if config.weight_block_size:
        rows, columns = config.weight_block_size
        return _Fp8Blocks((rows, columns))
    return _Fp8Matrices(config.activation_scheme == "static")
