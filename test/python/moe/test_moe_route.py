"""`moe_route`: the models' recipes, ties, NaN, and what is refused."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from experts import check_route, integers
from support import wide

# The experts, the choices, and the options.
RECIPES = {
    "Mixtral": (8, 2, {}),
    "Qwen3": (128, 8, {}),
    "OLMoE": (64, 8, {"normalize": False}),
    "DeepSeek-V3": (256, 8, {"score": "sigmoid", "groups": (8, 4), "scale": 2.5, "choice_bias": 1}),
    "gpt-oss": (32, 4, {}),
    "Llama-4": (16, 1, {"score": "sigmoid", "normalize": False}),
    "softmax in groups": (60, 7, {"groups": (6, 2), "normalize": False}),
    "softmax with a bias": (1000, 20, {"choice_bias": 1}),
    "groups of one": (64, 3, {"groups": (64, 5)}),
    "every expert": (5, 5, {}),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes(backend, recipe):
    rng, (experts, top, options) = np.random.default_rng(0), RECIPES[recipe]
    if "choice_bias" in options:
        options = {**options, "choice_bias": backend.normal(rng, (experts,), np.float32, 0.1)}
    for dtype in (bfloat16, np.float32):
        check_route(backend.normal(rng, (70, experts), dtype), top, **options)


def route(backend, logits, top, dtype=np.float16, **options):
    weights, ids = raddle.moe_route(backend.put(np.array(logits, dtype)), top, **options)
    return wide(weights).tolist(), integers(ids).tolist()


@pytest.mark.parametrize(("experts", "top", "groups"), [(160, 6, (8, 3)), (12, 2, (4, 1))])
def test_groups_rank_by_their_best_expert(backend, experts, top, groups):
    logits = np.random.default_rng(0).standard_normal((70, experts), np.float32)
    scores = np.exp(wide(logits)) / np.exp(wide(logits)).sum(1, keepdims=True)
    best = scores.reshape(70, groups[0], -1).max(2)
    kept = (best >= np.sort(best)[:, -groups[1], None]).repeat(experts // groups[0], 1)
    exact_ids = np.argsort(-scores * kept)[:, :top]
    options = {"groups": groups, "normalize": False}
    weights, ids = route(backend, logits, top, np.float32, group_rank="best", **options)
    assert ids == exact_ids.tolist()
    np.testing.assert_allclose(weights, np.take_along_axis(scores, exact_ids, 1), rtol=1e-5)
    assert ids != route(backend, logits, top, np.float32, **options)[1]


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_ties_go_to_the_lower_index(backend, dtype):
    logits = [[0] * 8, [1, 3, 0, 3, 3, 0, 0, 0], [-1, -0.0, 0, -1, -1, -1, -1, -1]]
    assert route(backend, logits, 2, dtype) == ([[0.5, 0.5]] * 3, [[0, 1], [1, 3], [1, 2]])


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_nan_ranks_below_everything(backend, score):
    least = np.finfo(np.float32).min
    logits = [[np.nan, -np.inf, least, np.inf], [np.nan] * 4, [-np.inf] * 4]
    weights, ids = route(backend, logits, 4, np.float32, score=score)
    assert ids == [[3, 2, 1, 0], [0, 1, 2, 3], [0, 1, 2, 3]]
    assert np.isnan(weights[1]).all()
    assert weights[2] == [0] * 4


def test_ids_are_distinct_whatever_the_logits_hold(backend):
    rng = np.random.default_rng(0)
    logits, bias = (rng.choice([np.nan, np.inf, -np.inf, 0, 1], n) for n in [(99, 12), 12])
    options = {"groups": (4, 2), "choice_bias": backend.put(bias.astype(np.float32))}
    for ids in route(backend, logits, 6, score="sigmoid", **options)[1]:
        assert len(set(ids) & set(range(12))) == 6
        assert len({i // 3 for i in ids}) == 2


def test_rejected_groups_are_not_scored_zero(backend):
    bias = backend.put(np.float32([-2, -2, -2, -2, -1, -1, -2, -2]))
    chosen = route(backend, [[0] * 8], 2, score="sigmoid", groups=(4, 1), choice_bias=bias)
    assert chosen == ([[0.5, 0.5]], [[4, 5]])


def test_logits_rank_where_their_scores_are_equal(backend):
    assert route(backend, [[30, 40, -200, 35]], 2, score="sigmoid")[1] == [[1, 3]]
    assert route(backend, [[-900, 0, -800, -700]], 2) == ([[1, 0]], [[1, 3]])


@pytest.mark.parametrize(("shape", "top"), [((0, 8), 2), ((3, 8), 0), ((3, 0), 0)])
def test_any_size_may_be_zero(backend, shape, top):
    results = raddle.moe_route(backend.put(np.zeros(shape, np.float32)), top)
    assert [tuple(result.shape) for result in results] == [(shape[0], top)] * 2


def test_a_new_scale_compiles_nothing_and_out_may_be_strided():
    logits = np.random.default_rng(0).standard_normal((5, 9), np.float32)
    weights, ids = check_route(logits, 3)
    before, out = (
        raddle.stats().compiles,
        (np.zeros((5, 7), np.float32), np.zeros((5, 7), np.int32)),
    )
    raddle.moe_route(np.asfortranarray(logits), 3, scale=-2, out=tuple(x[:, 1:4] for x in out))
    assert raddle.stats().compiles == before
    assert (out[0] == np.pad(-2 * weights, [(0, 0), (1, 3)])).all()
    assert (out[1] == np.pad(ids, [(0, 0), (1, 3)])).all()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"top_k": 9}, "top_k is 9, expected 0 to the 8 experts"),
        ({"top_k": -1}, "top_k is -1"),
        ({"top_k": 1.5}, "top_k must be an integer"),
        ({"top_k": 257, "logits": np.zeros((1, 300))}, "top_k must be .* at most 256"),
        ({"logits": np.zeros((1, 65537))}, "65537 experts, but the limit is 65536"),
        ({"logits": np.zeros((2, 4, 8))}, r"logits has shape \[2, 4, 8\] .* expected \[T,E\]"),
        ({"logits": np.zeros((4, 8), int)}, "logits .* holds i64"),
        ({"score": "tanh"}, "score must be one of 'softmax', 'sigmoid', got 'tanh'"),
        ({"scale": np.nan}, "scale is nan"),
        ({"group_rank": "max"}, "group_rank must be one of 'best_two', 'best', got 'max'"),
        ({"groups": 4}, r"groups must be a pair \(n, keep\)"),
        ({"groups": (3, 1)}, "groups must be .* divide the 8 experts, got 3"),
        ({"groups": (8, 1)}, "cannot choose 2 experts from 1 of 8 groups of 1"),
        ({"groups": (2, 3)}, "from 3 of 2 groups"),
        ({"choice_bias": np.zeros(7)}, r"choice_bias has shape \[7\], but logits .* \[4, 8\]"),
    ],
)
def test_refusals(changed, message):
    with pytest.raises(raddle.Error, match=message):
        raddle.moe_route(**{"logits": np.zeros((4, 8), np.float32), "top_k": 2, **changed})
