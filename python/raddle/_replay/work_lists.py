"""`WorkList`, with which the layers of one step share the list of their work."""

import sys
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from raddle._arguments.arrays import describe_indices, is_cupy, is_torch
from raddle._arguments.views import first_array
from raddle._native import Error, settings, summarize
from raddle._replay import shortcuts

_ENTRY_WORDS = 8
_MOST_CUTS = 4096
"""The most entries that balancing adds: four blocks on each of 1,024 multiprocessors."""


class WorkList:
    """Lets calls of `attention` on one batch plan their work once, and not once each.

    Make a new one for each step of a model, and pass it to every layer as `work`. The first call
    lists the batch's work on the device. Later calls with the same options and shapes, and the same
    `q_offsets`, take that list, so those offsets must not change in between. The calls must be on
    one stream.
    """

    def __init__(self) -> None:
        self._lists: dict[Hashable, object] = {}

    def _call(
        self, call: Callable[..., object], arguments: tuple[object, ...], named: dict[str, object]
    ) -> object:
        del named["work"]
        given = dict(zip("qkv", arguments, strict=False)) | named
        key = _key_of(_like(given.get("q")), arguments, named)
        known = self._lists.get(key)
        lists = (
            new_lists(given.get("q"), given.get("k"), given)
            if known is None
            else Lists(known, listed=True)
        )
        result = call(*arguments, **named, work=lists)
        if key is not None:
            self._lists[key] = lists.array
        return result


class Lists:
    """What a WorkList stands for in one call: an array, which an earlier call may have `listed`."""

    def __init__(self, array: object, listed: bool) -> None:
        self.array, self.listed = array, listed
        self._summary = ("lists", listed), (array,)


shortcuts.facts_of[Lists] = None


def _like(q: object) -> object:
    like = first_array(q)
    if not (is_torch(like) or is_cupy(like) or isinstance(like, np.ndarray)):
        raise Error("work needs a q of NumPy, PyTorch or CuPy, and cannot be used under raddle.jit")
    return like


def new_lists(q: object, k: object, options: Mapping[str, object]) -> Lists:
    return Lists(_empty(_like(q), _count_rows(q, k, options.get("q_offsets"))), listed=False)


def _key_of(like: object, arguments: tuple[object, ...], named: dict[str, object]) -> Hashable:
    """It is equal for calls that make equal lists, and None if that cannot be told."""
    offsets = named.get("q_offsets")
    if is_torch(offsets):
        address = offsets.data_ptr()
    else:
        address = offsets is not None and describe_indices("q_offsets", offsets, None).address
    # A captured call has not run, and a replay does not repeat one that was not captured.
    cuda = sys.modules["torch"].cuda if is_torch(like) and like.is_cuda else None
    start = settings(), address, cuda and cuda.is_current_stream_capturing()
    # A library's first array has no key.
    for _ in range(2):
        try:
            return summarize(
                start, arguments, named, [], None, shortcuts.facts_of, shortcuts.summarize_other
            )
        except shortcuts.WITHOUT_A_KEY:
            continue
    return None


def _count_rows(*arrays: object) -> int:
    """A bound on the entries of all three lists. Bad shapes are refused by the call."""
    q, k, offsets = (list(getattr(x, "shape", [])) for x in arrays)
    if len(q) < 3 or len(k) < 2:
        return 0
    tokens = q[0] * (q[2] if len(q) == 4 else 1)
    sequences = 2 + (offsets[0] if offsets else q[0])
    # A query has at most an entry on the tiled route and one in the merge, and its heads fill
    # blocks of 16 rows or more on the split route.
    return int(tokens * (3 + q[1] // max(k[1], 1) // 16) + 2 * sequences + _MOST_CUTS)


def _empty(like: object, rows: int) -> object:
    shape = rows, _ENTRY_WORDS
    if is_torch(like):
        return like.new_empty(shape, dtype=sys.modules["torch"].int32)
    if is_cupy(like):
        with like.device:
            return sys.modules["cupy"].empty(shape, np.int32)
    return np.empty(shape, np.int32)
