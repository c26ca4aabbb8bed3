"""Every mask, with scores, bias and sinks, on every backend and route."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import Batch
from raddle import mask
from support import Backend, check_with_the_reference, wide
from variants import Variant, check_variant, combine, masks, places, predicate, scores

NAMES = list(masks(Backend(on_gpu=False), np.random.default_rng(0), 1, 1, 1, 1))


@pytest.mark.parametrize("name", NAMES)
def test_each_mask(backend, name):
    rng = np.random.default_rng(0)
    # Prefill, drafts and decode are one variant.
    for lq in (300, 5, 1):
        batch = Batch(backend, rng, [900, 333], lq=lq, heads=(4, 2), page=16)
        check_variant(batch, masks(backend, rng, 2, 4, lq, 900)[name])


@pytest.mark.parametrize("seed", range(14))
def test_any_combination(backend, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    layout, heads, ragged = (
        pick("head-major", "token-major", "ragged"),
        pick((2, 2), (6, 2), (5, 1)),
        pick(False, True),
    )
    form = {
        "layout": layout,
        "page": None if layout == "ragged" else pick(None, 1, 16),
        "heads": heads,
        "dim": pick(64, 64, 128, 256),
        "dtype": pick(bfloat16, np.float16),
    }
    bias = rng.standard_normal((3, heads[0], 200, 1300), np.float32)
    bias[rng.random(bias.shape) < 0.1] = -np.inf
    options = {
        "seen": combine(rng, list(masks(backend, rng, 3, heads[0], 200, 1300).values()), 2),
        "score": pick(None, None, *scores(backend, rng, heads[0]).values()),
        "softcap": pick(None, 2.5),
        "bias": pick(None, None, bias[:, :, :1], bias[0, 0].astype(form["dtype"]), bias[:1]),
        "sinks": pick(None, rng.standard_normal(heads[0]).astype(np.float32)),
        **pick({}, {"route": "tiled"}, {"q_start": 40}, {"invariant": True}, {"route": "split"}),
    }
    padded = pick(False, True)
    for lq in ([200, 1, 7], [2, 130, 0]) if ragged else (200,):
        lengths = rng.integers(0, 1300, 3).tolist()
        check_variant(
            Batch(
                backend, rng, lengths, [n // 5 for n in lengths] if padded else None, lq=lq, **form
            ),
            **options,
        )


@pytest.mark.parametrize("name", ["alibi", "buckets", "smooth"])
def test_each_score_with_a_bias_and_sinks(backend, name):
    rng = np.random.default_rng(0)
    for lq in (140, 3):
        batch = Batch(backend, rng, [1500, 0, 200], lq=lq, heads=(6, 2), dtype=np.float16)
        bias = rng.standard_normal((6, 1, 1500), np.float32)
        check_variant(
            batch,
            None,
            scores(backend, rng, 6)[name],
            bias=bias,
            sinks=np.float16([-np.inf, 0, 3, 9, -4, 60]) / 6,
        )


def test_a_long_mask_and_a_long_score(backend):
    def wave(p, j):
        return sum((p - j) % n for n in range(2, 50))

    seen = predicate(lambda m, b, h, p, j: wave(p, j) % 3 > 0)
    score = Variant(
        lambda s, b, h, p, j: s + wave(p, j) / 100, lambda s, at: s + wave(at.p, at.j) / 100
    )
    for lq in (150, 1):
        check_variant(Batch(backend, np.random.default_rng(0), [300], lq=lq), seen, score)


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_a_softcap_on_large_scores(backend, dtype):
    for lq in (200, 1):
        batch = Batch(backend, np.random.default_rng(0), [700], lq=lq, dim=128, dtype=dtype)
        check_variant(batch, softcap=50.0, scale=8 / math.sqrt(128))


@pytest.mark.parametrize(
    "ours",
    [mask.chunked(64), mask.band(40, 9) & mask.where(lambda b, h, p, j: j % 2 == 0)],
    ids=str,
)
def test_garbage_before_a_band_or_a_chunk(backend, ours):
    q, k = np.zeros((1, 1, 2, 64), np.float16), np.zeros((1, 1, 700, 64), np.float16)
    v = k + 3
    k[:, :, :640] = v[:, :, :640] = np.nan
    np.testing.assert_allclose(
        wide(raddle.attention(*map(backend.put, (q, k, v)), mask=ours)), 3, rtol=1e-3
    )


def counting(backend, lq, lk, v=None, **options):
    q, k = np.zeros((1, 1, lq, 64), np.float16), np.zeros((1, 1, lk, 64), np.float16)
    v = k + (np.arange(1, lk + 1, dtype=np.float16)[:, None] if v is None else v)
    out = backend.nans(q.shape, np.float16), backend.nans(q.shape[:3], np.float32)
    raddle.attention(*map(backend.put, (q, k, v)), return_lse=True, out=out, **options)
    return wide(out[0])[0, 0, :, 0], wide(out[1])[0, 0]


@pytest.mark.parametrize("form", ["array", "where", "bias"])
def test_fully_masked_rows(backend, form):
    seen = (np.arange(4) < 2)[:, None] & (np.arange(4) < 2)
    options = {
        "array": {"mask": mask.array(backend.put(seen))},
        "where": {"mask": mask.where(lambda b, h, p, j: (p < 2) & (j < 2))},
        "bias": {"bias": backend.put(np.where(seen, 0, -np.inf).astype(np.float16))},
    }
    out, lse = counting(backend, 4, 4, **options[form])
    np.testing.assert_allclose(out, [1.5, 1.5, 0, 0])
    np.testing.assert_allclose(lse, [np.log(2)] * 2 + [-np.inf] * 2, rtol=1e-5)


def test_a_band_is_a_window_one_wider(backend):
    np.testing.assert_allclose(
        counting(backend, 6, 6, mask=mask.band(2, 0))[0], [1, 1.5, 2, 3, 4, 5], rtol=1e-3
    )


@pytest.mark.parametrize("partitions", [1, 2, 8])
def test_a_sink_counts_once(backend, partitions):
    sinks = backend.put(np.float32([np.log(4)]))
    out, lse = counting(
        backend, 1, 1024, 1, mask=mask.window(4), sinks=sinks, partitions=partitions
    )
    np.testing.assert_allclose([*out, *lse], [0.5, np.log(8)], rtol=1e-5)


def test_the_most_negative_bias_hides_keys_but_not_a_whole_row(backend):
    bias = np.full((2, 4), np.finfo(np.float32).min)
    bias[0, 1] = 0
    np.testing.assert_allclose(
        counting(backend, 2, 4, bias=backend.put(bias))[0], [2, 2.5], rtol=1e-3
    )


def test_so_does_the_most_negative_score(backend):
    least = float(np.finfo(np.float32).min)
    out, _ = counting(backend, 3, 3, score=lambda s, b, h, p, j: raddle.math.where(j < p, s, least))
    np.testing.assert_allclose(out, [2, 1, 1.5], rtol=1e-3)


OPERATORS = [
    lambda p, j: j % 3**p == 0,
    lambda p, j: (-1) ** j * 2 ** (p - 2) > 0.3,
    lambda p, j: abs(j - 3) ** p < 10,
    lambda p, j: (j - 5.0) ** (p * 1.0) < -2,
    lambda p, j: 0.99 ** (j + 20 * p) > 0.5,
    lambda p, j: j & ((1 << p) - 1) == (j >> p) % 2,
    lambda p, j: (j - 9) % (p - 2.5) < 0.3,
    lambda p, j: divmod(j - 9, np.array(0.75))[0] < p,
    lambda p, j: j % math.inf < p,
]


def test_operators_mean_what_they_do_in_python(backend):
    ours = mask.where(
        lambda b, h, p, j: sum((p // 5 == n) & f(p % 5, j) for n, f in enumerate(OPERATORS)) > 0
    )
    built = raddle.build_mask(
        ours, 5 * len(OPERATORS), 90, like=backend.nans(1, np.float32), q_start=0
    )
    assert (wide(built) == 0).tolist() == [
        [f(p, j) for j in range(90)] for f in OPERATORS for p in range(5)
    ]


def test_invariant_rows_keep_their_bits_under_sinks_and_a_predicate(backend):
    rng = np.random.default_rng(0)
    q, k = (
        backend.normal(rng, (1, 2, 9, 64), bfloat16),
        backend.normal(rng, (1, 1, 2052, 64), bfloat16),
    )
    options = {
        "invariant": True,
        "sinks": backend.put(np.float32([1, 5])),
        "softcap": 3.0,
        "mask": mask.causal() & mask.where(lambda b, h, p, j: (p - j < 500) | (j % 700 == 0)),
    }
    together = raddle.attention(q, k, k, **options)
    for i in range(9):
        keys = k[:, :, : 2044 + i]
        assert (
            wide(raddle.attention(q[:, :, i : i + 1], keys, keys, **options)).tobytes()
            == wide(together[:, :, i : i + 1]).tobytes()
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            lambda put: {"bias": put(np.zeros((1, 299), np.float32))},
            "does not cover all rows and slots, for sequence 1",
        ),
        (
            lambda put: {"mask": mask.chunked(9), "q_start": put(np.int64([5, 2**29 + 1]))},
            r"q_start is past 2\^29 .*, for sequence 1",
        ),
    ],
)
def test_bad_data_is_reported(backend, options, message):
    with pytest.raises(raddle.Error, match=message):
        Batch(backend, np.random.default_rng(0), [200, 300]).attend(**options(backend.put))


def random_integer(rng, depth):
    """A function of the module of its functions, `p` and `j`."""
    n = int(rng.choice([1, 2, 7, 64, 100, 300, 1000]) * rng.choice([1, 1, -1]))
    if depth == 0:
        return rng.choice(
            [lambda m, p, j: p, lambda m, p, j: j, lambda m, p, j: p - j, lambda m, p, j: n]
        )
    a, b, c = (
        random_integer(rng, depth - 1),
        random_integer(rng, rng.integers(depth)),
        random_test(rng, 0),
    )
    forms = [
        lambda *x: a(*x) + b(*x),
        lambda *x: a(*x) - b(*x),
        lambda *x: a(*x) * n,
        lambda *x: a(*x) * b(*x) // 500,
        lambda *x: a(*x) // n,
        lambda *x: a(*x) % n,
        lambda *x: abs(a(*x)),
        lambda *x: x[0].minimum(a(*x), b(*x)),
        lambda *x: x[0].maximum(a(*x), b(*x)),
        lambda *x: x[0].where(c(*x), a(*x), b(*x)),
    ]
    return rng.choice(forms)


def random_test(rng, depth):
    if depth < 2:
        a, b = random_integer(rng, 2 * depth), random_integer(rng, depth)
        name = rng.choice(["__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__"])
        return lambda m, p, j: getattr(a(m, p, j) + 0 * j, name)(b(m, p, j))
    a, b = random_test(rng, depth - 1), random_test(rng, 1)
    return rng.choice(
        [lambda *x: a(*x) & b(*x), lambda *x: a(*x) | ~b(*x), lambda *x: a(*x) ^ b(*x)]
    )


def drawing(ours, lq, lk):
    q, k = (np.zeros((1, 1, n, 128), np.float16) for n in (lq, lk))
    return [
        line.strip()
        for line in str(raddle.plan(q, k, k, mask=ours, route="tiled", target="sm_90a"))
        .split("):\n")[1]
        .splitlines()
    ]


def test_the_analysis_never_skips_a_visible_key_nor_fills_a_hidden_one():
    rng, marks = np.random.default_rng(0), []
    for _ in range(300):
        test, lq, lk = (
            random_test(rng, rng.integers(4)),
            int(rng.integers(65, 900)),
            int(rng.integers(1, 900)),
        )
        variant = predicate(lambda m, b, h, p, j, test=test: test(m, p, j))
        seen = np.broadcast_to(variant.theirs(places(0, 1, lq, lk))[0], (lq, lk))
        for row, line in zip(
            np.split(seen, range((lq - 1) % 128 + 1, lq, 128)),
            drawing(variant.ours, lq, lk),
            strict=True,
        ):
            for block, mark in zip(np.split(row, range(128, lk, 128), axis=1), line, strict=True):
                assert mark == "+" or (block.all() if mark == "#" else not block.any())
                marks.append(mark)
    assert min(map(marks.count, "#+.")) > len(marks) / 10


@pytest.mark.parametrize("seed", range(4))
def test_random_predicates_in_the_kernel(backend, seed):
    rng = np.random.default_rng(seed)
    # One compilation tries several, a head each.
    tests = [random_test(rng, rng.integers(3)) for _ in range(8)]

    def by_head(m, b, h, p, j):
        return sum(((h == n) & test(m, p, j)) * 1 for n, test in enumerate(tests)) > 0

    for lq in (400, 2):
        check_variant(Batch(backend, rng, [600], lq=lq, heads=(8, 4), dim=32), predicate(by_head))


@pytest.mark.parametrize(
    ("function", "built_in"),
    [
        (lambda b, h, p, j: j <= p, mask.causal()),
        (lambda b, h, p, j: (p >= j) & (p - j < 300), mask.window(300)),
        (lambda b, h, p, j: ~((j > p) | (2 * j + 600 <= 2 * p)), mask.window(300)),
        (lambda b, h, p, j: abs(j - p) <= 200, mask.band(200, 200)),
        (lambda b, h, p, j: (j // 256 == p // 256) & (j < p + 1), mask.chunked(256)),
    ],
)
def test_a_spelled_mask_gets_the_plan_of_the_built_in_one(function, built_in):
    for lq in (1, 1000):
        q, k = (np.zeros((1, 1, n, 128), np.float16) for n in (lq, 50000))
        spelled, plan = (
            raddle.plan(q, k, k, mask=m, target="sm_90a") for m in (mask.where(function), built_in)
        )
        assert spelled == plan
        assert "block map" not in str(plan)


def test_the_plan_draws_the_blocks():
    assert drawing(mask.window(300) | mask.where(lambda b, h, p, j: j < 128), 640, 640) == [
        "#....",
        "#+...",
        "##+..",
        "#+#+.",
        "#++#+",
    ]


@pytest.mark.parametrize("ragged", [False, True])
def test_the_plan_counts_the_block_maps(backend, ragged, monkeypatch):
    taken, call = [], raddle._native.call
    monkeypatch.setattr(
        raddle._native, "call", lambda *given: taken.append(given[4]) or call(*given)
    )
    rng = np.random.default_rng(0)
    for lq in (1, 300):
        batch, ours = (
            Batch(backend, rng, [900, 333], lq=[lq, 1] if ragged else lq, heads=(4, 2), page=16),
            masks(backend, rng, 2, 4, lq, 900)["array"].ours,
        )
        batch.attend(ours)
        assert (
            raddle.plan(batch.q, batch.k, batch.v, mask=ours, **batch.options).scratch_bytes
            == taken[-1]
        )


X = np.ones((2, 4, 5, 8), np.float32)


def branches(b, h, p, j):
    return j < 3 if p > 2 else j < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"mask": mask.where(branches)}, r"Write raddle\.math\.where"),
        (lambda: {"mask": mask.where(lambda b, h, p, j: 0 <= p - j < 3)}, r"\(a < x\) & \(x < b\)"),
        (
            lambda: {"mask": mask.where(lambda b, h, p, j: np.arange(9)[j] > 0)},
            r"raddle\.table\(array\)",
        ),
        (lambda: {"mask": mask.where(lambda b, h, p, j: p - j)}, "must return a boolean"),
        (lambda: {"mask": mask.where(lambda p, j: p > j)}, r"as a function of \(b, h, p, j\)"),
        (lambda: {"score": lambda s, b, h, p, j: math.tanh(s)}, r"Use raddle\.math"),
        (lambda: {"score": lambda s, b, h, p, j: np.arctan(s)}, "no rule for arctan"),
        (
            lambda: {"score": lambda s, b, h, p, j: raddle.table(X)[h]},
            "a table of 4 axes needs one index for each",
        ),
        (
            lambda: {"score": lambda s, b, h, p, j: sum(s * n for n in range(5000))},
            "at most 4096 operations",
        ),
        (
            lambda: {"score": lambda s, b, h, p, j: sum(s * n for n in range(400))},
            "may need at most 1024 operations",
        ),
        (lambda: {"score": 3}, "score must be a function"),
        (lambda: {"mask": mask.causal() & X}, "combines only with masks"),
        (lambda: {"mask": mask.array(X)}, "one to four axes of booleans"),
        (
            lambda: {"mask": mask.array(np.ones((5, 4), bool))},
            "array has a size of 4 where the number of keys is 5",
        ),
        (lambda: {"mask": mask.document(np.arange(5))}, "ids must have two axes"),
        (
            lambda: {"bias": np.ones((3, 1, 1), np.float32)},
            "bias has a size of 3 where the head count is 4",
        ),
        (lambda: {"sinks": np.ones(3, np.float32)}, "sinks has 3 entries, but q has 4 heads"),
        (lambda: {"softcap": 0}, "softcap must be positive"),
    ],
)
def test_a_wrong_mask_or_score_says_what_to_write(options, message):
    with pytest.raises(raddle.Error, match=message):
        raddle.attention(X, X, X, **options())


def test_new_contents_of_a_table_compile_nothing():
    def attend(limits):
        return raddle.attention(
            X, X, X.cumsum(2), mask=mask.where(lambda b, h, p, j: j < raddle.table(limits)[b])
        )

    assert attend(np.int32([1, 3]))[:, 0, 0, 0].tolist() == pytest.approx([1, 2])
    before = raddle.stats().compiles
    assert attend(np.int32([5]))[:, 0, 0, 0].tolist() == pytest.approx([3, 3])
    assert raddle.stats().compiles == before


def test_lists_of_blocks_and_wrapped_lookups_match_the_reference(backend, tmp_path):
    text = """
      !x = tensor<?x2x?x64xf16>
      !n = tensor<?x2x?xi32>
      !i = tensor<?x2x?x?xi64>
      !t = tensor<?x2x?x?xi1>
      func.func @f(%q: !x, %k: !x, %columns: i64, %counts: !n, %indices: !i, %ok: tensor<?xi1>)
          -> (!x, !t) {
        %t = raddle.block_table %columns counts(%counts : !n) indices(%indices : !i) : i64 -> !t
        %m = raddle.mask.where {
        ^bb0(%b: i64, %h: i64, %p: i64, %j: i64):
          %size = arith.constant 48 : i64
          %row = arith.floordivsi %p, %size : i64
          %column = arith.floordivsi %j, %size : i64
          %listed = raddle.lookup %t[%b, %h, %row, %column] wrap : !t -> i1
          %behind = arith.subi %p, %j : i64
          %fine = raddle.lookup %ok[%behind] wrap : tensor<?xi1> -> i1
          %seen = arith.andi %listed, %fine : i1
          raddle.yield %seen : i1
        }
        %out = raddle.attention %q, %k, %k mask(%m) : !x, !x, !x -> !x
        return %out, %t : !x, !t
      }"""
    rng = np.random.default_rng(0)
    # More queries than keys make positions negative. Some counts and entries are out of range.
    q, k = (rng.standard_normal((2, 2, n, 64)).astype(np.float16) for n in (400, 300))
    counts, indices = np.int32(rng.integers(-1, 9, (2, 2, 7))), rng.integers(-2, 9, (2, 2, 7, 6))
    inputs = [q, k, 7, counts, indices, rng.random(350) < 0.8]
    assert check_with_the_reference(backend, tmp_path, text, inputs).count("passed") == 2
