"""Peers that PyTorch does not bring, and that may not be installed."""

import functools
import importlib
from collections.abc import Callable, Container, Iterable
from types import ModuleType
from typing import TypeVar

from torch import Tensor

from bench.measure import brief_seconds

Call = Callable[[], Tensor]
_Call = TypeVar("_Call")
_Setting = TypeVar("_Setting", bound=Call)

# The first module that imports is used. vLLM's wheel has builds of all but FlashInfer,
# FlashAttention-4 and SonicMoE.
_MODULES = {
    "DeepGEMM": ("vllm.third_party.deep_gemm", "deep_gemm"),
    "FlashAttention-3": ("vllm.vllm_flash_attn.flash_attn_interface",),
    "FlashAttention-4": ("flash_attn.cute.interface",),
    "FlashInfer": ("flashinfer",),
    "FlashMLA": ("vllm.third_party.flashmla.flash_mla_interface", "flash_mla"),
    "Marlin": ("vllm.scalar_type",),
    "SonicMoE": ("sonicmoe.functional.triton_kernels",),
    "vLLM's DeepGEMM": ("vllm.model_executor.layers.fused_moe.deep_gemm_utils",),
    "vLLM's Triton": ("vllm.model_executor.layers.fused_moe.fused_moe",),
}


@functools.cache
def _module_of(peer: str) -> ModuleType | None:
    reasons = []
    for name in _MODULES[peer]:
        try:
            return importlib.import_module(name)
        except ImportError as error:
            reasons.append(str(error))
    print(f"\n{peer} is left out: {'; '.join(reasons)}")
    return None


def if_installed(
    peer: str, prepare: Callable[[ModuleType], _Call], only: Container[str]
) -> dict[str, _Call]:
    """The peer as a contender, or nothing. What `prepare` does with its module is not timed."""
    module = _module_of(peer) if not only or peer in only else None
    return {peer: prepare(module)} if module else {}


def fastest(settings: Iterable[_Setting], cold: bool) -> _Setting:
    """The best of a peer's ways to make one call."""

    def trial(call: Call) -> float:
        call()
        return brief_seconds(call, cold)

    return min(settings, key=trial)
