"""The steps of an expert layer that vLLM takes around any of its matmuls."""

import importlib

import torch
from torch import Tensor

from bench.coded_mixtures import FP8_BLOCK
from bench.codes import E4M3, E4M3_MOST


def load() -> None:
    """Fills `torch.ops._C` and `torch.ops._moe_C`."""
    for library in ("_C_stable_libtorch", "_moe_C_stable_libtorch"):
        importlib.import_module(f"vllm.{library}")


def route(logits: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Each token's shares, not normalised, and its experts. The logits are in f32."""
    shares = logits.new_empty(len(logits), top)
    ids = torch.empty_like(shares, dtype=torch.int32)
    torch.ops._moe_C.topk_softmax(shares, ids, torch.empty_like(ids), logits, False, None)
    return shares, ids


def empty_fp8(rows: int, channels: int) -> tuple[Tensor, Tensor]:
    """Room for codes, and for a scale for each block of a row."""
    codes = torch.empty(rows, channels, dtype=E4M3, device="cuda")
    return codes, torch.empty(rows, channels // FP8_BLOCK, device="cuda")


def in_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    coded = empty_fp8(*x.shape)
    bounds = 1e-10, -E4M3_MOST, E4M3_MOST
    torch.ops._C.per_token_group_fp8_quant(x, *coded, FP8_BLOCK, *bounds, False, False, False)
    return coded


def summed(choices: Tensor) -> Tensor:
    """The sum over the middle axis of `[tokens,top,H]`."""
    out = choices.new_empty(len(choices), choices.shape[2])
    torch.ops._moe_C.moe_sum(choices, out, None, None)
    return out
