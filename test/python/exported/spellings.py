"""Attention as people spell it in PyTorch. Each function takes q, k and v of `[B,H,L,D]`."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

HEADS = 4


class Function(torch.nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, *arrays):
        return self.function(*([self.layer] if self.layer else []), *arrays)


def arrays(length=40, dim=32, dtype=torch.float32, batch=2):
    return tuple(torch.randn(batch, HEADS, length, dim).to(dtype) for _ in range(3))


def scores(q, k):
    return q @ k.mT / 8


def behind(q):
    """`i - j`."""
    places = torch.arange(q.shape[-2], device=q.device)
    return places[:, None] - places


def lowest(q):
    return torch.finfo(q.dtype).min


def changed(change):
    """`change` takes the scores, q and k."""
    return lambda q, k, v: change(scores(q, k), q, k).softmax(-1) @ v


def filled(hidden, value):
    return changed(lambda s, q, k: s.masked_fill(hidden(q, k), value))


def future(q, k):
    return behind(q) < 0


def padding(q, k):
    """It hides all keys of the first sequence, and about half of the others'."""
    return (k[:, :1, None, :, 0] > 0) | (torch.arange(k.shape[0], device=k.device) == 0).view(
        -1, 1, 1, 1
    )


def triangle(q, dtype=torch.bool):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=dtype, device=q.device).tril()


def slopes(q):
    return 2.0 ** -torch.arange(1, HEADS + 1, device=q.device).view(-1, 1, 1)


def einsum(q, k, v):
    weights = (torch.einsum("bhid,bhjd->bhij", q, k) * 0.125).softmax(-1)
    return torch.einsum("bhij,bhjd->bhid", weights, v)


def repeated(q, k, v):
    k, v = (x[:, :2].repeat_interleave(2, 1) for x in (k, v))
    return scores(q, k).softmax(-1) @ v


def in_bf16(q, k, v):
    q, k, v = (x.bfloat16() for x in (q, k, v))
    return scores(q, k).softmax(-1, dtype=torch.float32).bfloat16() @ v


def two_fills(s, q, k):
    """Where all visible keys are padding, they tie with the hidden ones that are not."""
    return s.masked_fill(future(q, k), lowest(q)) + padding(q, k) * lowest(q)


