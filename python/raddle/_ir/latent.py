"""Finds values that are the first channels of their keys, as those of latent attention are."""

from raddle._arguments.arrays import NOWHERE, Array, is_torch
from raddle._arguments.views import Quantized, extents_of, parts_of
from raddle._ir.graph import Graph, Operand
from raddle._ir.program import Op


def _start_of(array: Array) -> object:
    """A meta tensor has no address, but has a storage and a place in it."""
    if array.device[0] == NOWHERE and is_torch(array.owner):
        return array.owner.untyped_storage()._cdata, array.owner.storage_offset()
    return array.device, array.address


def _starts_alike(graph: Graph, of_keys: object, of_values: object) -> tuple[int, int] | None:
    """The sizes of two arrays' last axes, if they differ in nothing else."""
    whole, part = graph.stored("k", of_keys), graph.stored("v", of_values)
    if isinstance(whole, Operand) or isinstance(part, Operand):
        alike = isinstance(whole, Operand) and whole == part
    else:
        alike = (
            (_start_of(whole), whole.dtype) == (_start_of(part), part.dtype)
            and (len(whole.shape), whole.shape[:-1]) == (len(part.shape), part.shape[:-1])
            and 0 not in whole.shape
            # The stride of an axis of one element may be anything.
            and all(
                n == 1 or a == b
                for n, a, b in zip(part.shape, whole.strides, part.strides, strict=True)
            )
        )
    return ((1, *whole.shape)[-1], (1, *part.shape)[-1]) if alike else None


def _leading_channels(graph: Graph, key: object, value: object) -> tuple[int, int] | None:
    """The channels of a part of k and of a part of v, if the second's are the first's first."""
    if not isinstance(key, Quantized) or not isinstance(value, Quantized):
        plain = not isinstance(key, Quantized) and not isinstance(value, Quantized)
        return _starts_alike(graph, key, value) if plain else None
    extents = extents_of(key.block, key.ndim)
    sizes = _starts_alike(graph, key.codes, value.codes)
    if (
        not sizes
        or key.transposed
        or value.transposed
        or (key.format, extents) != (value.format, extents_of(value.block, value.ndim))
    ):
        return None
    for whole, part in zip(key._summary[1][1:], value._summary[1][1:], strict=True):
        if isinstance(whole, float | None) or isinstance(part, float | None):
            if whole.__class__ is not part.__class__ or whole != part:
                return None
            continue
        # One scale for a whole row stands for other values than the first of several does.
        counts = _starts_alike(graph, whole, part)
        if not counts or counts[1] != min(counts[0], -(-sizes[1] // extents[-1])):
            return None
    return sizes


def shared_values(graph: Graph, k: object, keys: Operand, v: object) -> Operand | None:
    """v as a view of `keys`, which stands for k. None unless it is k's first channels."""
    channels, whole = 0, True
    if len(parts_of(v)) > len(parts_of(k)):
        return None
    for key, value in zip(parts_of(k), parts_of(v), strict=False):
        sizes = _leading_channels(graph, key, value)
        if not whole or not sizes or not 0 < sizes[1] <= sizes[0]:
            return None
        channels, whole = channels + sizes[1], sizes[1] == sizes[0]
    if channels == keys.shape[-1]:
        return keys
    of = keys.value.type
    type = of._replace(sizes=(*(of.sizes or ())[:-1], channels), strided=False)
    value = graph.result("v", type).value._replace(type=type)
    graph.add(Op("channels", (value,), (keys.value,)))
    return Operand(value, (*keys.shape[:-1], channels))
