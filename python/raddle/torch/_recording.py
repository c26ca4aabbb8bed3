"""Runs an FX graph on fake tensors, and records the ATen ops that its nodes come down to.

So a function, a method and an operator that mean the same look the same. Products, dropout and
`scaled_dot_product_attention` are recorded whole, since their nodes are what gets replaced.
"""

import contextlib
import operator
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
DEVICES = ("cpu", "cuda")
_WHOLE: dict[object, OpOverload] = {
    operator.matmul: aten.matmul.default,
    torch.nn.functional.scaled_dot_product_attention: aten.scaled_dot_product_attention.default,
} | {
    spelling: getattr(aten, name).default
    for name in ("matmul", "einsum", "dropout", "scaled_dot_product_attention")
    for spelling in (name, getattr(aten, name).default, getattr(torch, name, name))
}


@dataclass(eq=False)
class Value:
    """A tensor, from one write to its memory until the next."""

    tensor: Tensor
    shape: Sequence[int]
    node: fx.Node | None = None
    """A node that gives it."""
    is_overwritten: bool = False


class Step(NamedTuple):
    op: OpOverload | None
    """None for a node that was not run."""
    arguments: Mapping[str, object]
    """By their names in the op's schema, with a Value for each tensor."""
    results: Sequence[Value]
    node: fx.Node
    autocasts: bool = False

    @property
    def operands(self) -> list[Value]:
        return [x for x in tree_leaves(dict(self.arguments)) if isinstance(x, Value)]


@dataclass
class Recording:
    mode: FakeTensorMode
    steps: list[Step] = field(default_factory=list)
    kept: list[Value] = field(default_factory=list)
    """What is seen from outside the graph, or through another view of its memory."""
    results: dict[fx.Node, object] = field(default_factory=dict)
    tracks_gradients: dict[fx.Node, bool] = field(default_factory=dict)
    autocasts_to: dict[fx.Node, dict[str, torch.dtype]] = field(default_factory=dict)
    """The kinds of device on which autocast is on at a node, each with its type."""


def example_of(node: fx.Node) -> object:
    """Dynamo and `torch.export` each have their own key."""
    return node.meta.get("example_value", node.meta.get("val"))


def _bind(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    declared = op._schema.arguments
    given = dict(zip((x.name for x in declared), args, strict=False)) | dict(kwargs)
    # Python's functions call their first argument `input`, where most ops call it `self`.
    given.setdefault("self", given.get("input"))
    return {x.name: given.get(x.name, x.default_value) for x in declared}


def arguments_of(
    node: fx.Node, value_of: Callable[[fx.Node], object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Those by position and those by name, with a value in the place of each node."""
    own = cast(Callable[[fx.Node], fx.node.Argument], value_of)
    return fx.node.map_arg(node.args, own), dict(fx.node.map_arg(node.kwargs, own))


def _memory_of(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata) if x.layout == torch.strided else id(x)


class _Recorder(TorchDispatchMode):
    def __init__(self, recording: Recording, node: fx.Node) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recording, self.node, self.is_paused = recording, node, False
        self.transforms = 0
        self._values: dict[int, Value] = {}
        self._sharing: dict[int, list[Value]] = {}
        self._history: dict[int, list[Value]] = {}
        """For memory that was written: all that it has held."""

    def _make(self, x: Tensor, node: fx.Node | None = None) -> Value:
        value = self._values[id(x)] = Value(x, tuple(x.shape), node)
        self._sharing.setdefault(_memory_of(x), []).append(value)
        return value

    def value_of(self, x: Tensor) -> Value:
        known = self._values.get(id(x))
        if known and not known.is_overwritten:
            return known
        self.recording.kept += self._history.get(_memory_of(x), ())
        return self._make(x, known.node if known else None)

    def overwrite(self, x: Tensor) -> None:
        for value in self._sharing.pop(_memory_of(x), []):
            value.is_overwritten = True
            self._history.setdefault(_memory_of(x), []).append(value)

    def record(
        self, op: OpOverload | None, arguments: Mapping[str, object], result: object
    ) -> None:
        given = tree_map_only(Tensor, self.value_of, dict(arguments))
        declared = op._schema.arguments if op else ()
        names = [x.name for x in declared if x.alias_info and x.alias_info.is_write]
        written = [
            x for x in tree_leaves([arguments.get(n) for n in names]) if isinstance(x, Tensor)
        ]
        for x in written:
            self.overwrite(x)
        tensors = {id(x): x for x in (*tree_leaves(result), *written) if isinstance(x, Tensor)}
        # An op that changes nothing may give its operand back.
        results = [
            self._make(x)
            for key, x in tensors.items()
            if key not in self._values or self._values[key].is_overwritten
        ]
        for x in written:
            self._history.setdefault(_memory_of(x), []).append(self._values[id(x)])
        autocasts = any(
            torch.is_autocast_enabled(x.device.type) for x in tensors.values() if not x.is_meta
        )
        if results or not tensors or not op:
            self.recording.steps.append(Step(op, given, results, self.node, autocasts))

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if self.is_paused or func.namespace == "prim" or func.__name__.startswith("sym_"):
            return func(*args, **kwargs)
        # Under `inference_mode`, composite ops come here whole.
        with self:
            result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            result = func(*args, **kwargs)
            self.record(func, _bind(func, args, kwargs), result)
        return result


def _whole_form(
    node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[OpOverload, dict[str, object]] | None:
    if node.target is torch.nn.functional.dropout:
        given = {"p": 0.5, "training": True} | dict(
            zip(("input", "p", "training", "inplace"), args, strict=False)
        )
        given |= kwargs
        return (
            None
            if given.get("inplace")
            else (aten.dropout.default, given | {"train": given["training"]})
        )
    if not (op := _WHOLE.get(node.target)) or "out" in kwargs:
        return None
    if op is aten.einsum.default and len(args) > 2:
        args = args[0], args[1:]
    return op, _bind(op, args, kwargs)


def _fresh(example: object) -> object:
    """Tensors like the example's, of which nothing is known."""
    return tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), example)


def _precisions(
    example: object, args: object
) -> Iterator[contextlib.AbstractContextManager[object]]:
    """A region's graph does not say that it runs under autocast, but its examples' types do."""
    yield contextlib.nullcontext()
    for x in tree_leaves((example, args)):
        if isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16):
            yield torch.autocast(x.device.type, x.dtype)


