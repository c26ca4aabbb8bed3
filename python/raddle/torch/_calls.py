"""Each call is its custom op while PyTorch traces it or needs its gradient, and otherwise the
faster plain call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias, cast, overload

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils.dlpack import from_dlpack

import raddle
from raddle._arguments.arrays import describe_indices
from raddle._arguments.numbers import clamped_integer, real
from raddle._arguments.protocols import ArrayLike
from raddle._arguments.tensors import is_watched, needs_gradient
from raddle._arguments.views import Concat, Quantized, View, first_array, float_name
from raddle._calls.attention import (
    INDICES,
    Invariance,
    Options,
    Score,
    is_all,
    options_in,
    route_words,
)
from raddle._calls.experts import trace_activation as _trace_activation
from raddle._calls.gradients import refuse_what_has_no_gradient
from raddle._calls.masks import checked_mask
from raddle._calls.masks import trace_score as _trace_score
from raddle._calls.quantization import check_is_view, checked_rule
from raddle._native import Error
from raddle._tracing import Region, current_table
from raddle.mask import Mask
from raddle.torch import _ops, _views
from raddle.torch._views import Operand, any_view, empty, flatten, result_type

if TYPE_CHECKING:
    from typing_extensions import Unpack

Results: TypeAlias = Tensor | tuple[Tensor, Tensor]
"""`out`, or `(out, lse)` with `return_lse`."""

_NUMBERS = ("scale", "softcap", "dropout")
_ARRAYS = (*INDICES, "bias", "sinks", "dropout_seed")


class _OptionsWithLse(Options, total=False):
    return_lse: bool


def trace_score(fn: Callable[..., object], dtype: torch.dtype | None = None) -> Region:
    """Traces a score function now, for attention on `dtype`. Compiled code takes it as `score`."""
    return _trace_score(fn, wide=dtype == torch.float64)


def trace_activation(
    fn: Callable[..., object], dtype: torch.dtype | None = None, *, gated: bool = True
) -> Region:
    """Traces an `activation` of `moe` now, for rows of `dtype`."""
    return _trace_activation(fn, gated, dtype == torch.float64)


def is_traced() -> bool:
    """Whether a call must be a custom op, for PyTorch to see it."""
    return bool(is_compiling() or is_watched())


def needs_autograd(*arrays: object) -> bool:
    """The transforms of torch.func are left to the plain call, which refuses them."""
    return (
        torch.is_grad_enabled()
        and any([isinstance(x, Tensor) and x.requires_grad for x in arrays])  # noqa: C419
        and (is_compiling() or not torch._C._are_functorch_transforms_active())
    )


def _takes_op(q: object, k: object, v: object, options: Mapping[str, object]) -> bool:
    return (
        is_traced()
        or needs_autograd(q, k, v, options.get("bias"), options.get("sinks"))
        or _reads_a_parameter(q, options.get("score"))
    )


def _reads_a_parameter(q: object, score: object) -> bool:
    """The plain call would take one without axes as a number, and leave it without a gradient."""
    if score is None or not torch.is_grad_enabled() or not isinstance(q, Tensor):
        return False
    tables = _trace_score(score, wide=q.dtype == torch.float64).tables
    return needs_autograd(*map(current_table, tables))


def _traced(
    name: str,
    function: Callable[..., object] | Region,
    trace: Callable[[Callable[..., object]], Region],
) -> Region:
    if not isinstance(function, Region) and is_dynamo_compiling():
        raise Error(f"under torch.compile, {name} must come from raddle.torch.trace_{name}")
    region = function if isinstance(function, Region) else trace(function)
    tables = tuple(_tables(name, region.tables))
    return Region(_ops.one_line(region.text), tables, (), region.differentiable)


def _as_tensor(x: object) -> Tensor:
    """Another library's array is copied, since autograd would not see it change."""
    if isinstance(x, Tensor):
        return x
    return torch.as_tensor(np.array(x) if isinstance(x, np.ndarray) else from_dlpack(x).clone())


