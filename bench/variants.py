"""Masks and score functions. The peers' block masks and schedules are made ahead."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import raddle
from bench.caches import integers, starts_of
from bench.dense import Dense
from bench.measure import Cell, compare, normal, relative_error
from bench.peers import Call
from bench.prefill import fast_peers
from raddle import mask
from raddle._calls.attention import Options

DOCUMENTS = [3000, 200, 1500, 700, 2092, 700]
Mod = Callable[..., Tensor]


class Sizes(NamedTuple):
    batch: int = 2
    heads: int = 32
    kv_heads: int = 8
    tokens: int = 8192
    dim: int = 128


class Variant(NamedTuple):
    name: str
    sees: Mod
    score: Mod | None
    """Those two are for FlexAttention."""
    options: Options
    """For Raddle."""
    fields: Mapping[str, object]
    """Those of `Dense`, for the other peers."""
    sizes: Sizes = Sizes()


def _causal(b: Tensor, h: Tensor, p: Tensor, j: Tensor) -> Tensor:
    return j <= p


def window(n: int) -> Variant:
    def sees(b: Tensor, h: Tensor, p: Tensor, j: Tensor) -> Tensor:
        return (j <= p) & (p - j < n)

    return Variant(f"window {n:,}", sees, None, {"mask": mask.window(n)}, {"window": n})


def window_with_sinks(n: int, sizes: Sizes) -> Variant:
    plain, sinks = window(n), normal(sizes.heads) + 4
    options = plain.options | Options(sinks=sinks.float())
    name, fields = f"{plain.name} with sinks, D = {sizes.dim}", {"window": n, "sinks": sinks}
    return Variant(name, plain.sees, None, options, fields, sizes)


def prefix(n: int, sizes: Sizes) -> Variant:
    return Variant(
        f"causal or prefix {n:,}",
        lambda b, h, p, j: (j <= p) | (j < n),
        None,
        {"mask": mask.causal() | mask.prefix(torch.full((sizes.batch,), n, device="cuda"))},
        {"prefix": integers([n])},
    )


def documents(lengths: Sequence[int], sizes: Sizes) -> Variant:
    ids = torch.repeat_interleave(torch.tensor(lengths)).cuda()
    return Variant(
        f"causal in {len(lengths)} documents",
        lambda b, h, p, j: (j <= p) & (ids[p] == ids[j]),
        None,
        {"mask": mask.causal() & mask.document(ids.expand(sizes.batch, -1))},
        {"documents": ids.int()},
    )


def ragged(lengths: Sequence[int]) -> Variant:
    name, sees = f"{len(lengths)} documents as a ragged batch", documents(lengths, Sizes()).sees
    return Variant(name, sees, None, {"mask": mask.causal()}, {"lengths": lengths})


def softcap(cap: int) -> Variant:
    return Variant(
        f"causal, softcap {cap}",
        _causal,
        lambda s, b, h, p, j: cap * torch.tanh(s / cap),
        {"mask": mask.causal(), "softcap": cap},
        {"softcap": float(cap)},
    )


def alibi(sizes: Sizes) -> Variant:
    slopes = torch.exp2(-8 * (torch.arange(sizes.heads, device="cuda") + 1) / sizes.heads)
    table = raddle.table(slopes)
    return Variant(
        "causal, ALiBi",
        _causal,
        lambda s, b, h, p, j: s + slopes[h] * (j - p),
        {"mask": mask.causal(), "score": lambda s, b, h, p, j: s + table[h] * (j - p)},
        {"slopes": slopes},
    )


def variants() -> list[Variant]:
    """Those that FlexAttention takes."""
    return [
        Variant("causal", _causal, None, {"mask": mask.causal()}, {}),
        Variant("causal, as mask.where", _causal, None, {"mask": mask.where(_causal)}, {}),
        window(1024),
        prefix(2000, Sizes()),
        documents(DOCUMENTS, Sizes()),
        softcap(50),
        alibi(Sizes()),
    ]


def _exact_last_head(variant: Variant, call: Dense, seen: Tensor) -> Tensor:
    sizes, j = variant.sizes, torch.arange(len(seen), device="cuda")
    q, k, v = (x[-1, :, -1].double() for x in (call.q, call.k, call.v))
    scores = q @ k.T / math.sqrt(sizes.dim)
    if variant.score:
        scores = variant.score(scores, sizes.batch - 1, sizes.heads - 1, j[:, None], j)
    sink = -math.inf if call.sinks is None else float(call.sinks[-1])
    scores = torch.nn.functional.pad(scores.masked_fill(~seen, -math.inf), (0, 1), value=sink)
    return scores.softmax(-1)[:, :-1] @ v


def _flex_calls(variant: Variant, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Call]:
    # Past a few forms of one function, Dynamo would leave it uncompiled.
    torch.compiler.reset()
    blocks = create_block_mask(variant.sees, None, None, q.shape[2], q.shape[2], q.device)

    def call_of(flex: Callable[..., Tensor]) -> Call:
        return lambda: flex(q, k, v, score_mod=variant.score, block_mask=blocks, enable_gqa=True)

    return {
        "raddle.torch.flex_attention": call_of(raddle.torch.flex_attention),
        "FlexAttention": call_of(torch.compile(flex_attention, dynamic=False)),
    }


def cell(variant: Variant, rounds: int, *, only: Container[str] = ()) -> Cell:
    batch, heads, kv_heads, tokens, dim = variant.sizes
    q, (k, v) = normal(batch, tokens, heads, dim), normal(2, batch, tokens, kv_heads, dim)
    # Scores of about 1 would hide a missing softcap.
    q *= 8 if "softcap" in variant.options else 1
    call = Dense(q, k, v, causal=True, **variant.fields)  # type: ignore[arg-type]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    j = torch.arange(tokens, device="cuda")
    seen = variant.sees(0, 0, j[:, None], j)
    exact, starts = _exact_last_head(variant, call, seen), starts_of(call.sequences)

    def ours() -> Tensor:
        if not call.lengths:
            return raddle.attention(q, k, v, **variant.options)
        options = variant.options | Options(q_offsets=starts, kv_offsets=starts)
        rows, keys, values = call.ragged
        return call.by_head(raddle.attention(rows, keys, values, **options))

    flex = {} if call.lengths or call.sinks is not None else _flex_calls(variant, q, k, v)
    return compare(
        {"variant": variant.name},
        4 * dim * batch * heads * int(seen.sum()),
        {"raddle": ours, **flex, **fast_peers(call, only)},
        lambda result: relative_error(result[-1, -1], exact),
        rounds,
        only=only,
    )


def cells(rounds: int) -> Iterator[Cell]:
    gpt_oss = Sizes(heads=64, dim=64)
    for variant in (*variants(), ragged(DOCUMENTS), window_with_sinks(128, gpt_oss)):
        yield cell(variant, rounds)
