"""Each call is its custom op while PyTorch traces it, and otherwise the faster plain call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

import raddle
from raddle._arguments.tensors import is_watched
from raddle._calls.experts import trace_activation as _trace_activation
from raddle._calls.masks import trace_score as _trace_score
from raddle._native import Error
from raddle._tracing import Region, current_table
from raddle.mask import Mask
from raddle.torch import _ops


def trace_score(fn: Callable[..., Any], dtype: Any = None) -> Region:
    """Traces a score function now, for attention on `dtype`. Compiled code takes it as `score`."""
    return _trace_score(fn, wide=dtype == torch.float64)


def trace_activation(fn: Callable[..., Any], dtype: Any = None, *, gated: bool = True) -> Region:
    """Traces an `activation` of `moe` now, for rows of `dtype`."""
    return _trace_activation(fn, gated, dtype == torch.float64)


def is_traced() -> bool:
    """Whether a call must be a custom op, for PyTorch to see it."""
    return bool(is_compiling() or is_watched())


def _traced(name: str, function: Any, trace: Callable[[Any], Region]) -> Region:
    if not isinstance(function, Region) and is_dynamo_compiling():
        raise Error(f"under torch.compile, {name} must come from raddle.torch.trace_{name}")
    region = function if isinstance(function, Region) else trace(function)
    tables = tuple(current_table(x) for x in region.tables)
    for table in tables:
        if not isinstance(table, Tensor):
            raise Error(
                f"while PyTorch traces, {name} can read only tensors, got {type(table).__name__}"
            )
        _refuse_gradients(**{f"a table of {name}": table})
    return Region(_ops.one_line(region.text), tables)


def _refuse_gradients(**tensors: Any) -> None:
    for name, x in tensors.items():
        if x is not None and x.requires_grad and torch.is_grad_enabled():
            raise Error(f"{name} needs a gradient, and Raddle computes none; use torch.no_grad()")
        if (
            x is not None
            and forward_ad._current_level >= 0
            and forward_ad.unpack_dual(x).tangent is not None
        ):
            raise Error(f"{name} has a forward-mode tangent, and Raddle computes no derivatives")


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """In the type that `torch.autocast` would give them for PyTorch's attention."""
    device = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(x if x.dtype == torch.float64 else x.to(dtype) for x in tensors)


def _tensor_or_number(given: Any) -> tuple[Any, Any]:
    return (given, None) if isinstance(given, torch.Tensor) else (None, given)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Mask | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    score: Any = None,
    bias: Any = None,
    sinks: Any = None,
    kv_lengths: Any = None,
    kv_starts: Any = None,
    page_table: Any = None,
    q_offsets: Any = None,
    kv_offsets: Any = None,
    q_start: Any = None,
    return_lse: bool = False,
    invariant: bool = False,
    max_scratch_bytes: int | None = None,
    route: str | None = None,
    partitions: int | None = None,
) -> Any:
    """`raddle.attention`."""
    numbers = {"scale": scale, "softcap": softcap}
    arrays = {
        "bias": bias,
        "sinks": sinks,
        "kv_lengths": kv_lengths,
        "kv_starts": kv_starts,
        "page_table": page_table,
        "q_offsets": q_offsets,
        "kv_offsets": kv_offsets,
    }
    choices = {
        "invariant": invariant,
        "max_scratch_bytes": max_scratch_bytes,
        "route": route,
        "partitions": partitions,
    }
    if not is_traced():
        options = {"mask": mask, "score": score, "q_start": q_start, **numbers, **arrays, **choices}
        return raddle.attention(
            q,
            k,
            v,
            return_lse=return_lse,
            **{name: x for name, x in options.items() if x is not None},
        )
    _refuse_gradients(q=q, k=k, v=v, bias=bias, sinks=sinks)
    region = (
        Region("", ())
        if score is None
        else _traced("score", score, lambda f: trace_score(f, q.dtype))
    )
    results = _ops.attention(
        q,
        k,
        v,
        *_ops.flatten(mask),
        region.text,
        list(region.tables),
        *numbers.values(),
        *arrays.values(),
        *_tensor_or_number(q_start),
        *choices.values(),
    )
    return results if return_lse else results[0]


def attention_by_token(q: Any, k: Any, v: Any, **options: Any) -> Any:
    """`attention`, but `out` is a dense `[B,Lq,Hq,Dv]`."""
    if is_traced():
        results = attention(q, k, v, **options)
    elif (shape := q.shape)[2] == 1:
        results = raddle.attention(q, k, v, **options)
    else:
        out = q.new_empty(shape[0], shape[2], shape[1], v.shape[-1])
        results = raddle.attention(q, k, v, out=out.transpose(1, 2), **options)
    if options.get("return_lse"):
        return results[0].transpose(1, 2).contiguous(), results[1]
    return results.transpose(1, 2).contiguous()


