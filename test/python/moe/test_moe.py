"""`moe`: the whole layer, against NumPy and the reference interpreter."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from experts import check_moe, erf, exact_moe, exact_route, gpt_oss, integers, random_layer
from support import (
    EXAMPLES,
    HALVES,
    ROOT,
    Backend,
    assert_close,
    check_with_the_reference,
    launches_of,
    tool,
    wide,
)

FORMS = {
    "swiglu": {},
    "gpt-oss": {"activation": gpt_oss, "gate": "interleaved"},
    "geglu of weighed inputs": {"activation": "geglu", "gate": "second", "weigh": "input"},
    "relu": {"activation": "relu", "gate": None},
}


def routing(backend, rng, tokens, top, experts, dtype=np.int32):
    """Some ids name no expert, and some tokens choose one twice."""
    ids = rng.integers(-1, experts + 1, (tokens, top)).astype(dtype)
    return backend.put(rng.random((tokens, top), np.float32)), backend.put(ids)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_each_form(backend, form, transposed):
    rng, options, dtype = np.random.default_rng(0), FORMS[form], HALVES[transposed]
    pair, biases = random_layer(
        backend, rng, (6, 264, 200), dtype, gated=form != "relu", transposed=transposed, biased=True
    )
    # Each plan of the matmuls, and each way to sort.
    for tokens in (1, 40, 341, 900):
        x = backend.normal(rng, (tokens, 264), dtype)
        check_moe(x, *pair, *routing(backend, rng, tokens, 3, 6), **biases, **options)


@pytest.mark.parametrize("seed", range(6))
def test_any_layer(backend, seed):
    rng = np.random.default_rng(seed)
    experts, top = int(rng.choice([1, 7, 40, 290])), int(rng.integers(1, 10))
    hidden, inner = (int(rng.integers(5, 20) * rng.choice([7, 8])) for _ in range(2))
    gate = ["first", "second", "interleaved", None][seed % 4]
    options = {
        "gate": gate,
        "activation": str(rng.choice(["swiglu", "geglu"] if gate else ["gelu", "silu"])),
        "weigh": str(rng.choice(["input", "output"])),
    }
    dtype = HALVES[seed % 2] if backend.on_gpu or backend.as_gpu else [np.float32, float][seed % 2]
    pair, biases = random_layer(
        backend,
        rng,
        (experts, hidden, inner),
        dtype,
        gated=bool(gate),
        transposed=seed > 2,
        biased=seed % 3,
    )
    for tokens in (3, 30 * experts // top + 1):
        x = backend.normal(rng, (tokens, hidden + seed % 3), dtype)[:, :hidden]
        check_moe(
            x, *pair, *routing(backend, rng, tokens, top, experts, np.int64), **biases, **options
        )


@pytest.mark.parametrize("elements", [6000, 530_000])
@pytest.mark.parametrize(("top", "hidden"), [(4, 1100), (8, 256), (19, 600)])
def test_many_choices_and_channels(backend, top, hidden, elements):
    """A result of over 2^19 elements is combined by another kernel."""
    rng, tokens = np.random.default_rng(top), elements // hidden
    pair, _ = random_layer(backend, rng, (20, hidden, 16), bfloat16)
    x = backend.normal(rng, (tokens, hidden), bfloat16)
    check_moe(x, *pair, *routing(backend, rng, tokens, top, 20))


def counting_experts(backend, experts):
    """Expert `e` gives `e + 1` in every channel."""
    b_out = np.repeat(np.arange(1, experts + 1, dtype=np.float16)[:, None], 64, axis=1)
    arrays = np.ones((experts, 64, 16), np.float16), np.zeros((experts, 8, 64), np.float16), b_out
    return dict(zip(("w_in", "w_out", "b_out"), map(backend.put, arrays), strict=True))


@pytest.mark.parametrize("weigh", ["output", "input"])
def test_an_id_outside_the_experts_adds_nothing(backend, weigh):
    ids = np.array([[0, -1], [-1, -1], [2, 3], [4, 2**32 + 1]])
    weights = np.where((ids >= 0) & (ids < 4), 0.5, np.nan).astype(np.float16)
    x, weights, ids = map(backend.put, (np.ones((4, 64), np.float16), weights, ids))
    out = raddle.moe(x, weights=weights, ids=ids, weigh=weigh, **counting_experts(backend, 4))
    assert (wide(out) == np.c_[[0.5, 0, 3.5, 0]] * (2 if weigh == "input" else 1)).all()


@pytest.mark.parametrize("copies", [1, 100])
def test_nan_in_padding_rows(backend, copies):
    logits, x = np.zeros((4, 8), np.float16), np.ones((4, 64), np.float16)
    logits[:, [2, 5]] = 1
    logits[2:] = x[2:] = np.nan
    weights, ids = raddle.moe_route(backend.put(np.tile(logits, (copies, 1))), 2)
    x = backend.put(np.tile(x, (copies, 1)))
    out = raddle.moe(x, weights=weights, ids=ids, **counting_experts(backend, 8))
    assert (wide(out).reshape(copies, 4, 64)[:, :2] == 4.5).all()
    assert integers(ids).tolist() == [[2, 5], [2, 5], [0, 1], [0, 1]] * copies


@pytest.mark.parametrize(
    ("gate", "columns"),
    [("first", [2, 2, -1, -1]), ("second", [-1, -1, 2, 2]), ("interleaved", [2, -1, 2, -1])],
)
def test_the_gate_and_the_up_projection_are_not_swapped(backend, gate, columns):
    arrays = np.ones((1, 64)), np.tile(columns, (1, 64, 1)) / 64, np.full((1, 2, 64), 0.5), [[1]]
    arrays = [backend.put(np.array(array, np.float16)) for array in arrays]
    out = raddle.moe(*arrays, backend.put(np.int32([[0]])), gate=gate)
    np.testing.assert_allclose(wide(out), -1.7616, rtol=1e-3)


@pytest.mark.parametrize(
    "sizes",
    [(0, 2, 4, 64, 8), (3, 0, 4, 64, 8), (3, 2, 0, 64, 8), (3, 2, 4, 0, 8), (3, 2, 4, 64, 0)],
    ids=str,
)
def test_any_size_may_be_zero(backend, sizes):
    rng, (tokens, top, experts, hidden, _) = np.random.default_rng(0), sizes
    pair, biases = random_layer(backend, rng, sizes[2:], np.float16, biased=True)
    x = backend.normal(rng, (tokens, hidden), np.float16)
    check_moe(x, *pair, *routing(backend, rng, tokens, top, experts), **biases)


def layer(x, logits, w_in, w_out, **options):
    return raddle.moe(x, w_in, w_out, *raddle.moe_route(logits, 2), **options)


def small_layer(backend, tokens, dtype=bfloat16):
    rng = np.random.default_rng(0)
    pair, _ = random_layer(backend, rng, (8, 64, 72), dtype)
    return [backend.normal(rng, (tokens, n), dtype) for n in (64, 8)] + pair


@pytest.mark.parametrize(("tokens", "launches"), [(9, 5), (600, 7)])
def test_two_runs_and_a_graph_give_the_same_bits(backend, tokens, launches):
    arrays = small_layer(backend, tokens)
    first, counted = launches_of(layer, *arrays)
    assert counted == launches
    for again in (layer, raddle.jit(layer)):
        assert (wide(again(*arrays)) == wide(first)).all()


def test_neither_the_permuted_tokens_nor_the_product_reach_memory(tmp_path):
    arrays = (np.zeros(s, np.float16) for s in [(1, 200), (1, 8), (8, 200, 2 * 72), (8, 72, 200)])
    (tmp_path / "f.mlir").write_text(raddle.jit(layer).mlir(*arrays))
    printed = tool("raddle-compile", tmp_path / "f.mlir", "--target=sm_90a", "--emit=tile")
    stored = [
        line.split()[-1] for line in printed.splitlines() if "scratch" in line and "f16" in line
    ]
    assert stored == ["!rtile.view<?x72xf16>", "!rtile.view<?x200xf16>"]


def test_an_activation_may_read_a_table(backend):
    x, logits, *pair = small_layer(backend, 30)
    limits = backend.put(np.float32([0.5]))
    table = raddle.table(limits)
    weights, ids = raddle.moe_route(logits, 2)
    for _ in range(2):
        limit = wide(limits)[0]
        out = raddle.moe(
            x, *pair, weights, ids, activation=lambda g, u: raddle.math.minimum(g, table[0]) * u
        )
        exact = exact_moe(
            x, *pair, weights, ids, activation=lambda g, u, n=limit: g.clip(max=n) * u
        )
        assert_close(out, exact)
        limits -= 1


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("exp", np.exp),
        ("exp2", np.exp2),
        ("log", np.log),
        ("tanh", np.tanh),
        ("erf", erf),
        ("sqrt", np.sqrt),
    ],
)
def test_functions_keep_the_precision_of_f64(name, exact):
    rng = np.random.default_rng(0)
    sizes = np.r_[
        10 ** rng.uniform(-300, 300, 300), rng.uniform(0, 7, 999), 0, 5e-324, 709, 800, np.inf
    ]
    x, one = np.r_[sizes, -sizes, np.nan][:, None], np.ones((1, 1, 1))
    chosen = np.ones_like(x), np.zeros(x.shape, int)
    out = raddle.moe(x, one, one, *chosen, activation=getattr(raddle.math, name), gate=None)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(out, exact(x), rtol=1e-13, atol=1e-320)


def test_constants_keep_the_precision_of_f64():
    rng = np.random.default_rng(0)
    x, weights, ids = rng.standard_normal((9, 40)), rng.random((9, 2)), rng.integers(0, 3, (9, 2))
    w_in, w_out = rng.standard_normal((3, 40, 12)), rng.standard_normal((3, 6, 40))
    check_moe(x, w_in, w_out, weights, ids, activation=gpt_oss)


def test_a_graph_cannot_write_ids_that_it_might_also_compute_with():
    out = None, np.zeros((2, 1), np.int32)
    with pytest.raises(raddle.Error, match="ids cannot be written to out"):
        raddle.jit(raddle.moe_route)(np.zeros((2, 4), np.float32), 1, out=out)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"x": zeros(5, 9)}, r"x has shape \[5, 9\], but w_in has shape \[3, 8, 12\]"),
        ({"w_out": zeros(3, 12, 8)}, r"w_in has shape \[3, 8, 12\], but w_out .* \[3, 12, 8\]"),
        ({"w_out": zeros(2, 6, 8)}, r"w_out has shape \[2, 6, 8\]"),
        ({"gate": None, "activation": "relu"}, r"expected \[E,H,I\] and \[E,I,H\]"),
        ({"ids": zeros(4, 2, dtype=int)}, r"ids has shape \[4, 2\], but x has shape \[5, 8\]"),
        ({"weights": zeros(5, 1)}, r"weights has shape \[5, 1\], but ids has shape \[5, 2\]"),
        ({"ids": zeros(5, 2)}, "ids .* holds f32"),
        ({"b_in": zeros(3, 6)}, r"b_in has shape \[3, 6\], .* a bias of \[3, 12\]"),
        ({"b_out": zeros(8)}, r"b_out has shape \[8\]"),
        ({"w_out": zeros(3, 6, 8, dtype=float)}, "w_out holds f64, expected f32"),
        ({"gate": "left"}, "gate must be one of"),
        ({"weigh": None}, "weigh must be one of"),
        ({"activation": "relu"}, "that one needs gate=None"),
        ({"activation": "swish"}, "activation must be 'swiglu', 'geglu' or a function"),
        ({"activation": None}, r"activation must be a function of \(gate, up\)"),
        ({"activation": lambda g: g}, r"cannot be traced as a function of \(gate, up\)"),
        ({"activation": lambda g, u: max(g, u)}, "raddle.math.maximum"),
    ],
)
def test_refusals(changed, message):
    given = {"x": zeros(5, 8), "w_in": zeros(3, 8, 12), "w_out": zeros(3, 6, 8)}
    given |= {"weights": zeros(5, 2), "ids": zeros(5, 2, dtype=int)}
    with pytest.raises(raddle.Error, match=message):
        raddle.moe(**{**given, **changed})


@pytest.mark.parametrize("tokens", [700, 7])
def test_each_op_alone_matches_the_reference(backend, tmp_path, tokens):
    text = (ROOT / "test/python/programs/experts.mlir").read_text()
    text = text.replace("700", str(tokens)).replace("1400", str(2 * tokens))
    printed = check_with_the_reference(backend, tmp_path, text, [], "--random")
    assert printed.count("passed") == 9


def test_the_example(backend, tmp_path):
    text = (EXAMPLES / "moe.mlir").read_text()
    assert "passed" in check_with_the_reference(backend, tmp_path, text, [], "--random")
    x, w_in, w_out = (backend.nans(s, bfloat16) for s in [(5, 256), (8, 256, 384), (8, 192, 256)])
    with pytest.raises(raddle.Error, match="x has 5 tokens, but ids has 4"):
        backend.compile(text).layer(x, backend.nans((4, 8), np.float32), w_in, w_out)


def test_the_plan_names_both_routes_and_the_fusions():
    printed = tool("raddle-compile", EXAMPLES / "moe.mlir", "--target=sm_90a", "--emit=plan")
    assert printed.count("tiled: 128 rows by 256 columns") == 2
    assert printed.count("with the weights as the dot's first operand") == 6
    assert (printed.count("gather:"), printed.count("activation:")) == (1, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [5, 3000])
@pytest.mark.parametrize("function", [layer, raddle.jit(layer)], ids=["eager", "jit"])
def test_a_captured_layer_replays_with_new_tokens_and_routing(function, tokens):
    import torch

    x, logits, *pair = arrays = small_layer(Backend(on_gpu=True), tokens)
    function(*arrays)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function(*arrays)
    for favourite in range(4):
        x.normal_()
        logits.normal_()[:, favourite] += 3 * favourite
        graph.replay()
        assert_close(out, exact_moe(x, *pair, *exact_route(logits, 2)))
        assert torch.equal(out, function(*arrays))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [90, 4000])
@pytest.mark.parametrize("form", ["swiglu", "gpt-oss"])
def test_many_items_and_steps_for_each_block(form, tokens):
    backend, rng = Backend(on_gpu=True), np.random.default_rng(0)
    pair, _ = random_layer(backend, rng, (8, 1096, 1160), bfloat16, transposed=form == "swiglu")
    x, chosen = backend.normal(rng, (tokens, 1096), bfloat16), routing(backend, rng, tokens, 2, 8)
    out = check_moe(x, *pair, *chosen, **FORMS[form])
    for _ in range(20):
        assert (raddle.moe(x, *pair, *chosen, **FORMS[form]) == out).all()
