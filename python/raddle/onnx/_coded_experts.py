"""com.microsoft's QMoE."""

from typing import NamedTuple

import numpy as np

from raddle._native import Error
from raddle.onnx import _experts
from raddle.onnx._node import Array, Node, require_ranks
from raddle.onnx._writer import Tensor, static

_EACH = "experts_weights", "scales", "experts_bias"
_OPTIONAL = (
    *[f"fc{n}_{part}" for n in (1, 2, 3) for part in _EACH][1:],
    *(f"fc{n}_zero_points" for n in (1, 2, 3)),
    "router_weights",
    *(f"fc{n}_global_scale" for n in (1, 2)),
)
_REFUSED = "fc1_act_scale", "fc2_act_scale", "fc1_act_block_scale", "fc2_act_block_scale"
_CODED = [f"fc{n}_{part}" for n in (1, 2, 3) for part in (*_EACH[:2], "zero_points")]
_FLOATS = "f16", "bf16", "f32"


class _Attributes(NamedTuple):
    quant_type: str = "int"
    expert_weight_bits: int = 4
    fc1_expert_weight_bits: int = 0
    fc2_expert_weight_bits: int = 0
    fc3_expert_weight_bits: int = 0
    block_size: int = 0
    weights_prepacked: int = -1
    # It only allows less precision than Raddle has.
    accuracy_level: int = 0


class _Kind(NamedTuple):
    formats: dict[int, str]
    """For each number of bits."""
    codes: str
    scales: tuple[str, ...]
    block: int = 0
    """The block's extent, if the kind fixes it."""


_KINDS = {
    "int": _Kind({4: "uint4", 8: "int8"}, "ui8", _FLOATS),
    "fp8": _Kind({8: "e4m3"}, "f8E4M3FN", _FLOATS),
    "fp4": _Kind({4: "e2m1"}, "ui8", ("f8E8M0FNU", "ui8"), 32),
    "nvfp4": _Kind({4: "e2m1"}, "ui8", ("f8E4M3FN",), 16),
}


def _signed(codes: Array) -> Array:
    return (codes.view(np.uint8) ^ np.uint8(128)).view(np.int8)


