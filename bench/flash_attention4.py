"""FlashAttention-4. Its lists of blocks are made ahead."""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from bench.caches import starts_of
from bench.dense import Dense
from bench.peers import Call, fastest

BLOCK = 128
# FlashAttention-3's tiles without a mask, by head dim.
TILES = {64: (192, 192), 128: (128, 176)}


def _masked(function: object, array: Tensor, seen: Tensor) -> dict[str, object]:
    """The options for a mask `[L,L]`, with the blocks that it cuts and the whole ones."""
    seen = torch.nn.functional.pad(seen, (0, -len(seen) % BLOCK) * 2)
    counts = seen.view(-1, BLOCK, len(seen) // BLOCK, BLOCK).sum((1, 3))
    lists = []
    for chosen in ((counts > 0) & (counts < BLOCK * BLOCK), counts == BLOCK * BLOCK):
        lists += [chosen.sum(1), chosen.int().argsort(dim=1, descending=True, stable=True)]
    sparsity = importlib.import_module("flash_attn.cute.block_sparsity")
    blocks = sparsity.BlockSparseTensorsTorch(
        *(x.int()[None, None] for x in lists), block_size=(BLOCK, BLOCK)
    )
    return {"mask_mod": function, "aux_tensors": [array], "block_sparse_tensors": blocks}


def _options(call: Dense) -> dict[str, object]:
    from bench import cute_functions

    j = torch.arange(call.q.shape[1], device="cuda")
    if (n := call.prefix) is not None:
        return _masked(cute_functions.prefix, n, (j <= j[:, None]) | (j < n))
    if (ids := call.documents) is not None:
        return _masked(cute_functions.documents, ids, (j <= j[:, None]) & (ids == ids[:, None]))
    options: dict[str, object] = {"causal": call.causal, "softcap": call.softcap}
    options["learnable_sink"] = call.sinks
    if call.window:
        options |= {"window_size_left": call.window - 1, "window_size_right": 0}
    if call.slopes is not None:
        options |= {"score_mod": cute_functions.alibi, "aux_tensors": [call.slopes]}
    if call.lengths:
        starts, most = starts_of(call.sequences), max(call.lengths)
        options |= {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
        options |= {"max_seqlen_q": most, "max_seqlen_k": most}
    return options


def prefill(fa4: ModuleType, call: Dense) -> Call:
    arrays, options = call.ragged if call.lengths else (call.q, call.k, call.v), _options(call)

    def with_setting(**setting: object) -> Call:
        return lambda: call.by_head(fa4._flash_attn_fwd(*arrays, **options, **setting)[0])

    settings = [with_setting(pack_gqa=False)]
    if call.q.shape != call.k.shape and "mask_mod" not in options:
        settings.append(with_setting(pack_gqa=True))
    if not call.causal and call.q.shape[-1] in TILES:
        settings.append(with_setting(tile_mn=TILES[call.q.shape[-1]]))
    return fastest(settings, cold=False)


def backward(
    fa4: ModuleType, arrays: Sequence[Tensor], causal: bool, ordered: bool
) -> Callable[[], Sequence[Tensor]]:
    """The arrays are q, k, v and the result's gradient, each `[B,H,L,D]`."""
    q, k, v, d_out = (x.transpose(1, 2) for x in arrays)
    out, lse = fa4._flash_attn_fwd(q, k, v, causal=causal, return_lse=True)[:2]

    def call() -> list[Tensor]:
        found = fa4._flash_attn_bwd(q, k, v, out, d_out, lse, causal=causal, deterministic=ordered)
        return [x.transpose(1, 2) for x in found[:3]]

    return call
