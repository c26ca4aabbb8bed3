"""Adds a Quantized or a concat to a graph, as the op whose result stands for its values."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from raddle._arguments.arrays import CPU, DTYPES, ELEMENTS, Array
from raddle._arguments.numbers import real
from raddle._arguments.traced import bare
from raddle._arguments.views import (
    FOUR_BITS,
    Concat,
    Quantized,
    Shape,
    View,
    blocks_in,
    extents_of,
    facts,
    first_array,
    parts_of,
    plain_type,
    swapped,
)
from raddle._ir.graph import Graph, Operand, check_cache, check_token_axes, token_axes
from raddle._ir.program import Op, Value
from raddle._ir.types import Type, cache_type, tensor_type
from raddle._native import Error

_AT_RUN_TIME = None, None, None


class Use(NamedTuple):
    """How an op takes a view."""

    free: Container[int] = ()
    """The axes whose sizes are read at each call."""
    cache: bool = False
    paged: bool = False
    apart: bool = False
    """Whether its arrays are inputs of their own, as those of `Graph.cache` are."""
    written: bool = False
    swap: bool = False
    """Whether the op gets the view's transpose."""


def element_of(name: str) -> str:
    """MLIR's name for one of NumPy's types. Where the op will refuse that type, any serves."""
    return ELEMENTS[DTYPES.get(name, DTYPES["float32"])]


def _with_axes(array: Array, rank: int, swap: bool) -> Array:
    missing = rank - len(array.shape)
    shape, strides = (1,) * missing + array.shape, (0,) * missing + array.strides
    if swap:
        shape, strides = swapped(shape), swapped(strides)
    return array._replace(shape=shape, strides=strides)


def _as_it_is(graph: Graph, label: str, result: Operand, rank: int, swap: bool) -> Operand:
    """An op's result has no strides, with which its axes could be changed."""
    if not swap and len(result.shape) == rank:
        return result
    graph.limit = f"{label} is the result of a call, and is transposed or broadcast"
    shape = extents_of(result.shape, rank)
    shape = swapped(shape) if swap else shape
    return Operand(result.value._replace(type=Type(result.value.type.element, shape)), shape)


def _stored(graph: Graph, label: str, given: object, use: Use, rank: int = 0) -> Operand:
    """Codes, or a plain part of a concat. An array gets at least `rank` axes."""
    array = graph.stored(label, given, apart=use.apart, written=use.written)
    if isinstance(array, Operand):
        return _as_it_is(graph, label, array, len(array.shape), use.swap)
    array = _with_axes(array, max(len(array.shape), rank), use.swap)
    if use.written:
        check_cache(label, array)
    free = () if graph.static else use.free
    type = cache_type(array, free, use.paged) if use.cache else tensor_type(array, free)
    return graph.array(label, given, array, type, apart=use.apart)


def numbers(graph: Graph, label: str, given: object, of: Type, blocks: Shape, use: Use) -> Value:
    """Scales, zeros or factors, which broadcast to the `blocks` of an array of the type `of`."""
    if isinstance(given, float):
        return graph.scalar(label, given)
    array = graph.stored(label, given, apart=use.apart, written=use.written)
    if isinstance(array, Operand):
        return _as_it_is(graph, label, array, len(blocks), use.swap).value
    if not array.shape and array.device[0] == CPU and graph.gpu() is not None:
        # PyTorch too takes such an array for a number.
        number = real(label, bare(given))
        if array.element == "ui8" and label.endswith("scales"):
            number = float("nan") if number == 255 else 2.0 ** (number - 127)
        return graph.scalar(label, number)
    own = extents_of((0,) * len(array.shape), len(blocks))
    added = swapped(own) if use.swap else own
    array = _with_axes(array, len(blocks), use.swap)
    if not use.written and 0 not in array.shape:
        # An axis that only repeats is one that broadcasts.
        steps = zip(array.shape, array.strides, strict=True)
        array = array._replace(shape=tuple(n if step else 1 for n, step in steps))
    # A size of 1 is compiled in only if it is known to broadcast, and not for a batch of one.
    free = [
        axis
        for axis, size in enumerate(of.sizes or ())
        if size is None and array.shape[axis] == blocks[axis] and (use.written or not added[axis])
    ]
    type = tensor_type(array, free)._replace(strides=_AT_RUN_TIME if of.strides else ())
    return graph.array(label, given, array, type, apart=use.apart).value


def block_word(extents: Shape, of: Type, shared: Sequence[Value]) -> str:
    """The block of an array of the type `of`, whose scales and zeros are `shared`.

    Spellings with one meaning give one word, and so compile once.
    """
    arrays = [value.type.sizes for value in shared if value.type.sizes is not None]
    block = []
    for axis, (extent, size) in enumerate(zip(extents, of.sizes or (), strict=True)):
        if shared and all(sizes[axis] == 1 for sizes in arrays):
            extent = size if size and arrays and axis == len(extents) - 1 else 1
        block.append(min(extent, size or extent))
    return f"block({block})" if max(block) > 1 else ""