def _outermost_first(q: Tensor) -> list[int]:
    """The first three axes of q, in the order in which they lie in memory."""
    order = [0, 1, 2]
    for a in (0, 1, 0):
        if 0 < q.stride(order[a]) < q.stride(order[a + 1]):
            order[a], order[a + 1] = order[a + 1], order[a]
    return order


def attention_like_q(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`attention`, but `out` is laid out like q, as the results of PyTorch's own kernels are."""
    traced = is_traced()
    if q.is_contiguous() or (order := _outermost_first(q)) == [0, 1, 2]:
        return (attention if traced else raddle.attention)(q, k, v, **options)
    out = q.new_empty([*[q.shape[axis] for axis in order], v.shape[-1]])
    out = out.permute(*[order.index(axis) for axis in range(3)], 3)
    if not traced:
        return raddle.attention(q, k, v, out=out, **options)
    results = attention(q, k, v, **options)
    return (out.copy_(results[0]), results[1]) if options.get("return_lse") else out.copy_(results)


def merge(outs: Sequence[Any], lses: Sequence[Any]) -> Any:
    """`raddle.merge`."""
    if not is_traced():
        return raddle.merge(outs, lses)
    for out, lse in zip(outs, lses, strict=False):
        _refuse_gradients(outs=out, lses=lse)
    return _ops.merge(outs, lses)


def rope(x: Any, cos: Any, sin: Any, positions: Any, *, interleaved: bool = False) -> Any:
    """`raddle.rope`."""
    if not is_traced():
        return raddle.rope(x, cos, sin, positions, interleaved=interleaved)
    _refuse_gradients(x=x, cos=cos, sin=sin)
    return _ops.rope(x, cos, sin, positions, interleaved)


def append_kv(
    k_cache: Any,
    v_cache: Any,
    k: Any,
    v: Any,
    starts: Any = None,
    *,
    slots: Any = None,
    page_table: Any = None,
    q_offsets: Any = None,
) -> None:
    """`raddle.append_kv`."""
    if not is_traced():
        return raddle.append_kv(
            k_cache, v_cache, k, v, starts, slots=slots, page_table=page_table, q_offsets=q_offsets
        )
    _refuse_gradients(k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    _ops.append_kv(k_cache, v_cache, k, v, *_tensor_or_number(starts), slots, page_table, q_offsets)


def copy_kv(past: Any, present: Any, lengths: Any) -> None:
    """`raddle.copy_kv`."""
    _refuse_gradients(past=past, present=present)
    (_ops.copy_kv if is_traced() else raddle.copy_kv)(past, present, lengths)


def grouped_matmul(x: Any, w: Any, offsets: Any, *, bias: Any = None) -> Any:
    """`raddle.grouped_matmul`."""
    if not is_traced():
        return raddle.grouped_matmul(x, w, offsets, bias=bias)
    _refuse_gradients(x=x, w=w, bias=bias)
    return _ops.grouped_matmul(x, w, offsets, bias)


def moe_route(
    logits: Any,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    choice_bias: Any = None,
    groups: tuple[int, int] | None = None,
    scale: float = 1.0,
) -> Any:
    """`raddle.moe_route`."""
    if not is_traced():
        return raddle.moe_route(
            logits,
            top_k,
            score=score,
            normalize=normalize,
            choice_bias=choice_bias,
            groups=groups,
            scale=scale,
        )
    _refuse_gradients(logits=logits, choice_bias=choice_bias)
    return _ops.moe_route(logits, top_k, score, normalize, choice_bias, groups, scale)


def moe(
    x: Any,
    w_in: Any,
    w_out: Any,
    weights: Any,
    ids: Any,
    *,
    activation: Any = "swiglu",
    gate: str | None = "first",
    b_in: Any = None,
    b_out: Any = None,
    weigh: str = "output",
) -> Any:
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
        )
    _refuse_gradients(x=x, w_in=w_in, w_out=w_out, weights=weights, b_in=b_in, b_out=b_out)
    traced = not isinstance(activation, str)
    region = (
        _traced(
            "activation", activation, lambda f: trace_activation(f, x.dtype, gated=gate is not None)
        )
        if traced
        else Region(activation, ())
    )
    text, tables = region.text, region.tables
    return _ops.moe(
        x, w_in, w_out, weights, ids, text, traced, list(tables), gate, b_in, b_out, weigh
    )
