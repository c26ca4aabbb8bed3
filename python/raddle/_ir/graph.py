"""Records calls as a program and its inputs. An eager call is a graph of one op."""

import sys
from collections.abc import Container, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple, Protocol, cast

from raddle import _native
from raddle._arguments.arrays import (
    CPU,
    NOWHERE,
    Array,
    Shared,
    describe,
    describe_indices,
    describe_table,
    is_torch,
    warn_if_immutable,
)
from raddle._arguments.numbers import clamped_integer
from raddle._arguments.protocols import ArrayT, Out
from raddle._arguments.traced import Owner, Result, bare
from raddle._ir.program import Op, Program, Value, function_for
from raddle._ir.types import FLOATS, Type, cache_type, is_strided, tensor_type
from raddle._native import Error
from raddle._run.memory import memory_like
from raddle._run.streams import handle_of
from raddle._run.targets import chosen_target

_EVERY_AXIS = range(64)


class _Number(Protocol):
    """An array without axes."""

    def item(self) -> float: ...


class Operand(NamedTuple):
    value: Value
    shape: tuple[int, ...]


class Attended(NamedTuple):
    """What a call of attention or of its gradient was given, for its plan."""

    q: tuple[int, ...]
    k: tuple[int, ...]
    value_dim: int
    element_bytes: int
    options: Mapping[str, object]
    copies: tuple[int, ...] = ()
    """The bytes of each array that is first copied to be aligned."""


def _shared_axes(array: Array, queries: int) -> list[int]:
    """The axes of heads and of queries along which a mask or a bias does not change.

    Their size of 1 is compiled in: all heads then share one block map, and a row is read only once.
    With one query, the size says nothing, and the code for a prompt's array serves.
    """
    heads, rows = len(array.shape) - 3, len(array.shape) - 2

    def repeats(axis: int) -> bool:
        return axis >= 0 and (array.shape[axis] == 1 or array.strides[axis] == 0)

    shared = [heads] if repeats(heads) else []
    if queries > 1 and repeats(rows) and array.shape[rows] in (1, queries):
        shared.append(rows)
    return shared


def check_token_axes(label: str, shape: tuple[int, ...], ragged: bool | None) -> None:
    forms = {4: "[batch, heads, length, head dim]", 3: "[tokens, heads, head dim]"}
    allowed = (4, 3) if ragged is None else (3,) if ragged else (4,)
    if len(shape) not in allowed:
        expected = " or ".join(f"{rank} axes: {forms[rank]}" for rank in allowed)
        remedy = "; with 3 axes, give q_offsets or kv_offsets" if len(shape) == 3 else ""
        raise Error(f"{label} has shape {list(shape)}, expected {expected}{remedy}")


def token_axes(rank: int, paged: bool) -> tuple[int, ...]:
    """The axes that count sequences, pages or tokens. A page's size is compiled in."""
    return (0, 2) if rank == 4 and not paged else (0,)


def check_cache(label: str, array: Array) -> None:
    """Refuses a cache that cannot be written."""
    if is_strided(array):
        raise Error(
            f"{label} is written and has a stride of {array.strides[-1]} along its last axis, "
            "which must be contiguous"
        )


