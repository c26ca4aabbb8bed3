"""The sketch of a model's graph, for the matcher."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import onnx

from raddle._ir.types import FLOATS
from raddle._native import Error
from raddle._raising.sketch import (
    Apply,
    Array,
    Dynamic,
    Expression,
    Index,
    Shape,
    Sketch,
    UnknownError,
    arithmetic,
    negation,
    primes,
    product,
    remainder,
)
from raddle.onnx._model import ELEMENTS, op_of, opset_of
from raddle.onnx._prepared import OnHost

if TYPE_CHECKING:
    from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

_ARITHMETIC = {
    name: name.lower()
    for name in [
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Neg",
        "Abs",
        "Min",
        "Max",
        "Exp",
        "Log",
        "Sqrt",
        "Tanh",
        "Erf",
        "Floor",
        "And",
        "Or",
        "Xor",
    ]
}
_COMPARISONS = {"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt"}
_COMPARISONS["GreaterOrEqual"] = "ge"
# The first of an op's inputs that give its result's shape.
_FIRST_SIZE = {"Range": 0, "ConstantOfShape": 0} | dict.fromkeys(
    ("Expand", "Reshape", "Squeeze", "Unsqueeze"), 1
)
# Before this opset, a softmax sums over all axes from the one that it names.
_SOFTMAX_OF_ONE_AXIS = 13
# Shape inference starts again whenever it learns that two symbols are equal.
_MOST_ROUNDS = 64


def attributes_of(node: onnx.NodeProto) -> dict[str, object]:
    return {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}


def nodes_within(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Those of its branches or its loop's body, at any depth."""
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            for nested in graph.node:
                yield nested
                yield from nodes_within(nested)


def reads_of(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and the names in its subgraphs, some of which are the outer graph's."""
    nodes = [node, *nodes_within(node)]
    returned = [
        x.name for each in nodes for attribute in each.attribute for x in attribute.g.output
    ]
    return [name for name in (*(x for each in nodes for x in each.input), *returned) if name]


def _axes_of_factor(node: onnx.NodeProto, side: str, rank: int) -> list[int]:
    """The order in which a FusedMatMul takes the axes of its input A or B."""
    given, axes = attributes_of(node), list(range(rank))
    if given.get(f"transBatch{side}"):
        axes = [*axes[1:-1], axes[0], axes[-1]]
    return [*axes[:-2], *axes[:-3:-1]] if given.get(f"trans{side}") else axes


def _infer_fused_matmul(inference: "SymbolicShapeInference", node: onnx.NodeProto) -> None:
    """ONNX Runtime's optimiser writes this op, but its inference does not know it."""
    shapes = [inference._get_shape(node, i) for i in (0, 1)]
    a, b = (
        [x[axis] for axis in _axes_of_factor(node, side, len(x))]
        for side, x in zip("AB", shapes, strict=True)
    )
    shape = [*inference._broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1]]
    element = inference.known_vi_[node.input[0]].type.tensor_type.elem_type
    made = onnx.helper.make_tensor_value_info(node.output[0], element, shape)
    inference.known_vi_[node.output[0]].CopyFrom(made)


class Inference:
    """What ONNX Runtime's symbolic inference can work out, and what it assumes for that."""

    def __init__(self, model: onnx.ModelProto) -> None:
        from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

        inference = SymbolicShapeInference(
            2**31 - 1, auto_merge=True, guess_output_rank=False, verbose=0
        )
        inference.dispatcher_["FusedMatMul"] = functools.partial(_infer_fused_matmul, inference)
        inference._preprocess(model)
        # Its public function gives nothing unless every value has a shape, and it gives up by
        # raising anything at all. What it found until then is enough for the attention up to there.
        with contextlib.suppress(Exception):
            for _ in range(_MOST_ROUNDS):
                if inference.run_:
                    inference._infer_impl()
        self.types = {
            name: x.type.tensor_type
            for name, x in inference.known_vi_.items()
            if x.type.HasField("tensor_type")
        }
        self.equal: set[tuple[str | int, str | int]] = set(inference.suggested_merge_.items())
        """Sizes that broadcast against each other, and so are equal unless one is 1."""
        self._expressions = inference.symbolic_dims_
        self._declared = {x.name: x.type.tensor_type for x in model.graph.input}

    def _value(self, size: str | int, known: Mapping[str, int]) -> int | None:
        if not isinstance(size, str):
            return int(size)
        expression = self._expressions.get(size)
        if expression is None or not all(x.name in known for x in expression.free_symbols):
            return known.get(size)
        return int(expression.xreplace({x: known[x.name] for x in expression.free_symbols}))

    def check(self, arrays: Mapping[str, OnHost], known: dict[str, int]) -> None:
        """Refuses arrays whose shapes are not those inferred. `known` gains their symbols."""
        equal = set(self.equal)
        for types, (name, x) in itertools.product((self._declared, self.types), arrays.items()):
            if name not in types or not types[name].HasField("shape"):
                continue
            if len(dims := types[name].shape.dim) != x.ndim:
                raise Error(f"{name} was taken to have {len(dims)} axes, but has {x.ndim}")
            for dim, size in zip(dims, x.shape, strict=True):
                if dim.dim_param:
                    known.setdefault(dim.dim_param, size)
                    equal.add((dim.dim_param, size))
                elif dim.HasField("dim_value") and dim.dim_value >= 0:
                    equal.add((dim.dim_value, size))
        for a, b in equal:
            if len(values := {self._value(a, known), self._value(b, known)} - {None}) > 1:
                raise Error(
                    f"the sizes {a} and {b} were taken as equal, but are {sorted(map(str, values))}"
                )


