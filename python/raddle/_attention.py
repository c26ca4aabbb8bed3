"""`attention` and `plan`: each call becomes a graph of one op, compiled once for each variant."""

import json
import math
import os
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raddle import _native
from raddle._arrays import Array, describe, describe_indices
from raddle._memory import stream_handle
from raddle._module import Function, Module, check_target, chosen_plans, chosen_target
from raddle._native import Error
from raddle._numbers import clamped_integer, real
from raddle.mask import Mask

_Sizes = tuple[int | str, ...]


class _Tensor(NamedTuple):
    sizes: _Sizes
    element: str

    def __str__(self) -> str:
        return f"tensor<{'x'.join(map(str, (*self.sizes, self.element)))}>"


class _Variant(NamedTuple):
    """All that is compiled in."""

    q: _Tensor
    k: _Tensor
    v: _Tensor
    mask: Mask | None = None
    return_lse: bool = False
    # The name and type of each further operand, and the name and text of each attribute.
    operands: tuple[tuple[str, _Tensor | str], ...] = ()
    attributes: tuple[tuple[str, str], ...] = ()

    def program(self) -> str:
        rows = self.q.sizes[:3]
        inputs = {"q": self.q, "k": self.k, "v": self.v, "scale": "f32", **dict(self.operands)}
        results = {"out": _Tensor((*rows, self.v.sizes[3]), self.q.element)}
        if self.return_lse:
            results["lse"] = _Tensor(rows, "f32")
        arguments = [f'%{n}: {t} {{raddle.name = "{n}"}}' for n, t in inputs.items()]
        declared = [f'{t} {{raddle.name = "{n}"}}' for n, t in results.items()]
        names, types = ", ".join(f"%{n}" for n in results), ", ".join(map(str, results.values()))
        return f"""
            func.func @attention({", ".join(arguments)}) -> ({", ".join(declared)}) {{
              {f"%mask = {self.mask._op()}" if self.mask else ""}
              {names} = raddle.attention %q, %k, %v scale(%scale)
                {"mask(%mask)" if self.mask else ""}
                {" ".join(f"{n}(%{n} : {t})" for n, t in self.operands)}
                {" ".join(f"{n}({text})" for n, text in self.attributes)}
                : {self.q}, {self.k}, {self.v} -> {types}
              return {names} : {types}
            }}"""


class _Call:
    """The checked arguments of one call."""

    def __init__(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        mask: Any = None,
        scale: Any = None,
        q_start: Any = None,
        kv_lengths: Any = None,
        kv_starts: Any = None,
        page_table: Any = None,
        route: Any = None,
        partitions: Any = None,
        return_lse: Any = False,
        stream: Any = None,
        **options: Any,
    ) -> None:
        _check_options(options)
        if mask is not None and not isinstance(mask, Mask):
            raise Error(
                f"mask must come from raddle.mask, such as causal(), got {type(mask).__name__}"
            )
        self.mask, self.return_lse, self.stream = mask, bool(return_lse), stream_handle(stream)
        self.arrays = [describe(name, x, self.stream) for name, x in (("q", q), ("k", k), ("v", v))]
        for name, array in zip("qkv", self.arrays, strict=True):
            if len(array.shape) != 4:
                raise Error(
                    f"{name} has shape {list(array.shape)}, "
                    "expected 4 axes: [batch, heads, length, head dim]"
                )
        head_dim = max(self.arrays[0].shape[3], 1)
        self.scale = 1 / math.sqrt(head_dim) if scale is None else real("scale", scale)
        self.operands: dict[str, Array | int] = {}
        if q_start is not None and getattr(q_start, "ndim", 0) == 0:
            self.operands["q_start"] = clamped_integer("q_start", q_start)
        indices = {
            "q_start": q_start,
            "kv_lengths": kv_lengths,
            "kv_starts": kv_starts,
            "page_table": page_table,
        }
        for name, value in indices.items():
            if value is not None and name not in self.operands:
                self.operands[name] = describe_indices(name, value, self.stream)
        self.attributes = _route_attributes(route, partitions)

    def inputs(self) -> tuple[Array | int | float, ...]:
        return (*self.arrays, self.scale, *self.operands.values())

    def target(self) -> str:
        q = self.arrays[0]
        return chosen_target() or (_native.gpu_target(q.device[1]) if q.on_gpu else "cpu")

    def variant(self, *, dynamic: bool) -> _Variant:
        def tensor(array: Array, free: tuple[int, ...]) -> _Tensor:
            sizes = ("?" if dynamic and i in free else n for i, n in enumerate(array.shape))
            return _Tensor(tuple(sizes), array.element)

        # Batch sizes, lengths and numbers of pages are free, but a page's size is compiled in.
        q = tensor(self.arrays[0], (0, 2))
        k, v = (
            tensor(x, (0,) if "page_table" in self.operands else (0, 2)) for x in self.arrays[1:]
        )
        operands = tuple(
            (name, tensor(x, (0, 1)) if isinstance(x, Array) else "i64")
            for name, x in self.operands.items()
        )
        return _Variant(q, k, v, self.mask, self.return_lse, operands, self.attributes)