def by_token(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.einsum("bhij,bjhd->bihd", torch.einsum("bihd,bjhd->bhij", q, k).softmax(-1), v)


def flat_heads(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    bias = k[:, None, :, 0]
    return torch.bmm(torch.baddbmm(bias, q, k.mT, beta=0.5, alpha=0.125).softmax(-1), v)


# Each has the parts of `raddle.attention` that it should become.
COMMON = {
    "plain": (changed(lambda s, q, k: s), ""),
    "an additive mask": (changed(lambda s, q, k: s + k[:, :1, None, :, 0]), "bias"),
    "-inf from tril": (filled(lambda q, k: ~triangle(q), -math.inf), "band"),
    "-inf from arange": (filled(future, -math.inf), "band"),
    "finfo.min": (filled(future, torch.finfo(torch.float32).min), "band"),
    "-1e9": (filled(future, -1e9), "band"),
    "softcap": (changed(lambda s, q, k: 3 * torch.tanh(s / 3)), "softcap"),
    "einsum": (einsum, ""),
    "repeated heads": (repeated, ""),
    "sdpa": (sdpa, ""),
    "causal sdpa": (lambda q, k, v: sdpa(q, k, v, is_causal=True), "band"),
    "bf16 with its softmax in f32": (in_bf16, ""),
}
OTHERS = {
    "a window": (filled(lambda q, k: (behind(q) < 0) | (behind(q) >= 7), -1e9), "band"),
    "a triangle of floats": (filled(lambda q, k: triangle(q, q.dtype) == 0, -math.inf), "band"),
    "an added triangle": (
        changed(lambda s, q, k: s + (1 - triangle(q, q.dtype)) * lowest(q)),
        "band",
    ),
    "a factor after the fill": (
        changed(lambda s, q, k: s.masked_fill(future(q, k), -1e20) / 2),
        "band",
    ),
    "stripes": (filled(lambda q, k: behind(q) % 3 != 0, -math.inf), "where"),
    "alibi": (changed(lambda s, q, k: s - slopes(q) * behind(q).abs()), "score"),
    "a fill that leaves weight": (filled(future, -3.0), "score"),
    "hidden rows of NaN": (filled(lambda q, k: behind(q) < 3, -math.inf), "band"),
    "hidden rows of means": (filled(lambda q, k: behind(q) < 3, -1e9), "band"),
    "hidden rows of 0": (lambda q, k, v: sdpa(q, k, v, behind(q) >= 3), "band"),
    "padding and a triangle": (
        filled(lambda q, k: future(q, k) | padding(q, k), -1e9),
        "array band",
    ),
    "fills that tie": (changed(two_fills), "bias score"),
    "rows by token": (by_token, ""),
    "flat heads": (flat_heads, "bias"),
    "one query": (lambda q, k, v: scores(q[:, :, :1], k).softmax(-1) @ v, ""),
}


def stamps(k):
    """Times in f64, whose differences f32 would lose."""
    return 1.7e9 + k[:, :1, :, 0].double() * 8


def hashed(q, k):
    """The product wraps in 32 bits."""
    return (behind(q).int() * 1_103_515_245 > 0) & (behind(q) != 0)


def padded(q, k):
    """Fills in an array, which tie with those of a mask."""
    return torch.where(k[:, :1, None, :, :2] > -1, -1e9, 99.0).min(-1).values


def from_a_product(q, k):
    groups = (k[..., :2] > 0).float()
    return (groups @ groups.mT == 0) & (behind(q) != 0)


def twice(q, k, v):
    return (scores(q, k).softmax(-1) @ v).softmax(-1) @ v[..., : v.shape[-1], :]


# A formula in f32 and 64-bit integers would change what these give.
DELICATE = {
    "a difference in f64": changed(
        lambda s, q, k: s - (stamps(k)[..., None] - stamps(k)[..., None, :]).abs().float()
    ),
    "a bias that is rounded": changed(
        lambda s, q, k: s + (k[:, :1, None].sum(-1) + 300).bfloat16().float()
    ),
    "a hash in 32 bits": filled(hashed, -math.inf),
    "a floor of a quotient": changed(
        lambda s, q, k: s + (behind(q) * 25 / 41 * 41 / 25).floor() - behind(q)
    ),
    "fills in a minimum": changed(
        lambda s, q, k: torch.minimum(s, padded(q, k)).masked_fill(future(q, k), -1e9)
    ),
    "a mask from a product": filled(from_a_product, -math.inf),
    "a power of 1": changed(lambda s, q, k: s * 1 ** (1 / behind(q))),
    "attention of attention": twice,
}
# Each has some words of its reason.
NEAR_MISSES = {
    "a softmax over the queries": (lambda q, k, v: scores(q, k).softmax(-2) @ v, "along the axis"),
    "probabilities that are returned": (
        lambda q, k, v: ((p := scores(q, k).softmax(-1)) @ v, p),
        "uses its probabilities",
    ),
    "scores that are returned": (
        lambda q, k, v: ((s := scores(q, k)).softmax(-1) @ v, s),
        "uses its scores",
    ),
    "probabilities that are changed": (
        lambda q, k, v: scores(q, k).softmax(-1).sqrt() @ v,
        "straight into",
    ),
    "no product": (lambda q, k, v: (q[..., :1] + k[..., :1].mT).softmax(-1) @ v, "does not follow"),
}


def parts_of(text):
    """Those that the text of a raised program has."""
    words = {"band": "mask.band", "where": "mask.where", "array": "mask.array"}
    words |= {name: f" {name}(" for name in ("bias", "score", "softcap")}
    return " ".join(sorted(name for name, word in words.items() if word in text))


def assert_same(actual, expected, limit=None):
    """NaN is where PyTorch has it."""
    actual, expected = (x if isinstance(x, tuple | list) else [x] for x in (actual, expected))
    for ours, theirs in zip(actual, expected, strict=True):
        own = limit or (3e-2 if theirs.dtype.itemsize == 2 else 1e-4)
        torch.testing.assert_close(ours, theirs, rtol=own, atol=own, equal_nan=True)
