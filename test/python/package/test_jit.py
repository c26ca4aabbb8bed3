"""Several calls as one graph: from Python, and as MLIR against the reference interpreter."""

import dataclasses
from collections import OrderedDict

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import LAYOUTS, empty_caches
from support import (
    Backend,
    angles,
    assert_close,
    check_with_the_reference,
    exact_attention,
    exact_rope,
    launches_of,
    wide,
)


def step(q, k, v, k_cache, v_cache, cos, sin, lengths, table):
    q, k = (raddle.rope(x, cos, sin, lengths[:, None]) for x in (q, k))
    raddle.append_kv(k_cache, v_cache, k, v, lengths, page_table=table)
    return raddle.attention(q, k_cache, v_cache, kv_lengths=lengths + 1, page_table=table)


def step_arguments(backend, layout="token-major"):
    rng = np.random.default_rng(0)
    _, *caches = empty_caches(backend, layout, (6, 2, 16, 64), bfloat16)
    for cache in caches:
        cache[...] = backend.normal(rng, cache.shape, bfloat16)
    tokens = [backend.normal(rng, (2, heads, 1, 64), bfloat16) for heads in (6, 2, 2)]
    return [
        *tokens,
        *caches,
        *map(backend.put, (*angles(48, 32), np.int32([40, 0]), np.int32([[5, 1, 3], [0, -1, -1]]))),
    ]


def test_rope_and_append_are_one_launch_with_the_same_bits(backend):
    eager, fused = step_arguments(backend), step_arguments(backend)
    (expected, four), (out, two) = launches_of(step, *eager), launches_of(raddle.jit(step), *fused)
    assert (four, two) == (4, 2)
    for a, b in zip([out, *fused], [expected, *eager], strict=True):
        np.testing.assert_array_equal(wide(a), wide(b))


def test_a_graph_compiles_once_for_any_sizes_and_numbers():
    @raddle.jit
    def twice(x, scale):
        return {
            "second": [
                raddle.attention(raddle.attention(x, x, x), x[:, :, 1:], x[:, :, 1:], scale=scale)
            ]
        }

    before = raddle.stats().compiles
    for batch, length, scale in [(1, 9, 0.5), (3, 70, 0.1)]:
        x = np.random.default_rng(0).standard_normal((batch, 2, length, 48), np.float32)
        exact = exact_attention(exact_attention(x, x, x)[0], x[:, :, 1:], x[:, :, 1:], scale=scale)[
            0
        ]
        assert_close(twice(x, scale=scale)["second"][0], exact)
    assert raddle.stats().compiles == before + 1


def test_reads_and_writes_keep_their_order_through_other_views(backend):
    @raddle.jit
    def around(q, cache, new):
        before = raddle.attention(q, cache[:, :, :4], cache[:, :, :4])
        raddle.append_kv(cache, None, new, None, 2)
        return before, raddle.attention(q, cache[:, :, :4], cache[:, :, :4])

    q, cache, new = (
        backend.put(np.full((1, 1, n, 64), x, np.float16)) for n, x in ((1, 0), (9, 1), (2, 5))
    )
    assert [set(wide(x).flat) for x in around(q, cache, new)] == [{1}, {3}]


def test_queries_and_keys_rotated_in_place(backend):
    def in_place(q, k, v, k_cache, v_cache, cos, sin, lengths, table):
        for x in (q, k):
            raddle.rope(x, cos, sin, lengths[:, None], out=x)
        raddle.append_kv(k_cache, v_cache, k, v, lengths, page_table=table)
        return q, raddle.attention(q, k_cache, v_cache, kv_lengths=lengths + 1, page_table=table)

    eager, fused = step_arguments(backend), step_arguments(backend)
    expected, ((q, out), launches) = in_place(*eager)[1], launches_of(raddle.jit(in_place), *fused)
    assert q is fused[0]
    assert launches == 2
    for a, b in zip([out, *fused], [expected, *eager], strict=True):
        np.testing.assert_array_equal(wide(a), wide(b))