class Graph:
    """Collects ops and their inputs, and runs them. With `static`, every size is compiled in."""

    def __init__(self, name: str, *, static: bool = False, target: str | None = None) -> None:
        self.name, self.static, self._target = name, static, target
        self.attended: dict[Op, Attended] = {}
        self.copied: list[tuple[str, int]] = []
        """The label of each array that it has copied, and how many ops it had by then."""
        self.places: dict[Value, Array] = {}
        """For a plan, the results that are given an `out`."""
        self.stream: int | None = None
        self.inputs: list[Array | int | float] = []
        self._values: list[Value] = []
        self.stale = self.writes = False
        self.limit = ""
        """Why its calls must run one by one, if the ops cannot say what they do."""
        self._ops: list[Op | str] = []
        self._first: tuple[object, Array] | None = None

    def use_stream(self, stream: object) -> None:
        if (handle := handle_of(stream)) is None:
            return
        if self.stream not in (None, handle):
            raise Error("stream differs from that of an earlier call, but a graph has one stream")
        self.stream = handle

    def scalar(self, label: str, number: float, real: str = "f32") -> Value:
        return self._input(label, number, Type(real if isinstance(number, float) else "i64"))

    def tensor(
        self, label: str, given: object, free: Container[int], *, always: bool = False
    ) -> Operand:
        """A small array, which is copied if its last axis has gaps.

        The sizes of the `free` axes are read at each call, and the others are compiled in. With
        `always`, that holds in a static graph too.
        """
        if found := self._result_in(label, given):
            return found
        array = self._note_copy(label, given, describe_indices(label, bare(given), self.stream))
        free = () if self.static and not always else free
        return self._array(label, given, array, tensor_type(array, free))

    def matrices(self, label: str, given: object) -> tuple[Operand, bool]:
        """`[E,K,N]`, and whether its value is the transpose, because `K` is the contiguous axis."""
        array = self._find(label, given)
        if len(array.shape) != 3:
            raise Error(f"{label} has shape {list(array.shape)}, expected 3 axes: [E,K,N]")
        if isinstance(array, Operand):
            return array, False
        (experts, depth, columns), (outer, down, across) = array.shape, array.strides
        transposed = across != 1 and columns > 1 and 0 not in array.shape
        if transposed and down != 1 and depth > 1:
            raise Error(
                f"{label} has strides {list(array.strides)}, but one of its last two axes must be "
                "contiguous"
            )
        if transposed:
            array = array._replace(shape=(experts, columns, depth), strides=(outer, across, down))
        value = self._array(label, given, array, tensor_type(array, ())).value
        return Operand(value, (experts, depth, columns)), transposed

    def tokens(
        self, label: str, given: object, *, ragged: bool | None = None, paged: bool | None = None
    ) -> Operand:
        """`[B,H,L,D]` or `[total,H,D]`. Unless `paged` is None, `[B,H,L,D]` becomes a cache."""
        array = self._find(label, given)
        check_token_axes(label, array.shape, ragged)
        if isinstance(array, Operand):
            return array
        if paged is not None and not ragged and array.element in FLOATS:
            return self._array(label, given, array, self._cache_type(array, paged))
        free = () if self.static else token_axes(len(array.shape), False)
        return self._array(label, given, array, tensor_type(array, free))

    def cache(self, label: str, given: object, *, paged: bool, written: bool) -> Operand:
        array = self._callers(label, given, written=written, codes=False)
        if len(array.shape) != 4 or array.element not in FLOATS:
            raise Error(
                f"{label} has shape {list(array.shape)} and holds {array.element}, expected "
                "[sequences or pages, heads, slots, head dim] of floats"
            )
        if written:
            check_cache(label, array)
        return self.array(label, given, array, self._cache_type(array, paged), apart=True)

    def stored(
        self, label: str, given: object, *, apart: bool = False, written: bool = False
    ) -> Array | Operand:
        """Describes an array that may hold codes. One that is `apart` cannot be a result."""
        found = None if apart else self._result_in(label, given)
        return found or self._callers(label, given, written=written, codes=True)

    def array(
        self, label: str, given: object, array: Array, type: Type, *, apart: bool = False
    ) -> Operand:
        """Makes `array`, which describes `given`, an input.

        Even under `jit`, each cache of a write is an input `apart`, so that the runtime checks
        whether two of them overlap.
        """
        if apart:
            return Graph._array(self, label, given, array, type)
        return self._array(label, given, array, type)

    def indices(self, label: str, given: object, *, or_number: bool = False) -> Value:
        if isinstance(given, Result):
            raise Error(f"{label} must hold integers of the caller's, but is the result of a call")
        given = bare(given)
        if or_number and getattr(given, "ndim", 0) == 0:
            return self.scalar(label, clamped_integer(label, given))
        array = describe_indices(label, given, self.stream)
        return self._array(
            label, given, array, tensor_type(array, () if self.static else _EVERY_AXIS)
        ).value

    def table(self, label: str, given: object, *, queries: int | None = None) -> Value:
        """An array that kernels index. With `queries`, it broadcasts to `[B,Hq,queries,Lk]`.

        `queries` is 0 if only the device knows their number.
        """
        if found := self._result_in(label, given):
            return found.value
        array = self._note_copy(label, given, describe_table(label, bare(given), self.stream))
        if not array.shape:
            raise Error(f"{label} has no axes, expected at least one")
        shared = [] if queries is None else _shared_axes(array, queries)
        free = () if self.static else [axis for axis in _EVERY_AXIS if axis not in shared]
        array = array._replace(
            shape=tuple(min(n, 1) if axis in shared else n for axis, n in enumerate(array.shape))
        )
        return self._array(label, given, array, tensor_type(array, free)).value

    def whole(self, label: str, given: object) -> Operand:
        """Such an array with all of its elements, even those that a stride of 0 repeats."""
        return self.tensor(label, given, _EVERY_AXIS)

    def captured(self, label: str, given: object) -> Value:
        """An array that a traced function reads.

        An array without axes becomes one of shape `[1]`, and may be on the CPU in a call on a GPU.
        """
        if getattr(given, "ndim", 1) != 0:
            return self.table(label, given)
        given = bare(given)
        # It stands for a number, which may be a model's parameter.
        if is_torch(given) and given.requires_grad and sys.modules["torch"].is_grad_enabled():
            given = given.detach()
        array = describe_indices(label, given, self.stream)
        if self._first and self._first[1].device[0] != CPU == array.device[0]:
            with memory_like(*self._first, self.stream) as memory:
                number = cast(_Number, given).item()
                return self.table(label, memory.number(label, number, array.dtype))
        array = array._replace(shape=(1,), strides=(1,))
        return self._array(label, given, array, tensor_type(array, (0,))).value

    def place_like(self, label: str, given: object) -> str:
        """Gives the graph the device of an array that is no input, and returns its type."""
        array = self._find(label, given)
        element = array.value.type.element if isinstance(array, Operand) else array.element
        if element not in FLOATS:
            raise Error(f"{label} holds {element}, expected f16, bf16, f32 or f64")
        if isinstance(array, Array):
            self._first = self._first or (bare(given), array)
        return element

    def result(self, label: str, type: Type, shape: tuple[int, ...] = ()) -> Operand:
        """A result for the op that is added next."""
        plain = Type(type.element, type.sizes)
        return Operand(Value(f"%{label}_of_{len(self._ops)}", plain, label), shape)

    def add(self, op: Op | str, attended: Attended | None = None) -> None:
        self._ops.append(op)
        if attended and isinstance(op, Op):
            self.attended[op] = attended

    def finish(self, results: Sequence[Operand], out: Out[ArrayT], call: str) -> Sequence[ArrayT]:
        """An array for each result of the last op. Under `jit`, these are stand-ins for arrays."""
        given = (
            list(out) if isinstance(out, tuple) else [out, *[None] * len(results)][: len(results)]
        )
        if len(given) != len(results):
            raise Error(f"out has {len(given)} arrays, but {call} has {len(results)} results")
        return cast(Sequence[ArrayT], self._deliver(results, given))

    def program(self, outputs: Sequence[Value]) -> Program:
        return Program(self.name, tuple(self._values), tuple(self._ops), tuple(outputs))

    def gpu(self) -> int | None:
        first = self._first and self._first[1]
        return first.device[1] if first and first.on_gpu else None

    def array_with_data(self) -> object:
        """The array whose library and device the results have, or None for a meta tensor."""
        return self._first[0] if self._first and self._first[1].device[0] != NOWHERE else None

    def target(self) -> str:
        first = self._first and self._first[1]
        if first and first.device[0] == NOWHERE and not self.static:
            # Only the checks of sizes will run.
            return "cpu"
        return (
            self._target
            or chosen_target()
            or (_native.gpu_target(first.device[1]) if first and first.on_gpu else "cpu")
        )

    def run(self, outputs: Sequence[Value], given: Sequence[object]) -> Sequence[object]:
        if not self._first:
            return []
        placed = [self._placed(*pair) for pair in zip(outputs, given, strict=True)]
        function = function_for(self.program(placed), self.target(), self.gpu())
        return function._run(*self._first, tuple(self.inputs), given, self.stream)

    def _placed(self, output: Value, array: object) -> Value:
        if array is None or not is_strided(describe(output.label, array, self.stream)):
            return output
        return output._replace(type=output.type._replace(strided=True))

    def _deliver(self, results: Sequence[Operand], given: Sequence[object]) -> Sequence[object]:
        return self.run([result.value for result in results], given)

    def _find(self, label: str, given: object) -> Array | Operand:
        return self._result_in(label, given) or describe(label, bare(given), self.stream)

    def _callers(self, label: str, given: object, *, written: bool, codes: bool) -> Array:
        if isinstance(given, Result):
            raise Error(f"{label} must be an array of the caller's, not the result of a call")
        array = describe(label, bare(given), self.stream, written=written, codes=codes)
        if written:
            warn_if_immutable(label, bare(given))
            self.writes = True
        return array

    def _result_in(self, label: str, given: object) -> Operand | None:
        """The result of an earlier op that `given` is, or that was written to it."""
        if isinstance(given, Result):
            raise Error(
                f"{label} is a result within a raddle.jit function, which only the calls of that "
                "function's graph can take"
            )
        return None

    def _note_copy(self, label: str, given: object, array: Array) -> Array:
        """Marks the graph as `stale` if `array` is a copy of floats that an op may write.

        The copy is made now, before the graph runs, so it would miss that write.
        """
        copied = not isinstance(array.owner, Shared) and array.owner is not bare(given)
        self.stale |= self.writes and copied and array.element in FLOATS
        if copied and len(array.shape) > 1 and array.element not in ("i32", "i64"):
            self.copied.append((label, len(self._ops)))
        return array

    def _cache_type(self, array: Array, paged: bool) -> Type:
        return cache_type(array, () if self.static else token_axes(4, paged), paged)

    def _array(self, label: str, given: object, array: Array, type: Type) -> Operand:
        self._first = self._first or (bare(given), array)
        return Operand(self._input(label, array, type), array.shape)

    def _input(self, label: str, given: Array | float, type: Type) -> Value:
        name = label.split()[-1].replace("[", "_").removesuffix("]")
        self.inputs.append(given)
        misaligned = self.static and isinstance(given, Array) and given.is_misaligned
        self._values.append(Value(f"%{name}_{len(self._values)}", type, label, misaligned))
        return self._values[-1]


