"""Upstream ops between Raddle's, the workspace that they share, and a whole decoder layer."""

import re
import subprocess

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from structured import DTYPES, Graph
from support import (
    BIN,
    EXAMPLES,
    angles,
    assert_close,
    check_with_the_reference,
    launches_of,
    run,
    to_torch,
    tool,
    wide,
)


def call(backend, g, *results, inputs=None):
    """Runs into NaN-filled outputs. Gives the inputs in f64, the outputs, and the launches."""
    inputs = inputs or g.inputs()
    shapes = [([g.sizes[axis] for axis in x.axes], DTYPES[x.element]) for x in results]
    out = tuple(
        backend.nans(*shape) if x.element[0] != "i" else backend.put(np.ones(*shape))
        for x, shape in zip(results, shapes, strict=True)
    )
    function = backend.compile(g.text(*results)).f
    _, launches = launches_of(lambda: function(*map(backend.put, inputs), out=out))
    return [wide(x) for x in inputs], out, launches


@pytest.mark.parametrize("element", ["bf16", "f16", "f32", "f64"])
def test_a_chain_with_broadcasts_is_one_launch(backend, element):
    g = Graph({"b": 3, "t": 37, "c": 300}, "bt")
    x, row, column, turned = (g.argument(axes, element) for axes in ("btc", "bt", "c", "tbc"))
    y = g.apply("arith.mulf", g.apply("math.tanh", g.apply("arith.addf", x, row)), column)
    (x, row, column, turned), (out,), launches = call(backend, g, g.apply("arith.subf", y, turned))
    assert_close(out, np.tanh(x + row[..., None]) * column - turned.swapaxes(0, 1))
    assert launches == 1


@pytest.mark.parametrize("axes", ["tc", "ct", "c1t", "ctb"])
def test_transposes_and_integers(backend, axes):
    g = Graph({"b": 1, "t": 19, "c": 70}, "t")
    x, counts, chosen = g.argument("tc"), g.argument("c", "i64"), g.argument("ct", "i1")
    body = "%n = arith.sitofp %x1 : i64 to f32\n%r = arith.select %x2, %x0, %n : f32"
    y = g.generic([x, counts, chosen], (axes, "f32"), body)
    signs = g.generic(
        [x], ("tc", "i1"), "%z = arith.constant 0.0 : f32\n%r = arith.cmpf olt, %x0, %z : f32"
    )
    places = g.generic(
        [], ("tc", "i64"), "%i = linalg.index 0 : index\n%r = arith.index_cast %i : index to i64"
    )
    (x, counts, chosen), out, _ = call(backend, g, y, signs, places)
    expected = np.where(chosen.T, x, counts)
    np.testing.assert_array_equal(wide(out[0]).squeeze(), expected if axes == "tc" else expected.T)
    np.testing.assert_array_equal(wide(out[1]), x < 0)
    np.testing.assert_array_equal(wide(out[2]), np.indices(x.shape)[0])


JOINS = {
    "addf": np.add,
    "maximumf": np.maximum,
    "maxnumf": np.fmax,
    "minimumf": np.minimum,
    "minnumf": np.fmin,
}


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize(("axes", "length"), [("btc", 700), ("bct", 33), ("btc", 0)])
def test_reductions(backend, join, axes, length):
    g = Graph({"b": 2, "t": 21, "c": length}, "btc")
    x, start = g.argument(axes), g.argument("bt")
    inputs = g.inputs()
    inputs[0][0, :1, :1] = np.nan
    (x, start), (out,), launches = call(
        backend, g, g.reduce(f"arith.{join}", g.apply("math.absf", x), start), inputs=inputs
    )
    terms = np.concatenate([abs(np.moveaxis(x, axes.index("c"), 2)), start[..., None]], axis=2)
    np.testing.assert_allclose(wide(out), JOINS[join].reduce(terms, axis=2), rtol=1e-5)
    assert launches == 1


