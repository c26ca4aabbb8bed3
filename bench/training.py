"""Both passes of the masks and scores of `variants`, through autograd, against FlexAttention's."""

import functools
import math
from collections.abc import Callable, Container, Iterator

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import raddle.torch
from bench.measure import Cell, compare, normal, relative_error
from bench.variants import Sizes, Variant, variants

BATCH, HEADS, KV_HEADS, TOKENS, DIM = Sizes()


def cell(variant: Variant, rounds: int, *, only: Container[str] = ()) -> Cell:
    name, sees, score, options, *_ = variant
    (q, d_out), (k, v) = (
        normal(2, BATCH, HEADS, TOKENS, DIM),
        normal(2, BATCH, KV_HEADS, TOKENS, DIM),
    )
    # Scores of about 1 would hide a missing softcap.
    q *= 8 if "softcap" in options else 1
    j = torch.arange(TOKENS, device="cuda")
    seen, fold = sees(0, 0, j[:, None], j), HEADS // KV_HEADS

    def both_passes(attend: Callable[..., Tensor], *arrays: Tensor) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in arrays[:3]]
        return torch.autograd.grad(attend(*leaves), leaves, arrays[3])

    def spelled_out(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores, heads = q @ k.mT / math.sqrt(DIM), torch.arange(HEADS - fold, HEADS, device="cuda")
        scores = score(scores, BATCH - 1, heads[:, None, None], j[:, None], j) if score else scores
        return scores.masked_fill(~seen, -math.inf).softmax(-1) @ v

    def last_heads(*arrays: Tensor) -> list[Tensor]:
        """Those of the last sequence that share its last KV head."""
        return [x[-1, -(x.shape[1] // KV_HEADS) :].double() for x in arrays]

    exact = both_passes(spelled_out, *last_heads(q, k, v, d_out))
    blocks = create_block_mask(sees, None, None, TOKENS, TOKENS)
    flex = torch.compile(flex_attention, dynamic=False)
    calls: dict[str, Callable[..., Tensor]] = {
        "raddle": functools.partial(raddle.torch.attention, **options),
        "FlexAttention": functools.partial(
            flex, score_mod=score, block_mask=blocks, enable_gqa=True
        ),
    }
    return compare(
        {"variant": name},
        14 * DIM * BATCH * HEADS * int(seen.sum()),
        {
            name: functools.partial(both_passes, call, q, k, v, d_out)
            for name, call in calls.items()
        },
        lambda found: max(map(relative_error, last_heads(*found), exact)),
        rounds,
        only=only,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for variant in variants():
        yield cell(variant, rounds)