def joint_rope(qk, cache, cos, positions):
    raddle.rope(qk, cos, cos, positions, out=qk)
    raddle.append_kv(cache, None, qk[:, 2:], None, 0)
    return raddle.attention(qk[:, :2], cache, cache)


def overwrites_what_was_read(qk, cache, cos, positions):
    out = raddle.attention(qk, qk, qk, return_lse=True)[0]
    return raddle.attention(raddle.rope(out, cos, cos, positions // 2), cache, cache, out=qk)


@pytest.mark.parametrize("function", [joint_rope, overwrites_what_was_read])
def test_overlaps_that_one_graph_cannot_have_give_the_eager_result(function):
    def run(runner):
        rng = np.random.default_rng(0)
        arrays = [
            rng.standard_normal(shape, np.float32) for shape in [(1, 4, 3, 8), (1, 2, 3, 8), (3, 4)]
        ]
        return [runner(*arrays, np.arange(3)).tolist(), *(x.tolist() for x in arrays)]

    assert run(raddle.jit(function)) == run(function)


def indexer_arrays():
    rng = np.random.default_rng(0)
    shapes = (1, 2, 1, 8), (1, 1, 20, 8), (1, 2, 1), (3, 2)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def as_lists(q, k, weights):
    return {"mask": raddle.mask.causal() & raddle.mask.select(raddle.top_keys(q, k, weights, 4))}


def in_a_predicate(q, k, weights):
    best = raddle.top_keys(q, k, weights, 4)
    return {"mask": raddle.mask.where(lambda b, h, p, j: j <= best[b, 0, 0, 2])}


def in_a_score(q, k, weights):
    _, lse = raddle.attention(q, k, k, return_lse=True)
    return {"score": lambda s, b, h, p, j: s * lse[b, h, 0]}


@pytest.mark.parametrize("options", [as_lists, in_a_predicate, in_a_score])
def test_calls_that_run_one_by_one_read_results_through_masks_and_functions(options):
    def layer(q, k, weights, table):
        raddle.rope(q[..., 4:], table, table, np.arange(1, 2), out=q[..., 4:])
        return raddle.attention(q, k, k[..., :4], **options(q, k, weights))

    jitted = raddle.jit(layer)
    for _ in range(2):
        assert jitted(*indexer_arrays()).tolist() == layer(*indexer_arrays()).tolist()


@pytest.mark.parametrize("options", [as_lists, in_a_predicate])
def test_a_mask_that_reads_a_result_can_be_returned(options):
    q, k, weights, _ = indexer_arrays()
    jitted = raddle.jit(options)
    for sign in (1, -1, 1):
        expected = raddle.attention(q, k, k, **options(q, k, sign * weights))
        assert (
            raddle.attention(q, k, k, **jitted(q, k, sign * weights)).tolist() == expected.tolist()
        )


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, weights: raddle.plan(q, k, k, **as_lists(q, k, weights)),
        lambda q, k, _: raddle.plan(raddle.attention(q, k, k), k, k),
    ],
)
def test_a_plan_refuses_a_result(function):
    with pytest.raises(raddle.Error, match=r"is a result within a raddle\.jit function"):
        raddle.jit(function)(*indexer_arrays()[:3])


def test_arrays_in_dataclasses_and_any_dict():
    box = dataclasses.make_dataclass("Box", ["x"])
    function = raddle.jit(lambda given: OrderedDict(out=box(raddle.attention(*[given.x] * 3))))
    x = np.ones((1, 2, 3, 8), np.float32)
    assert_close(function(box(x))["out"].x, wide(x))


