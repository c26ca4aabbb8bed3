"""What a model holds in the place of its dense mask."""

from typing import NoReturn

import torch

import raddle
from raddle._calls.attention import Options
from raddle._native import Error
from raddle.mask import Mask


def can_wait_for(x: torch.Tensor) -> bool:
    """Whether the host may read `x` now."""
    return not torch.compiler.is_compiling() and not (
        x.is_cuda and torch.cuda.is_current_stream_capturing()
    )


class _DenseMaskError(Error, AttributeError):
    """It is an AttributeError too, so that `hasattr(mask, "to")` is False."""


def _refuse_use(*_: object, **__: object) -> NoReturn:
    raise _DenseMaskError(
        "this model works on its mask as a tensor, which raddle.hf does not support"
    )


def _run_of(index: object, size: int) -> tuple[int, int]:
    """The first and the end of the entries that `index` takes from `size`."""
    if not isinstance(index, slice) or index.step not in (None, 1):
        _refuse_use()
    ends = 0 if index.start is None else index.start, size if index.stop is None else index.stop
    first, end = (max(n + size, 0) if n < 0 else min(n, size) for n in ends)
    return first, max(first, end)


class Structure:
    """A mask `[B,1,queries,keys]`. A model may pass it on or slice its rows, and nothing else.

    Row `i` has position `q_start + i`, and sees the keys that both `mask` and the booleans in
    `array` allow. If `array` is only padding on the left, `starts` has each sequence's first key.
    `chunk` is set if the mask cuts the whole row into chunks, whatever samples are packed in it.
    """

    # `generate` may hand it back to the model, which takes four axes to mean a finished mask.
    ndim = 4

    def __init__(
        self,
        queries: int,
        keys: int,
        q_start: int | torch.Tensor,
        mask: Mask | None,
        array: torch.Tensor | None,
        chunk: int | None = None,
        starts: torch.Tensor | None = None,
    ) -> None:
        self.queries, self.keys, self.q_start = queries, keys, q_start
        self.mask, self.array, self.chunk, self.starts = mask, array, chunk, starts
        # The number of queries before any were sliced off, and how many were cut from the front.
        self.whole_row, self.rows_cut = queries, 0
        self.bidirectional = mask is not None and mask._op == "band"
        self.options = self._options()
        # Every layer gets the same offsets of packed samples, and reading them waits for the GPU.
        self.checked_offsets: tuple[torch.Tensor, torch.Tensor] | None = None

    def by_slot(self) -> Mask:
        """All of the mask, for positions that count padding too."""
        if self.array is None:
            return raddle.mask.band(None, None) if self.mask is None else self.mask
        array = raddle.mask.array(self.array)
        return array if self.mask is None else self.mask & array

    def _options(self) -> Options:
        if self.mask is None:
            return {} if self.array is None else {"mask": self.by_slot()}
        if self.starts is not None:
            q_start = self.q_start - self.starts
            return {"mask": self.mask, "q_start": q_start, "kv_starts": self.starts}
        if (
            not torch.compiler.is_compiling()
            and self.array is None
            and type(self.q_start) is int
            and self.q_start >= self.keys - 1
            and self.mask == raddle.mask.causal()
        ):
            # Every query comes after every key.
            return {}
        return {"mask": self.by_slot(), "q_start": self.q_start}

    def __getitem__(self, index: object) -> "Structure":
        """Gemma 4 takes `mask[:, :, -n:, :]` for the layers that need only the last n tokens."""
        given = index if isinstance(index, tuple) else (index,)
        if given and given[0] is Ellipsis:
            given = (slice(None),) * (5 - len(given)) + given[1:]
        if len(given) > 4:
            _refuse_use()
        batch, head, rows, keys = given + (slice(None),) * (4 - len(given))
        for whole in (batch, head):
            if not isinstance(whole, slice) or (whole.start, whole.stop, whole.step) != (None,) * 3:
                _refuse_use()
        if _run_of(keys, self.keys) != (0, self.keys):
            _refuse_use()
        first, end = _run_of(rows, self.queries)
        array = self.array
        if array is not None and self.mask is None:
            array = array[:, :, first:end]
        part = Structure(
            end - first,
            self.keys,
            self.q_start + first,
            self.mask,
            array,
            self.chunk,
            self.starts,
        )
        part.whole_row, part.rows_cut = self.whole_row, self.rows_cut + first
        return part

    def __eq__(self, other: object) -> bool:
        # The default would answer `mask == 0` with False, and the model would go on unmasked.
        if isinstance(other, int | float | torch.Tensor):
            _refuse_use()
        return self is other

    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        _refuse_use()

    __getattr__ = __setitem__ = __neg__ = __invert__ = _refuse_use
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse_use
    __and__ = __rand__ = __or__ = __ror__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse_use
