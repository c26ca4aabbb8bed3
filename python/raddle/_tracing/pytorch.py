"""PyTorch's functions on stand-ins, and what a traced function does with its tensors alone."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from raddle._native import Error
from raddle._tracing import arrays, rules
from raddle._tracing.arrays import Lazy
from raddle._tracing.nodes import Number
from raddle._tracing.regions import Derived
from raddle._tracing.stand_ins import Scalar, Trace

# Where a result lies in memory means nothing to a formula.
_PLACEMENT = frozenset(("device", "layout", "memory_format", "pin_memory", "non_blocking"))
_FACTS = frozenset(("shape", "ndim", "dtype", "size", "dim", "numel", "__len__"))
_MOST_LITERAL_ELEMENTS = 32
# attention-gym's op for a softcap. It is called from a Function that gives it the slope of tanh.
_WRAPPED_TANH = "approx.tanh"
_count_nodes = torch._C._autograd._get_sequence_nr
# PyTorch's stubs leave this function out.
_is_alias_of: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]


class _NoRuleError(Error):
    """A function reached an op that Raddle can neither compute nor break up."""


def _decomposition_of(op: OpOverload) -> Callable[..., object] | None:
    if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return op.decompose
    # A custom op that is written in Python, for every device, can be traced like the rest.
    written = f"{op._schema.name.replace('::', '/')}/CompositeExplicitAutograd"
    if op not in decomposition_table and written in torch.library._impls:
        return functools.partial(op._op_dk, torch.DispatchKey.CompositeExplicitAutograd)
    return decomposition_table.get(op)


class _Decomposer(TorchDispatchMode):
    """Runs a function on tensors without data, and applies the rule of each op that it reaches.

    So PyTorch itself parses the arguments, and breaks up what has no rule, as it does `gelu`.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._meanings: dict[int, tuple[Tensor, Lazy]] = {}
        self._open: set[OpOverload] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # To skip Dynamo, PyTorch would import it, which takes seconds.
        return False

    def to_tensor(self, x: Lazy) -> Tensor:
        tensor = torch.empty(x.shape, dtype=getattr(torch, x.dtype), device="meta")
        self._meanings[id(tensor)] = tensor, x
        return tensor

    def to_lazy(self, tensor: Tensor) -> Lazy:
        if id(tensor) in self._meanings:
            return self._meanings[id(tensor)][1]
        if tensor.is_meta or tensor.ndim:
            raise Error("it makes a tensor whose contents Raddle cannot see")
        return arrays.lazy(tensor.item())

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        arguments: Sequence[object] = (),
        named: Mapping[str, object] | None = None,
    ) -> object:
        named, name = named or {}, op.overloadpacket.__name__
        if op._schema.is_mutable:
            raise Error(f"{name} writes a tensor, and a traced function may only read")
        if op.namespace in ("aten", "prims") and name in rules.ATEN:
            kept = {key: x for key, x in named.items() if key not in _PLACEMENT and x is not None}
            given, kept = tree_map_only(Tensor, self.to_lazy, (list(arguments), kept))
            return tree_map_only(Lazy, self.to_tensor, rules.ATEN[name](*given, **kept))
        # Some decompositions lead back to their own op.
        if op not in self._open:
            self._open.add(op)
            try:
                with self:
                    if (parts := _decomposition_of(op)) is not None:
                        return parts(*arguments, **named)
            finally:
                self._open.remove(op)
        raise _NoRuleError


@functools.lru_cache(maxsize=4096)
def _rule_for(function: Callable[..., object]) -> Callable[..., object]:
    def rule(*arguments: object, **named: object) -> object:
        mode = _Decomposer()
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            given, options = tree_map_only(Lazy, mode.to_tensor, (arguments, named))
            with mode:
                try:
                    result = function(*given, **options)
                except _NoRuleError:
                    raise Error(f"Raddle has no rule for {function.__name__}") from None
                except RuntimeError as error:
                    raise Error(str(error).splitlines()[0]) from error
            return tree_map_only(Tensor, mode.to_lazy, result)

    return rule


def call(
    trace: Trace,
    function: Callable[..., object],
    arguments: Sequence[object],
    named: Mapping[str, object],
) -> object:
    """`function` is PyTorch's, and some of its arguments are stand-ins."""
    name = getattr(function, "__name__", "")
    if name in ("__iand__", "__ior__", "__ixor__") or (name[-1:] == "_" and name[-2:] != "__"):
        # After a TypeError, Python computes `a += b` as `a = a + b`.
        raise TypeError(f"{name} writes a tensor, and a traced function may only read")
    if named.get("inplace"):
        raise Error("inplace=True writes a tensor, and a traced function may only read")
    if name in ("cpu", "cuda"):
        return arguments[0]
    # As an op it would not do: PyTorch itself detaches what some functions return.
    if name == "detach":
        return trace.apply(rules.detach, *arguments, *named.values())
    if name == "new_tensor":
        dtype = named.get("dtype") or getattr(arguments[0], "dtype", None)
        return trace.apply(rules.cast, trace.apply(arrays.literal, arguments[1]), dtype)
    if name in ("tensor", "as_tensor", "asarray"):
        return trace.apply(
            rules.cast, trace.apply(arrays.literal, arguments[0]), named.get("dtype")
        )
    return trace.apply(_rule_for(function), *arguments, **named)