def _tables(name: str, arrays: Sequence[object]) -> list[Tensor]:
    """The arrays that a function or a mask reads, for a custom op."""
    tables = []
    for table in [current_table(x) for x in arrays]:
        if not isinstance(table, Tensor) and is_traced():
            raise Error(
                f"while PyTorch traces, {name} can read only tensors, got {type(table).__name__}"
            )
        refuse_gradients(**{f"a table of {name}": table})
        tables.append(_as_tensor(table))
    return tables


def refuse_gradients(**tensors: object) -> None:
    for name, x in tensors.items():
        if isinstance(x, Quantized | Concat):
            for held in x._summary[1]:
                refuse_gradients(**{name: held})
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            raise Error(needs_gradient(name))
    _refuse_tangents(**tensors)


def _refuse_tangents(**tensors: object) -> None:
    for name, x in tensors.items() if forward_ad._current_level >= 0 else ():
        if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise Error(
                f"{name} has a forward-mode tangent, and Raddle computes no such derivatives"
            )


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The tensors, in the type that `torch.autocast` would give them for PyTorch's attention."""
    device = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(x if x.dtype == torch.float64 else x.to(dtype) for x in tensors)


def _op(
    name: str, operands: dict[str, object], rest: Sequence[object], written: tuple[str, ...] = ()
) -> object:
    """Calls a custom op, or its twin if one of the `operands` is a view."""
    if any_view(*operands.values()):
        return getattr(_views, name)(*flatten(operands, written), *rest)
    return getattr(_ops, name)(*operands.values(), *rest)


def _tensor_or_number(given: object) -> tuple[object, object]:
    return (given, None) if isinstance(given, torch.Tensor) else (None, given)


@overload
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    return_lse: Literal[False] = False,
    **options: "Unpack[Options]",
) -> Tensor: ...
@overload
def attention(
    q: Operand, k: Operand, v: Operand, *, return_lse: Literal[True], **options: "Unpack[Options]"
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Operand, k: Operand, v: Operand, *, return_lse: bool, **options: "Unpack[Options]"
) -> Results: ...
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    mask: Mask | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    score: Score | None = None,
    bias: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    kv_starts: ArrayLike | None = None,
    page_table: ArrayLike | None = None,
    q_offsets: ArrayLike | None = None,
    kv_offsets: ArrayLike | None = None,
    q_start: ArrayLike | int | None = None,
    return_lse: bool = False,
    invariant: Invariance = False,
    max_scratch_bytes: int | None = None,
    route: str | None = None,
    partitions: int | None = None,
    dropout: float | None = None,
    dropout_seed: ArrayLike | None = None,
    deterministic: bool = True,
) -> Results:
    """`raddle.attention`, with gradients for q, k, v, `bias` and `sinks`.

    `dropout_seed` comes from PyTorch's generator unless it is given. `deterministic` is that of
    `raddle.attention_grad`.
    """
    # `options_in(locals())` would be shorter, but torch.compile must be able to trace this.
    options: dict[str, object] = {
        "mask": mask,
        "scale": scale,
        "softcap": softcap,
        "score": score,
        "bias": bias,
        "sinks": sinks,
        "kv_lengths": kv_lengths,
        "kv_starts": kv_starts,
        "page_table": page_table,
        "q_offsets": q_offsets,
        "kv_offsets": kv_offsets,
        "q_start": q_start,
        "invariant": invariant,
        "max_scratch_bytes": max_scratch_bytes,
        "route": route,
        "partitions": partitions,
        "dropout": dropout,
        "dropout_seed": dropout_seed,
    }
    _add_seed(q, options)
    if isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor):
        # Under autocast, a norm or a rotation leaves q and k wider than v.
        q, k, v = (q, k, v) if q.dtype == k.dtype == v.dtype else autocast(q, k, v)
    if not _takes_op(q, k, v, options):
        return raddle.attention(q, k, v, return_lse=return_lse, **options_in(options))
    return _attention_op(q, k, v, {**options, "return_lse": return_lse}, deterministic)


def _add_seed(q: Operand, options: "dict[str, object] | _OptionsWithLse") -> None:
    """The seed is drawn on q's device, so each replay of a CUDA graph has a new one."""
    if options.get("dropout") and options.get("dropout_seed") is None:
        device = cast(Tensor, first_array(q)).device
        options["dropout_seed"] = torch.randint(2**62, (1,), device=device)


