"""Masks and scores for FlashAttention-4, in the CuTe DSL."""

from collections.abc import Sequence

import cutlass
from cutlass import cute
from cutlass.cute import TensorSSA
from flash_attn.cute.utils import scalar_to_ssa


@cute.jit
def alibi(
    score: TensorSSA,
    b: TensorSSA,
    h: TensorSSA,
    q_idx: TensorSSA,
    kv_idx: TensorSSA,
    seqlen_info: object,
    aux_tensors: Sequence[cute.Tensor],
) -> TensorSSA:
    slope = scalar_to_ssa(aux_tensors[0][h[0]], cutlass.Float32)
    return score + slope * (kv_idx - q_idx).to(cutlass.Float32)


@cute.jit
def prefix(
    b: TensorSSA,
    h: TensorSSA,
    p: TensorSSA,
    j: TensorSSA,
    seqlen_info: object,
    aux_tensors: Sequence[cute.Tensor],
) -> TensorSSA:
    return (j <= p) | (j < scalar_to_ssa(aux_tensors[0][0], cutlass.Int32))


@cute.jit
def documents(
    b: TensorSSA,
    h: TensorSSA,
    p: TensorSSA,
    j: TensorSSA,
    seqlen_info: object,
    aux_tensors: Sequence[cute.Tensor],
) -> TensorSSA:
    ids = aux_tensors[0]
    own = scalar_to_ssa(ids[p[0]], cutlass.Int32)
    return (j <= p) & (own == scalar_to_ssa(ids[j[0]], cutlass.Int32))