class TracedGraph(Graph):
    """The graph of a function under `jit`. Its ops run when that function has returned."""

    def __init__(
        self, owner: Owner, name: str = "graph", *, static: bool = False, target: str | None = None
    ) -> None:
        """`owner` is what its Results belong to."""
        super().__init__(name, static=static, target=target)
        self._owner = owner
        self.results: list[Operand] = []
        """What each Result stands for, by its number."""
        self._known: dict[Hashable, Operand] = {}
        self.written: dict[Hashable, tuple[Operand, object]] = {}
        """For each array given as `out`, the last result that goes to it."""

    def scalar(self, label: str, number: int | float, real: str = "f32") -> Value:
        # Equal sizes and starts are one input, so that layers can share their masks.
        if isinstance(number, float):
            return super().scalar(label, number, real)
        if (label, number) not in self._known:
            self._known[label, number] = Operand(super().scalar(label, number), ())
        return self._known[label, number].value

    def _deliver(self, results: Sequence[Operand], given: Sequence[object]) -> Sequence[object]:
        places = set()
        for result, array in zip(results, given, strict=True):
            if array is None:
                continue
            if isinstance(array, Result):
                raise Error("out must be an array of the caller's, not the result of a call")
            place = describe(result.value.label, bare(array), self.stream, written=True)
            if (place.shape, place.element) != (
                result.shape,
                result.value.type.element,
            ) or _identity(place) in places:
                raise Error(
                    f"{result.value.label} has shape {list(place.shape)} and holds "
                    f"{place.element}, expected an array of its own, of {list(result.shape)} and "
                    f"{result.value.type.element}"
                )
            places.add(_identity(place))
            self.places[result.value] = place
            self.writes = True
            self.written[_identity(place)] = result, bare(array)
        return [self._stand_in(r) if g is None else g for r, g in zip(results, given, strict=True)]

    def _stand_in(self, result: Operand) -> Result:
        self.results.append(result)
        return Result(self._owner, (len(self.results) - 1, result.shape, result.value.type.element))

    def _result_in(self, label: str, given: object) -> Operand | None:
        if isinstance(given, Result):
            if given._owner is not self._owner:
                raise Error(f"{label} is a result of another call of a raddle.jit function")
            return self.results[given._number]
        if not self.written or "int" in str(getattr(bare(given), "dtype", "")):
            return None
        written = self.written.get(_identity(describe(label, bare(given), self.stream, codes=True)))
        return written[0] if written else None

    def _array(self, label: str, given: object, array: Array, type: Type) -> Operand:
        # An array is one input however often it is used, so that ops by the same angles can fuse.
        key = _identity(array), type
        if key not in self._known:
            self._known[key] = super()._array(label, given, array, type)
        return self._known[key]


def _identity(array: Array) -> Hashable:
    # Empty arrays, and those with no data, share an address.
    return array[:-1], id(array.owner) if 0 in array.shape or not array.address else None


building: ContextVar[TracedGraph | None] = ContextVar("building", default=None)


def graph_for(call: str, stream: object) -> Graph:
    """The graph of a function under `jit` that is being built, or else a new one."""
    graph = building.get() or Graph(call)
    graph.use_stream(stream)
    return graph