@pytest.mark.parametrize("element", ["bf16", "f16"])
def test_reductions_of_halves_lose_nothing_on_the_way(backend, element):
    g = Graph({"t": 3, "c": 70000}, "tc")
    x = g.argument("tc", element)
    results = g.reduce("arith.addf", x, g.argument("t", element)), g.softmax(x, "c")
    inputs = [x / 64 for x in g.inputs()]
    (x, start), (sums, weights), _ = call(backend, g, *results, inputs=inputs)
    assert_close(sums, x.sum(1) + start)
    # The weights are too small for f16 to hold them well.
    assert_close(weights, np.exp(x) / np.exp(x).sum(1, keepdims=True), 4e-3)


@pytest.mark.parametrize("element", ["bf16", "f16"])
def test_casts_between_f64_and_halves(backend, element):
    g = Graph({"c": 50})
    results = g.cast(g.argument("c", "f64"), element), g.cast(g.argument("c", element), "f64")
    inputs, out, _ = call(backend, g, *results)
    assert_close(out[0], inputs[0])
    np.testing.assert_array_equal(wide(out[1]), inputs[1])


def test_exp2_over_its_whole_range(backend):
    whole = np.arange(-126, 128)
    edges = [np.nan, np.inf, -np.inf, 128, 127.99999, -160, 3e38, -3e38, -1e-30]
    x = np.concatenate([whole, edges, np.random.default_rng(0).uniform(-126, 128, 5000)], dtype="f")
    g = Graph({"c": len(x)})
    _, (out,), _ = call(backend, g, g.apply("math.exp2", g.argument("c")), inputs=[x])
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(wide(out), np.exp2(x), rtol=4e-7)
    np.testing.assert_array_equal(wide(out)[: len(whole)], 2.0**whole)


def test_a_result_is_also_reshaped_and_an_argument_is_returned(backend):
    g = Graph({"t": 5, "h": 4, "d": 10, "c": 40}, "t")
    x = g.argument("thd")
    y = g.apply("math.tanh", x)
    flat = g.apply("math.exp", g.reshape(y, "tc", [[0], [1, 2]]))
    (given,), out, _ = call(backend, g, y, flat)
    assert_close(out[1], np.exp(np.tanh(given)).reshape(5, 40))
    g.lines.clear()
    np.testing.assert_array_equal(wide(call(backend, g, x)[1][0]), given)


def test_an_op_that_reads_its_destination(backend):
    g = Graph({"t": 5, "c": 40}, "t")
    x, start = g.argument("tc"), g.argument("tc")
    y = g.apply("math.tanh", g.generic([x], start, "%r = arith.subf %out, %x0 : f32"))
    (x, start), (out,), _ = call(backend, g, y)
    assert_close(out, np.tanh(start - x))


def test_slices(backend):
    g = Graph({"t": 6, "c": 40, "s": 4, "d": 9}, "t")
    x = g.argument("tc")
    part = g.add(
        f"tensor.extract_slice {x.name}[1, 7] [4, 9] [1, 1] : {g.type(x)} to tensor<4x9xf32>"
    )
    y = g.apply("math.tanh", x._replace(name=part, axes="sd"))
    (x,), (out,), launches = call(backend, g, y)
    assert_close(out, np.tanh(x[1:5, 7:16]))
    assert launches == 1
    g.sizes["t"] = 4
    with pytest.raises(raddle.Error, match="a slice from 1 to 5 does not lie in an axis of 4"):
        call(backend, g, y)


def test_softmax_and_reshapes_against_the_reference(backend, tmp_path):
    g = Graph({"b": 3, "t": 5, "n": 15, "h": 4, "d": 10, "c": 40}, "btn")
    x, other = g.argument("bthd"), g.argument("nc")
    flat = g.apply("arith.addf", other, g.reshape(g.apply("math.erf", x), "nc", [[0, 1], [2, 3]]))
    back = g.reshape(g.softmax(flat, "c"), "bthd", [[0, 1], [2, 3]])
    assert (
        check_with_the_reference(
            backend, tmp_path, g.text(back, flat, flat, other), g.inputs()
        ).count("passed")
        == 4
    )


def matmul(g, x, w, start):
    maps = (
        ""
        if w.axes == "kn"
        else (
            "indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, "
            "affine_map<(m, n, k) -> (m, n)>]"
        )
    )
    t = g.type(start)
    return start._replace(
        name=g.add(
            f"linalg.matmul {maps} ins({x.name}, {w.name} : {g.type(x)}, {g.type(w)}) "
            f"outs({start.name} : {t}) -> {t}"
        )
    )


