"""Masks as bytes, and what graphs make of them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from raddle import mask
from support import (
    Backend,
    assert_close,
    check_with_the_reference,
    exact_attention,
    launches_of,
    wide,
)
from variants import masks, places, predicate, scores


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("causal", bfloat16),
        ("band", np.float16),
        ("chunked", np.float32),
        ("stripes", bfloat16),
        ("ahead", np.float64),
    ],
)
def test_build_mask(backend, name, dtype):
    variant = {
        **masks(backend, np.random.default_rng(0), 1, 1, 1, 1),
        "stripes": predicate(lambda m, b, h, p, j: (p - j) % 300 < 170),
    }[name]
    like = backend.nans(1, dtype)
    for lq, lk, start in [(1, 1, None), (300, 517, None), (70, 256, -9), (0, 5, 0)]:
        out = raddle.build_mask(
            variant.ours, lq, lk, like=like, q_start=start, out=backend.nans((lq, lk), dtype)
        )
        seen = variant.theirs(places(0, 1, lq, lk, q_start=start))[0]
        assert wide(out).tobytes() == np.where(seen, 0.0, -np.inf).tobytes()
    assert raddle.build_mask(variant.ours, 3, 4, like=like, q_start=0).dtype == like.dtype


@pytest.mark.parametrize(
    ("ours", "lq", "lk", "message"),
    [
        (mask.causal(), -1, 5, "lq is -1, but a size must be"),
        (mask.causal(), 5, 2**64, "lk is .*, but a size must be"),
        (mask.causal(), 2**29, 2**29, "blocks of work|2\\^48"),
        (mask.prefix(np.int32([1])), 5, 5, "must depend on positions alone"),
        (mask.where(lambda b, h, p, j: h > j), 5, 5, "must depend on positions alone"),
    ],
)
def test_what_cannot_be_built(ours, lq, lk, message):
    with pytest.raises(raddle.Error, match=message):
        raddle.build_mask(ours, lq, lk, like=np.zeros(1, np.float32))


def test_a_built_mask_is_stored_only_outside_a_graph(backend):
    def layer(q, k, rows):
        return raddle.attention(
            q, k, k, bias=raddle.build_mask(mask.window(90), rows, k.shape[2], like=q)
        )

    q, k = (backend.normal(np.random.default_rng(0), (2, 3, n, 64), bfloat16) for n in (200, 250))
    for function, launches in [(layer, 2), (raddle.jit(layer), 1)]:
        out, count = launches_of(function, q, k, 200)
        assert count == launches
        assert_close(out, exact_attention(q, k, k, 90)[0])
    # One row broadcasts, in a graph too.
    assert_close(raddle.jit(layer)(q, k, 1), exact_attention(q, k[:, :, 160:], k[:, :, 160:])[0])
    stored = backend.broadcast(
        raddle.build_mask(mask.window(90), 200, 250, like=q), (2, 3, 200, 250)
    )
    assert_close(raddle.attention(q, k, k, bias=stored), exact_attention(q, k, k, 90)[0])


def test_a_graph_refuses_what_cannot_be_built():
    x, ours = np.ones((1, 1, 4, 8), np.float32), mask.prefix(np.int32([1]))
    with pytest.raises(raddle.Error, match="must depend on positions alone"):
        raddle.jit(lambda: raddle.attention(x, x, x, bias=raddle.build_mask(ours, 4, 4, like=x)))()


def test_a_table_that_is_copied_sees_the_graphs_earlier_writes():
    @raddle.jit
    def transposed(x, buffer):
        raddle.build_mask(mask.causal(), 4, 4, like=x, out=buffer)
        return raddle.attention(x, x, x, bias=buffer.T)

    x = np.random.default_rng(0).standard_normal((1, 1, 4, 8), np.float32)
    assert_close(
        transposed(x, np.zeros((4, 4), np.float32)),
        wide(raddle.attention(x, x, x, mask=mask.band(0, None))),
    )


def test_layers_of_equal_sizes_share_a_block_map(backend):
    @raddle.jit
    def layers(q, keys, ids):
        return [raddle.attention(q, k, k, mask=mask.causal() & mask.document(ids)) for k in keys]

    rng = np.random.default_rng(0)
    q, ids = (
        backend.normal(rng, (1, 2, 300, 64), bfloat16),
        backend.put(np.arange(400)[None] // 130),
    )
    # Each map takes two launches.
    for lengths, launches in [((300, 300, 300), 5), ((300, 400, 300), 7)]:
        keys = [backend.normal(rng, (1, 2, n, 64), bfloat16) for n in lengths]
        outs, count = launches_of(layers, q, keys, ids)
        assert count == launches
        for out, k in zip(outs, keys, strict=True):
            np.testing.assert_array_equal(
                wide(out), wide(raddle.attention(q, k, k, mask=mask.causal() & mask.document(ids)))
            )


def test_every_op_matches_the_reference_interpreter(backend, tmp_path):
    rng, cpu = np.random.default_rng(0), Backend(on_gpu=False)
    m, s = (
        {name: x.ours for name, x in group.items()}
        for group in (masks(cpu, rng, 2, 2, 70, 200), scores(cpu, rng, 2))
    )
    q, k, sinks = (
        cpu.normal(rng, (2, 2, 70, 16), np.float16),
        cpu.normal(rng, (2, 1, 200, 16), np.float16),
        np.float32([0, 2]),
    )

    def graph():
        built = raddle.build_mask(m["band"] & ~m["chunked"], 70, 200, like=q)
        first = (m["window"] | m["prefix"] | m["blocks"]) & (
            m["document"] | m["ahead"] | m["by head"]
        )
        return (
            built,
            raddle.attention(
                q, k, k, mask=first, score=s["smooth"], softcap=2.0, sinks=sinks, route="tiled"
            ),
            raddle.attention(
                q,
                k,
                k,
                mask=m["tree"] & m["array"],
                score=s["buckets"],
                bias=built,
                q_start=9,
                route="split",
            ),
        )

    traced, _, outputs = raddle.jit(graph)._trace((), {})
    inputs = [x.owner if hasattr(x, "owner") else x for x in traced.inputs]
    assert (
        check_with_the_reference(
            backend, tmp_path, str(traced.program(list(outputs))), inputs
        ).count("passed")
        == 3
    )