def _run(
    recorder: _Recorder, node: fx.Node, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    def call() -> object:
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        target: Callable[..., object] = node.target
        return target(*args, **kwargs)

    example = example_of(node)
    name = str(getattr(node.target, "__name__", node.target))
    if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
        if not re.match("size|numel|stride|sym_|getattr", name):
            recorder.record(None, {"args": args, "kwargs": kwargs}, None)
        return example
    # Within `vmap` and its like, tensors are wrappers that only a real run can make.
    recorder.transforms += name.endswith("increment_nesting")
    is_transformed = recorder.transforms > 0
    recorder.transforms -= name.endswith("decrement_nesting")
    if is_transformed:
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
        example = tree_map_only(Tensor, lambda x: None if is_wrapped(x) else x, example)
    # These change what later ops mean, with no op of their own.
    is_silent = name in ("detach_", "requires_grad_")
    if not (
        node.op == "call_module"
        or is_transformed
        or is_silent
        or isinstance(node.target, HigherOrderOperator)
    ):
        whole = _whole_form(node, args, kwargs)
        recorder.is_paused = whole is not None
        # Whatever cannot run here is only not understood. The real run will report any error.
        for precision in _precisions(example, args):
            with contextlib.suppress(Exception), precision:
                with recorder:
                    result = call()
                if (
                    isinstance(result, Tensor)
                    and isinstance(example, Tensor)
                    and result.dtype != example.dtype
                ):
                    continue
                if whole:
                    recorder.record(*whole, result)
                return result
    result = _fresh(example)
    recorder.record(None, {"args": args, "kwargs": kwargs}, result)
    if "mutation" in str(node.target) or not isinstance(node.target, HigherOrderOperator):
        for x in tree_leaves((args, kwargs)):
            if isinstance(x, Tensor):
                recorder.overwrite(x)
    return result


def record(graph: fx.Graph, pinned: Container[str]) -> Recording | None:
    """None if the graph's nodes have no example values. `pinned` names nodes that must stay."""
    examples = tree_leaves([example_of(node) for node in graph.nodes])
    mode = next((x.fake_mode for x in examples if isinstance(x, FakeTensor)), None)
    if mode is None:
        return None
    recording = Recording(mode)
    recorder, results = _Recorder(recording, next(iter(graph.nodes))), recording.results
    with contextlib.ExitStack() as stack:
        # The graph's own nodes may switch these.
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        stack.enter_context(mode)
        # Without it, some of PyTorch's kernels would fix dynamic sizes at the example's.
        stack.enter_context(enable_python_dispatcher())
        if mode.shape_env:
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        for node in graph.nodes:
            recorder.node = node
            recording.tracks_gradients[node] = torch.is_grad_enabled()
            recording.autocasts_to[node] = {
                x: torch.get_autocast_dtype(x) for x in DEVICES if torch.is_autocast_enabled(x)
            }
            args, kwargs = arguments_of(node, results.get)
            if node.op == "output":
                args = args, [results[x] for x in graph.find_nodes(op="placeholder")]
                recording.kept += [
                    recorder.value_of(x) for x in tree_leaves(args) if isinstance(x, Tensor)
                ]
                break
            is_given = node.op in ("placeholder", "get_attr")
            result = results[node] = (
                _fresh(example_of(node)) if is_given else _run(recorder, node, args, kwargs)
            )
            if isinstance(result, Tensor):
                value = recorder.value_of(result)
                value.node = value.node or node
                recording.kept += [value] if node.name in pinned else []
    return recording