def _unpacked(pairs: Array) -> Array:
    both = pairs.view(np.uint8)
    return np.stack([both & 15, both >> 4], -1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


def _packed_along_k(codes: Array) -> Array:
    """Turns `[E,K,N/2]` into `[E,N,K/2]`."""
    experts, depth, columns = codes.shape
    out = np.empty((experts, 2 * columns, depth // 2), np.uint8)
    for matrix, pairs in zip(out, codes, strict=True):
        single = _unpacked(pairs).view(np.uint8).T
        matrix[:] = single[:, ::2] | single[:, 1::2] << 4
    return out


def _sizes(name: str, x: Tensor) -> tuple[int, ...]:
    return tuple(static(f"each size of {name}", n) for n in x.shape)


class _Projection:
    """One of fc1, fc2 and fc3, whose values are `[E,N,depth]`."""

    def __init__(self, node: Node, name: str, given: dict[str, Tensor], options: _Attributes):
        self._node, self._name, self._options = node, name, options
        self._kind = _KINDS[options.quant_type]
        prefix = f"{name}_"
        self._left = {x.removeprefix(prefix): given[x] for x in given if x.startswith(prefix)}
        self._left.pop("experts_bias", None)
        own: int = getattr(options, f"{name}_expert_weight_bits")
        self._bits = own or options.expert_weight_bits
        if self._bits not in self._kind.formats:
            raise Error(
                f"its attribute {prefix * bool(own)}expert_weight_bits is {self._bits}, but with "
                f"quant_type {options.quant_type!r} Raddle reads "
                f"{' or '.join(map(str, self._kind.formats))}"
            )

    def _take(self, part: str, elements: tuple[str, ...], *shapes: tuple[int, ...]) -> Tensor:
        name, x = f"{self._name}_{part}", self._left.pop(part, None)
        if not x:
            raise Error(f"its input {name} is missing")
        if x.element not in elements:
            raise Error(f"{name} holds {x.element}, expected {' or '.join(elements)}")
        if _sizes(name, x) not in shapes:
            raise Error(f"{name} has shape {list(x.shape)}, expected {list(shapes[0])}")
        return x

    def _codes(self, experts: int, rows: int, depth: int) -> Tensor:
        node, prepacked = self._node, self._options.weights_prepacked
        by_rows = experts, rows, depth * self._bits // 8
        by_depth = experts, depth, rows * self._bits // 8
        if self._kind.block and prepacked != 1:
            codes = self._take("experts_weights", ("ui8",), by_depth)
            return node.converted(codes, _packed_along_k, by_rows, "ui8")
        codes = self._take("experts_weights", (self._kind.codes,), by_rows, by_depth)
        if codes.shape != by_rows and prepacked == -1 and self._options.quant_type == "int":
            raise Error(
                f"{self._name}_experts_weights is declared as [E,in,out], as weights that were "
                "prepacked for CUDA are; if its bytes are plain rows, set weights_prepacked to 0"
            )
        if codes.shape != by_rows and self._options.quant_type == "fp8":
            raise Error(f"{self._name}_experts_weights must have shape {list(by_rows)}")
        if self._kind.formats[self._bits] == "int8":
            return node.converted(codes, lambda x: _signed(x).reshape(by_rows), by_rows, "i8")
        return node.writer.reshaped(codes, by_rows)

    def _zeros(self, blocks: tuple[int, int, int]) -> Tensor:
        """Two lie in a byte: along the blocks of a row or, without blocks, along the rows."""
        experts, rows, count = blocks
        shape = blocks if self._options.block_size > 0 else (experts, rows)
        packed = self._take("zero_points", ("ui8",), (*shape[:-1], (shape[-1] + 1) // 2))

        def one_to_a_byte(pairs: Array) -> Array:
            return _unpacked(pairs)[..., : shape[-1]].reshape(experts, rows, count).copy()

        return self._node.converted(packed, one_to_a_byte, blocks, "ui8")

    def values(self, depth: int, element: str) -> Tensor:
        w = self._node.writer
        kind, options, format = self._kind, self._options, self._kind.formats[self._bits]
        name = f"{self._name}_experts_weights"
        experts, *sizes = _sizes(name, self._left["experts_weights"])
        rows = sizes[0] * sizes[1] * 8 // self._bits // max(depth, 1)
        if not depth or depth * self._bits % 8:
            raise Error(f"a row of {name} has {depth} weights, which fill no whole bytes")
        codes, size = self._codes(experts, rows, depth), kind.block or max(options.block_size, 0)
        block = 1, size if format == "e4m3" and size else 1, size or depth
        blocks = experts, -(-rows // block[1]), -(-depth // block[2])

        def each_expert() -> Tensor:
            return w.reshaped(self._take("global_scale", ("f32",), (experts,)), (experts, 1, 1))

        if format == "e4m3" and not size:
            scales = each_expert()
        else:
            shapes = [blocks] if size else [blocks[:2], blocks]
            scales = w.reshaped(self._take("scales", kind.scales, *shapes), blocks)
        zeros: Tensor | float | None = None
        if format == "uint4":
            zeros = self._zeros(blocks) if "zero_points" in self._left else 8.0
        factor = each_expert() if kind.block else None
        for part in self._left:
            raise Error(
                f"its input {self._name}_{part} is not supported with quant_type "
                f"{options.quant_type!r}, {self._bits} bits and block_size {options.block_size}"
            )
        return w.quantized(format, codes, element, block, scales=scales, zeros=zeros, factor=factor)


def _options_of(node: Node) -> _Attributes:
    options = node.attributes(_Attributes(), _experts.Attributes(), **_experts.FIXED)
    if options.quant_type not in _KINDS:
        raise Error(
            f"its attribute quant_type is {options.quant_type!r}, expected one of "
            f"{', '.join(_KINDS)}"
        )
    if (fixed := _KINDS[options.quant_type].block) and 0 < options.block_size != fixed:
        raise Error(f"its attribute block_size is {options.block_size}, expected {fixed}")
    if options.weights_prepacked not in ((-1, 0) if options.quant_type == "int" else (-1, 0, 1)):
        raise Error(
            f"its attribute weights_prepacked is {options.weights_prepacked}, and Raddle does not "
            "read that layout"
        )
    return options


def quantized_moe(node: Node) -> None:
    (x, logits, first), rest = node.inputs(
        ("input", "router_probs", "fc1_experts_weights"), *_OPTIONAL, refused=_REFUSED, coded=_CODED
    )
    given = {name: each for name, each in zip(_OPTIONAL, rest, strict=True) if each}
    given["fc1_experts_weights"] = first
    options = _options_of(node)
    layer = node.attributes(_experts.Attributes(), options, **_experts.FIXED)
    if "router_weights" in given:
        raise Error("its input router_weights is not supported")
    for name in given:
        if (weights := f"{name[:3]}_experts_weights") not in given:
            raise Error(f"it has {name}, but no {weights}")
    require_ranks((2, 3), input=x)
    require_ranks((3,), **{name: given[name] for name in given if name.endswith("weights")})
    _experts.check(layer, "fc2_experts_weights" in given, "fc3_experts_weights" in given)
    gated = layer.activation_type == "swiglu"
    if gated and options.fc3_expert_weight_bits not in (
        0,
        options.fc1_expert_weight_bits or options.expert_weight_bits,
    ):
        raise Error("its attribute fc3_expert_weight_bits must be fc1's, with which fc3 is fused")

    def projection(name: str, depth: int) -> _experts.Projection:
        values = _Projection(node, name, given, options).values(depth, x.element)
        return _experts.Projection(values, given.get(f"{name}_experts_bias"))

    channels = static("the last size of input", x.shape[-1])
    inner = projection("fc1", channels)
    outer = projection("fc2", static("the experts' width", inner.weights.shape[1]) // (1 + gated))
    up = projection("fc3", channels) if "fc3_experts_weights" in given else None
    _experts.layer(node, layer, x, logits, inner, outer, up)