def _checked_for_op(given: Mapping[str, object]) -> dict[str, object]:
    """Takes and refuses what the plain call does, where PyTorch would have rules of its own."""
    options, checked = options_in(given), dict[str, object]()
    if "mask" in options:
        checked_mask(options["mask"])
    route_words(options)
    for name, x in options.items():
        if name in _NUMBERS:
            checked[name] = real(name, x)
        elif name == "q_start" and getattr(x, "ndim", 0) == 0 and not isinstance(x, Tensor):
            checked[name] = clamped_integer(name, x)
        elif name in _ARRAYS and not isinstance(x, Tensor):
            describe_indices(name, x, None)
            checked[name] = _as_tensor(x)
    return checked


def _attention_op(
    q: Operand,
    k: Operand,
    v: Operand,
    given: Mapping[str, object],
    deterministic: bool = True,
    by_token: bool = False,
) -> Results:
    options = {**given, "deterministic": deterministic, "by_token": by_token}
    arrays = {"q": q, "k": k, "v": v, "bias": given.get("bias"), "sinks": given.get("sinks")}
    learns = needs_autograd(*arrays.values())
    if learns:
        refuse_what_has_no_gradient(q, k, v, given.get("page_table"))
        refuse_gradients(**{name: given.get(name) for name in _NUMBERS})
        _refuse_tangents(**arrays)
    else:
        refuse_gradients(**arrays)
    if not is_traced():
        options |= _checked_for_op(given)
    score, invariant = cast(Score | None, given.get("score")), given.get("invariant")
    region = (
        Region("", ())
        if score is None
        else _traced("score", score, lambda f: trace_score(f, result_type(q)))
    )
    if learns:
        region.require_gradient()
    # The op takes only tensors, numbers and text, so each of these options becomes two arguments.
    options["mask"], mask_arrays = _ops.flatten(cast(Mask | None, given.get("mask")))
    options["mask_arrays"] = _tables("mask", mask_arrays)
    options["score"], options["score_tables"] = region.text, list(region.tables)
    options["q_starts"], options["q_start"] = _tensor_or_number(options.get("q_start"))
    options["invariant"], options["all_queries"] = bool(invariant), is_all(invariant)
    ordered = [options.get(name) for name in _ops.ATTENTION_OPTIONS]
    results = cast(tuple[Tensor, Tensor], _op("attention", {"q": q, "k": k, "v": v}, ordered))
    return results if given.get("return_lse") else results[0]


@overload
def attention_by_token(
    q: Operand, k: Operand, v: Operand, **options: "Unpack[Options]"
) -> Tensor: ...
@overload
def attention_by_token(
    q: Operand, k: Operand, v: Operand, *, return_lse: bool, **options: "Unpack[Options]"
) -> Results: ...
def attention_by_token(
    q: Operand, k: Operand, v: Operand, **options: "Unpack[_OptionsWithLse]"
) -> Results:
    """`attention`, but `out` is a dense `[B,Lq,Hq,Dv]`."""
    _add_seed(q, options)
    if _takes_op(q, k, v, options):
        results = _attention_op(q, k, v, options, by_token=not any_view(q, k, v))
    elif (shape := q.shape)[2] == 1:
        results = raddle.attention(q, k, v, **options)
    else:
        sizes = shape[0], shape[2], shape[1], v.shape[-1]
        out = q.new_empty(sizes) if isinstance(q, Tensor) else empty(q, sizes, result_type(q))
        results = raddle.attention(q, k, v, out=out.transpose(1, 2), **options)
    if isinstance(results, tuple):
        return results[0].transpose(1, 2).contiguous(), results[1]
    return results.transpose(1, 2).contiguous()


def _outermost_first(q: Tensor) -> list[int]:
    """The first three axes of q, in the order in which they lie in memory."""
    order = [0, 1, 2]
    for a in (0, 1, 0):
        if 0 < q.stride(order[a]) < q.stride(order[a + 1]):
            order[a], order[a + 1] = order[a + 1], order[a]
    return order


