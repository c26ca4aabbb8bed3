"""Masks and scores, each as Raddle takes it and as NumPy computes it."""

import operator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import raddle
from raddle import mask
from support import assert_close, wide


class Variant(NamedTuple):
    ours: Any
    theirs: Any
    """A function of `Places`, and for a score first of the scores."""


def places(b, heads, lq, lk, first_slot=0, q_start=None):
    """The indices of one sequence's pairs, as arrays that broadcast to `[H,Lq,Lk]`."""
    h, i, j = np.ogrid[:heads, :lq, :lk]
    p = i + (lk - lq if q_start is None else q_start)
    return SimpleNamespace(b=b, h=h, i=i, p=p, j=j, slot=j + first_slot, lq=lq, lk=lk)


def clamped(array, *indices):
    return array[tuple(np.clip(x, 0, n - 1) for x, n in zip(indices, array.shape, strict=True))]


def predicate(function):
    """`function` takes the module of its functions first."""
    return Variant(
        mask.where(lambda *x: function(raddle.math, *x)),
        lambda at: function(np, at.b, at.h, at.p, at.j),
    )


def masks(backend, rng, batch, heads, rows, slots):
    """One of each kind, by name."""
    lengths, widths = rng.integers(0, slots, batch), rng.integers(1, 400, heads).astype(np.int32)
    ids = np.cumsum(rng.random((batch, slots)) < 0.01, axis=1)
    tree = rng.random((batch, rows, rows)) < 0.5
    # Whole blocks are seen and hidden, and others are mixed.
    coarse = rng.choice([0, 1, 0.5], (batch, heads, 1, -(-slots // 128))).repeat(128, axis=3)[
        ..., :slots
    ]
    array = rng.random((batch, heads, rows, slots)) < coarse
    table = raddle.table(backend.put(widths))
    return {
        "causal": Variant(mask.causal(), lambda at: at.j <= at.p),
        "window": Variant(mask.window(150), lambda at: (at.j <= at.p) & (at.p - at.j < 150)),
        "band": Variant(mask.band(200, 30), lambda at: (at.p - at.j <= 200) & (at.j - at.p <= 30)),
        "ahead": Variant(mask.band(-1, None), lambda at: at.j > at.p),
        "chunked": Variant(
            mask.chunked(100), lambda at: (at.j <= at.p) & (at.j // 100 == at.p // 100)
        ),
        "prefix": Variant(mask.prefix(backend.put(lengths)), lambda at: at.j < lengths[at.b]),
        "document": Variant(
            mask.document(backend.put(ids)),
            lambda at: clamped(ids, at.b, at.p) == clamped(ids, at.b, at.j),
        ),
        "tree": Variant(
            mask.tree(backend.put(tree)),
            lambda at: (at.j < at.lk - at.lq) | clamped(tree, at.b, at.i, at.j - at.lk + at.lq),
        ),
        "array": Variant(
            mask.array(backend.put(array)), lambda at: array[at.b, at.h, at.i, at.slot]
        ),
        "padding": Variant(
            mask.array(backend.put(array[:, :1, :1])), lambda at: array[at.b, 0, 0, at.slot]
        ),
        "blocks": predicate(
            lambda m, b, h, p, j: ((p - j) // 140 % 3 == b % 2) | (m.abs(p - j) < 3)
        ),
        "by head": Variant(
            mask.where(lambda b, h, p, j: abs(p - j) < table[h]),
            lambda at: abs(at.p - at.j) < widths[at.h],
        ),
    }


def combine(rng, variants, depth):
    """A random mask made of `variants`."""
    if depth == 0:
        return variants[rng.integers(len(variants))]
    a, b = (combine(rng, variants, rng.integers(depth)) for _ in range(2))
    join = rng.choice([operator.and_, operator.or_, lambda x, y: x & ~y, lambda x, y: ~(x | y)])
    return Variant(join(a.ours, b.ours), lambda at: join(a.theirs(at), b.theirs(at)))


def scores(backend, rng, heads):
    slopes, buckets = rng.random(heads).astype(np.float32) / 20, rng.standard_normal((heads, 6))
    ours, by_distance, m = (
        raddle.table(backend.put(slopes)),
        raddle.table(backend.put(buckets)),
        raddle.math,
    )
    return {
        "alibi": Variant(
            lambda s, b, h, p, j: s - ours[h] * abs(p - j),
            lambda s, at: s - slopes[at.h] * abs(at.p - at.j),
        ),
        "buckets": Variant(
            lambda s, b, h, p, j: s + by_distance[h, m.floor(m.log(abs(p - j) + 1))],
            lambda s, at: (
                s + clamped(buckets, at.h, np.floor(np.log(abs(at.p - at.j) + 1)).astype(int))
            ),
        ),
        "smooth": Variant(
            lambda s, b, h, p, j: (
                m.where(j % 2 == 0, m.sigmoid(s) * (b + 2), m.clamp(-s, -1, 2) ** 2)
                + m.sqrt(m.exp2(s)) / 9
            ),
            lambda s, at: (
                np.where(at.j % 2 == 0, (at.b + 2) / (1 + np.exp(-s)), np.clip(-s, -1, 2) ** 2)
                + np.sqrt(np.exp2(s)) / 9
            ),
        ),
    }


def check_variant(
    batch, seen=None, score=None, softcap=None, bias=None, sinks=None, lse_error=1e-3, **options
):
    """Runs a Batch, and compares each sequence with a softmax in f64."""
    put = batch.backend.put
    batch.attend(
        seen and seen.ours,
        score=score and score.ours,
        softcap=softcap,
        bias=None if bias is None else put(bias),
        sinks=None if sinks is None else put(sinks),
        **options,
    )
    for b, (first, end) in enumerate(batch.spans):
        q = wide(batch.sequence(batch.q, b))[0]
        k, v = (wide(x).repeat(len(q) // len(x), axis=0) for x in batch.clean[:, b, :, first:end])
        k, v = k[..., : batch.k.shape[-1]], v[..., : batch.v.shape[-1]]
        at = places(
            b,
            len(q),
            q.shape[1],
            k.shape[1],
            0 if "kv_offsets" in batch.options else first,
            options.get("q_start"),
        )
        s = q @ k.swapaxes(1, 2) * options.get("scale", q.shape[2] ** -0.5)
        s = softcap * np.tanh(s / softcap) if softcap else s
        s = score.theirs(s, at) if score else s
        if bias is not None:
            s = s + clamped(wide(bias), *(at.b, at.h, at.i, at.slot)[4 - bias.ndim :])
        s = np.where(seen.theirs(at), s, -np.inf) if seen else s
        extra = np.broadcast_to(
            -np.inf if sinks is None else wide(sinks)[:, None, None], (*q.shape[:2], 1)
        )
        lse = np.logaddexp.reduce(np.concatenate([s, extra], axis=2), axis=2)
        out = np.exp(s - np.maximum(lse, -1e300)[..., None]) @ v
        assert_close(batch.sequence(batch.out[0], b), out[None])
        np.testing.assert_allclose(
            wide(batch.sequence(batch.out[1], b))[0], lse, rtol=1e-4, atol=lse_error
        )
