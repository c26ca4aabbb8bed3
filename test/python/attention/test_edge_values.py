"""Values at the edge of a type, on the way to a result that fits."""

import functools

import numpy as np
import pytest

import raddle
from experts import check_moe, random_layer
from support import HALVES, check_attention, check_with_the_reference, wide


@pytest.mark.parametrize(
    ("heads", "dim", "options"),
    [
        (2, 16, {"partitions": 4}),
        (2, 16, {"partitions": 40}),
        (2, 16, {"invariant": True}),
        (64, 64, {"partitions": 6}),
    ],
)
def test_partitions_of_equal_scores_count_their_keys(backend, heads, dim, options):
    """Beside such a bias, no score or logarithm differs from another in f32."""
    rng, biases = np.random.default_rng(0), np.float32([np.finfo(np.float32).min, -1e30, -1e10])
    q, k, v = (
        backend.normal(rng, (1, h, n, dim), np.float32)
        for h, n in [(heads, 33), (1, 1100), (1, 1100)]
    )
    bias = backend.put(np.tile(biases[:, None], (11, 1100)))
    out = raddle.attention(q, k, v, bias=bias, route="split", **options)
    mean = wide(v).mean(2, keepdims=True)
    np.testing.assert_allclose(wide(out), np.broadcast_to(mean, out.shape), atol=1e-5)


@pytest.mark.parametrize("empty", [1, 9])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_merged_part_whose_lse_is_infinite_has_no_keys(backend, dtype, empty):
    def part(means, logs):
        out = np.broadcast_to(np.array(means, dtype)[:, None], (1, 1, 3, 64)).copy()
        return backend.put(out), backend.put(np.array([[logs]], dtype))

    # The rows have 4 keys, none, and an lse that is no mark but an error.
    parts = [part([0, np.nan, 0], [np.inf, np.inf, np.nan])] * empty
    parts.append(part([2.5, np.nan, 1], [np.log(4), np.inf, 0]))
    out, lse = raddle.merge(*map(list, zip(*parts, strict=True)))
    np.testing.assert_allclose(wide(out)[0, 0, :, 0], [2.5, 0, np.nan], rtol=1e-6)
    np.testing.assert_allclose(wide(lse)[0, 0], [np.log(4), -np.inf, np.nan], rtol=1e-6)


def test_the_reference_merges_infinite_lses_alike(backend, tmp_path):
    rng = np.random.default_rng(0)
    outs, lses = rng.standard_normal((2, 1, 2, 40, 64)), rng.standard_normal((2, 1, 2, 40))
    lses = np.where(rng.random(lses.shape) < 0.4, rng.choice([-np.inf, np.inf], lses.shape), lses)
    text = """!o = tensor<1x2x40x64xf32>
    !l = tensor<1x2x40xf32>
    func.func @f(%a: !o, %b: !o, %c: !l, %d: !l) -> (!o, !l) {
      %out, %lse = raddle.merge %a, %b lses(%c, %d : !l, !l) : !o, !o -> !o, !l
      return %out, %lse : !o, !l
    }"""
    inputs = [x.astype(np.float32) for x in (*outs, *lses)]
    assert check_with_the_reference(backend, tmp_path, text, inputs).count("passed") == 2


def two_experts(backend, tokens, w_in, w_out, weights, **options):
    """With x = 1, expert `e` gives `activation(64 * w_in) * 8 * w_out[e]` in every channel."""
    arrays = (
        np.ones((tokens, 64), np.float16),
        np.full((2, 64, 8), w_in, np.float16),
        np.tile(np.float16(w_out)[:, None, None], (1, 8, 64)),
        np.tile(np.float32(weights), (tokens, 1)),
        np.tile(np.int32([0, 1]), (tokens, 1)),
    )
    options = {"activation": "relu", "gate": None} | options
    return wide(raddle.moe(*map(backend.put, arrays), **options))