def add_in_place(x, n):
    n += 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * 2,
        lambda x, n: x.sum(),
        lambda x, n: np.tanh(x),
        lambda x, n: x[[0]],
        lambda x, n: x.swapaxes(1, 2).reshape(-1),
        lambda x, n: 1 if n else 0,
        lambda x, n: n[0] == 1,
        lambda x, n: raddle.attention(x, x, x)[0],
        lambda x, n: raddle.attention(x, x, x) + x,
        add_in_place,
    ],
)
def test_what_cannot_be_traced_says_so(function):
    with pytest.raises(raddle.Error, match=r"inside raddle\.jit, an array can be passed"):
        raddle.jit(function)(np.ones((1, 2, 3, 8), np.float32), np.int32([1]))
    assert raddle.attention(*[np.ones((1, 2, 3, 8), np.float32)] * 3).shape == (1, 2, 3, 8)


@pytest.mark.parametrize(
    ("slots", "layout"),
    [
        ("?", "bnsh"),
        ("?", "kv_layout = 1"),
        ("?", "strides = [?, head_dim, 6 * kv_heads * head_dim, 1]"),
        (16, "hnd"),
        (16, "nhd"),
        (16, "strides = [2 * page_size * kv_heads * head_dim, head_dim, ?, 1]"),
    ],
)
def test_each_layout_matches_the_reference(backend, tmp_path, slots, layout):
    paging = "" if slots == "?" else "page_table(%table : !table)"
    text = f"""
      !c = !raddle.cache<?x2x{slots}x64xf16, {layout}>
      !x = tensor<?x2x64xf16>
      !l = tensor<?x2xf32>
      !t = tensor<?x16xf32>
      !i = tensor<?xi32>
      !table = tensor<?x?xi32>
      func.func @f(%kc: !c, %vc: !c, %q: !x, %k: !x, %v: !x, %cos: !t, %sin: !t, %positions: !i,
                   %offsets: !i, %starts: !i, %lengths: !i, %table: !table) -> (!x, !l) {{
        %rq = raddle.rope %q, %cos, %sin, %positions interleaved : !x, !t, !t, !i -> !x
        %rk = raddle.rope %k, %cos, %sin, %positions interleaved : !x, !t, !t, !i -> !x
        raddle.append_kv %kc, %rk values(%vc, %v : !c, !x) starts(%starts : !i)
            q_offsets(%offsets : !i) {paging} : !c, !x
        %causal = raddle.mask.causal
        %a, %l = raddle.attention %rq, %kc, %vc mask(%causal) q_offsets(%offsets : !i)
            kv_lengths(%lengths : !i) {paging} : !x, !c, !c -> !x, !l
        %out, %lse = raddle.merge %a, %q lses(%l, %l : !l, !l) : !x, !x -> !x, !l
        return %out, %lse : !x, !l
      }}"""
    rng = np.random.default_rng(0)
    caches = np.full((2, 2, 2, 160, 64), np.nan, np.float16)
    caches[:, 1, :, :90] = rng.standard_normal((2, 2, 90, 64))
    if paging:
        caches = (
            caches.reshape(2, 2, 2, 10, 16, 64).swapaxes(2, 3).reshape(2, 20, 2, 16, 64)[:, ::-1]
        )
    tokens = rng.standard_normal((3, 143, 2, 64)).astype(np.float16)
    places = [np.arange(143), [0, 140, 141], [0, 90], [140, 91], np.arange(20)[::-1].reshape(2, 10)]
    printed = check_with_the_reference(
        backend, tmp_path, text, [*caches, *tokens, *angles(143, 16), *map(np.int32, places)]
    )
    assert printed.count("passed") == 4


def test_a_traced_program_compiles_ahead_of_time(backend, tmp_path):
    def grow(past, present, lengths):
        raddle.copy_kv(past, present, lengths)

    past, lengths = (
        np.random.default_rng(0).standard_normal((2, 3, 9, 40)).astype(np.float16),
        np.int32([9, 4]),
    )
    present = np.zeros((2, 20, 3, 40), np.float16).swapaxes(1, 2)
    text = raddle.jit(grow).mlir(past, present, lengths)
    assert not present.any()
    assert "check present: relative error 0" in check_with_the_reference(
        backend, tmp_path, text, [past, present, lengths]
    )
    with pytest.raises(
        raddle.Error, match=r"present has a stride of 800 along axis 1, but the layout .* has 40"
    ):
        raddle.compile(text, "cpu").graph(past, present.copy(), lengths)


