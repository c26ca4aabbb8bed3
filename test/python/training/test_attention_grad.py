"""`raddle.attention_grad` against an oracle in f64, and against the reference interpreter."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import Batch
from gradients import check_gradients, kept_by_dropout
from raddle import mask
from support import check_with_the_reference, wide
from variants import Variant, combine, masks, places, scores


def dense(backend, rng, lq, lk, sequences=2, **options):
    batch = Batch(backend, rng, [lk] * sequences, lq=lq, spare=0, **options)
    del batch.options["kv_lengths"]
    return batch


def both_passes(q, k, v, d_out, **options):
    own = {n: options.pop(n) for n in ("d_lse", "wrt", "out", "deterministic") if n in options}
    out, lse = raddle.attention(q, k, v, return_lse=True, **options)
    return raddle.attention_grad(q, k, v, out, lse, d_out, **own, **options)


def same_bits(first, second):
    return all(wide(a).tobytes() == wide(b).tobytes() for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize(
    ("dtype", "dim", "value_dim"),
    [
        (bfloat16, 64, 64),
        (bfloat16, 128, 128),
        (np.float16, 40, 24),
        (bfloat16, 88, 88),
        (bfloat16, 192, 128),
        (np.float16, 256, 256),
        (bfloat16, 300, 270),
        (np.float32, 64, 64),
        (np.float32, 100, 100),
        (np.float64, 70, 70),
    ],
)
def test_each_row_of_the_tables(router, dtype, dim, value_dim):
    rng = np.random.default_rng(dim)
    for lq, lk in ((300, 410), (140, 33)):
        batch = dense(router, rng, lq, lk, heads=(4, 2), dim=dim, dtype=dtype, window=0)
        batch.v = batch.v[..., :value_dim]
        check_gradients(batch)


@pytest.mark.parametrize("dim", [64, 128])
def test_the_same_call_gives_the_same_bits_unless_its_order_is_free(backend, dim):
    length = 3000 if backend.on_gpu else 700
    batch = dense(backend, np.random.default_rng(0), length, length, 1, heads=(2, 1), dim=dim)
    first = check_gradients(batch)
    assert same_bits(first, check_gradients(batch))
    assert same_bits(*(check_gradients(batch, deterministic=False)[1:] for _ in range(2)))


@pytest.mark.parametrize("wrt", [("q",), ("v",), ("v", "k"), ("k", "q")])
def test_some_of_the_gradients(backend, wrt):
    check_gradients(dense(backend, np.random.default_rng(0), 150, 200, window=0), wrt=wrt)


@pytest.mark.parametrize("name", ["window", "chunked", "document", "array", "by head"])
def test_masks(backend, name):
    rng = np.random.default_rng(1)
    seen = masks(backend, rng, 2, 4, 330, 530)[name]
    check_gradients(dense(backend, rng, 330, 530, heads=(4, 2)), seen)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("window", [100, 300])
def test_grouped_heads_under_a_window(backend, window, deterministic):
    """Under the narrower one, a block of keys meets its heads one after the other."""
    batch = dense(backend, np.random.default_rng(window), 700, 700, heads=(6, 2), dim=128)
    seen = Variant(mask.window(window), lambda at: (at.j <= at.p) & (at.p - at.j < window))
    check_gradients(batch, seen, deterministic=deterministic)


def test_lists_of_keys_and_of_blocks(backend):
    rng = np.random.default_rng(2)
    for block in (1, 64):
        lists = rng.integers(-1, 400 // block, (2, 2, 150, 3)).astype(np.int32)
        seen = Variant(
            mask.select(backend.put(lists), block=block) & mask.causal(),
            lambda at, lists=lists, block=block: (
                (at.j <= at.p) & (lists[at.b, at.h // 2, at.i] == at.j[..., None] // block).any(-1)
            ),
        )
        check_gradients(dense(backend, rng, 150, 400, heads=(4, 2)), seen)


@pytest.mark.parametrize("name", ["alibi", "smooth"])
def test_scores_with_a_softcap_and_sinks(backend, name):
    rng = np.random.default_rng(3)
    batch = dense(backend, rng, 200, 270, heads=(4, 2), dim=128, dtype=np.float16, window=0)
    sinks = rng.standard_normal(4).astype(np.float32)
    check_gradients(
        batch, score=scores(backend, rng, 4)[name], softcap=3.0, sinks=sinks, scale=-0.1
    )


def test_the_slope_of_every_function(backend):
    def score(m, s, j):
        kinks = m.abs(s) - m.minimum(s, 0.31) * m.maximum(s, -0.21) + m.floor(s) / 8
        steep = m.sqrt(m.maximum(s - 1, 0) + (s > 1)) + m.log(m.where(s > 0, s + 1, 1))
        return m.tanh(s) / (2 + m.exp(-s)) + kinks + steep - m.exp2(s / 3) * (j % 3) / 4

    variant = Variant(
        lambda s, b, h, p, j: score(raddle.math, s, j), lambda s, at: score(np, s, at.j)
    )
    batch = dense(backend, np.random.default_rng(4), 40, 50, heads=(2, 1), dim=8, dtype=np.float64)
    check_gradients(batch, score=variant)


def test_a_hidden_pair_adds_nothing_where_its_score_has_no_finite_slope(backend):
    def score(m, s, behind):
        return s * m.sqrt(behind + 0.5) / 8

    variant = Variant(
        lambda s, b, h, p, j: score(raddle.math, s, p - j),
        lambda s, at: score(np, s, np.maximum(at.p - at.j, 0)),
    )
    check_gradients(dense(backend, np.random.default_rng(5), 150, 150, window=0), score=variant)


def test_a_bias_is_summed_along_the_axes_on_which_it_broadcasts(backend):
    rng = np.random.default_rng(6)
    batch = dense(backend, rng, 100, 150, heads=(4, 2), dtype=np.float16, window=0)
    for shape in [(2, 4, 100, 150), (1, 4, 100, 150), (2, 1, 1, 150), (2, 4, 100, 1), (1, 4, 1, 1)]:
        bias = rng.standard_normal(shape).astype(np.float32)
        bias[..., 7::9] = -np.inf
        check_gradients(batch, bias=bias)


@pytest.mark.parametrize("fill", [-1e12, float(np.finfo(np.float32).min)])
def test_rows_that_a_finite_bias_hides_wholly_have_even_weights(backend, fill):
    q, k, v, d_out = (
        backend.normal(np.random.default_rng(i), (1, 2, 100, 16), np.float32) for i in range(4)
    )
    bias = np.zeros((100, 1), np.float32)
    bias[70:] = fill
    d_out[:, :, :70] = 0
    (d_v,) = both_passes(q, k, v, d_out, bias=backend.put(bias), wrt=("v",))
    even = np.broadcast_to(wide(d_out).sum(2, keepdims=True) / 100, d_v.shape)
    np.testing.assert_allclose(wide(d_v), even, atol=1e-6)


@pytest.mark.parametrize(
    ("lq", "layout", "starts"),
    [
        ([130, 0, 1, 64, 200], "ragged", None),
        ([130, 5, 1, 0, 200], "token-major", [3, 0, 100, 0, 129]),
        (70, "ragged", None),
        (70, "odd base offset", [3, 0, 100, 0, 129]),
    ],
)
def test_sequences_amid_nan(backend, lq, layout, starts):
    rng = np.random.default_rng(8)
    lengths = [130, 0, 300, 70, 400]
    check_gradients(Batch(backend, rng, lengths, starts, lq=lq, layout=layout, window=150, dim=128))


@pytest.mark.parametrize("seed", range(6))
def test_random_calls(backend, seed):
    rng = np.random.default_rng([21, seed])
    heads, count = [(4, 4), (6, 2), (3, 1)][seed % 3], 3
    lengths = rng.integers(1, 420, count).tolist()
    lq = rng.integers(0, 300, count).tolist() if seed % 2 else int(rng.integers(1, 300))
    dtype, dim = [bfloat16, np.float16, np.float32][seed // 2], int(rng.choice([32, 72, 128]))
    layout = str(rng.choice(["ragged", "head-major", "K and V interleaved"]))
    batch = Batch(backend, rng, lengths, lq=lq, heads=heads, dim=dim, dtype=dtype, layout=layout)
    rows, slots = int(np.max(lq)), max(lengths) + 3
    seen = combine(rng, [*masks(backend, rng, count, heads[0], rows, slots).values()], 2)
    options = {
        "score": scores(backend, rng, heads[0])[rng.choice(["alibi", "smooth"])],
        "softcap": 5.0,
        "bias": rng.standard_normal((heads[0], rows, slots)).astype(dtype),
        "sinks": rng.standard_normal(heads[0]).astype(np.float32),
        "q_start": int(rng.integers(200)),
    }
    options = {name: x for name, x in options.items() if rng.random() < 0.4}
    if rng.random() < 0.4:
        options |= {"dropout": 0.25, "dropout_seed": backend.put(rng.integers(2**63, size=1))}
    check_gradients(batch, seen, deterministic=seed != 3, **options)


@pytest.mark.parametrize(("lq", "lk", "sequences"), [(0, 5, 2), (5, 0, 2), (5, 5, 0)])
def test_empty_calls(backend, lq, lk, sequences):
    rng = np.random.default_rng(0)
    q, k = (backend.normal(rng, (sequences, 2, n, 64), bfloat16) for n in (lq, lk))
    out = tuple(backend.nans(x.shape, bfloat16) for x in (q, k, k))
    both_passes(q, k, k, q, mask=mask.causal(), out=out)
    assert not any(wide(x).any() for x in out)


@pytest.mark.parametrize("name", ["q_offsets", "kv_offsets"])
def test_bad_offsets_are_reported_and_leave_other_sequences_right(backend, name):
    rng = np.random.default_rng(9)
    q, k, v, d_out = (backend.normal(rng, (900, 2, 64), bfloat16) for _ in range(4))
    good = {x: backend.put(np.int32([0, 300, 500, 700, 900])) for x in ("q_offsets", "kv_offsets")}
    sparse = mask.where(lambda b, h, p, j: (p - j) // 130 % 2 == 0)
    out, lse = raddle.attention(q, k, v, return_lse=True, mask=sparse, **good)
    expected = raddle.attention_grad(q, k, v, out, lse, d_out, mask=sparse, **good)
    found = tuple(backend.nans(q.shape, bfloat16) for _ in range(3))
    bad = good | {name: backend.put(np.int32([0, 300, 500, 100, 900]))}
    with pytest.raises(raddle.Error, match=name):
        raddle.attention_grad(q, k, v, out, lse, d_out, mask=sparse, out=found, **bad)
        raddle.check()
    assert same_bits([x[:500] for x in found], [x[:500] for x in expected])


@pytest.mark.parametrize(("lq", "dim"), [(1, 64), (200, 64), (200, 256)])
def test_both_passes_drop_the_same_weights(backend, lq, dim):
    batch = dense(backend, np.random.default_rng(10), lq, 900, heads=(4, 2), dim=dim)
    check_gradients(batch, dropout=0.3, dropout_seed=backend.put(np.int64([-(2**62) + 12345])))


def test_what_dropout_keeps_is_independent():
    """The test before this one ties the oracle's hash to the kernels'."""
    kept = [kept_by_dropout(0.5, seed, places(b, 2, 512, 512)) - 1 for b, seed in np.ndindex(2, 2)]
    x = kept[0]
    products = [x, x[0] * x[1], x * kept[1], x * kept[2], x[:, 1:] * x[:, :-1]]
    products += [
        x[..., 1:] * x[..., :-1],
        x[:, 1:, 1:] * x[:, :-1, 1:] * x[:, 1:, :-1] * x[:, :-1, :-1],
    ]
    assert all(abs(y.mean()) < 4 / y.size**0.5 for y in products)
    # No two rows or columns are alike, as those of a hash that only joins two others would be.
    assert all(abs(np.triu(y @ y.T / 512, 1)).max() < 0.27 for y in (x[0], x[0].T))


def test_lse_and_sinks_have_gradients(backend):
    def one(x):
        return backend.put(np.full((1, 1, 1, 1), x, np.float32))

    options = {"sinks": one(0)[0, 0, 0], "scale": 1.0, "wrt": ("q", "k", "v", "sinks")}
    for d_lse, expected in ((None, [1, 0, 0.5, -1]), (one(1)[0], [1.5, 0, 0.5, -0.5])):
        found = both_passes(one(0), one(1), one(4), one(1), d_lse=d_lse, **options)
        np.testing.assert_allclose([x.item() for x in found], expected, atol=1e-6)


def test_a_list_with_gaps_touches_nothing_outside_the_gradient(backend):
    q, k, v = (
        backend.put(np.float32(x).reshape(1, 1, -1, 1))
        for x in ([0], [np.nan, 0, 0, np.nan], [np.nan, 2, 4, np.nan])
    )
    listed = mask.select(backend.put(np.int32([[[[-1, 2, -1, 1]]]])))
    buffer = backend.put(np.ones(64, np.int32).view(np.float32))
    d_v = buffer[30:34].reshape(1, 1, 4, 1)
    d_q, d_k, _ = both_passes(q, k, v, q + 1, mask=listed, out=(None, None, d_v))
    np.testing.assert_allclose(wide(d_v).ravel(), [0, 0.5, 0.5, 0], atol=1e-6)
    assert not wide(d_q).any()
    assert not wide(d_k).any()
    words = (buffer.cpu().numpy() if backend.on_gpu else buffer).view(np.int32)
    assert (np.delete(words, range(30, 34)) == 1).all()


def test_scratch_is_linear_in_the_lengths_and_keeps_its_cap(backend, scratch_taken):
    def scratch(length, **options):
        x = backend.normal(np.random.default_rng(0), (1, 2, length, 64), bfloat16)
        both_passes(x, x, x, x, mask=mask.causal(), **options)
        return scratch_taken[-1]

    assert scratch(2048) <= 4 * scratch(512)
    assert scratch(512, max_scratch_bytes=20_000) <= 20_000
    with pytest.raises(raddle.Error, match="max_scratch_bytes is 2000, but the call needs"):
        scratch(512, max_scratch_bytes=2000)


def test_the_reference_interpreter_agrees(backend, tmp_path):
    q, k, logs = "tensor<2x4x70x32xf32>", "tensor<2x2x150x32xf32>", "tensor<2x4x70xf32>"
    bias, sinks = "tensor<4x1x150xf32>", "tensor<4xf32>"
    same = f"""mask(%m) score(%f) softcap(%cap) bias(%bias : {bias}) sinks(%sinks : {sinks})
        dropout(%p, %seed : f32, tensor<1xi64>)"""
    text = f"""func.func @f(%q: {q}, %k: {k}, %v: {k}, %d: {q}, %e: {logs}, %bias: {bias},
        %sinks: {sinks}, %seed: tensor<1xi64>, %cap: f32, %p: f32)
        -> ({q}, {q}, {k}, {k}, {bias}, {sinks}) {{
      %m = raddle.mask.window 100
      %f = raddle.score {{
      ^bb0(%s: f32, %b: i64, %h: i64, %i: i64, %j: i64):
        %erf = math.erf %s : f32
        %gelu = arith.mulf %s, %erf : f32
        raddle.yield %gelu : f32
      }}
      %out, %lse = raddle.attention %q, %k, %v {same} : {q}, {k}, {k} -> {q}, {logs}
      %g:5 = raddle.attention_grad %q, %k, %v, %out, %lse, %d d_lse(%e : {logs})
          wrt(["q", "k", "v", "bias", "sinks"]) {same}
          : {q}, {k}, {k}, {q}, {logs}, {q} -> {q}, {k}, {k}, {bias}, {sinks}
      return %out, %g#0, %g#1, %g#2, %g#3, %g#4 : {q}, {q}, {k}, {k}, {bias}, {sinks}
    }}"""
    rng = np.random.default_rng(11)
    shapes = [(2, 4, 70, 32), *[(2, 2, 150, 32)] * 2, (2, 4, 70, 32), (2, 4, 70), (4, 1, 150), 4]
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    check_with_the_reference(backend, tmp_path, text, [*inputs, np.int64([2**40 + 5]), 4.0, 0.25])


def test_rows_outside_every_sequence_pass_their_lse_on_to_the_sinks(backend, tmp_path):
    x, logs, sinks, ends = (f"tensor<{t}>" for t in ("300x2x32xf32", "300x2xf32", "2xf32", "3xi32"))
    same = f"q_offsets(%at : {ends}) kv_offsets(%at : {ends}) sinks(%sinks : {sinks})"
    text = f"""func.func @f(%x: {x}, %e: {logs}, %sinks: {sinks}, %at: {ends}) -> {sinks} {{
      %out, %lse = raddle.attention %x, %x, %x {same} : {x}, {x}, {x} -> {x}, {logs}
      %g = raddle.attention_grad %x, %x, %x, %out, %lse, %x d_lse(%e : {logs}) wrt(["sinks"]) {same}
          : {x}, {x}, {x}, {x}, {logs}, {x} -> {sinks}
      return %g : {sinks}
    }}"""
    rng = np.random.default_rng(13)
    inputs = [rng.random(shape, np.float32) for shape in [(300, 2, 32), (300, 2), 2]]
    check_with_the_reference(backend, tmp_path, text, [*inputs, np.int32([20, 31, 110])])


def test_both_passes_are_one_graph_under_jit(backend):
    rng = np.random.default_rng(12)
    arrays = [backend.normal(rng, (1, 2, 150, 64), bfloat16) for _ in range(4)]
    together = raddle.jit(lambda *x: both_passes(*x, mask=mask.causal()))
    expected = both_passes(*arrays, mask=mask.causal())
    assert all(same_bits(together(*arrays), expected) for _ in range(3))


def test_one_gradient_is_a_tuple_however_often_it_is_asked_for():
    def only_q(x):
        (d_q,) = both_passes(x, x, x, x, wrt=("q",))
        return d_q

    x = np.ones((3, 1, 5, 8), np.float32)
    for call in (only_q, raddle.jit(only_q), raddle.jit(lambda x: only_q(x))):
        assert all(call(x).shape == x.shape for _ in range(3))


X = np.zeros((1, 2, 5, 8), np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"page_table": np.zeros((1, 1), np.int32)}, "page_table has no gradient"),
        ({"k": raddle.Quantized(X.astype(np.int8))}, "k is a Quantized"),
        ({"v": raddle.concat([X])}, "v is a concat"),
        ({"wrt": ("q", "mask")}, "wrt has 'mask'"),
        ({"wrt": ("q", "q")}, "wrt has 'q' more than once"),
        ({"wrt": ("bias",)}, "bias is not given"),
        ({"wrt": "qk"}, "wrt must be a tuple"),
        ({"d_result": X[:, :, :4]}, "d_out has a size of 4 along axis 2, but q has 5"),
        ({"d_result": X.astype(np.float16)}, "d_out must be"),
        ({"d_lse": np.zeros((2, 2, 5), np.float32)}, "d_lse has a size of 2 along axis 0"),
        ({"out": (X.copy(),)}, "out has 1 arrays, but attention_grad has 3 results"),
        ({"dropout": 0.5}, "dropout needs dropout_seed"),
        ({"dropout": 1.5}, "dropout must be from 0 to 1"),
        ({"dropout": 0.5, "dropout_seed": np.int32([1])}, "array of one i64"),
        ({"dropout": 0.5, "dropout_seed": np.int64([1, 2])}, "seed of dropout has 2 entries"),
        ({"route": "fast"}, "route is 'fast'"),
    ],
)
def test_refusals(changes, message):
    lse = np.zeros((1, 2, 5), np.float32)
    given = {"q": X, "k": X, "v": X, "result": X, "lse": lse, "d_result": X}
    with pytest.raises(raddle.Error, match=message):
        raddle.attention_grad(**given | changes)