# Each plan of the matmuls.
@pytest.mark.parametrize("tokens", [1, 9, 600])
def test_f16_experts_whose_results_overflow_before_they_are_weighed(backend, tokens):
    layer = functools.partial(two_experts, backend, tokens)
    for weigh in ("output", "input"):
        # Each result is 131,072.
        assert (layer(4, [64, 64], [1 / 8, 0], weigh=weigh) == 16384).all()
    assert (layer(4, [64, 64], [-1 / 4, 1 / 8]) == -16384).all()
    # The results fit, and their weighted terms do not.
    assert (layer(4, [16, -15], [4, 4]) == 8192).all()
    # The bias is part of the result.
    bias = backend.put(np.full((2, 64), 131072, np.float32))
    assert (layer(4, [64, 64], [1 / 8, 0], b_out=bias) == 32768).all()


def test_f16_experts_whose_first_product_overflows(backend):
    # It is 131,072, and so is x times its weight in the second case.
    for w_in, weight in [(2048, 1), (1 / 64, 131072)]:
        options = {"activation": lambda x: x / 1024, "weigh": "input"}
        assert (two_experts(backend, 3, w_in, [1, 0], [weight, 1], **options) == 1024).all()


@pytest.mark.parametrize("tokens", [2, 30, 400])
def test_f16_experts_with_weights_of_every_size(backend, tokens):
    rng = np.random.default_rng(tokens)
    pair, biases = random_layer(backend, rng, (6, 264, 72), np.float16, biased=True)
    weights = rng.choice([-1, 1], (tokens, 3)) * 10 ** rng.uniform(-2, 2, (tokens, 3))
    chosen = backend.put(weights.astype(np.float32)), backend.put(rng.integers(-1, 7, (tokens, 3)))
    check_moe(backend.normal(rng, (tokens, 264), np.float16), *pair, *chosen, **biases)


def test_weights_that_are_computed_after_the_experts(backend, tmp_path):
    text = """!rows = tensor<80x64xf16>
    !each = tensor<80xi32>
    !weights = tensor<40x2xf32>
    func.func @f(%x: !rows, %w: tensor<4x64x64xf16>, %logits: tensor<40x4xf32>)
        -> tensor<40x64xf16> {
      %scores, %ids = raddle.moe_route %logits : tensor<40x4xf32> -> !weights, tensor<40x2xi32>
      %offsets, %tokens, %choices, %places = raddle.moe_sort %ids
          : tensor<40x2xi32> -> tensor<5xi32>, !each, !each, tensor<2x40xi32>
      %y = raddle.grouped_matmul %x, %w, %offsets
          : !rows, tensor<4x64x64xf16>, tensor<5xi32> -> !rows
      %weights = arith.mulf %scores, %scores : !weights
      %out = raddle.moe_combine %y, %places weights(%weights : !weights)
          : !rows, tensor<2x40xi32> -> tensor<40x64xf16>
      return %out : tensor<40x64xf16>
    }"""
    assert "passed" in check_with_the_reference(backend, tmp_path, text, [], "--random")


@pytest.mark.parametrize("route", ["tiled", "split", "composed"])
def test_f16_attention_whose_products_and_sums_overflow(backend, route):
    # Each product of q and k is 2^22, and the values of a partition sum to millions.
    q, k, v = (
        backend.put(np.full((1, 1, rows, 64), value, np.float16))
        for rows, value in [(2, 256), (3000, 256), (3000, 60000)]
    )
    np.testing.assert_allclose(wide(raddle.attention(q, k, v, route=route)), 60000, rtol=1e-3)


def test_an_f16_rope_whose_products_overflow(backend):
    x, cos, sin = np.full((1, 1, 1, 64), 60000, np.float16), *np.float16([[[2] * 32], [[1.5] * 32]])
    out = raddle.rope(*map(backend.put, (x, cos, sin, np.int32([[0]]))))
    assert (wide(out)[..., :32] == 30000).all()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("dim", [128, 256])
def test_a_lazy_maximum_follows_scores_that_keep_rising(router, dim, dtype):
    """Each row has another slope: from falling, through just under the slack, to a leap a step."""
    rng, rows, keys = np.random.default_rng(0), 256, 1100
    q, k = (0.1 * rng.standard_normal((1, 1, n, dim)) for n in (rows, keys))
    q[..., 0], k[..., 0] = np.linspace(-2, 16, rows), np.arange(keys) / 128
    q, k = (router.put(x.astype(dtype)) for x in (q, k))
    v = router.normal(rng, (1, 1, keys, dim), dtype, scale=4000)
    check_attention(q, k, v, scale=1.0, route="tiled")