class Sketcher:
    """A value's name is its place in `names`."""

    def __init__(self, model: onnx.ModelProto, constants: Mapping[str, OnHost]) -> None:
        self.sketch, self.names = Sketch(), list[str]()
        self.inference = Inference(model)
        self._types, self._constants, self._opset = self.inference.types, constants, opset_of(model)
        self._arrays: dict[str, Array] = {}
        self._primes, self._samples = iter(primes()), dict[object, int]()
        self._unnamed = itertools.count()
        kept = [x.name for x in model.graph.output]
        # The values that depend on the inputs' contents, and not only on their shapes.
        self._data = {x.name for x in model.graph.input}
        for node in model.graph.node:
            if op_of(node) not in ("Shape", "Size") and not self._data.isdisjoint(reads_of(node)):
                self._data.update(node.output)
            try:
                self._arrays[node.output[0]] = self._write(node)
            except UnknownError:
                kept += reads_of(node)
        for name in kept:
            if name in self._arrays:
                self.sketch.keep(self._arrays[name])

    def shape_of(self, name: str) -> Shape:
        return self._arrays[name].shape

    def element_of(self, name: str) -> str:
        return self._arrays[name].element

    def _name(self, name: str) -> int:
        self.names.append(name)
        return len(self.names) - 1

    def _size(self, dim: onnx.TensorShapeProto.Dimension) -> int | Dynamic:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        is_product = re.fullmatch(r"\w+(\*\w+)*", dim.dim_param)
        factors: list[int | Dynamic] = []
        for word in (
            dim.dim_param.split("*") if is_product else [dim.dim_param or next(self._unnamed)]
        ):
            if isinstance(word, str) and word.isdecimal():
                factors.append(int(word))
                continue
            if word not in self._samples:
                self._samples[word] = next(self._primes)
            factors.append(Dynamic(self._samples[word]))
        return product(factors)

    def _type(self, name: str) -> tuple[Shape, str]:
        known = self._types.get(name)
        element = ELEMENTS.get(known.elem_type) if known else None
        if not known or not known.HasField("shape") or element not in (*FLOATS, "i1", "i32", "i64"):
            raise UnknownError
        return tuple(map(self._size, known.shape.dim)), str(element)

    def _array(self, name: str) -> Array:
        if name not in self._arrays:
            shape, element = self._type(name)
            known = self._constants.get(name)
            if known is not None and known.size == 1:
                self._arrays[name] = self.sketch.compute(
                    self._name(name), shape, element, known.item()
                )
            else:
                self._arrays[name] = self.sketch.argument(self._name(name), shape, element)
        return self._arrays[name]

    def _integers(self, node: onnx.NodeProto, place: int, default: list[int]) -> list[int]:
        if len(node.input) <= place or not node.input[place]:
            return default
        if node.input[place] not in self._constants:
            raise UnknownError
        return [int(n) for n in self._constants[node.input[place]].flat]

    def _write(self, node: onnx.NodeProto) -> Array:
        sketch, op, given = self.sketch, op_of(node), attributes_of(node)
        # A size that comes from data can be checked only on an array that is really computed.
        sizes = node.input[_FIRST_SIZE.get(op, len(node.input)) :]
        if len(node.output) != 1 or not self._data.isdisjoint(sizes):
            raise UnknownError
        (shape, element), name = self._type(node.output[0]), self._name(node.output[0])
        if op == "MatMul":
            return sketch.matmul(name, shape, element, *map(self._array, node.input))
        if op == "com.microsoft.FusedMatMul" and isinstance(
            alpha := given.get("alpha", 1.0), float
        ):
            a, b = (
                sketch.transpose(None, x, _axes_of_factor(node, side, len(x.shape)))
                for side, x in zip("AB", map(self._array, node.input), strict=True)
            )
            value = arithmetic("mul", element, sketch.matmul(None, shape, element, a, b), alpha)
            return (
                sketch.compute(name, shape, element, value)
                if alpha != 1
                else sketch.matmul(name, shape, element, a, b)
            )
        if op == "Einsum" and len(node.input) == 2 and isinstance(text := given["equation"], bytes):
            return sketch.einsum(name, shape, element, text.decode(), *map(self._array, node.input))
        if op in ("Reshape", "Unsqueeze", "Squeeze", "Flatten"):
            return sketch.reshape(name, self._array(node.input[0]), shape)
        if op == "Transpose":
            order = given.get("perm", range(len(shape))[::-1])
            return sketch.transpose(name, self._array(node.input[0]), list(order))  # type: ignore[call-overload]
        if op == "Softmax":
            x, is_old = self._array(node.input[0]), self._opset < _SOFTMAX_OF_ONE_AXIS
            axis = given.get("axis", 1 if is_old else -1)
            if isinstance(axis, int) and not (is_old and axis not in (-1, len(shape) - 1)):
                return sketch.softmax(name, x, axis)
        if op == "Slice" and len(node.input) > 2:
            # The inference only guesses the shape unless the ends are constants too.
            starts, _ = (self._integers(node, place, []) for place in (1, 2))
            axes = [axis % len(shape) for axis in self._integers(node, 3, [*range(len(starts))])]
            steps = self._integers(node, 4, [1] * len(starts))
            if min(starts, default=0) >= 0 and min(steps, default=1) > 0 and 0 not in shape:
                first, step = (dict(zip(axes, own, strict=True)) for own in (starts, steps))
                return sketch.slice(
                    name,
                    self._array(node.input[0]),
                    shape,
                    [first.get(axis, 0) for axis in range(len(shape))],
                    [step.get(axis, 1) for axis in range(len(shape))],
                )
        return sketch.compute(name, shape, element, self._expression(node, len(shape), element))

    def _expression(self, node: onnx.NodeProto, rank: int, element: str) -> Expression:
        op, given = op_of(node), attributes_of(node)
        if op == "ConstantOfShape":
            return onnx.numpy_helper.to_array(given["value"]).item() if "value" in given else 0
        if op in ("Identity", "Cast", "CastLike", "Expand") or (
            op == "Dropout" and self._integers(node, 2, [0]) == [0]
        ):
            return self._array(node.input[0])
        if op == "Range" and element not in FLOATS:
            start, step = (self._array(node.input[i]) for i in (0, 2))
            return Apply("add", "i64", (Apply("mul", "i64", (Index(0), step)), start))
        if op == "Trilu":
            ahead = Apply("sub", "i64", (Index(rank - 1), Index(rank - 2)))
            diagonal = self._array(node.input[1]) if len(node.input) > 1 and node.input[1] else 0
            sees = Apply("ge" if given.get("upper", 1) else "le", "i64", (ahead, diagonal))
            return Apply("where", element, (sees, self._array(node.input[0]), 0))
        if op not in (*_ARITHMETIC, *_COMPARISONS, "Where", "Not", "IsNaN", "Mod", "Reciprocal"):
            raise UnknownError
        operands = [self._array(name) for name in node.input]
        sizes = [
            [dim.dim_param or dim.dim_value for dim in self._types[name].shape.dim][::-1]
            for name in (*node.output, *node.input)
        ]
        self.inference.equal |= {
            (a, b)
            for own in sizes[1:]
            for a, b in zip(sizes[0], own, strict=False)
            if b not in (a, 1)
        }
        if op == "Where":
            return Apply("where", element, operands)
        if op == "Not":
            return negation(operands[0])
        if op == "IsNaN":
            return Apply("ne", operands[0].element, operands * 2)
        if op == "Reciprocal":
            return arithmetic("div", element, 1, *operands)
        if op in _COMPARISONS:
            return Apply(_COMPARISONS[op], operands[0].element, operands)
        if op == "Mod" and not given.get("fmod"):
            return remainder(element, *operands)
        if op == "Mod" or (op in ("Min", "Max") and len(operands) != 2):
            raise UnknownError
        return arithmetic(_ARITHMETIC[op], element, *operands)
