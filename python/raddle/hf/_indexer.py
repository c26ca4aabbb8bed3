"""The indexer of DeepSeek's sparse attention, with `top_keys` in the place of its dense scores."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from transformers import Cache

import raddle
from raddle._calls.lists import MOST_KEPT
from raddle._native import Error
from raddle.torch._calls import autocast, top_keys

Rotate = Callable[..., tuple[Tensor, Tensor]]
Compact = Callable[[Tensor, Tensor], Tensor]
"""The library's `prepare_indexer_keys`. It moves the rows of `[B,L,*]` to their ranks."""


class _Projection(Protocol):
    weight: Tensor

    def __call__(self, x: Tensor, /) -> Tensor: ...


class Indexer(Protocol):
    """What is read of the library's module."""

    layer_idx: int
    n_heads: int
    head_dim: int
    qk_rope_head_dim: int
    index_topk: int
    wq_b: _Projection
    wk: _Projection
    k_norm: _Projection
    weights_proj: _Projection


def _best_slots(
    q: Tensor, k: Tensor, weights: Tensor, n: int, counts: Tensor, compact: Compact
) -> Tensor:
    """Takes q `[B,Lq,H,D]`, k `[B,ranks,D]` and `weights` `[B,Lq,H]`, and gives `[B,Lq,n]`.

    `counts` is the model's mask: the number of real tokens before each slot, and then their total.
    The indexer's cache has no padding, so it holds a token at that number, the token's rank:

        tokens  PAD  A  B  PAD  C
        counts    0  0  1    2  2  3
        k         A  B  C

    With the queries at their ranks too, the mask is causal wherever the padding was. Packed samples
    have `counts` of one axis, which skip a rank between two samples.
    """
    rows = counts[None] if counts.ndim == 1 else counts
    own = rows[:, -(q.shape[1] + 1) :]
    steps, mask = own.diff(dim=1)[..., None], raddle.mask.causal()
    if counts.ndim == 1:
        # Samples count from 1, since a skipped rank gets 0.
        samples = compact((steps > 1).cumsum(1) + 1, counts)
        mask = mask & raddle.mask.document(samples[..., 0])
    q, k = autocast(compact(q.flatten(2), counts).view(q.shape[0], -1, *q.shape[2:]), k)
    ranks = top_keys(
        q.transpose(1, 2),
        k[:, None],
        compact(weights, counts).transpose(1, 2),
        n,
        mask=mask,
        q_start=own[:, 0].contiguous(),
    )
    moved_to = (own[:, 1:] - own[:, :1] - 1).clamp_min(0)
    ranks = ranks[:, 0].gather(1, moved_to[..., None].expand(-1, -1, n)).masked_fill(steps == 0, -1)
    # A static cache's `counts` start with a negative entry for each slot that is still unused.
    ends = torch.searchsorted(rows, ranks.flatten(1), right=True, out_int32=True)
    return ends.view_as(ranks) - 1 + rows[0, 0]


@torch.no_grad()
def choose_keys(
    indexer: Indexer,
    rotate: Rotate,
    compact: Compact,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Cache | None = None,
    **_: object,
) -> Tensor:
    """The slots that each token attends to, `[B,Lq,index_topk]`, with -1 for none.

    From `hidden_states` on, it takes what the indexer's `forward` does. The layer gives the further
    keywords to its attention as well, which checks them.
    """
    (batch, length, _hidden), n = hidden_states.shape, indexer.index_topk
    if not 1 <= n <= MOST_KEPT:
        raise Error(f"index_topk is {n}, but Raddle lists 1 to {MOST_KEPT} keys for a token")
    if attention_mask.ndim == 1:
        if batch != 1:
            raise Error(f"cu_seq_lens_q packs one row of a sparse model, but there are {batch}")
        # The layer has already added this call's tokens to the cache.
        if cache is not None and (
            cache.is_compileable or cache.get_seq_length(indexer.layer_idx) != length
        ):
            raise Error("with cu_seq_lens_q, a sparse model takes only an empty dynamic cache")
    q = indexer.wq_b(q_resid).view(batch, length, indexer.n_heads, indexer.head_dim)
    k = indexer.k_norm(indexer.wk(hidden_states)).unsqueeze(2)
    turned = indexer.qk_rope_head_dim
    q_rot, k_rot = rotate(q[..., :turned], k[..., :turned], *position_embeddings, unsqueeze_dim=2)
    q = torch.cat([q_rot, q[..., turned:]], -1)
    k = compact(torch.cat([k_rot, k[..., turned:]], -1).squeeze(2), attention_mask)
    if cache is not None:
        k = cache.update_compressed_states(k, indexer.layer_idx, attention_mask, length)
    # The model also multiplies every score by two positive constants, which changes no list.
    weights = indexer.weights_proj(hidden_states.to(indexer.weights_proj.weight.dtype)).float()
    return _best_slots(q, k, weights, n, attention_mask, compact)
