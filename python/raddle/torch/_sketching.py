"""The sketch of a recorded graph, for the matcher."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import torch
from torch import SymFloat, SymInt, Tensor, fx

from raddle._raising.sketch import (
    Apply,
    Array,
    Dynamic,
    Expression,
    Gather,
    Index,
    Shape,
    Sketch,
    UnknownError,
    arithmetic,
    negation,
    primes,
    remainder,
)
from raddle.torch._recording import Recording, Step, Value

ELEMENTS = {
    torch.bool: "i1",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
_COPIES = {"alias", "clone", "expand", "_to_copy"}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
_MOVES = _COPIES | _RESHAPES | {"permute", "transpose", "t", "slice", "dropout", "native_dropout"}
_PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}
_SOFTMAXES = {"_softmax", "_safe_softmax"}
_FUSED = "scaled_dot_product_attention"
_FILLS = {
    name.format(word): value
    for word, value in (("zeros", 0), ("ones", 1), ("full", "fill_value"))
    for name in ("{}", "{}_like", "new_{}")
} | {"scalar_tensor": "s", "fill": "value", "zero": 0}
_ARITHMETIC = {
    name: name
    for name in ["mul", "abs", "neg", "erf", "exp", "exp2", "floor", "log", "rsqrt", "sqrt", "tanh"]
} | {"minimum": "min", "maximum": "max", "clamp_min": "max", "clamp_max": "min"}
_ARITHMETIC |= {f"bitwise_{name}": name for name in ("and", "or", "xor")}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


def _kind_of(step: Step) -> str:
    """The op's name, which one that works in place shares with its twin."""
    if not step.op or step.op.namespace != "aten":
        return ""
    return str(step.op.overloadpacket.__name__).removesuffix("_")


def _reads(step: Step) -> list[Value]:
    is_blind = _kind_of(step) in (*_FILLS, "_assert_tensor_metadata", "empty_like", "new_empty")
    return step.operands[1:] if is_blind else step.operands


def _needed_steps(recording: Recording) -> list[Step]:
    needed, steps = set(recording.kept), []
    for step in reversed(recording.steps):
        if not step.op or not step.results or not needed.isdisjoint(step.results):
            needed.update(_reads(step))
            steps.append(step)
    return steps[::-1]