def test_a_stride_of_the_capacity_is_checked():
    cache = "!raddle.cache<?x2x?x8xf32, bnsh>"
    copy = raddle.compile(
        f"""func.func @f(%a: {cache}, %b: {cache}, %n: tensor<?xi32>) {{
        raddle.copy_kv %a, %b, %n : {cache}, {cache}, tensor<?xi32>
        return
      }}""",
        "cpu",
    ).f
    past, present = np.ones((1, 2, 5, 8), np.float32), np.zeros((1, 2, 7, 8), np.float32)
    with pytest.raises(
        raddle.Error, match=r"argument 1 has a stride of 56 along axis 1, but .* has 48"
    ):
        copy(past, present[:, :, :6], np.int32([5]))
    copy(past, present, np.int32([5]))
    assert present.sum() == past.sum()


def test_each_layout_and_type_has_its_own_key_and_its_slices_share_it(tmp_path, monkeypatch):
    monkeypatch.setenv("RADDLE_CACHE_DIR", str(tmp_path))
    forms = [
        (layout, np.float32)
        for layout in (
            "head-major",
            "token-major",
            "K and V interleaved",
            "one layer",
            "slots outermost",
        )
    ]
    assert {layout for layout, _ in forms} <= set(LAYOUTS)
    for count, (layout, dtype) in enumerate([*forms, ("head-major", np.float16)], 1):
        before = raddle.stats().compiles
        _, k, v = empty_caches(Backend(on_gpu=False), layout, (4, 2, 30, 24), dtype)
        k[...], v[...], q = 0, 1, np.zeros((4, 6, 1, 24), dtype)
        for b, n in np.ndindex(5, 31):
            out = raddle.attention(q[:b], k[:b, :, :n], v[:b, :, :n], kv_lengths=np.full(b, n))
            np.testing.assert_allclose(out, min(n, 1), rtol=1e-3)
        assert (raddle.stats().compiles - before, len(list(tmp_path.iterdir()))) == (1, count)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_captured_step_replays_as_the_lengths_grow(compiled):
    import torch

    backend, rng = Backend(on_gpu=True), np.random.default_rng(0)
    prompts, table = (
        np.int32([0, 2500, 100, 470]),
        rng.permutation(4 * 163).reshape(4, -1).astype(np.int32),
    )
    history = rng.standard_normal((2, 4, 2, 163 * 16, 128)).astype(bfloat16)
    _, *caches = empty_caches(backend, "token-major", (4 * 163, 2, 16, 128), bfloat16)
    for b, n in enumerate(prompts):
        raddle.append_kv(
            *caches,
            *backend.put(history[:, b : b + 1, :, :n]),
            0,
            page_table=backend.put(table[b : b + 1]),
        )
    q, k, v = (backend.normal(rng, (4, heads, 1, 128), bfloat16) for heads in (8, 2, 2))
    cos, sin, lengths, table = map(backend.put, (*angles(2600, 64), prompts, table))
    function, arguments = (
        raddle.jit(step) if compiled else step,
        (q, k, v, *caches, cos, sin, lengths, table),
    )
    function(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function(*arguments)
    for done in range(100):
        for x in (q, k, v):
            x.normal_()
        out.fill_(np.nan)
        graph.replay()
        rotated = [exact_rope(x, cos, sin, lengths[:, None]).astype(bfloat16) for x in (q, k)]
        for b, n in enumerate(prompts + done):
            history[:, b, :, n] = rotated[1][b, :, 0], wide(v[b, :, 0])
            assert_close(
                out[b : b + 1],
                exact_attention(rotated[0][b : b + 1], *history[:, b : b + 1, :, : n + 1])[0],
            )
        lengths += 1
    raddle.check()
