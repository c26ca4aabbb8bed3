"""Oracles for mixtures of experts, in NumPy's f64, and random layers."""

import math

import numpy as np

import raddle
from support import LIMITS, assert_close, dtype_name, nans_like, wide

erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def gelu(x):
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def gpt_oss(gate, up):
    gate = raddle.math.minimum(gate, 7)
    return gate * raddle.math.sigmoid(1.702 * gate) * (raddle.math.clamp(up, -7, 7) + 1)


EXACT = {
    "swiglu": lambda g, u: g * sigmoid(g) * u,
    "geglu": lambda g, u: gelu(g) * u,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": gelu,
    "silu": lambda x: x * sigmoid(x),
    gpt_oss: lambda g, u: g.clip(max=7) * sigmoid(1.702 * g.clip(max=7)) * (u.clip(-7, 7) + 1),
}


def integers(array):
    return wide(array).astype(np.int64)


def offsets_of(sizes, first=0, dtype=np.int32):
    return np.cumsum([first, *sizes]).astype(dtype)


def matrices(backend, rng, shape, dtype, transposed=False):
    """`[E,K,N]`, which keeps the size of what it multiplies. If `transposed`, K is contiguous."""
    experts, depth, columns = shape
    stored = (experts, columns, depth) if transposed else shape
    w = backend.normal(rng, stored, dtype, max(depth, 1) ** -0.5)
    return w.swapaxes(1, 2) if transposed else w


def exact_matmul(x, w, offsets, bias=None):
    x, bounds = wide(x), integers(offsets)
    out = np.zeros((len(x), w.shape[2]))
    for e, rows in enumerate(map(slice, bounds, bounds[1:])):
        if rows.start < rows.stop:
            out[rows] = x[rows] @ wide(w[e]) + (0 if bias is None else wide(bias[e]))
    return out


def check_matmul(x, w, offsets, bias=None):
    out = nans_like(x, (x.shape[0], w.shape[2]))
    raddle.grouped_matmul(x, w, offsets, bias=bias, out=out)
    assert_close(out, exact_matmul(x, w, offsets, bias))
    return out


def exact_route(
    logits, top_k, score="softmax", normalize=True, choice_bias=None, groups=None, scale=1
):
    """For rows without NaN."""
    logits = wide(logits)
    if score == "softmax":
        scores = np.exp(logits - logits.max(1, keepdims=True))
        scores /= scores.sum(1, keepdims=True)
    else:
        scores = 1 / (1 + np.exp(-logits))
    merits = logits
    if choice_bias is not None or groups:
        merits = scores + (0 if choice_bias is None else wide(choice_bias))
    if groups:
        grouped = merits.reshape(len(merits), groups[0], -1).copy()
        order = np.argsort(-np.sort(grouped)[..., -2:].sum(2), kind="stable")
        np.put_along_axis(grouped, order[:, groups[1] :, None], -np.inf, axis=1)
        merits = grouped.reshape(merits.shape)
    ids = np.argsort(-merits, kind="stable")[:, :top_k]
    weights = np.take_along_axis(scores, ids, axis=1)
    return scale * weights / (weights.sum(1, keepdims=True) if normalize else 1), ids


def check_route(logits, top_k, **options):
    weights, ids = raddle.moe_route(logits, top_k, **options)
    assert (dtype_name(weights), dtype_name(ids)) == ("float32", "int32")
    exact_weights, exact_ids = exact_route(logits, top_k, **options)
    np.testing.assert_array_equal(integers(ids), exact_ids)
    np.testing.assert_allclose(wide(weights), exact_weights, rtol=1e-5)
    return weights, ids


def exact_moe(x, w_in, w_out, weights, ids, **options):
    x, weights, ids = wide(x), wide(weights), integers(ids)
    activation, gate = options.get("activation", "swiglu"), options.get("gate", "first")
    before = options.get("weigh") == "input"
    out = np.zeros_like(x)
    for e in np.unique(ids[(ids >= 0) & (ids < len(w_in))]):
        b_in, b_out = (
            0 if options.get(name) is None else wide(options[name][e]) for name in ("b_in", "b_out")
        )
        tokens, choices = np.nonzero(ids == e)
        weight = weights[tokens, choices, None]
        a = (x[tokens] * (weight if before else 1)) @ wide(w_in[e]) + b_in
        if gate == "interleaved":
            parts = a[:, 0::2], a[:, 1::2]
        else:
            parts = np.split(a, 2 if gate else 1, axis=1)[:: -1 if gate == "second" else 1]
        y = EXACT.get(activation, activation)(*parts) @ wide(w_out[e]) + b_out
        np.add.at(out, tokens, y * (1 if before else weight))
    return out


def check_moe(x, *rest, **options):
    out = nans_like(x, tuple(x.shape))
    raddle.moe(x, *rest, **options, out=out)
    assert_close(out, exact_moe(x, *rest, **options), LIMITS[dtype_name(x)])
    return out


def random_layer(backend, rng, sizes, dtype, *, gated=True, transposed=False, biased=False):
    """`sizes` is (E, H, I). Gives `(w_in, w_out)`, and the biases as options."""
    experts, hidden, inner = sizes
    width = inner * (2 if gated else 1)
    shapes = {"b_in": (experts, hidden, width), "b_out": (experts, inner, hidden)}
    pair = [matrices(backend, rng, shape, dtype, transposed) for shape in shapes.values()]
    biases = {n: backend.normal(rng, s[::2], dtype) for n, s in shapes.items() if biased}
    return pair, biases
