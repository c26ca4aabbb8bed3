"""FlashInfer's attention, planned ahead. FP8 has scales of 1."""

import itertools
from types import ModuleType

import torch
from torch import Tensor

from bench.caches import Pages, integers
from bench.deepseek import LATENT, PAGE, ROPE, SCALE
from bench.peers import Call, fastest


def _workspace() -> Tensor:
    return torch.zeros(384 << 20, dtype=torch.uint8, device="cuda")


def _starts(pages: Pages) -> Tensor:
    return integers([0, *itertools.accumulate(pages.counts)])


def decode(flashinfer: ModuleType, q: Tensor, k: Tensor, v: Tensor, pages: Pages) -> Call:
    """The faster of fa2 and XQA. q is `[B,H,D]` and the pools `[pages,size,Hkv,D]`."""
    (_, heads, dim), (_, size, kv_heads, _) = q.shape, k.shape
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _workspace(), use_tensor_cores=True, backend="fa2"
    )
    lists = _starts(pages), pages.order, (pages.kv_lengths - 1) % size + 1
    wrapper.plan(*lists, heads, kv_heads, dim, size, q_data_type=q.dtype, kv_data_type=k.dtype)
    xqa = flashinfer.decode.xqa_batch_decode_with_kv_cache
    rest = _workspace(), pages.table, pages.kv_lengths, max(pages.lengths), dim**-0.5
    settings: list[Call] = [
        lambda: wrapper.run(q, (k, v))[:, :, None],
        lambda: xqa(q, (k, v), *rest, kv_layout="NHD")[:, :, None],
    ]
    return fastest(settings, cold=True)


def latent_decode(flashinfer: ModuleType, q: Tensor, pool: Tensor, pages: Pages) -> Call:
    """The faster of fa2 and fa3. q is `[B,H,D]` and the pool `[pages,size,1,D]`."""
    batch, heads, _ = q.shape
    lists = integers(range(batch + 1)), _starts(pages), pages.order, pages.kv_lengths
    parts = [part for x in (q, pool[:, :, 0]) for part in x.split([LATENT, ROPE], -1)]

    def with_backend(backend: str) -> Call:
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(), backend=backend)
        wrapper.plan(*lists, heads, LATENT, ROPE, PAGE, False, SCALE, q.dtype, pool.dtype)
        return lambda: wrapper.run(*parts)[:, :, None]

    return fastest(map(with_backend, ("fa2", "fa3")), cold=True)


def fp8_prefill(flashinfer: ModuleType, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Call:
    """Its fa3 kernels. The arrays are `[B,L,H,D]`."""
    batch, n, heads, dim = q.shape
    starts = integers(range(0, batch * n + 1, n))
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(), backend="fa3")
    types = {"q_data_type": q.dtype, "kv_data_type": k.dtype, "o_data_type": torch.bfloat16}
    wrapper.plan(starts, starts, heads, k.shape[2], dim, causal=causal, **types)
    arrays, scales = [x.flatten(0, 1) for x in (q, k, v)], [torch.ones(heads, device="cuda")] * 3
    return lambda: wrapper.run(*arrays, *scales).view(q.shape).transpose(1, 2)
