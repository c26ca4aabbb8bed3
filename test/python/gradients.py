"""The gradients of a Batch, and an oracle for them in f64 that shares nothing with Raddle."""

import numpy as np

import raddle
from support import dtype_name, mask_of, wide
from variants import clamped, places

# The oracle's slopes of score functions are differences, which keep about nine digits.
LIMITS = {"bfloat16": 8e-3, "float16": 1.2e-3, "float32": 2e-5, "float64": 1e-8}


def kept_by_dropout(p, seed, at):
    """The hash in the reference of `raddle.attention`, times `1 / (1 - p)`."""

    def mix(x):
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    low, high = seed % 2**32, (seed >> 32) % 2**32
    h, i, j = (x.astype(np.uint64) for x in (at.h, at.i, at.j))
    r = mix(mix(mix(mix(low) ^ at.b) ^ h) ^ i)
    y = (r ^ mix(high ^ j)) * (mix(r ^ high) | 1) % 2**32
    return ((y ^ y >> 16) * 0x7FEB352D % 2**32 >= int(p * 2**32)) / (1 - p)


def exact_gradients(q, k, v, d_out, d_lse, at, seen, score, bias, sinks, options):
    """For one sequence, with as many heads in k and v as in q. The bias's is that of each pair."""
    scale, softcap = options.get("scale", q.shape[2] ** -0.5), options.get("softcap")
    s, slope = q @ k.swapaxes(1, 2) * scale, 1
    if softcap:
        s, slope = softcap * np.tanh(s / softcap), np.cosh(s / softcap) ** -2
    if score:
        slope = slope * (score.theirs(s + 1e-6, at) - score.theirs(s - 1e-6, at)) / 2e-6
        s = score.theirs(s, at)
    if bias is not None:
        s = s + clamped(wide(bias), *(at.b, at.h, at.i, at.slot)[4 - bias.ndim :])
    s = np.where(seen(at), s, -np.inf)
    sink = np.full(len(q), -np.inf) if sinks is None else wide(sinks)
    s = np.concatenate([s, np.broadcast_to(sink[:, None, None], (*s.shape[:2], 1))], axis=2)
    weights = np.exp(s - s.max(axis=2, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(axis=2, keepdims=True), 1e-300)
    kept = 1
    if options.get("dropout"):
        kept = kept_by_dropout(options["dropout"], int(options["dropout_seed"][0]), at)
    d_weights = np.pad(d_out @ v.swapaxes(1, 2) * kept, [(0, 0), (0, 0), (0, 1)])
    d_s = weights * (d_weights - (weights * d_weights).sum(2, keepdims=True) + d_lse[..., None])
    weights, d_sink, d_s = weights[..., :-1], d_s[..., -1].sum(1), d_s[..., :-1]
    d_products = np.where(weights == 0, 0, d_s * slope) * scale
    return {
        "out": weights * kept @ v,
        "q": d_products @ k,
        "k": d_products.swapaxes(1, 2) @ q,
        "v": (weights * kept).swapaxes(1, 2) @ d_out,
        "bias": d_s,
        "sinks": d_sink,
    }


def _expected(batch, d_out, d_lse, seen, score, operands, options):
    """Each gradient, and `out`, in the form of its array."""
    ragged = "kv_offsets" in batch.options
    sums = {name: np.zeros(x.shape) for name, x in (operands | {"out": d_out}).items()}
    for b, (first, end) in enumerate(batch.spans):
        q, own_d_out, own_d_lse = (wide(batch.sequence(x, b))[0] for x in (batch.q, d_out, d_lse))
        k, v = (wide(x).repeat(len(q) // len(x), axis=0) for x in batch.clean[:, b, :, first:end])
        k, v = k[..., : batch.k.shape[-1]], v[..., : batch.v.shape[-1]]
        at = places(b, *q.shape[:2], k.shape[1], 0 if ragged else first, options.get("q_start"))
        given = seen, score, operands.get("bias"), operands.get("sinks"), options
        own = exact_gradients(q, k, v, own_d_out, own_d_lse, at, *given)
        for name in ("q", "out"):
            batch.sequence(sums[name], b)[0] = own[name]
        for name in "kv":
            heads = sums[name].shape[1]
            folded = own[name].reshape(heads, len(q) // heads, *own[name].shape[1:]).sum(1)
            if ragged:
                begin = int(batch.options["kv_offsets"][b])
                sums[name][begin : begin + k.shape[1]] = folded.swapaxes(0, 1)
            else:
                sums[name][b, :, first:end] = folded
        if "bias" in sums:
            axes = (b, at.h, at.i, at.slot)[4 - sums["bias"].ndim :]
            index = [np.minimum(x, n - 1) for x, n in zip(axes, sums["bias"].shape, strict=True)]
            np.add.at(
                sums["bias"], tuple(np.broadcast_arrays(own["bias"], *index)[1:]), own["bias"]
            )
        if "sinks" in sums:
            sums["sinks"] += own["sinks"]
    return sums


def check_gradients(
    batch, seen=None, score=None, bias=None, sinks=None, wrt=None, deterministic=True, **options
):
    """Runs both passes into NaN-filled arrays, compares with the oracle, and gives the results."""
    backend, rng = batch.backend, np.random.default_rng(7)
    extras = {n: backend.put(x) for n, x in (("bias", bias), ("sinks", sinks)) if x is not None}
    mask = seen.ours if seen else mask_of(batch.window)
    batch.attend(mask, score=score and score.ours, **extras, **options)
    out, lse = batch.out
    sums = np.float64 if batch.dtype == np.float64 else np.float32
    d_out, d_lse = backend.normal(rng, out.shape, batch.dtype), backend.normal(rng, lse.shape, sums)
    if batch.q_offsets is not None:
        for x in (d_out, d_lse):
            x[: batch.q_offsets[0]] = x[batch.q_offsets[-1] :] = np.nan

    operands = {"q": batch.q, "k": batch.k, "v": batch.v, **extras}
    types = {"bias": getattr(bias, "dtype", None), "sinks": getattr(sinks, "dtype", None)}
    wrt = wrt or tuple(operands)
    found = tuple(backend.nans(operands[n].shape, types.get(n, batch.dtype)) for n in wrt)
    same = {"mask": mask, "score": score and score.ours, **extras, **batch.options, **options}
    raddle.attention_grad(
        *(batch.q, batch.k, batch.v, out, lse, d_out),
        d_lse=d_lse,
        wrt=wrt,
        deterministic=deterministic,
        out=found,
        **same,
    )
    raddle.check()

    def in_window(at):
        behind = at.p - at.j
        return batch.window is None or (behind >= 0) & (behind < (batch.window or np.inf))

    sees = seen.theirs if seen else in_window
    expected = _expected(batch, d_out, d_lse, sees, score, operands, options)
    for name, actual in zip(("out", *wrt), (out, *found), strict=True):
        limit = max(LIMITS[dtype_name(x)] for x in (actual, out))
        size = np.linalg.norm(expected[name])
        if name in extras:
            # These sums cancel, so their error follows the size of their terms.
            size = max(size, np.linalg.norm(expected["v"]), np.linalg.norm(expected["q"]))
        assert np.linalg.norm(wide(actual) - expected[name]) <= limit * size, name
        if name in ("q", "k", "v"):
            assert not wide(actual)[~expected[name].any(axis=-1)].any(), name
    return found
