"""Functions as people write them, against what PyTorch and NumPy compute with the same code."""

import functools
import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks, or_masks

import raddle
from raddle import mask
from support import Backend, wide

LQ, LK = 5, 7
GENERATOR = torch.Generator().manual_seed(0)
ROWS = torch.randn(LK, 4, generator=GENERATOR)
CUBE = torch.randn(3, LK, LK, generator=GENERATOR)
IDS = torch.randint(-3, 3, (LK, 3), generator=GENERATOR)
BYTES = torch.randint(0, 256, (LK,), generator=GENERATOR).to(torch.uint8)
ARRAY, NUMBERS = ROWS.numpy(), IDS.numpy()


def values_of(functions, scores):
    """What each function gives for each pair, as `[function,LQ,LK]`.

    A head for each function and a query for each pair see one key, so `lse` is the changed score.
    """

    def score(s, b, h, row, _):
        p, j = row // LK, row % LK
        return sum(raddle.math.where(h == n, f(s, p, j), 0.0) for n, f in enumerate(functions))

    q = scores.reshape(1, 1, -1, 1).expand(1, len(functions), -1, 1)
    k = torch.ones(1, 1, 1, 1)
    lse = raddle.attention(q, k, k, score=score, scale=1.0, q_start=0, return_lse=True)[1]
    return lse.view(len(functions), LQ, LK)


def check_values(functions, number):
    """`number` makes an argument of the library that the functions are written for."""
    scores = torch.randn(LQ, LK, generator=torch.Generator().manual_seed(1)) * 2
    ours = values_of(list(functions.values()), scores)
    for (name, function), found in zip(functions.items(), ours, strict=True):
        expected = [
            [float(function(number(scores[p, j].item()), number(p), number(j))) for j in range(LK)]
            for p in range(LQ)
        ]
        np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5, err_msg=name)


def accumulated(s, p, j):
    total = torch.zeros(())
    total += s
    seen = torch.tensor(False)
    seen |= p > j
    return total * seen