def _check_writable(label: str, view: Quantized) -> None:
    if view.factor is not None:
        raise Error(f"{label} is written, so it cannot have a factor")
    if view.scaling == "fixed":
        return
    about = f"{label} is written with scaling={view.scaling!r}"
    if view.transposed or max(view.block[:-1], default=1) > 1:
        raise Error(f"{about}, so each of its blocks must lie within one row")
    if isinstance(view.scales, float):
        raise Error(f"{about}, so its scales must be an array, and not a number")
    shape, dtype = facts("scales", view.scales)
    # Without `block`, a row that has one scale is one block.
    by_row = not view.block and shape[-1:] in ((), (1,))
    wanted = (*view.shape[:-1], 1) if by_row else blocks_in(view.shape, view.block)
    if extents_of(shape, 4) != wanted:
        raise Error(
            f"{about}, so its scales need an entry for each slot, head and block, {list(wanted)}, "
            f"but have shape {list(shape)}"
        )
    types = ("float32", "float8_e8m0fnu", "uint8") if view.scaling == "pow2" else ("float32",)
    if dtype not in types:
        raise Error(f"{about}, so its scales must hold {' or '.join(types)}, but hold {dtype}")


def _view(graph: Graph, label: str, type: Type, shape: Shape) -> Operand:
    value = graph.result(label.split()[-1], type).value
    return Operand(value._replace(type=type, label=label), shape)


def _quantized(graph: Graph, label: str, view: Quantized, element: str, use: Use) -> Operand:
    if use.written:
        _check_writable(label, view)
    use = use._replace(swap=use.swap != view.transposed)
    codes = _stored(graph, f"{label}'s codes", view.codes, use)
    rank = len(codes.shape)
    packed = rank - 1 - use.swap if view.format in FOUR_BITS else None
    shape = tuple(2 * n if axis == packed else n for axis, n in enumerate(codes.shape))
    sizes = zip(codes.value.type.sizes or (), shape, strict=True)
    type = Type(
        element,
        tuple(None if size is None else n for size, n in sizes),
        _AT_RUN_TIME if codes.value.type.strides else (),
    )
    extents = extents_of(view.block, rank)
    extents = swapped(extents) if use.swap else extents
    chooses = use.written and view.scaling != "fixed"
    groups = {
        name: numbers(
            graph,
            f"{label}'s {name}",
            given,
            type,
            shape if name == "factor" else blocks_in(shape, extents),
            use._replace(written=chooses),
        )
        for name, given in (("scales", view.scales), ("zeros", view.zeros), ("factor", view.factor))
        if given is not None
    }
    words = (
        block_word(extents, type, [x for name, x in groups.items() if name != "factor"]),
        f"packed({packed})" if packed == rank - 2 else "",
        f"scaling {view.scaling}" if chooses else "",
    )
    result = _view(graph, label, type, shape)
    listed = tuple((name, (value,)) for name, value in groups.items())
    graph.add(Op(f"quantized {view.format}", (result.value,), (codes.value,), listed, words))
    return result


def record_view(graph: Graph, label: str, view: View, element: str, use: Use) -> Operand:
    """Its values have the type of its plain parts, or without any the type `element`."""
    if isinstance(view, Quantized):
        return _quantized(graph, label, view, element, use)
    if plain := plain_type(label, view):
        element = element_of(plain)
    parts = [
        _quantized(graph, f"part {i} of {label}", part, element, use)
        if isinstance(part, Quantized)
        else _stored(graph, f"part {i} of {label}", part, use)
        for i, part in enumerate(view.parts)
    ]
    types = [part.value.type for part in parts]
    shape = swapped(view.shape) if use.swap else view.shape
    joined = len(shape) - 1 - use.swap
    sizes = tuple(
        None if all((type.sizes or ())[axis] is None for type in types) else n
        for axis, n in enumerate(shape)
    )
    strides = _AT_RUN_TIME if any(type.strides for type in types) else ()
    result = _view(graph, label, Type(element, sizes, strides), shape)
    words = (f"axis({joined})",) if use.swap else ()
    graph.add(Op("concat", (result.value,), tuple(part.value for part in parts), words=words))
    return result


def _refuse_four_bits(label: str, view: View) -> None:
    for part in parts_of(view):
        if isinstance(part, Quantized) and part.format in FOUR_BITS:
            raise Error(
                f"{label} has format {part.format!r}, but keys and values need a format of 8 "
                "bits: 'e4m3', 'e5m2' or 'int8'"
            )


def multiplied_as(label: str, view: Quantized) -> str:
    """The element type of a quantised q or x, which its call's results have too."""
    if view.format != "e4m3":
        raise Error(f"{label} has format {view.format!r}, but a quantised {label} must be 'e4m3'")
    return element_of(view.dtype)


