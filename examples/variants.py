"""The attention of five kinds of model, each checked against a softmax in f64.

It runs in bf16, on the GPU if there is one.
"""

from typing import Any

import torch

import raddle
from raddle import mask

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LIMIT = 6e-3


def inputs(heads: int, kv_heads: int, dim: int, lq: int = 600, lk: int = 600) -> list[Any]:
    shapes = [(1, heads, lq, dim), *[(1, kv_heads, lk, dim)] * 2]
    return [torch.randn(shape, device=DEVICE).bfloat16() for shape in shapes]


def scores(q: Any, k: Any) -> tuple[Any, Any, Any]:
    """The scaled scores, and the positions `p` and `j` of their rows and columns."""
    s = q.double() @ k.double().repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    j = torch.arange(k.shape[2], device=DEVICE)
    return s * q.shape[3] ** -0.5, j[-q.shape[2] :, None], j


def check(name: str, out: Any, s: Any, seen: Any, v: Any, sinks: Any = None) -> None:
    weights = s.masked_fill(~seen, -torch.inf).exp()
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    exact = weights / total @ v.double().repeat_interleave(s.shape[1] // v.shape[1], 1)
    error = float((out - exact).norm() / exact.norm())
    if not error < LIMIT:
        raise SystemExit(f"{name} FAILED: its relative error is {error:.1e}")
    print(f"{name} on {DEVICE}: relative error {error:.1e}, passed")


def gpt_oss() -> None:
    """A short window, and a learned sink for each head."""
    (q, k, v), sinks = inputs(64, 8, 64), torch.randn(64, device=DEVICE) + 4
    out = raddle.attention(q, k, v, mask=mask.window(128), sinks=sinks)

    s, p, j = scores(q, k)
    check("gpt-oss", out, s, (j <= p) & (p - j < 128), v, sinks)


def gemma() -> None:
    """Gemma 2 caps its scores."""
    q, k, v = inputs(8, 4, 256)
    out = raddle.attention(8 * q, k, v, mask=mask.window(4096), softcap=50)

    s, p, j = scores(8 * q, k)
    check("Gemma", out, 50 * torch.tanh(s / 50), j <= p, v)


def alibi() -> None:
    """Each head forgets at its own rate."""
    (q, k, v), slopes = inputs(8, 8, 64), 0.5 ** torch.arange(1.0, 9, device=DEVICE)
    table = raddle.table(slopes)
    out = raddle.attention(
        q, k, v, mask=mask.causal(), score=lambda s, b, h, p, j: s - table[h] * (p - j)
    )

    s, p, j = scores(q, k)
    check("ALiBi", out, s - slopes[:, None, None] * (p - j), j <= p, v)


def packed_documents() -> None:
    """Three documents in one sequence, none of which sees another."""
    (q, k, v), ids = (
        inputs(8, 2, 128),
        torch.repeat_interleave(torch.tensor([250, 30, 320])).to(DEVICE),
    )
    out = raddle.attention(q, k, v, mask=mask.causal() & mask.document(ids[None]))

    s, p, j = scores(q, k)
    check("packed documents", out, s, (j <= p) & (ids[p] == ids[j]), v)


def speculative_tree() -> None:
    """Each of six draft tokens sees the prompt, its ancestors and itself."""
    (q, k, v), tree = inputs(8, 2, 128, lq=6, lk=40), torch.eye(6, dtype=torch.bool, device=DEVICE)
    for draft, parent in enumerate([0, 0, 0, 1, 1, 3]):
        tree[draft] |= tree[parent]
    out = raddle.attention(q, k, v, mask=mask.tree(tree[None]))

    check("speculative tree", out, scores(q, k)[0], torch.cat([tree.new_ones(6, 34), tree], 1), v)


if __name__ == "__main__":
    torch.manual_seed(0)
    for example in (gpt_oss, gemma, alibi, packed_documents, speculative_tree):
        example()