@pytest.mark.parametrize("axes", ["kn", "nk"])
@pytest.mark.parametrize(("element", "sums"), [("bf16", "bf16"), ("f16", "f32"), ("f64", "f64")])
def test_matmul_on_each_plan(router, axes, element, sums):
    g = Graph({"k": 40, "n": 2050}, "m")
    x, w = g.argument("mk", element), g.argument(axes, element)
    y = matmul(g, x, w, g.fill("mn", sums, 0.0))
    for rows in (0, 1, 17, 129, 400, 600, 1000, 1100, 1300, 1800):
        g.sizes["m"] = rows
        (x, w), (out,), launches = call(router, g, y)
        assert_close(out, x @ (w if axes == "kn" else w.T))
        assert launches == (rows > 0)


def test_a_truncated_product_is_one_launch_and_a_start_is_added(backend):
    g = Graph({"m": 50, "k": 72, "n": 33}, "m")
    x, w, start = g.argument("mk", "bf16"), g.argument("kn", "bf16"), g.argument("mn")
    results = g.cast(matmul(g, x, w, g.fill("mn", "f32", 0.0)), "bf16"), matmul(g, x, w, start)
    (x, w, start), out, launches = call(backend, g, *results)
    assert_close(out[0], x @ w)
    assert_close(out[1], x @ w + start)
    assert launches == 3


def test_the_workspace_holds_only_what_is_live(backend, scratch_taken):
    g = Graph({"m": 100, "k": 64, "n": 64}, "m")
    x, w = g.argument("mk"), g.argument("kn")
    first = y = matmul(g, x, w, g.fill("mn", "f32", 0.0))
    for _ in range(8):
        y = g.apply("math.tanh", matmul(g, y._replace(axes="mk"), w, g.fill("mn", "f32", 0.0)))
    inputs = [x / 8 for x in g.inputs()]
    (x, w), (out,), _ = call(backend, g, g.apply("arith.addf", y, first), inputs=inputs)
    expected = x @ w
    for _ in range(8):
        expected = np.tanh(expected @ w)
    assert_close(out, expected + x @ w)
    assert scratch_taken == [3 * 100 * 64 * 4]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda g, x: g.apply("math.sin", x),
            r"<text>:\d+:\d+: error: 'math.sin' is not supported",
        ),
        (
            lambda g, x: g.reduce("arith.mulf", x, g.fill("t", "f32", 1.0)),
            "is not one sum, maximum or minimum",
        ),
        (
            lambda g, x: g.reduce("arith.addf", x, g.fill("1", "f32", 0.0)),
            "reduces more than one axis",
        ),
        (
            lambda g, x: x._replace(
                name=g.add(
                    "tensor.insert_slice %a0 into %a0[0, 0] [%n, 8] [1, 1] : tensor<?x8xf32> into "
                    "tensor<?x8xf32>".replace("%n", g.size("t"))
                )
            ),
            r"<text>:\d+:\d+: error: 'tensor.insert_slice' is not supported",
        ),
        (lambda g, x: g.reshape(x, "n", [[0, 1]]), "must have the size of an argument's axis"),
    ],
)
def test_other_ops_are_refused_by_name_and_place(make, message):
    g = Graph({"c": 8}, "tn")
    with pytest.raises(raddle.Error, match=message):
        raddle.compile(g.text(make(g, g.argument("tc"))), "cpu")


def test_calls_whose_sizes_or_strides_do_not_fit_are_refused():
    g = Graph({"h": 2, "d": 4, "c": 8}, "t")
    y = g.apply("arith.addf", g.argument("tc"), g.reshape(g.argument("thd"), "tc", [[0], [1, 2]]))
    function, zeros = raddle.compile(g.text(y), "cpu").f, lambda *shape: np.zeros(shape, np.float32)
    with pytest.raises(raddle.Error, match="has 4 along axis 0, but an earlier one has 3"):
        function(zeros(3, 8), zeros(4, 2, 4))
    with pytest.raises(raddle.Error, match="do not follow each other in memory"):
        function(zeros(3, 8), zeros(3, 2, 5)[..., :4])