def tokens(
    graph: Graph,
    label: str,
    given: object,
    element: str | None = None,
    *,
    ragged: bool | None = None,
    paged: bool | None = None,
) -> Operand:
    """`Graph.tokens`, for a view too. Without `element`, it cannot have quantised parts."""
    if not isinstance(given, Quantized | Concat):
        return graph.tokens(label, given, ragged=ragged, paged=paged)
    if element is None and any(isinstance(part, Quantized) for part in parts_of(given)):
        raise Error(f"{label} must be a plain array or a concat of such, but holds a Quantized")
    _refuse_four_bits(label, given)
    if isinstance(given, Concat) and len(given.parts) == 1:
        # A slice of a concat is often one part, which is read faster as itself.
        return tokens(graph, label, given.parts[0], element, ragged=ragged, paged=paged)
    check_token_axes(label, given.shape, ragged)
    free = token_axes(given.ndim, bool(paged))
    use = Use(free, cache=paged is not None and not ragged, paged=bool(paged))
    return record_view(graph, label, given, element or "", use)


def cache(
    graph: Graph, label: str, given: object, other: object, *, paged: bool, written: bool
) -> Operand:
    """`Graph.cache`, for a view too. `other` is what it is written from, or copied to."""
    if not isinstance(given, Quantized | Concat):
        return graph.cache(label, given, paged=paged, written=written)
    _refuse_four_bits(label, given)
    if given.ndim != 4:
        raise Error(
            f"{label} has shape {list(given.shape)}, expected "
            "[sequences or pages, heads, slots, head dim]"
        )
    element = element_of(plain_type(f"what goes with {label}", other) or "float32")
    use = Use(token_axes(4, paged), cache=True, paged=paged, apart=True, written=written)
    return record_view(graph, label, given, element, use)


def _numbers_by_slot(label: str, view: Quantized, pages: bool) -> Iterator[tuple[str, object]]:
    """The scales and factors that must move with a slot, or with a page."""
    moved = (0,) if pages else (0, 2)
    for name, given in (("scales", view.scales), ("factor", view.factor)):
        if given is None or isinstance(given, float):
            continue
        sizes = extents_of(facts(name, given)[0], 4)
        if all(sizes[axis] == 1 for axis in moved):
            continue
        if any(sizes[axis] != view.shape[axis] for axis in moved):
            each = "page" if pages else "slot"
            raise Error(
                f"{label}'s {name} has shape {list(sizes)}, so a {each} would change its values if "
                f"it moved; all {each}s must share the {name}, or each have its own"
            )
        yield f"{label}'s {name}", given


def arrays_by_slot(graph: Graph, label: str, given: object, *, pages: bool) -> list[Value]:
    """The arrays in which a cache has something of each slot, or page, as written caches."""
    if not isinstance(given, Quantized | Concat):
        return [graph.cache(label, given, paged=False, written=True).value]
    _refuse_four_bits(label, given)
    parts = parts_of(given)
    if given.ndim != 4 or any(isinstance(x, Quantized) and x.transposed for x in parts):
        raise Error(
            f"{label} has shape {list(given.shape)}, expected "
            "[sequences or pages, heads, slots, head dim], and no transpose"
        )
    named: list[tuple[str, object]] = []
    for i, part in enumerate(parts):
        own = f"part {i} of {label}" if len(parts) > 1 else label
        if isinstance(part, Quantized):
            named += [(f"{own}'s codes", part.codes), *_numbers_by_slot(own, part, pages)]
        else:
            named.append((own, part))
    use = Use(token_axes(4, False), cache=True, apart=True, written=True)
    return [_stored(graph, name, array, use, rank=4).value for name, array in named]


def matrices(graph: Graph, label: str, given: object, element: str) -> tuple[Operand, bool]:
    """`Graph.matrices`, for a view too."""
    if not isinstance(given, Quantized | Concat):
        return graph.matrices(label, given)
    shape, parts = given.shape, parts_of(given)
    if len(shape) != 3:
        raise Error(f"{label} has shape {list(shape)}, expected 3 axes: [E,K,N]")
    for part in parts:
        if isinstance(part, Quantized) and part.format in FOUR_BITS and not part.transposed:
            raise Error(
                f"{label} is [E,K,N] with codes of four bits that are packed along N, but they "
                "must be packed along K; store them as [E,N,K/2] and pass the Quantized's mT"
            )
    # Only a contiguous last axis is fast, so the first part decides which axis comes last.
    first = graph.stored(label, first_array(given))
    across = isinstance(first, Array) and first.strides[1] == 1 != first.strides[2]
    transposed = across != (isinstance(parts[0], Quantized) and parts[0].transposed)
    view = record_view(graph, label, given, element, Use(swap=transposed))
    return Operand(view.value, shape), transposed
