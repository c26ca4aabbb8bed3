"""An engine's step: sequences of any lengths, in pages of 16 in a random order, with a cold L2.

Each peer plans ahead, and has its fastest setting. Likewise "raddle" takes the list that an earlier
layer left in its WorkList. Raddle's other two columns plan within the call.
"""

from collections.abc import Container, Sequence

import torch
from torch import Tensor

import raddle
from bench import flash_attention, flash_infer
from bench.caches import Pages, starts_of
from bench.measure import Cell, compare, normal, relative_error
from bench.peers import if_installed
from raddle._calls.attention import Options

KV_HEADS, DIM, PAGE = 8, 128, 16


def _exact_last_rows(q: Tensor, k: Tensor, v: Tensor, pages: Pages, last: Tensor) -> Tensor:
    """A sequence's last query sees all of its keys."""
    return pages.exact_decode(q[last, :, None], k.transpose(1, 2), v.transpose(1, 2))[:, :, 0]


def cell(
    name: str,
    heads: int,
    pages: Pages,
    queries: Sequence[int] | None,
    rounds: int,
    *,
    only: Container[str] = (),
) -> Cell:
    """Without `queries`, each sequence has one, and Raddle's call says so."""
    counts = queries or [1] * len(pages.lengths)
    offsets = starts_of(counts)
    q, (k, v) = normal(sum(counts), heads, DIM), normal(2, pages.total, PAGE, KV_HEADS, DIM)
    last = offsets[1:] - 1
    exact = _exact_last_rows(q, k, v, pages, last)
    options = Options(kv_lengths=pages.kv_lengths, page_table=pages.table)
    if queries:
        options |= Options(q_offsets=offsets, mask=raddle.mask.causal())
    arrays = q if queries else q[:, :, None], k.transpose(1, 2), v.transpose(1, 2)
    invariant: Options = {**options, "invariant": "all"}

    work, first_layer = raddle.WorkList(), torch.cuda.CUDAGraph()
    if not only or "raddle" in only:
        raddle.attention(*arrays, work=work, **options)
        with torch.cuda.graph(first_layer):
            raddle.attention(*arrays, work=work, **options)
        first_layer.replay()

    peers = if_installed(
        "FlashAttention-3",
        lambda peer: flash_attention.decode(peer, q, k, v, pages, (0, 1, 8, 32), counts),
        only,
    ) | if_installed(
        "FlashInfer",
        lambda peer: (
            flash_infer.paged_prefill(peer, q, k, v, pages, counts)
            if queries
            else flash_infer.decode(peer, q, k, v, pages)
        ),
        only,
    )
    pairs = sum(n * keys - n * (n - 1) // 2 for n, keys in zip(counts, pages.lengths, strict=True))
    return compare(
        {"heads": f"{heads}/{KV_HEADS}", "batch": name},
        4 * heads * DIM * pairs,
        {
            "raddle": lambda: raddle.attention(*arrays, work=work, **options),
            "raddle, planning": lambda: raddle.attention(*arrays, **options),
            "raddle, invariant": lambda: raddle.attention(*arrays, **invariant),
            **peers,
        },
        lambda result: relative_error(result.view(q.shape)[last], exact),
        rounds,
        cold=True,
        only=only,
        bytes_read=4 * KV_HEADS * DIM * sum(pages.lengths),
    )