def layer_inputs(tokens):
    """The arrays of floats that decoder.mlir takes, but for its caches."""
    rng = np.random.default_rng(0)
    shapes = [
        (256,),
        (256, 256),
        (256, 128),
        (256, 128),
        (256, 256),
        (256,),
        (256, 8),
        (8, 256, 384),
        (8, 192, 256),
    ]
    weights = [
        1 + rng.standard_normal(shape) / 9 if len(shape) == 1 else rng.standard_normal(shape) / 16
        for shape in shapes
    ]
    return [x.astype(bfloat16) for x in (rng.standard_normal((tokens, 256)), *weights)], angles(
        tokens, 32
    )


def layer_in_torch(floats, tables):
    """Gives the output, and which tokens' choices of experts rounding could not change."""
    import torch
    from torch.nn import functional

    x, gain1, wq, wk, wv, wo, gain2, router, w_in, w_out = (to_torch(x).double() for x in floats)
    cos, sin = (torch.from_numpy(x).double().repeat(1, 2) for x in tables)
    a = functional.rms_norm(x, [256], gain1, 1e-6)
    q, k, v = ((a @ w).unflatten(1, (-1, 64)).transpose(0, 1) for w in (wq, wk, wv))
    q, k = (y * cos + torch.cat([-y[..., 32:], y[..., :32]], -1) * sin for y in (q, k))
    heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    h = x + heads.transpose(0, 1).flatten(1) @ wo
    m = functional.rms_norm(h, [256], gain2, 1e-6)
    logits, ids = (m @ router).topk(3)
    gate, up = torch.einsum("th,tchi->tci", m, w_in[ids[:, :2]]).chunk(2, -1)
    each = torch.einsum("tci,tcih->tch", functional.silu(gate) * up, w_out[ids[:, :2]])
    out = h + (each * logits[:, :2, None].softmax(1)).sum(1)
    return out.numpy(), (logits[:, 1] - logits[:, 2] > 0.05).numpy()


def test_the_decoder_layer_prefills_and_decodes_like_pytorch(backend):
    (x, *weights), tables = floats = layer_inputs(150)
    expected, clear = layer_in_torch(*floats)
    layer = backend.compile((EXAMPLES / "decoder.mlir").read_text()).layer
    caches = [backend.nans((12, 16, 2, 64), bfloat16).swapaxes(1, 2) for _ in range(2)]
    pages, outs = np.random.default_rng(0).permutation(12), []
    for begin, end in [(0, 140), (140, 149), (149, 150)]:
        at = np.arange(begin, end)
        indices = [at, pages[at // 16] * 16 + at % 16, [0, len(at)], [end], [pages]]
        arrays = [*map(backend.put, [x[at], *weights]), *caches, *map(backend.put, tables)]
        outs.append(wide(layer(*arrays, *(backend.put(np.array(i, np.int32)) for i in indices))))
    raddle.check()
    assert clear.mean() > 0.8
    assert_close(np.concatenate(outs)[clear], expected[clear], 1e-2)


def test_the_c_program_runs_the_layer_with_the_runtime_alone(tmp_path):
    floats, tables = layer_inputs(40)
    tool(
        "raddle-compile", EXAMPLES / "decoder.mlir", "--emit=shared", "-o", tmp_path / "decoder.so"
    )
    given = b"".join(x.tobytes() for x in (*floats, *tables))
    done = subprocess.run(
        [BIN / "decoder-example", tmp_path / "decoder.so", "40"],
        input=given,
        capture_output=True,
        check=True,
    )
    expected, clear = layer_in_torch(floats, tables)
    assert_close(
        np.frombuffer(done.stdout, bfloat16).reshape(40, 256)[clear], expected[clear], 1e-2
    )
    assert not re.search(
        "LLVM|MLIR|libcuda", run("ldd", BIN / "decoder-example", tmp_path / "decoder.so")
    )
    assert len((EXAMPLES / "decoder.c").read_text().splitlines()) < 80