def _route_attributes(route: Any, partitions: Any) -> tuple[tuple[str, str], ...]:
    attributes = []
    if route is not None:
        if not isinstance(route, str) or route not in ("tiled", "split"):
            raise Error(f"route is {route!r}, but this version supports 'tiled' and 'split'")
        attributes.append(("route", '"tiled"' if route == "tiled" else '"split"'))
    if partitions is not None:
        attributes.append(("partitions", str(clamped_integer("partitions", partitions))))
    return tuple(attributes)


# The values that each further option may have.
_OPTIONS: dict[str, tuple[object, ...]] = {
    "invariant": (False,),
    **dict.fromkeys(("softcap", "score", "bias", "sinks", "max_scratch_bytes"), (None,)),
    **dict.fromkeys(("q_offsets", "kv_offsets"), (None,)),
}


def _check_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _OPTIONS:
            raise TypeError(f"attention has no argument {name!r}")
        simple = isinstance(value, str | int | float | None)
        if not simple or value not in _OPTIONS[name]:
            raise Error(
                f"{name} is {repr(value) if simple else 'given'}, but this version supports only "
                + " or ".join(f"{name}={allowed!r}" for allowed in _OPTIONS[name])
            )


def _plainly(error: Error) -> Error:
    return Error(str(error).removeprefix("'raddle.attention' op "))


_functions: dict[tuple[_Variant, str, str | None], Function] = {}
_compiling = threading.Lock()
# A child must not inherit a compiler in the middle of its work.
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


def _function_for(variant: _Variant, target: str) -> Function:
    key = variant, target, chosen_plans(target)
    if key not in _functions:
        with _compiling:
            if key not in _functions:
                try:
                    module = Module(_native.compile(variant.program(), None, target, key[2]))
                except Error as error:
                    raise _plainly(error) from None
                _functions[key] = module["attention"]
    return _functions[key]


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Mask | None = None,
    scale: float | None = None,
    kv_lengths: Any = None,
    kv_starts: Any = None,
    page_table: Any = None,
    q_start: Any = None,
    return_lse: bool = False,
    route: str | None = None,
    partitions: int | None = None,
    out: Any = None,
    stream: Any = None,
    **options: Any,
) -> Any:
    """Attention of q `[B,Hq,Lq,D]` over k `[B,Hkv,Lk,D]` and v `[B,Hkv,Lk,Dv]`.

    Returns out `[B,Hq,Lq,Dv]`, and with `return_lse` also the log of each row's softmax
    denominator, `[B,Hq,Lq]` in f32. `scale` defaults to `1 / sqrt(D)`. For the mask, row `i` has
    position `i + q_start`, where `q_start` is a number or `[B]` and defaults to `Lk - Lq`.

    Sequence `b` has the slots from `kv_starts[b]` up to `kv_lengths[b]`. With `page_table`
    `[B,max_pages]`, k and v are `[pages,Hkv,page_size,D]`.
    """
    call = _Call(
        q,
        k,
        v,
        mask=mask,
        scale=scale,
        kv_lengths=kv_lengths,
        kv_starts=kv_starts,
        page_table=page_table,
        q_start=q_start,
        route=route,
        partitions=partitions,
        return_lse=return_lse,
        stream=stream,
        **options,
    )
    function = _function_for(call.variant(dynamic=True), call.target())
    return function._run(q, call.inputs(), out, call.stream)


@dataclass(frozen=True)
class Plan:
    """How a call would run; `str()` says why."""

    route: str
    partitions: int
    scratch_bytes: int
    max_intermediate: int
    """The bytes of the largest array written to memory, the results aside."""
    text: str = field(repr=False)
    capped: bool = False
    """Whether a cap on scratch changed the choice."""

    def __str__(self) -> str:
        return self.text


def plan(q: Any, k: Any, v: Any, *, target: str | None = None, **same: Any) -> Plan:
    """The plan of `attention(q, k, v, **same)` on `target`. It reads only shapes and types."""
    check_target("target", target)
    same.pop("out", None)
    call = _Call(q, k, v, **same)
    target = target or call.target()
    try:
        plans = _native.plan(call.variant(dynamic=False).program(), target, chosen_plans(target))
    except Error as error:
        raise _plainly(error) from None
    return Plan(**json.loads(plans)[0])
