"""The gradients of the custom ops for `attention`, `merge` and `rope`."""

import math
from collections.abc import Sequence
from typing import NoReturn, Protocol, cast

import torch
from torch import Tensor

import raddle
from raddle._calls import gradients
from raddle._calls.attention import Options
from raddle._native import Error
from raddle._tracing import Region
from raddle.torch import _ops


class _Context(Protocol):
    """What autograd keeps between a call and its backward pass."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: Sequence[bool | Sequence[bool]]
    others: dict[str, object]
    """The arguments that are no tensors."""
    counts: dict[str, int | None]
    """For the others, how many tensors each list has, or None for one tensor."""

    def save_for_backward(self, *tensors: Tensor) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


def _empty_like(x: Tensor) -> Tensor:
    """Laid out like `x`, so that autograd need not copy it, but with adjacent channels."""
    like = torch.empty_like(x)
    return like if like.stride(-1) == 1 else x.new_empty(x.shape)


def _with_adjacent_channels(x: Tensor) -> Tensor:
    """The gradient of a sum has strides of 0, which kernels would read slowly."""
    return x if x.stride(-1) == 1 else x.contiguous()


@torch.library.custom_op("raddle::attention_grad", mutates_args=())
def attention_grad(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    wrt: str,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    mask: str,
    mask_arrays: Sequence[Tensor],
    score: str,
    score_tables: Sequence[Tensor],
    scale: float | None,
    softcap: float | None,
    kv_lengths: Tensor | None,
    kv_starts: Tensor | None,
    q_offsets: Tensor | None,
    kv_offsets: Tensor | None,
    q_starts: Tensor | None,
    q_start: int | None,
    max_scratch_bytes: int | None,
    dropout: float | None,
    dropout_seed: Tensor | None,
    deterministic: bool,
) -> list[Tensor]:
    options: Options = {
        "mask": _ops.mask_of(mask, mask_arrays),
        "score": Region(score, tuple(score_tables)) if score else None,
        "scale": scale,
        "softcap": softcap,
        "bias": bias,
        "sinks": sinks,
        "kv_lengths": kv_lengths,
        "kv_starts": kv_starts,
        "q_offsets": q_offsets,
        "kv_offsets": kv_offsets,
        "q_start": q_start if q_starts is None else q_starts,
        "max_scratch_bytes": max_scratch_bytes,
        "dropout": dropout,
        "dropout_seed": dropout_seed,
    }
    results: list[Tensor] = _empty_gradients(q, k, v, bias, sinks, wrt)
    raddle.attention_grad(
        *(q, k, v, out, lse, _with_adjacent_channels(d_out)),
        d_lse=None if d_lse is None else d_lse.contiguous(),
        wrt=tuple(wrt.split()),
        deterministic=deterministic or torch.are_deterministic_algorithms_enabled(),
        out=tuple(results),
        **options,
    )
    return results


@attention_grad.register_fake
def _empty_gradients(*given: object) -> list[Tensor]:
    *operands, wrt = given[: len(gradients.DIFFERENTIABLE) + 1]
    named = dict(zip(gradients.DIFFERENTIABLE, operands, strict=True))
    return [_empty_like(cast(Tensor, named[name])) for name in str(wrt).split()]


_GRADIENT_ARGUMENTS = [x.name for x in torch.ops.raddle.attention_grad.default._schema.arguments]
_ARGUMENTS = ("q", "k", "v", *_ops.ATTENTION_OPTIONS)


def _save(ctx: _Context, named: dict[str, object]) -> None:
    tensors: list[Tensor] = []
    ctx.others, ctx.counts = {}, {}
    for name, x in named.items():
        if isinstance(x, Tensor | list):
            tensors += x if isinstance(x, list) else [x]
            ctx.counts[name] = len(x) if isinstance(x, list) else None
        else:
            ctx.others[name] = x
    ctx.save_for_backward(*tensors)


def _saved(ctx: _Context) -> dict[str, object]:
    tensors = iter(ctx.saved_tensors)
    return ctx.others | {
        name: next(tensors) if count is None else [next(tensors) for _ in range(count)]
        for name, count in ctx.counts.items()
    }


def _save_attention(ctx: _Context, inputs: Sequence[object], output: Sequence[Tensor]) -> None:
    named = dict(zip(_ARGUMENTS, inputs, strict=True))
    gradients.refuse_what_has_no_gradient(named["q"], named["k"], named["v"], named["page_table"])
    ctx.set_materialize_grads(False)
    _save(ctx, named | {"out": output[0], "lse": output[1]})


def _attention_backward(
    ctx: _Context, d_out: Tensor | None, d_lse: Tensor | None
) -> tuple[object, ...]:
    named, needs = _saved(ctx), dict(zip(_ARGUMENTS, ctx.needs_input_grad, strict=False))
    wrt = [name for name in gradients.DIFFERENTIABLE if needs[name]]
    d_out = torch.zeros_like(cast(Tensor, named["out"])) if d_out is None else d_out
    named |= {"wrt": " ".join(wrt), "d_out": d_out, "d_lse": d_lse}
    if not wrt or any(any(x) for x in needs.values() if isinstance(x, Sequence)):
        raise Error("a tensor that a mask or a score function reads has no gradient")
    found = dict(zip(wrt, attention_grad(*map(named.get, _GRADIENT_ARGUMENTS)), strict=True))
    return tuple(
        [None] * len(x) if isinstance(x, Sequence) else found.get(name) for name, x in needs.items()
    )


@torch.library.custom_op("raddle::merge_grad", mutates_args=())
def merge_grad(
    part: Tensor, part_lse: Tensor, merged: Tensor, lse: Tensor, d_merged: Tensor, d_lse: Tensor
) -> tuple[Tensor, Tensor]:
    given = part, part_lse, merged, lse, d_merged, d_lse
    d_part, d_part_lse = gradients.merge_grad(*map(_with_adjacent_channels, given))
    return d_part, d_part_lse


@merge_grad.register_fake
def _(part: Tensor, part_lse: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return part.new_empty(part.shape), part_lse.new_empty(part_lse.shape)


def _save_merge(ctx: _Context, inputs: Sequence[list[Tensor]], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[0], *inputs[1])


def _merge_backward(ctx: _Context, *given: Tensor) -> tuple[list[Tensor | None], ...]:
    merged, lse, *parts = ctx.saved_tensors
    outs, lses = parts[: len(parts) // 2], torch.stack(parts[len(parts) // 2 :])
    # Beside a fill such as -1e30, `lse` has lost the logarithm of the number of parts.
    lses = torch.where(lses.isinf(), -math.inf, lses - lse)
    total = lses.logsumexp(0)
    needs = zip(*cast(Sequence[Sequence[bool]], ctx.needs_input_grad), strict=True)
    pairs = [
        merge_grad(out, own, merged, total, *given) if any(needed) else (None, None)
        for out, own, needed in zip(outs, lses, needs, strict=True)
    ]
    return [x for x, _ in pairs], [x for _, x in pairs]


def _save_rope(ctx: _Context, inputs: Sequence[object], output: Tensor) -> None:
    _save(ctx, dict(zip(("cos", "sin", "positions", "interleaved"), inputs[1:], strict=True)))


def _rope_backward(ctx: _Context, d_out: Tensor) -> tuple[Tensor | None, ...]:
    """The transpose of a rotation turns the other way."""
    if any(ctx.needs_input_grad[1:]):
        raise Error("rope has a gradient only for x")
    named = _saved(ctx)
    named["sin"] = -cast(Tensor, named["sin"])
    return _ops.rope(_with_adjacent_channels(d_out), **named), None, None, None, None


def _refuse_second_derivatives(*_: object) -> NoReturn:
    raise Error("Raddle computes no second derivatives")


_ops.attention.register_autograd(_attention_backward, setup_context=_save_attention)
_ops.merge.register_autograd(_merge_backward, setup_context=_save_merge)
_ops.rope.register_autograd(_rope_backward, setup_context=_save_rope)
attention_grad.register_autograd(_refuse_second_derivatives)
merge_grad.register_autograd(_refuse_second_derivatives)