@overload
def attention_like_q(q: Tensor, k: Tensor, v: Tensor, **options: "Unpack[Options]") -> Tensor: ...
@overload
def attention_like_q(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: "Unpack[Options]"
) -> Results: ...
def attention_like_q(
    q: Tensor, k: Tensor, v: Tensor, **options: "Unpack[_OptionsWithLse]"
) -> Results:
    """`attention`, but `out` is laid out like q, as the results of PyTorch's own kernels are."""
    _add_seed(q, options)
    takes_op = _takes_op(q, k, v, options)
    if q.is_contiguous() or (order := _outermost_first(q)) == [0, 1, 2]:
        return _attention_op(q, k, v, options) if takes_op else raddle.attention(q, k, v, **options)
    if takes_op and order == [0, 2, 1]:
        return _attention_op(q, k, v, options, by_token=True)
    out = q.new_empty([*[q.shape[axis] for axis in order], v.shape[-1]])
    out = out.permute(*[order.index(axis) for axis in range(3)], 3)
    if not takes_op:
        return raddle.attention(q, k, v, out=out, **options)
    results = _attention_op(q, k, v, options)
    return (out.copy_(results[0]), results[1]) if isinstance(results, tuple) else out.copy_(results)


def top_keys(
    q: Operand,
    k: Operand,
    weights: Tensor,
    n: int,
    *,
    mask: Mask | None = None,
    kv_lengths: Tensor | None = None,
    kv_starts: Tensor | None = None,
    page_table: Tensor | None = None,
    q_offsets: Tensor | None = None,
    kv_offsets: Tensor | None = None,
    q_start: Tensor | int | None = None,
    max_scratch_bytes: int | None = None,
) -> Tensor:
    """`raddle.top_keys`."""
    if not is_traced():
        return raddle.top_keys(
            q,
            k,
            weights,
            n,
            mask=mask,
            kv_lengths=kv_lengths,
            kv_starts=kv_starts,
            page_table=page_table,
            q_offsets=q_offsets,
            kv_offsets=kv_offsets,
            q_start=q_start,
            max_scratch_bytes=max_scratch_bytes,
        )
    refuse_gradients(q=q, k=k, weights=weights)
    places = kv_lengths, kv_starts, page_table, q_offsets, kv_offsets, *_tensor_or_number(q_start)
    rest = weights, n, *_ops.flatten(mask), *places, max_scratch_bytes
    return cast(Tensor, _op("top_keys", {"q": q, "k": k}, rest))


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`raddle.merge`, with gradients."""
    are_lists = isinstance(outs, list | tuple) and isinstance(lses, list | tuple)
    if not is_traced() and not (are_lists and needs_autograd(*outs, *lses)):
        return raddle.merge(outs, lses)
    for out, lse in zip(outs, lses, strict=False):
        _refuse_tangents(outs=out, lses=lse)
    merged, lse = _ops.merge(outs, lses)
    return merged, lse


def rope(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, *, interleaved: bool = False
) -> Tensor:
    """`raddle.rope`, with a gradient for x."""
    if not is_traced() and not needs_autograd(x):
        return raddle.rope(x, cos, sin, positions, interleaved=interleaved)
    _refuse_tangents(x=x)
    refuse_gradients(cos=cos, sin=sin)
    out: Tensor = _ops.rope(x, cos, sin, positions, interleaved)
    return out


def append_kv(
    k_cache: Operand,
    v_cache: Operand | None,
    k: Tensor | Concat[Tensor],
    v: Tensor | Concat[Tensor] | None,
    starts: Tensor | int | None = None,
    *,
    slots: Tensor | None = None,
    page_table: Tensor | None = None,
    q_offsets: Tensor | None = None,
) -> None:
    """`raddle.append_kv`."""
    if not is_traced():
        return raddle.append_kv(
            k_cache, v_cache, k, v, starts, slots=slots, page_table=page_table, q_offsets=q_offsets
        )
    refuse_gradients(k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    operands: dict[str, object] = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v}
    places = (*_tensor_or_number(starts), slots, page_table, q_offsets)
    _op("append_kv", operands, places, ("k_cache", "v_cache"))


def copy_kv(past: Operand, present: Operand, lengths: Tensor) -> None:
    """`raddle.copy_kv`."""
    if not is_traced():
        return raddle.copy_kv(past, present, lengths)
    refuse_gradients(past=past, present=present)
    _op("copy_kv", {"past": past, "present": present}, (lengths,), ("present",))


def copy_slots(
    cache: Operand, sources: Tensor, destinations: Tensor, *, pages: bool = False
) -> None:
    """`raddle.copy_slots`."""
    if not is_traced():
        return raddle.copy_slots(cache, sources, destinations, pages=pages)
    refuse_gradients(cache=cache)
    rest = sources, destinations, pages
    if any_view(cache):
        _views.copy_slots(*flatten({"cache": cache}, ("cache",), moves=True), *rest)
    else:
        _ops.copy_slots(cache, *rest)


def quantize(
    x: Tensor,
    format: str,
    *,
    block: Sequence[int] | None = None,
    scales: Tensor | float | None = None,
    scaling: str = "absmax",
) -> Quantized[Tensor]:
    """`raddle.quantize`."""
    if not is_traced():
        return raddle.quantize(x, format, block=block, scales=scales, scaling=scaling)
    refuse_gradients(x=x, scales=scales)
    block, given, scaling, dtype = checked_rule(x, format, block, scales, scaling)
    made = _views.quantize(x, format, block, scaling, *_tensor_or_number(given))
    used = made[1] if scales is None else scales
    return Quantized(made[0], used, format=format, block=block, scaling=scaling, dtype=dtype)


def dequantize(a: View[Tensor], dtype: torch.dtype | str = "float32") -> Tensor:
    """`raddle.dequantize`."""
    if not is_traced():
        return raddle.dequantize(a, dtype)
    check_is_view(a)
    refuse_gradients(a=a)
    out: Tensor = _views.dequantize(*flatten({"a": a}), float_name(dtype))
    return out


def grouped_matmul(
    x: Tensor | Quantized[Tensor],
    w: Operand,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    """`raddle.grouped_matmul`."""
    if not is_traced():
        return raddle.grouped_matmul(x, w, offsets, bias=bias, invariant=invariant)
    refuse_gradients(x=x, w=w, bias=bias)
    return cast(Tensor, _op("grouped_matmul", {"x": x, "w": w}, (offsets, bias, invariant)))


def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    choice_bias: Tensor | None = None,
    groups: tuple[int, int] | None = None,
    group_rank: str = "best_two",
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`raddle.moe_route`."""
    if not is_traced():
        return raddle.moe_route(
            logits,
            top_k,
            score=score,
            normalize=normalize,
            choice_bias=choice_bias,
            groups=groups,
            group_rank=group_rank,
            scale=scale,
        )
    refuse_gradients(logits=logits, choice_bias=choice_bias)
    weights, ids = _ops.moe_route(
        logits, top_k, score, normalize, choice_bias, groups, scale, group_rank
    )
    return weights, ids