PYTORCH = {
    "activations": {
        f.__name__: lambda s, p, j, f=f: f(s)
        for f in (
            F.gelu,
            F.silu,
            F.relu,
            F.softplus,
            F.elu,
            F.leaky_relu,
            F.hardtanh,
            F.logsigmoid,
            F.mish,
        )
    },
    "floats": {
        "approximate gelu": lambda s, p, j: F.gelu(s, approximate="tanh"),
        "a module": lambda s, p, j: torch.nn.Softsign()(s),
        "roots": lambda s, p, j: s.abs().sqrt() + torch.rsqrt(s.square() + 1),
        "logarithms": lambda s, p, j: s.abs().log1p() + torch.log10(j + 1) + s.expm1(),
        "buckets": lambda s, p, j: torch.log2(2 ** (p * 3) * (j + 1.0)).long(),
        "rounding": lambda s, p, j: s.ceil() + 3 * s.trunc() + 9 * torch.round((j - p) / 2),
        "sign": lambda s, p, j: s.sign() + torch.sign(j - p) * 3,
        "clamps": lambda s, p, j: s.clamp(min=-1) + torch.clip(s, None, p) + s.clamp_max(0.5),
        "fill": lambda s, p, j: s.masked_fill(j > p, -3),
        "alpha": lambda s, p, j: torch.sub(s, j, alpha=2) + torch.addcmul(s, s, s, value=3),
        "logaddexp": lambda s, p, j: torch.logaddexp(s, j.float()),
    },
    "integers": {
        "divisions": lambda s, p, j: (
            torch.div(p - j, 3, rounding_mode="trunc")
            + 5 * torch.div(p - j, 3, rounding_mode="floor")
            + 25 * torch.fmod(p - j, 3)
            + 125 * (p - j).remainder(-4)
        ),
        "bits": lambda s, p, j: torch.bitwise_xor(p << 2, j >> 1) | (torch.tensor(1) << p),
        "power": lambda s, p, j: torch.pow(3, p) & j,
        "logic": lambda s, p, j: torch.logical_and(p, j - 2) ^ torch.logical_not(j).bool(),
        "casts": lambda s, p, j: (s * 3).int() + (j * 50).to(torch.int8) + (p > j).to(s.dtype),
        "extremes": lambda s, p, j: torch.max(p, j) * 10 + torch.minimum(p, j),
        "likes": lambda s, p, j: torch.full_like(s, 3) + j.new_ones(()) + torch.zeros_like(p),
        "constants": lambda s, p, j: torch.tensor([2, 3, 5, 7, 11])[p] * torch.tensor(0.5),
        "stacked": lambda s, p, j: torch.stack([p, j, p * j])[j % 3] + torch.as_tensor(p),
        "accumulated": accumulated,
    },
    "indexing": {
        "negative": lambda s, p, j: ROWS[p - j, -1],
        "twice": lambda s, p, j: CUBE[1][p][j - p],
        "nested": lambda s, p, j: ROWS[IDS[j, 0], IDS[p, 1]],
        "ellipsis": lambda s, p, j: CUBE[..., j][2, p],
        "column": lambda s, p, j: ROWS[:, 2][j],
        "slice of a row": lambda s, p, j: CUBE[0, p, 1::2][j % 3 - 3],
        "transposed": lambda s, p, j: CUBE[p % 3].T[p, j],
        "reshaped": lambda s, p, j: CUBE[p % 3].reshape(-1)[p * j - 9],
        "computed first": lambda s, p, j: (ROWS * 2).exp()[j, 0],
        "bytes": lambda s, p, j: BYTES[j],
        "apart": lambda s, p, j: CUBE[IDS[j] % 3, :, IDS[p]][1, 4],
        "gathered": lambda s, p, j: (
            torch.gather(ROWS[j], 0, IDS[p] % 4)[2] + F.embedding(p, ROWS)[1]
        ),
    },
    "narrow integers": {
        "difference": lambda s, p, j: BYTES[p] - BYTES[j],
        "inverse": lambda s, p, j: ~BYTES[j] + 200,
        "widened": lambda s, p, j: BYTES[p].long() - BYTES[j].int() + (BYTES[j] - p),
        "signed": lambda s, p, j: BYTES[p].to(torch.int8) + BYTES[j].to(torch.int8),
        "summed": lambda s, p, j: torch.stack([BYTES[p], BYTES[j]]).sum() + BYTES[j] / 2,
        "searched": lambda s, p, j: torch.searchsorted(torch.tensor([1, 3, 6]), j, side="right"),
        "split": lambda s, p, j: ROWS[j].chunk(2)[1][0] + j.new_tensor(3),
    },
    "reductions": {
        "dot": lambda s, p, j: torch.dot(ROWS[p], ROWS[j]) + ROWS[j] @ ROWS[0],
        "any": lambda s, p, j: (IDS[p] == (j - 3).unsqueeze(-1)).any(dim=-1),
        "all": lambda s, p, j: torch.all(IDS[p] <= IDS[j]),
        "distance": lambda s, p, j: torch.linalg.vector_norm(ROWS[p] - ROWS[j]),
        "mean": lambda s, p, j: ROWS[j, :3].mean() + IDS[p].prod(),
        "max": lambda s, p, j: ROWS[j].max() + ROWS[p].min(0).values + ROWS[j].argmax(),
        "bucketize": lambda s, p, j: torch.bucketize(j, torch.tensor([1, 3, 6]), right=True),
        "isin": lambda s, p, j: torch.isin(j - 3, IDS[p]),
        "unpacked": lambda s, p, j: sum(x * n for n, x in enumerate(IDS[j])),
    },
}


@pytest.mark.parametrize("group", PYTORCH)
def test_pytorchs_functions_mean_what_they_do_on_tensors(group):
    check_values(PYTORCH[group], torch.tensor)


