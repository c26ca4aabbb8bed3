"""Invariant experts, and layers whose two matmuls overlap."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from codes import coded_like
from experts import check_moe, offsets_of, random_layer
from support import wide

FORMS = {
    "bf16": {},
    "f16, interleaved": {"gate": "interleaved"},
    "FP8": {"quantize": "e4m3"},
    "FP8 weights": {},
    "MXFP4": {"gate": "interleaved"},
}


def weights_of(backend, rng, form, shape, dtype):
    values = rng.standard_normal(shape, np.float32) * shape[2] ** -0.5
    if "FP8" in form:
        sizes = shape[0], shape[1] // 128, shape[2] // 128
        return coded_like(rng, values, "e4m3", (128, 128), sizes).mT.on(backend)
    if form == "MXFP4":
        return coded_like(rng, values, "e2m1", (32,), (*shape[:2], shape[2] // 32), np.uint8).mT.on(
            backend
        )
    return backend.put(values.astype(dtype)).swapaxes(1, 2)


@pytest.mark.parametrize("form", FORMS)
def test_a_row_has_the_same_bits_among_any_number(backend, form):
    """The counts reach each of the matmul's plans."""
    rng, dtype = np.random.default_rng(0), np.float16 if form.startswith("f16") else bfloat16
    w_in, w_out = (weights_of(backend, rng, form, s, dtype) for s in ((4, 512, 384), (4, 384, 256)))
    x, logits = backend.normal(rng, (300, 384), dtype), backend.normal(rng, (300, 4), np.float32)
    biases = {
        "b_in": backend.normal(rng, (4, 512), dtype),
        "b_out": backend.normal(rng, (4, 384), dtype),
    }

    def layer(rows):
        chosen = raddle.moe_route(logits[rows], 2)
        return wide(
            raddle.moe(x[rows], w_in, w_out, *chosen, invariant=True, **biases, **FORMS[form])
        )

    whole = layer(slice(None))
    assert np.isfinite(whole).all() and whole.std() > 0.1
    for rows in (slice(7, 8), slice(5, 20), slice(100, 140), slice(200, 290)):
        np.testing.assert_array_equal(layer(rows), whole[rows])


def test_one_group_has_the_same_bits_among_any_number(backend):
    rng = np.random.default_rng(1)
    x, w = backend.normal(rng, (700, 320), bfloat16), backend.normal(rng, (1, 320, 192), bfloat16)

    def product(count):
        return wide(
            raddle.grouped_matmul(x[:count], w, backend.put(offsets_of([count])), invariant=True)
        )

    whole = product(700)
    for count in (1, 17, 130):
        np.testing.assert_array_equal(product(count), whole[:count])


@pytest.mark.parametrize("tokens", [1, 9, 70])
def test_the_second_matmul_waits_for_all_of_its_experts_rows(backend, tokens):
    """One expert has several blocks of rows, one has none, and some choices name no expert."""
    rng = np.random.default_rng(tokens)
    pair, biases = random_layer(
        backend, rng, (12, 136, 200), bfloat16, transposed=True, biased=True
    )
    ids = np.stack(
        [np.full(tokens, 11), rng.integers(-1, 10, tokens), rng.integers(9, 14, tokens)], 1
    )
    ids[ids == 10] = 12
    for _ in range(3):
        x, weights = (
            backend.normal(rng, (tokens, 136), bfloat16),
            backend.normal(rng, (tokens, 3), np.float32),
        )
        check_moe(x, *pair, weights, backend.put(ids), **biases)


@pytest.mark.parametrize(
    ("hidden", "inner", "options"),
    [(448, 320, {}), (576, 192, {"gate": "interleaved"}), (64, 2624, {})],
    ids=["last columns start early", "narrower tiles", "staged"],
)
def test_overlapping_matmuls_with_each_plan(backend, hidden, inner, options):
    rng, experts = np.random.default_rng(0), 3
    pair, biases = random_layer(
        backend, rng, (experts, hidden, inner), bfloat16, transposed=True, biased=True
    )
    for rows_of_each in (1, 20, 70, 130, 330):
        tokens = rows_of_each * experts // 2
        ids = rng.choice(experts, (tokens, 2), p=[0.6, 0.3, 0.1]).astype(np.int32)
        x, weights = (backend.normal(rng, (tokens, n), bfloat16) for n in (hidden, 2))
        check_moe(x, *pair, weights, backend.put(ids), **biases, **options)


@pytest.mark.gpu
def test_layers_in_a_row_do_not_see_each_others_scratch():
    """Each has many waves of items, and all take turns with one workspace."""
    import torch

    torch.manual_seed(0)
    w_in, w_out = (
        torch.randn(s, device="cuda").bfloat16().mul(0.03).mT
        for s in ((64, 2048, 1024), (64, 1024, 1024))
    )
    steps = [
        (torch.randn(60, 1024, device="cuda").bfloat16(), torch.randn(60, 64, device="cuda"))
        for _ in range(8)
    ]

    def layer(x, logits):
        return raddle.moe(x, w_in, w_out, *raddle.moe_route(logits, 4))

    expected = [check_moe(x, w_in, w_out, *raddle.moe_route(logits, 4)) for x, logits in steps[:2]]
    for step in steps[2:]:
        expected.append(layer(*step))
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [layer(*step) for step in steps]
    for _ in range(200):
        graph.replay()
        assert torch.equal(torch.stack(outs), torch.stack(expected))