class _Step(NamedTuple):
    function: Callable[..., object]
    arguments: tuple[Sequence[object], Mapping[str, object]]
    results: list[Tensor]


def _tensors_in(tree: object) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


class Watcher(TorchFunctionMode):
    """Notes the calls of PyTorch that a traced function makes without any stand-in.

    They run as usual. But a tensor made from numbers alone can then be compiled in, and one made
    from captured tensors can be made again when those have changed.
    """

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[_Step] = []
        self._constants: set[int] = set()
        self._moving: set[int] = set()
        """The tensors that were computed from captured ones, and are no fixed views of those."""
        self.computed = torch._C._is_torch_function_all_disabled()
        """Whether PyTorch did more than tell shapes and types, or wrap a number."""
        self._caller_has_gradients, self._is_under_no_grad = torch.is_grad_enabled(), False
        self._nodes = _count_nodes()
        """Autograd's count of its nodes, as far as the calls that were seen explain it."""

    def met_own_backward(self) -> bool:
        """Whether a `torch.autograd.Function` was applied, which only that count shows."""
        return _count_nodes() != self._nodes

    def detaches(self) -> bool:
        """The function must have been called with gradients enabled."""
        self.computed |= not torch.is_grad_enabled()
        return not torch.is_grad_enabled()

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        arguments: Sequence[object] = (),
        named: Mapping[str, object] | None = None,
    ) -> object:
        named = named or {}
        leaves = tree_leaves((arguments, named))
        if any(isinstance(x, Scalar) for x in leaves):
            if not torch.is_grad_enabled() and str(function) == _WRAPPED_TANH:
                self._nodes += 1
                with torch.set_grad_enabled(not self._is_under_no_grad):
                    return Scalar.__torch_function__(function, types, arguments, named)
            return Scalar.__torch_function__(function, types, arguments, named)
        wraps = function in (torch.tensor, torch.as_tensor) and bool(arguments)
        if wraps := wraps and isinstance(arguments[0], int | float):
            # A number needs no copy to a GPU, which a CUDA graph could not capture.
            named = {**named, "device": "cpu"}
        result = self._run(function, arguments, named)
        # What reads an attribute is the `__get__` of that attribute's descriptor.
        name = getattr(getattr(function, "__self__", function), "__name__", "")
        self.computed |= not wraps and name not in _FACTS
        inputs = [x for x in leaves if isinstance(x, Tensor)]
        sets = getattr(function, "__name__", "") == "__setitem__"
        if results := inputs[:1] if sets else _tensors_in(result):
            self._note(_Step(function, (arguments, named), results), inputs)
        return result

    def _run(
        self,
        function: Callable[..., object],
        arguments: Sequence[object],
        named: Mapping[str, object],
    ) -> object:
        if function is torch._C._set_grad_enabled:
            self._is_under_no_grad = not arguments[0]
            return function(bool(arguments[0]))
        before = _count_nodes()
        with torch.set_grad_enabled(self._caller_has_gradients and torch.is_grad_enabled()):
            result = function(*arguments, **named)
        self._nodes += _count_nodes() - before
        return result

    def _note(self, step: _Step, inputs: list[Tensor]) -> None:
        self._steps.append(step)
        varying = [x for x in inputs if id(x) not in self._constants]
        # These two wrap an array of another library's, which its owner may change.
        shares = getattr(step.function, "__name__", "") in ("as_tensor", "asarray") and any(
            hasattr(x, "__dlpack__") for x in tree_leaves(step.arguments)
        )
        for result in step.results:
            if varying or shares:
                self._constants.discard(id(result))
                # Where `a[i]` lies depends on the contents of a tensor `i`.
                fixed = len(inputs) == len(varying) == 1 and id(inputs[0]) not in self._moving
                if not (fixed and _is_alias_of(result, inputs[0])):
                    self._moving.add(id(result))
            else:
                self._constants.add(id(result))

    def constant(self, tensor: object) -> Number | list[Number] | None:
        if not isinstance(tensor, Tensor) or id(tensor) not in self._constants:
            return None
        with torch._C.DisableTorchFunction():
            small = 0 < tensor.numel() <= _MOST_LITERAL_ELEMENTS
            return tensor.tolist() if small and tensor.is_cpu and type(tensor) is Tensor else None

    def kept(self, table: object) -> object:
        """What a region keeps for a table, so that a later call sees the tensors' new contents."""
        if id(table) not in self._moving:
            return table
        return Derived(functools.partial(_replay, self._steps, table))


def _replay(steps: Sequence[_Step], wanted: object) -> Tensor:
    fresh: dict[int, Tensor] = {}
    for function, arguments, results in steps:
        given, named = tree_map(lambda x: fresh.get(id(x), x), arguments)
        fresh.update(zip(map(id, results), _tensors_in(function(*given, **named)), strict=False))
    return fresh[id(wanted)]