class Sketcher:
    """A value's name is its place in `named`."""

    def __init__(
        self,
        recording: Recording,
        constants: Mapping[str, Tensor],
        is_guarded: bool,
        as_example: bool = False,
    ) -> None:
        """With `as_example`, dynamic sizes are taken as static, at the example's values."""
        self.sketch, self._is_guarded, self._as_example = Sketch(), is_guarded, as_example
        self.cut_off: set[Value] = set()
        """Values that a gradient would reach only in part."""
        self.named: list[tuple[fx.Node, object]] = []
        self.steps: dict[str, Step] = {}
        """For each name, the step that the sketch has for it."""
        self.dropouts: dict[str, float] = {}
        self._constants = constants
        self._arrays: dict[Value, Array] = {}
        self._primes, self._samples = iter(primes()), dict[object, int]()
        self._integers: dict[object, fx.Node] = {}
        self._from_product: set[Value] = set()
        self._weights: set[Value] = set()
        self._maxima: dict[Value, Step] = {}
        for node, result in recording.results.items():
            if isinstance(result, SymInt):
                self._integers.setdefault(result.node.expr, node)
        kept = list(recording.kept)
        for step in _needed_steps(recording):
            try:
                self._add(step)
            except UnknownError:
                kept += _reads(step)
        for value in kept:
            if value in self._arrays:
                self.sketch.keep(self._arrays[value])

    def autocasts(self, names: Iterable[str]) -> bool:
        """Whether all the products among these values are computed under autocast."""
        steps = [self.steps[name] for name in names if name in self.steps]
        return all(x.autocasts for x in steps if _kind_of(x) in (*_PRODUCTS, "mm", _FUSED))

    def _name(self, node: fx.Node, value: object) -> int:
        self.named.append((node, value))
        return len(self.named) - 1

    def _name_of(self, x: Value) -> int | None:
        return self._name(x.node, x.tensor) if x.node and not x.is_overwritten else None

    def _shape(self, x: Value) -> Shape:
        def size(n: int | SymInt) -> int | Dynamic:
            if not isinstance(n, SymInt) or not (symbols := n.node.expr.free_symbols):
                return int(n)
            if self._as_example and n.node.has_hint():
                return cast(int, n.node.hint)
            for symbol in symbols - self._samples.keys():
                self._samples[symbol] = next(self._primes)
            return Dynamic(int(n.node.expr.xreplace(self._samples)))

        return tuple(map(size, x.shape))

    def _element(self, dtype: torch.dtype) -> str:
        if dtype not in ELEMENTS:
            raise UnknownError
        return ELEMENTS[dtype]

    def _array(self, x: object) -> Array:
        if not isinstance(x, Value) or x.tensor.is_nested or x.tensor.layout != torch.strided:
            raise UnknownError
        if x not in self._arrays:
            shape, element = self._shape(x), self._element(x.tensor.dtype)
            known = (
                self._constants.get(x.node.name) if x.node and x.node.op == "placeholder" else None
            )
            if known is not None and not shape and not x.is_overwritten:
                self._arrays[x] = self.sketch.compute(None, (), element, known.item())
            else:
                self._arrays[x] = self.sketch.argument(self._name_of(x), shape, element)
        return self._arrays[x]

    def _operand(self, x: object) -> Expression:
        if isinstance(x, SymInt) and not x.node.expr.free_symbols:
            return int(x)
        if isinstance(x, SymInt) and (node := self._integers.get(x.node.expr)):
            return self.sketch.scalar(self._name(node, x))
        return x if isinstance(x, bool | int | float) else self._array(x)

    def _number(self, x: object) -> float:
        """One that PyTorch made a symbol of is fixed at its value, since it is compiled in."""
        if isinstance(x, SymFloat) and x.node.has_hint() and self._is_guarded:
            return float(x)
        if not isinstance(x, int | float):
            raise UnknownError
        return x

    def _add(self, step: Step) -> None:
        kind = _kind_of(step)
        if not step.results or (len(step.results) > 1 and kind != "native_dropout"):
            raise UnknownError
        result = step.results[0]
        # A softmax may subtract each row's greatest score without its gradient, which is 0.
        most = self._maxima.get(step.operands[0]) if kind == "detach" else None
        if most:
            kind, step = "amax", most._replace(results=step.results, node=step.node)
        has_product = kind in (*_PRODUCTS, "mm") or not self._from_product.isdisjoint(step.operands)
        # What learns must reach attention as an array, since a score function's tables cannot.
        learns = result.tensor.requires_grad and not has_product
        if learns and kind not in (*_MOVES, *_SOFTMAXES, _FUSED):
            raise UnknownError
        if any(x.shape and x.tensor.device != result.tensor.device for x in _reads(step)):
            raise UnknownError
        if has_product:
            numbers = {key: x for key, x in step.arguments.items() if isinstance(x, SymFloat)}
            fixed = {key: self._number(x) for key, x in numbers.items()}
            step = step._replace(arguments={**step.arguments, **fixed})
        is_reported = kind in (*_SOFTMAXES, *_PRODUCTS, "mm", _FUSED, "dropout", "native_dropout")
        name = self._name_of(result)
        if name is None and (is_reported or (step.op and step.op._schema.is_mutable)):
            name = -1 - len(self.steps)
        self._arrays[result] = self._write(kind, step, name)
        if name is not None:
            self.steps[str(name)] = step
        reads = _reads(step)
        loses_gradient = not (most or result.tensor.requires_grad) and any(
            x.tensor.requires_grad for x in reads
        )
        if kind == "amax":
            self._maxima[result] = step
        if result.tensor.is_floating_point() and (
            loses_gradient or not self.cut_off.isdisjoint(reads)
        ):
            self.cut_off.add(result)
        if has_product:
            self._from_product.add(result)
        if kind in _SOFTMAXES or (kind in _MOVES and step.operands[0] in self._weights):
            self._weights.add(result)

    def _write(self, kind: str, step: Step, name: int | None) -> Array:
        sketch, given, result = self.sketch, step.arguments, step.results[0]
        shape, element = self._shape(result), self._element(result.tensor.dtype)
        if kind == _FUSED:
            return self._fused(given, name, shape, element)
        if kind in (*_PRODUCTS, "mm"):
            return self._product(kind, step, name, shape, element)
        if step.op is torch.ops.aten.any.dim and element == "i1" and step.operands[0].shape:
            return sketch.any(name, shape, self._array(given["self"]), cast(int, given["dim"]))
        if kind == "amax" and len(along := cast(list[int], given["dim"])) == 1:
            return sketch.greatest(name, shape, self._array(given["self"]), along[0])
        if kind == "nan_to_num" and not given["nan"] and step.operands[0] in self._weights:
            self._weights.add(result)
            return sketch.without_nan(name, self._array(given["self"]))
        if kind not in (*_MOVES, *_SOFTMAXES):
            return sketch.compute(name, shape, element, self._expression(kind, step, element))
        x = self._array(step.operands[0])
        if kind in _SOFTMAXES:
            x = sketch.softmax(
                name, sketch.compute(None, shape, element, x), cast(int, given["dim"])
            )
            return sketch.without_nan(name, x) if kind == "_safe_softmax" else x
        if "dropout" in kind:
            if step.operands[0] not in self._weights:
                raise UnknownError
            self.dropouts[str(name)] = 0 if given["train"] is False else self._number(given["p"])
        if kind in _RESHAPES and x.element == element and step.op is not torch.ops.aten.view.dtype:
            return sketch.reshape(name, x, shape)
        if kind in _COPIES or "dropout" in kind:
            return sketch.compute(name, shape, element, x)
        axes = range(len(shape))
        if kind == "slice" and isinstance(start := given["start"] or 0, int) and start >= 0:
            axis = axes[cast(int, given["dim"])]
            starts = [start if i == axis else 0 for i in axes]
            steps = [int(self._number(given["step"])) if i == axis else 1 for i in axes]
            if 0 not in shape:
                return sketch.slice(name, x, shape, starts, steps)
        if kind == "permute":
            return sketch.transpose(name, x, [axes[i] for i in cast(list[int], given["dims"])])
        if kind in ("transpose", "t") and shape:
            a, b = (axes[cast(int, given.get(key, n))] for key, n in (("dim0", 0), ("dim1", -1)))
            return sketch.transpose(name, x, [{a: b, b: a}.get(i, i) for i in axes])
        raise UnknownError

    def _product(
        self, kind: str, step: Step, name: int | None, shape: Shape, element: str
    ) -> Array:
        sketch, given = self.sketch, step.arguments
        if len(step.operands) != (3 if kind == "baddbmm" else 2):
            raise UnknownError
        *added, a, b = map(self._array, step.operands)
        if kind == "einsum":
            return sketch.einsum(name, shape, element, str(given["equation"]), a, b)
        if not added:
            return sketch.matmul(name, shape, element, a, b)
        alpha, beta = (self._number(given[key]) for key in ("alpha", "beta"))
        total = arithmetic("mul", element, sketch.matmul(None, shape, element, a, b), alpha)
        if beta != 0:
            total = arithmetic("add", element, total, arithmetic("mul", element, added[0], beta))
        return sketch.compute(name, shape, element, total)

    def _fused(
        self, given: Mapping[str, object], name: int | None, shape: Shape, element: str
    ) -> Array:
        sketch = self.sketch
        q, k, v = (self._array(given[key]) for key in ("query", "key", "value"))

        def repeated(x: Array) -> Array:
            if not given["enable_gqa"] or x.shape[-3] == shape[-3]:
                return x
            *outer, heads, rows, channels = x.shape
            if not isinstance(heads, int) or not isinstance(shape[-3], int):
                raise UnknownError
            x = sketch.reshape(None, x, (*outer, heads, 1, rows, channels))
            x = sketch.compute(
                None, (*outer, heads, shape[-3] // heads, rows, channels), x.element, x
            )
            return sketch.reshape(None, x, (*outer, shape[-3], rows, channels))

        if given["scale"] is not None:
            scale = self._number(given["scale"])
        else:
            scale = 1 / math.sqrt(self._number(q.shape[-1]) or 1)
        pairs, real = (*shape[:-1], k.shape[-2]), "f64" if element == "f64" else "f32"
        products = sketch.einsum(None, pairs, real, "...ik,...jk->...ij", q, repeated(k))
        scores: Expression = Apply("mul", real, (products, scale))
        if given["is_causal"]:
            sees = Apply("le", "i64", (Index(len(shape) - 1), Index(len(shape) - 2)))
            scores = Apply("where", real, (sees, scores, -math.inf))
        if given["attn_mask"] is not None:
            mask = self._array(given["attn_mask"])
            is_boolean = mask.element == "i1"
            scores = (
                Apply("where", real, (mask, scores, -math.inf))
                if is_boolean
                else Apply("add", real, (scores, mask))
            )
        self.dropouts[str(name)] = self._number(given["dropout_p"])
        weights = sketch.softmax(name, sketch.compute(None, pairs, real, scores), -1)
        return sketch.matmul(name, shape, element, sketch.without_nan(None, weights), repeated(v))

    def _expression(self, kind: str, step: Step, element: str) -> Expression:
        given, rank = step.arguments, len(step.results[0].shape)

        def operand(key: str) -> Expression:
            return self._operand(given[key])

        def both() -> Sequence[Expression]:
            return [operand(key) for key in ("self", "other", "min", "max") if key in given]

        if kind in _FILLS:
            value = _FILLS[kind]
            return operand(value) if isinstance(value, str) else cast(int, value)
        if kind in ("lift_fresh", "lift_fresh_copy", "detach"):
            x = cast(Value, given["self"])
            if (
                known := getattr(step.results[0].tensor, "constant", None)
            ) is not None and not rank:
                with torch._subclasses.fake_tensor.unset_fake_temporarily():
                    return cast(float, known.item())
            # An exported program may later be given a tensor that needs a gradient.
            may_learn = kind == "detach" and x.tensor.is_floating_point() and not self._is_guarded
            if not (x.tensor.requires_grad or may_learn):
                return self._array(x)
        if kind == "arange":
            start, stride = (
                self._operand(given.get(key, n)) for key, n in (("start", 0), ("step", 1))
            )
            if all(not isinstance(x, float) for x in (start, stride)):
                return Apply("add", "i64", (Apply("mul", "i64", (Index(0), stride)), start))
        if kind in ("tril", "triu"):
            ahead = Apply("sub", "i64", (Index(rank - 1), Index(rank - 2)))
            sees = Apply("le" if kind == "tril" else "ge", "i64", (ahead, operand("diagonal")))
            return Apply("where", element, (sees, operand("self"), 0))
        if kind == "where" and "other" in given:
            return Apply("where", element, (operand("condition"), *both()))
        if kind == "masked_fill":
            return Apply("where", element, (operand("mask"), operand("value"), operand("self")))
        if kind == "isnan":
            return Apply("ne", self._array(given["self"]).element, (*both(), *both()))
        if kind in _COMPARISONS:
            sides = [
                x.tensor if isinstance(x, Value) else x for x in (given["self"], given["other"])
            ]
            sides = [
                0 if isinstance(x, SymInt) else 0.0 if isinstance(x, SymFloat) else x for x in sides
            ]
            with contextlib.suppress(TypeError):
                return Apply(kind, self._element(torch.result_type(*sides)), both())  # type: ignore[call-overload]
        if kind == "logical_not" or (kind == "bitwise_not" and element == "i1"):
            return negation(operand("self"))
        if kind.startswith("logical_"):
            return Apply(kind.removeprefix("logical_"), "i1", both())
        if kind in ("add", "sub", "rsub"):
            a, b = both()[:: -1 if kind == "rsub" else 1]
            b = b if given["alpha"] == 1 else arithmetic("mul", element, b, operand("alpha"))
            return arithmetic("add" if kind == "add" else "sub", element, a, b)
        if kind == "floor_divide" or (kind == "div" and given.get("rounding_mode") == "floor"):
            return Apply("floordiv", element, both())
        if kind == "div" and given.get("rounding_mode") is None:
            return arithmetic("div", element, *both())
        if kind == "remainder":
            return remainder(element, *both())
        if kind == "clamp":
            clamped = operand("self")
            for op, key in (("max", "min"), ("min", "max")):
                clamped = (
                    clamped
                    if given[key] is None
                    else arithmetic(op, element, clamped, operand(key))
                )
            return clamped
        if kind == "sigmoid":
            power = arithmetic("exp", element, arithmetic("neg", element, operand("self")))
            return arithmetic("div", element, 1, arithmetic("add", element, power, 1))
        if kind == "relu":
            return arithmetic("max", element, operand("self"), 0)
        if kind == "reciprocal":
            return arithmetic("div", element, 1, operand("self"))
        if kind == "pow" and isinstance(given["exponent"], int | float) and given["exponent"] == 2:
            return arithmetic("mul", element, operand("self"), operand("self"))
        if kind == "index":
            return self._gather(self._array(given["self"]), cast(list[object], given["indices"]))
        if kind in _ARITHMETIC:
            return arithmetic(_ARITHMETIC[kind], element, *both())
        raise UnknownError

    def _gather(self, table: Array, indices: Sequence[object]) -> Gather:
        """A negative index counts from the end, so the table's sizes must be static."""
        arrays = [self._array(x) for x in indices]
        if len(arrays) != len(table.shape) or any(x.element not in ("i32", "i64") for x in arrays):
            raise UnknownError
        ends = [
            Apply("add", "i64", (x, self._number(n)))
            for x, n in zip(arrays, table.shape, strict=True)
        ]
        return Gather(
            table,
            [
                Apply("where", "i64", (Apply("lt", "i64", (x, 0)), end, x))
                for x, end in zip(arrays, ends, strict=True)
            ],
        )