def moe(
    x: Tensor,
    w_in: Operand,
    w_out: Operand,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: str | Callable[..., object] | Region = "swiglu",
    gate: str | None = "first",
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    weigh: str = "output",
    quantize: str | None = None,
    scaling: str = "absmax",
    invariant: bool = False,
) -> Tensor:
    """`raddle.moe`."""
    if not is_traced():
        return raddle.moe(
            x,
            w_in,
            w_out,
            weights,
            ids,
            activation=activation,
            gate=gate,
            b_in=b_in,
            b_out=b_out,
            weigh=weigh,
            quantize=quantize,
            scaling=scaling,
            invariant=invariant,
        )
    refuse_gradients(x=x, w_in=w_in, w_out=w_out, weights=weights, b_in=b_in, b_out=b_out)
    if isinstance(activation, str):
        region = Region(activation, ())
    else:
        gated = gate is not None
        region = _traced(
            "activation", activation, lambda f: trace_activation(f, x.dtype, gated=gated)
        )
    text, traced, tables = region.text, not isinstance(activation, str), list(region.tables)
    rest = weights, ids, text, traced, tables, gate, b_in, b_out, weigh, quantize, scaling
    return cast(Tensor, _op("moe", {"x": x, "w_in": w_in, "w_out": w_out}, (*rest, invariant)))
