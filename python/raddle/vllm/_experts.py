"""A model's routed experts, run by `raddle.moe`."""

from collections.abc import Callable
from math import pi, sqrt

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

import raddle
from raddle import math
from raddle._calls.experts import trace_activation
from raddle._native import Error
from raddle._tracing import Region, Scalar
from raddle.vllm._weights import Format, format_of

_MOST_UNQUANTISED_ROWS = 8
"""With up to this many rows an expert, FP8 rows save less than the launches that make them cost."""


def _gelu_tanh(x: Scalar) -> Scalar:
    return 0.5 * x * (1 + math.tanh(sqrt(2 / pi) * (x + 0.044715 * x * x * x)))


def _relu_squared(x: Scalar) -> Scalar:
    return math.where(x < 0, 0.0, x * x)


def _clamped_swiglu(gate: Scalar, up: Scalar) -> Scalar:
    gate = math.minimum(gate, 7)
    return gate * math.sigmoid(1.702 * gate) * (math.clamp(up, -7, 7) + 1)


_ACTIVATIONS: dict[str, tuple[str | Callable[..., object], str | None]] = {
    "silu": ("swiglu", "first"),
    "gelu": ("geglu", "first"),
    "gelu_tanh": (lambda gate, up: _gelu_tanh(gate) * up, "first"),
    "swigluoai": (_clamped_swiglu, "interleaved"),
    "silu_no_mul": ("silu", None),
    "gelu_no_mul": ("gelu", None),
    "gelu_tanh_no_mul": (_gelu_tanh, None),
    "relu2_no_mul": (_relu_squared, None),
}


def _activation_of(layer: RoutedExperts) -> tuple[str | Region, str | None]:
    """`moe`'s `activation` and `gate`."""
    name = layer.activation.value
    if name not in _ACTIVATIONS:
        raise Error(f"Raddle's experts have no activation {name!r}")
    for word, built_in in (("swiglu_limit", 7), ("swiglu_alpha", 1.702), ("swiglu_beta", 1)):
        if (given := getattr(layer, word)) not in (None, built_in if name == "swigluoai" else None):
            raise Error(f"Raddle's experts do not take {word}={given} with the activation {name!r}")
    function, gate = _ACTIVATIONS[name]
    return function if isinstance(function, str) else trace_activation(
        function, bool(gate), False
    ), gate


def _routes_plainly(layer: RoutedExperts) -> bool:
    """Whether `moe_route` chooses as the layer's router would, and nothing else needs that."""
    kind, bias = layer.moe_config.routing_method.name, layer.e_score_correction_bias
    if (
        layer.custom_routing_function is not None
        or getattr(layer, "hash_indices_table", None) is not None
        or layer.moe_config.moe_parallel_config.dp_size > 1
        or getattr(get_current_vllm_config().model_config, "enable_return_routed_experts", False)
    ):
        return False
    if layer.use_grouped_topk:
        groups, experts = layer.num_expert_group, layer.global_num_experts
        return (
            kind == "DeepSeekV3" and bias is not None and experts % groups == 0 and experts > groups
        )
    return kind in ("Default", "Renormalize", "RenormalizeNaive") and bias is None


class Experts(FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, layer: RoutedExperts, format: Format) -> None:
        super().__init__(layer.moe_config)
        if self.moe.is_lora_enabled:
            raise Error("Raddle's experts take no LoRA adapters")
        self._format, self._routes = format, _routes_plainly(layer)
        self._activation, self._gate = _activation_of(layer)
        # gpt-oss's loader asks for this.
        self.weight_dtype = format.name

    @property
    def is_monolithic(self) -> bool:
        """If it is, vLLM passes the router's logits, and else its router's choices."""
        return self._routes

    def maybe_roundup_sizes(
        self,
        hidden_size: int,
        intermediate_size_per_partition: int,
        act_dtype: torch.dtype,
        moe_parallel_config: FusedMoEParallelConfig,
    ) -> tuple[int, int]:
        unit = self._format.unit
        return hidden_size, -(-intermediate_size_per_partition // unit) * unit

    def maybe_make_prepare_finalize(self, routing_tables: object = None) -> None:
        """With none, vLLM gathers the tokens of all workers, and sums their results."""

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Only vLLM's own kernels read one."""

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: object,
    ) -> None:
        sizes = num_experts, 2 if self._gate else 1, intermediate_size_per_partition, hidden_size
        self._format.create(layer, sizes, params_dtype, self.moe.has_bias, attributes)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        """Also compiles all that a request can need."""
        self._weights = self._format.views(layer)
        device, experts = layer.w2_weight.device, layer.global_num_experts
        # The last entry is for the id -1, which vLLM gives to padding.
        own = layer.expert_map
        self._local = (
            None
            if own is None
            else torch.cat([own.to(device), own.new_full((1,), -1, device=device)])
        )
        self._most_unquantised = _MOST_UNQUANTISED_ROWS * experts // layer.top_k
        for tokens in (1, self._most_unquantised + 1) if self._format.quantize else (1,):
            x = torch.zeros(tokens, layer.hidden_size, dtype=self.moe.in_dtype, device=device)
            ids = torch.full((tokens, layer.top_k), -1, dtype=torch.int32, device=device)
            self.apply(layer, x, ids.float(), ids)

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """vLLM runs the shared experts itself, unless a method says that it does."""
        invariant = bool(envs.VLLM_BATCH_INVARIANT)
        quantizes = invariant or len(x) > self._most_unquantised
        return raddle.moe(
            x,
            *self._weights,
            topk_weights,
            topk_ids if self._local is None else self._local[topk_ids],
            activation=self._activation,
            gate=self._gate,
            b_in=layer.w13_bias if self.moe.has_bias else None,
            b_out=layer.w2_bias if self.moe.has_bias else None,
            weigh="input" if layer.apply_router_weight_on_input else "output",
            quantize=self._format.quantize if quantizes else None,
            invariant=invariant,
        )

    def apply_monolithic(
        self,
        layer: RoutedExperts,
        x: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        grouped = layer.use_grouped_topk
        weights, ids = raddle.moe_route(
            router_logits,
            layer.top_k,
            score=layer.scoring_func,
            normalize=layer.renormalize,
            choice_bias=layer.e_score_correction_bias,
            groups=(layer.num_expert_group, layer.topk_group) if grouped else None,
            scale=layer.routed_scaling_factor if grouped else 1.0,
        )
        return self.apply(layer, x, weights, ids)


def take_over() -> None:
    """Makes every layer of routed experts use Raddle.

    vLLM's registry replaces a layer by its class's name, which misses a model's own subclass.
    """

    def method_for(
        layer: RoutedExperts, prefix: str, config: QuantizationConfig | None, moe: FusedMoEConfig
    ) -> Experts:
        return Experts(layer, format_of(config, prefix))

    if not hasattr(RoutedExperts, "_get_quant_method"):
        raise Error("Raddle's experts do not know this version of vLLM; 0.26 and 0.36 are tested")
    RoutedExperts._get_quant_method = method_for