def test_numpys_functions_mean_what_they_do_on_arrays():
    functions = {
        "ufuncs": lambda s, p, j: np.tanh(s) + np.abs(p - j) * np.exp2(-j) + np.maximum(s, 0),
        "where": lambda s, p, j: np.where(np.logical_or(j < p, j == 6), s, np.float32(-2)),
        "clip": lambda s, p, j: np.clip(j - p, -1, 2) + s.clip(min=0) + np.fmod(p - j, 3),
        "astype": lambda s, p, j: (s * 3).astype(np.int32) + np.int64(3) * j,
        "indexed": lambda s, p, j: ARRAY[p - j, 1] + ARRAY[NUMBERS[j, 0]][2],
        "reduced": lambda s, p, j: np.dot(ARRAY[p], ARRAY[j]) + ARRAY[j].max(axis=0),
        "any": lambda s, p, j: np.any(NUMBERS[p] == j - 3) + 2 * np.isin(j, [1, 5]),
    }
    # A dictionary's functions are not captured, so each is given as a default.
    for name, function in functions.items():
        scores = torch.linspace(-2, 2, LQ * LK).view(LQ, LK)

        def score(s, b, h, row, _, function=function):
            return function(s, row // LK, row % LK)

        q, k = scores.reshape(1, 1, -1, 1), torch.ones(1, 1, 1, 1)
        lse = raddle.attention(q, k, k, score=score, scale=1.0, q_start=0, return_lse=True)[1]
        expected = [
            function(scores.numpy()[p, j], np.int64(p), np.int64(j)) for p, j in np.ndindex(LQ, LK)
        ]
        np.testing.assert_allclose(lse.flatten(), expected, rtol=2e-5, atol=2e-5, err_msg=name)


def test_a_nan_passes_through_pytorchs_clamp_and_relu():
    found = values_of(
        [
            lambda s, p, j: torch.isnan(s.log().clamp(-1, 1)),
            lambda s, p, j: F.relu(s.log()).isnan(),
        ],
        torch.full((LQ, LK), -1.0),
    )
    np.testing.assert_allclose(found, 1, atol=1e-6)


def means(backend, lq, lk, **options):
    """With q and k of zeros and `v[j] = j + 1`, each row's result."""
    q, k = np.zeros((1, 1, lq, 64), np.float32), np.zeros((1, 1, lk, 64), np.float32)
    v = k + np.arange(1, lk + 1, dtype=np.float32)[:, None]
    return wide(raddle.attention(*map(backend.put, (q, k, v)), **options))[0, 0, :, 0].tolist()


CPU = Backend(on_gpu=False)


def tensor_on(backend, value):
    return torch.tensor(value, device="cuda" if backend.on_gpu else "cpu")


@pytest.mark.parametrize("place", ["beside q", "on the CPU", "NumPy"])
def test_a_number_in_a_tensor_is_read_at_each_call(backend, place):
    make = {
        "beside q": functools.partial(tensor_on, backend),
        "on the CPU": torch.tensor,
        "NumPy": np.array,
    }[place]
    slope, offset = make(0.0), make(0)
    seen = mask.where(lambda b, h, p, j: j <= p + offset)

    def both():
        return [
            *means(backend, 1, 2, score=lambda s, b, h, p, j: s + j * slope),
            *means(backend, 1, 4, mask=seen, q_start=0),
        ]

    assert both() == pytest.approx([1.5, 1])
    before = raddle.stats().compiles
    slope[...], offset[...] = math.log(3), 2
    assert both() == pytest.approx([1.75, 2])
    assert raddle.stats().compiles == before


def test_what_a_kept_function_computes_from_its_tensors_is_computed_again(backend):
    half, lengths = tensor_on(backend, 0), tensor_on(backend, [1, 0])

    def sees(b, h, p, j):
        ends = lengths.cumsum(0)
        ends[0] = -1
        return j < 2 * half + ends[1]

    seen, score = (
        mask.where(sees),
        raddle.torch.trace_score(lambda s, b, h, p, j: s + j * half.log1p()),
    )
    assert means(backend, 1, 9, mask=seen) + means(backend, 1, 2, score=score) == pytest.approx(
        [1, 1.5]
    )
    half.fill_(2)
    lengths.fill_(2)
    assert means(backend, 1, 9, mask=seen) + means(backend, 1, 2, score=score) == pytest.approx(
        [4.5, 1.75]
    )


def test_a_kept_function_follows_a_tensor_that_is_an_index():
    lengths, current = torch.tensor([2, 6]), torch.tensor(0)
    seen = mask.where(lambda b, h, p, j: j < lengths[current])
    assert means(CPU, 1, 8, mask=seen) == pytest.approx([1.5])
    current.fill_(1)
    assert means(CPU, 1, 8, mask=seen) == pytest.approx([3.5])


def test_a_parameter_without_axes_is_a_number():
    slope = torch.nn.Parameter(torch.tensor(math.log(3)))
    assert means(CPU, 1, 2, score=lambda s, b, h, p, j: s + j * slope) == pytest.approx([1.75])


def test_an_element_of_an_argument_under_jit():
    @raddle.jit
    def attend(q, v, offsets):
        first = offsets[0]
        return raddle.attention(
            q, v, v, q_start=first, mask=mask.where(lambda b, h, p, j: j <= p + first)
        )

    q, v = torch.zeros(1, 1, 1, 8), torch.arange(1.0, 9)[:, None].repeat(1, 1, 1, 8)
    assert [attend(q, v, torch.tensor([n]))[0, 0, 0, 0] for n in range(4)] == pytest.approx(
        [1, 2, 3, 4]
    )


def test_one_tensor_as_a_start_and_as_a_table():
    start, q = torch.tensor(0), torch.zeros(1, 1, 1, 64)
    v, seen = (
        torch.arange(1.0, 9)[:, None].repeat(1, 1, 1, 64),
        mask.where(lambda b, h, p, j: j <= p + start),
    )
    for n in range(3):
        start.fill_(n)
        assert raddle.attention(q, v * 0, v, mask=seen, q_start=start)[0, 0, 0, 0] == pytest.approx(
            n + 1
        )


def test_a_negative_index_wraps_but_a_table_clamps(backend):
    bias = tensor_on(backend, [0, 0, math.log(3)])
    clamped = raddle.table(bias)
    assert means(backend, 2, 2, score=lambda s, b, h, p, j: s + bias[p - j]) == pytest.approx(
        [1.75, 1.5]
    )
    assert means(backend, 2, 2, score=lambda s, b, h, p, j: s + clamped[p - j]) == pytest.approx(
        [1.5, 1.5]
    )
    before, bias = raddle.stats().compiles, tensor_on(backend, [0, 0, 0, 0, math.log(3)])
    assert means(backend, 2, 2, score=lambda s, b, h, p, j: s + bias[p - j]) == pytest.approx(
        [1.75, 1.5]
    )
    assert raddle.stats().compiles == before


def test_and_masks_and_or_masks_get_the_plan_of_a_band():
    def causal(b, h, p, j):
        return p >= j

    q = np.zeros((1, 1, 1000, 128), np.float16)
    joined = mask.where(and_masks(or_masks(causal), lambda b, h, p, j: (p - j).abs() < 300))
    plans = [raddle.plan(q, q, q, mask=m, target="sm_90a") for m in (joined, mask.window(300))]
    assert plans[0] == plans[1]


def test_an_activation_of_pytorchs():
    x, w = torch.randn(6, 16), torch.randn(1, 16, 32) / 4
    weights, ids, limit = torch.ones(6, 1), torch.zeros(6, 1, dtype=torch.int32), torch.tensor(0.5)

    def activation(gate, up):
        return F.silu(gate.clamp(max=limit)) * (up + 1)

    for _ in range(2):
        ours = raddle.moe(x, w, w[..., :16], weights, ids, activation=activation)
        expected = activation(*(x @ w[0]).chunk(2, -1)) @ w[0, :, :16]
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)
        limit -= 1


