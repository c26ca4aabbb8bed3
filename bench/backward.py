"""The gradients of q, k and v, on the shapes of `prefill`. They count 2.5 times its operations.

"raddle" adds in any order, as cuDNN and FlashAttention-4 do by default.
"""

import functools
from collections.abc import Callable, Container, Iterator, Sequence

import torch
from torch import Tensor

import raddle
from bench import flash_attention4
from bench.measure import Cell, compare, normal, relative_error
from bench.peers import if_installed

TOKENS, CHANNELS = 16384, 2048
Gradients = Callable[[], Sequence[Tensor]]


def exact_gradients(q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, causal: bool) -> Tensor:
    """Those of one head, stacked, from PyTorch in f32."""
    q, k, v = leaves = [x[None, None].float().requires_grad_() for x in (q, k, v)]
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    return torch.cat(torch.autograd.grad(out, leaves, d_out[None, None].float()))[:, 0].double()


def _cudnn(q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, causal: bool) -> Gradients:
    aten = torch.ops.aten
    out, lse, *sizes, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
        q, k, v, None, True, 0.0, causal
    )
    return lambda: aten._scaled_dot_product_cudnn_attention_backward(
        d_out, q, k, v, out, lse, seed, offset, None, *sizes, 0.0, causal
    )


def cell(dim: int, causal: bool, n: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    shape = TOKENS // n, n, CHANNELS // dim, dim
    q, k, v, d_out = arrays = [normal(*shape).transpose(1, 2) for _ in range(4)]
    mask = raddle.mask.causal() if causal else None
    out, lse = raddle.attention(q, k, v, mask=mask, return_lse=True, out=torch.empty_like(q))
    exact = exact_gradients(q[-1, -1], k[-1, -1], v[-1, -1], d_out[-1, -1], causal)

    def ours(deterministic: bool) -> Gradients:
        to = tuple(torch.empty_like(x) for x in (q, k, v))
        return lambda: raddle.attention_grad(
            q, k, v, out, lse, d_out, mask=mask, deterministic=deterministic, out=to
        )

    contenders = {"raddle": ours(False), "raddle, deterministic": ours(True)}
    if not only or "cuDNN" in only:
        contenders["cuDNN"] = _cudnn(q, k, v, d_out, causal)
    for suffix, ordered in (("", False), (", deterministic", True)):
        prepare = functools.partial(
            flash_attention4.backward, arrays=arrays, causal=causal, ordered=ordered
        )
        for name, call in if_installed("FlashAttention-4", prepare, only).items():
            contenders[name + suffix] = call
    return compare(
        {"D": dim, "mask": "causal" if causal else "full", "n": n},
        10 * TOKENS * CHANNELS * n / (2 if causal else 1),
        contenders,
        lambda found: relative_error(torch.stack([x[-1, -1] for x in found]), exact),
        rounds,
        only=only,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for dim in (64, 128):
        for n in (4096, 16384):
            for causal in (False, True):
                yield cell(dim, causal, n, rounds)
