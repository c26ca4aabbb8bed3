"""Writes graphs of upstream ops, with a letter for each axis."""

from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

DTYPES = {"bf16": bfloat16, "f16": np.float16, "f32": np.float32, "f64": np.float64}
DTYPES |= {"i1": np.bool_, "i32": np.int32, "i64": np.int64}


class Tensor(NamedTuple):
    name: str
    axes: str
    element: str


class Graph:
    """`sizes` has the size of each letter. Those in `dynamic` are not compiled in."""

    def __init__(self, sizes, dynamic=""):
        self.sizes, self.dynamic = {"1": 1, **sizes}, dynamic
        self.arguments, self.lines = [], []

    def type(self, tensor):
        sizes = ["?" if axis in self.dynamic else str(self.sizes[axis]) for axis in tensor.axes]
        return f"tensor<{'x'.join([*sizes, tensor.element])}>"

    def add(self, text):
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def argument(self, axes, element="f32"):
        self.arguments.append(Tensor(f"%a{len(self.arguments)}", axes, element))
        return self.arguments[-1]

    def size(self, axis):
        if axis not in self.dynamic:
            return str(self.sizes[axis])
        source = next(x for x in self.arguments if axis in x.axes)
        number = self.add(f"arith.constant {source.axes.index(axis)} : index")
        return self.add(f"tensor.dim {source.name}, {number} : {self.type(source)}")

    def empty(self, axes, element):
        sizes = ", ".join(self.size(axis) for axis in axes if axis in self.dynamic)
        room = Tensor("", axes, element)
        return room._replace(name=self.add(f"tensor.empty({sizes}) : {self.type(room)}"))

    def fill(self, axes, element, number):
        room, value = self.empty(axes, element), self.add(f"arith.constant {number} : {element}")
        t = self.type(room)
        return room._replace(
            name=self.add(f"linalg.fill ins({value} : {element}) outs({room.name} : {t}) -> {t}")
        )

    def generic(self, inputs, out, body, result="%r"):
        """`out` is a tensor, or its axes and type. The body gives %r from %x0, %x1... and %out."""
        out = out if isinstance(out, Tensor) else self.empty(*out)
        loops = [*dict.fromkeys("".join(x.axes for x in [out, *inputs]).replace("1", ""))]
        maps = ", ".join(
            f"affine_map<({', '.join(loops)}) -> ({', '.join(x.axes.replace('1', '0'))})>"
            for x in [*inputs, out]
        )
        kinds = ", ".join('"parallel"' if loop in out.axes else '"reduction"' for loop in loops)
        given = (
            f"ins({', '.join(x.name for x in inputs)} : {', '.join(map(self.type, inputs))})"
            if inputs
            else ""
        )
        names = "".join(f"%x{i}: {x.element}, " for i, x in enumerate(inputs))
        text = (
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} {given} "
            f"outs({out.name} : {self.type(out)}) {{\n^bb0({names}%out: {out.element}):\n"
            f"{body}\nlinalg.yield {result} : {out.element}\n}} -> {self.type(out)}"
        )
        return out._replace(name=self.add(text))

    def apply(self, op, *inputs):
        """An elementwise op, whose later inputs are broadcast."""
        names = ", ".join(f"%x{i}" for i in range(len(inputs)))
        return self.generic(inputs, inputs[0][1:], f"%r = {op} {names} : {inputs[0].element}")

    def first(self, x):
        """A copy of `x[0]`."""
        out = self.generic([x._replace(axes="1" + x.axes[1:])], (x.axes[1:], x.element), "", "%x0")
        self.lines[-1] = self.lines[-1].replace(": tensor<1x", f": tensor<{self.sizes[x.axes[0]]}x")
        return out

    def reduce(self, op, x, start):
        return self.generic([x], start, f"%r = {op} %out, %x0 : {x.element}")

    def contract(self, a, b, axes, element="f32", start=0.0):
        wide = [f"%x{i}" if x.element == element else f"%w{i}" for i, x in enumerate((a, b))]
        casts = "".join(
            f"%w{i} = arith.extf %x{i} : {x.element} to {element}\n"
            for i, x in enumerate((a, b))
            if x.element != element
        )
        body = (
            f"{casts}%p = arith.mulf {wide[0]}, {wide[1]} : {element}\n%r = arith.addf %out, %p "
            f": {element}"
        )
        return self.generic([a, b], self.fill(axes, element, start), body)

    def cast(self, x, element):
        op = "extf" if int(element[-2:]) > int(x.element[-2:]) else "truncf"
        out = x._replace(element=element)
        return out._replace(
            name=self.add(f"arith.{op} {x.name} : {self.type(x)} to {self.type(out)}")
        )

    def softmax(self, x, axis):
        t, room = self.type(x), self.empty(x.axes, x.element)
        text = (
            f"linalg.softmax dimension({x.axes.index(axis)}) ins({x.name} : {t}) "
            f"outs({room.name} : {t}) -> {t}"
        )
        return x._replace(name=self.add(text))

    def reshape(self, x, axes, groups):
        out = x._replace(axes=axes)
        if len(axes) < len(x.axes):
            text = f"tensor.collapse_shape {x.name} {groups}"
        else:
            text = (
                f"tensor.expand_shape {x.name} {groups} output_shape "
                f"[{', '.join(map(self.size, axes))}]"
            )
        return out._replace(name=self.add(f"{text} : {self.type(x)} into {self.type(out)}"))

    def text(self, *results):
        arguments = ", ".join(f"{x.name}: {self.type(x)}" for x in self.arguments)
        types, body = ", ".join(map(self.type, results)), "\n".join(self.lines)
        end = f"return {', '.join(x.name for x in results)} : {types}"
        return f"func.func @f({arguments}) -> ({types}) {{\n{body}\n{end}\n}}\n"

    def inputs(self, seed=0):
        rng, arrays = np.random.default_rng(seed), []
        for x in self.arguments:
            normal = rng.standard_normal([self.sizes[axis] for axis in x.axes])
            values = (
                normal > -1 if x.element == "i1" else normal * 9 if "i" in x.element else normal
            )
            arrays.append(values.astype(DTYPES[x.element]))
        return arrays
