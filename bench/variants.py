"""Masks and score functions, against compiled FlexAttention with a block mask built before."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import raddle
from bench.measure import Cell, compare, normal, relative_error
from raddle import mask
from raddle._calls.attention import Options

BATCH, HEADS, KV_HEADS, TOKENS, DIM = 2, 32, 8, 8192, 128
DOCUMENTS = [3000, 200, 1500, 700, 2092, 700]
Mod = Callable[..., Tensor]
Variant = tuple[str, Mod, Mod | None, Options]
"""Its name, its mask and score for FlexAttention, and its options for Raddle."""


def _cell(name: str, sees: Mod, score: Mod | None, options: Options, rounds: int) -> Cell:
    q, (k, v) = normal(BATCH, HEADS, TOKENS, DIM), normal(2, BATCH, KV_HEADS, TOKENS, DIM)
    # Scores of about 1 would hide a missing softcap.
    q *= 8 if "softcap" in options else 1
    j = torch.arange(TOKENS, device="cuda")
    seen = sees(0, 0, j[:, None], j)
    scores = q[-1, -1].double() @ k[-1, -1].double().T / math.sqrt(DIM)
    scores = score(scores, BATCH - 1, HEADS - 1, j[:, None], j) if score else scores
    exact = scores.masked_fill(~seen, -math.inf).softmax(-1) @ v[-1, -1].double()
    blocks, flex = (
        create_block_mask(sees, None, None, TOKENS, TOKENS),
        torch.compile(flex_attention, dynamic=False),
    )
    return compare(
        {"variant": name},
        4 * DIM * BATCH * HEADS * int(seen.sum()),
        {
            "raddle": lambda: raddle.attention(q, k, v, **options),
            "raddle.torch.flex_attention": lambda: raddle.torch.flex_attention(
                q, k, v, score_mod=score, block_mask=blocks, enable_gqa=True
            ),
            "FlexAttention": lambda: flex(
                q, k, v, score_mod=score, block_mask=blocks, enable_gqa=True
            ),
        },
        lambda result: relative_error(result[-1, -1], exact),
        rounds,
    )


def variants() -> list[Variant]:
    ids = torch.repeat_interleave(torch.tensor(DOCUMENTS)).cuda()
    slopes = torch.exp2(-(torch.arange(HEADS, device="cuda") + 1) / 4)
    prefixes, table = torch.full((BATCH,), 2000, device="cuda"), raddle.table(slopes)

    def causal(b: Tensor, h: Tensor, p: Tensor, j: Tensor) -> Tensor:
        return j <= p

    return [
        ("causal", causal, None, {"mask": mask.causal()}),
        ("causal, as mask.where", causal, None, {"mask": mask.where(causal)}),
        (
            "window 1,024",
            lambda b, h, p, j: (j <= p) & (p - j < 1024),
            None,
            {"mask": mask.window(1024)},
        ),
        (
            "causal or prefix 2,000",
            lambda b, h, p, j: (j <= p) | (j < 2000),
            None,
            {"mask": mask.causal() | mask.prefix(prefixes)},
        ),
        (
            "causal in 6 documents",
            lambda b, h, p, j: (j <= p) & (ids[p] == ids[j]),
            None,
            {"mask": mask.causal() & mask.document(ids.expand(BATCH, -1))},
        ),
        (
            "causal, softcap 50",
            causal,
            lambda s, b, h, p, j: 50 * torch.tanh(s / 50),
            {"mask": mask.causal(), "softcap": 50},
        ),
        (
            "causal, ALiBi",
            causal,
            lambda s, b, h, p, j: s + slopes[h] * (j - p),
            {"mask": mask.causal(), "score": lambda s, b, h, p, j: s + table[h] * (j - p)},
        ),
    ]


def cells(rounds: int) -> Iterator[Cell]:
    for variant in variants():
        yield _cell(*variant, rounds)