def test_a_function_under_jit_indexes_its_arguments_and_results():
    def layer(q, slopes, logits):
        weights, _ = raddle.moe_route(logits, 1)
        return raddle.attention(
            q, q, q, score=lambda s, b, h, p, j: s + slopes[h - 1] * j * weights[p, 0]
        )

    for _ in range(3):
        given = torch.randn(1, 2, 4, 8), torch.randn(2), torch.randn(4, 3)
        assert torch.equal(raddle.jit(layer)(*given), layer(*given))


KEPT = []


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s, b, h, p, j: torch.sin(s), "no rule for sin"),
        (lambda s, b, h, p, j: s + ROWS[j].var(), "no rule for var"),
        (lambda s, b, h, p, j: s + (ROWS + IDS)[j, 0], "must match the size"),
        (lambda s, b, h, p, j: np.cumsum(s), "no rule for cumsum"),
        (lambda s, b, h, p, j: s + torch.rand_like(s), "no rule for rand_like"),
        (lambda s, b, h, p, j: s.add_(1), "add_ writes a tensor"),
        (lambda s, b, h, p, j: F.relu(s, inplace=True), "writes a tensor"),
        (lambda s, b, h, p, j: s + p.item(), "no number yet"),
        (lambda s, b, h, p, j: s + [1, 2][h], "in the place of a list"),
        (lambda s, b, h, p, j: s + ROWS[p:j].sum(), "a slice's bounds must be numbers"),
        (lambda s, b, h, p, j: s + ROWS[p > j][0], "an index must hold integers, got booleans"),
        (lambda s, b, h, p, j: s + ROWS[p, 4], "index 4 is out of range for an axis of 4"),
        (lambda s, b, h, p, j: (torch.ones(257) * s).sum(), "1 to 256 elements, got 257"),
        (lambda s, b, h, p, j: s if p > j else -s, "no truth yet"),
        (lambda s, b, h, p, j: s + "1", "cannot compute with str"),
        (lambda s, b, h, p, j: s + KEPT[0], "kept from another function's trace"),
        (lambda s, b, h, p, j: s + ROWS[p], r"an array of shape \[4\], expected one value"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_its_line(function, message):
    raddle.torch.trace_score(lambda s, b, h, p, j: KEPT.append(s) or s)
    with pytest.raises(raddle.Error, match=message) as refusal:
        means(CPU, 2, 2, score=function)
    assert f'"{__file__}", line {function.__code__.co_firstlineno}' in str(refusal.value)
    assert (torch.ones(1) + 1).item() == 2


def test_a_function_that_never_ends_is_refused():
    def endless(s, b, h, p, j):
        while True:
            s = s + j

    with pytest.raises(raddle.Error, match="at most 4096 operations"):
        means(CPU, 2, 2, score=endless)


def test_a_function_warns_that_it_rounds_doubles():
    times = torch.arange(4).double()
    with pytest.warns(UserWarning, match="floats in 32 bits"):
        mask.where(lambda b, h, p, j: times[j] <= times[p])
    with pytest.warns(UserWarning, match="floats in 32 bits"):
        raddle.torch.trace_score(lambda s, b, h, p, j: s + (times[j] - times[p]))


def test_and_and_not_on_masks_warn():
    ids = np.zeros((1, 4), np.int32)
    with pytest.warns(UserWarning, match=r"Combine masks with &"):
        assert repr(mask.causal() and mask.document(ids)) == "document(...)"
    with pytest.warns(UserWarning, match=r"Combine masks with &"):
        assert (not mask.causal()) is False
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert means(CPU, 2, 2, mask=mask.causal() & mask.document(ids)) == pytest.approx([1, 1.5])


def test_a_number_that_keeps_changing_warns_once(monkeypatch):
    # The count is of programs, so a few show it as well as some tens, which would take a minute.
    assert 10 <= raddle._ir.program._MOST_QUIET_VARIANTS < 100
    monkeypatch.setattr(raddle._ir.program, "_MOST_QUIET_VARIANTS", 3)
    with pytest.warns(UserWarning, match=r"differ only in their numbers.*torch\.tensor") as caught:
        for n in range(4):
            means(CPU, 1, 2, score=lambda s, b, h, p, j, n=n: s * s - j * (n - 1.5) * s)
    assert len(caught) == 1


def test_rows_past_a_tree_see_what_its_last_row_sees():
    # Draft i sees itself and draft 0. The last column stands for all later drafts too.
    tree = np.eye(8, dtype=bool) | (np.arange(8) == 0)
    found = means(CPU, 20, 20, mask=mask.tree(tree[None]))
    assert found == pytest.approx([1, 1.5, 2, 2.5, 3, 3.5, 4] + [np.mean([1, *range(8, 21)])] * 13)
