"""FlashInfer's attention, planned ahead. FP8 has scales of 1."""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from bench.caches import Pages, integers, starts_of
from bench.deepseek import LATENT, PAGE, ROPE, SCALE
from bench.dense import Dense
from bench.peers import Call, fastest


def _workspace() -> Tensor:
    return torch.zeros(384 << 20, dtype=torch.uint8, device="cuda")


def _planned_decode(
    flashinfer: ModuleType, q: Tensor, k: Tensor, pages: Pages, tensor_cores: bool
) -> Callable[..., Tensor]:
    """For the first sequences, as many as q has."""
    (batch, heads, dim), (_, size, kv_heads, _) = q.shape, k.shape
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _workspace(), use_tensor_cores=tensor_cores, backend="fa2" if tensor_cores else "auto"
    )
    last = (pages.kv_lengths[:batch] - 1) % size + 1
    lists = starts_of(pages.counts)[: batch + 1], pages.order[: sum(pages.counts[:batch])], last
    wrapper.plan(*lists, heads, kv_heads, dim, size, q_data_type=q.dtype, kv_data_type=k.dtype)
    return functools.partial(wrapper.run, q)


def decode(flashinfer: ModuleType, q: Tensor, k: Tensor, v: Tensor, pages: Pages) -> Call:
    """The fastest of fa2, XQA and, for a plain cache, the kernel without tensor cores.

    q is `[B,H,D]` and the pools `[pages,size,Hkv,D]`.
    """

    def with_cores(tensor_cores: bool) -> Call:
        run = _planned_decode(flashinfer, q, k, pages, tensor_cores)
        return lambda: run((k, v))[:, :, None]

    xqa = flashinfer.decode.xqa_batch_decode_with_kv_cache
    rest = _workspace(), pages.table, pages.kv_lengths, max(pages.lengths), q.shape[-1] ** -0.5
    settings = [with_cores(True), lambda: xqa(q, (k, v), *rest, kv_layout="NHD")[:, :, None]]
    return fastest([*settings, with_cores(False)] if k.dtype == q.dtype else settings, cold=True)


def paged_prefill(
    flashinfer: ModuleType, q: Tensor, k: Tensor, v: Tensor, pages: Pages, queries: Sequence[int]
) -> Call:
    """The fastest of the persistent kernel, fa2 and fa3, on causal queries `[tokens,H,D]`.

    Sequences of one query come first. fa2 and fa3 are also tried with those in a call of their own.
    """
    (_, heads, dim), (_, size, kv_heads, _) = q.shape, k.shape
    offsets, starts = starts_of(queries), starts_of(pages.counts)
    types = {"causal": True, "q_data_type": q.dtype, "kv_data_type": k.dtype}
    out = torch.empty_like(q)

    def with_backend(backend: str, apart: int) -> Call:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend=backend)
        before, last = sum(pages.counts[:apart]), (pages.kv_lengths[apart:] - 1) % size + 1
        lists = offsets[apart:] - apart, starts[apart:] - before, pages.order[before:], last
        wrapper.plan(*lists, heads, kv_heads, dim, size, **types)
        decodes = _planned_decode(flashinfer, q[:apart], k, pages, True) if apart else None

        def call() -> Tensor:
            if decodes:
                decodes((k, v), out=out[:apart])
            wrapper.run(q[apart:], (k, v), out=out[apart:])
            return out

        return call

    persistent = flashinfer.BatchAttention(kv_layout="NHD")
    lists = offsets, starts, pages.order, pages.kv_lengths
    persistent.plan(*lists, heads, kv_heads, dim, dim, size, **types)
    ways = itertools.product(("fa2", "fa3"), {0, queries.count(1)})
    settings = [*itertools.starmap(with_backend, ways), lambda: persistent.run(q, (k, v))[0]]
    return fastest(settings, cold=True)


def latent_decode(flashinfer: ModuleType, q: Tensor, pool: Tensor, pages: Pages) -> Call:
    """The faster of fa2 and fa3. q is `[B,H,D]` and the pool `[pages,size,1,D]`."""
    batch, heads, _ = q.shape
    lists = integers(range(batch + 1)), starts_of(pages.counts), pages.order, pages.kv_lengths
    parts = [part for x in (q, pool[:, :, 0]) for part in x.split([LATENT, ROPE], -1)]

    def with_backend(backend: str) -> Call:
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(), backend=backend)
        wrapper.plan(*lists, heads, LATENT, ROPE, PAGE, False, SCALE, q.dtype, pool.dtype)
        return lambda: wrapper.run(*parts)[:, :, None]

    return fastest(map(with_backend, ("fa2", "fa3")), cold=True)


def prefill(flashinfer: ModuleType, call: Dense) -> Call:
    """Its fa3 kernels."""
    (q, k, v), starts = call.ragged, starts_of(call.sequences)
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(), backend="fa3")
    types = {"q_data_type": q.dtype, "kv_data_type": k.dtype, "o_data_type": torch.bfloat16}
    options = {"window_left": (call.window or 0) - 1, "logits_soft_cap": call.softcap}
    heads, dim = q.shape[1:]
    wrapper.plan(starts, starts, heads, k.shape[1], dim, causal=call.causal, **types, **options)
    scales = [torch.ones(heads, device="cuda")] * 3 if q.itemsize == 1 else []
    return lambda: call.by_head(wrapper.run(q, k, v, *scales))
