"""Random sequences, in caches that hold NaN, or page -1, wherever nothing may be read."""

import math

import numpy as np
from ml_dtypes import bfloat16

import raddle
from support import assert_close, exact_attention, mask_of, wide

# The order in memory of sequences or pages (b), heads (h), slots (s), K and V (k) and layers (l),
# and the elements before the first.
LAYOUTS = {
    "head-major": ("kbhs", 0),
    "token-major": ("kbsh", 0),
    "K and V interleaved": ("bskh", 0),
    "K and V in each block": ("bkhs", 0),
    "one layer": ("bslkh", 0),
    "heads outermost": ("khbs", 0),
    "slots outermost": ("ksbh", 0),
    "base offset": ("kbhs", 24),
    "odd base offset": ("kbsh", 3),
}
# Those that can only be read, since their channels (d) are not adjacent.
STRIDED = {"channels outside slots": ("kbhds", 0), "K and V by turns": ("bhsdk", 1)}


def empty_caches(backend, layout, shape, dtype):
    """A buffer of NaN, and the views of it that are K and V."""
    order, offset = (LAYOUTS | STRIDED)[layout]
    sizes = {**dict(zip("bhsd", shape, strict=True)), "k": 2, "l": 3}
    axes = list(order if "d" in order else order + "d")
    buffer = backend.nans(offset + math.prod(sizes[axis] for axis in axes), dtype)
    view = buffer[offset:].reshape([sizes[axis] for axis in axes])
    wanted = [axes.index(axis) for axis in "lkbhsd" if axis in axes]
    view = view.permute(wanted) if backend.on_gpu else view.transpose(wanted)
    return buffer, *(view[1] if "l" in axes else view)


def offsets_of(counts, first=0, index=np.int32):
    return np.cumsum([first, *counts]).astype(index)


def rows_of(ragged, begin, end):
    """Some rows of a ragged array, as a batch of one."""
    return ragged[None, begin:end].swapaxes(1, 2)


class Batch:
    """`lq` is a number, or a list for ragged queries. The layout "ragged" gives ragged keys."""

    def __init__(
        self,
        backend,
        rng,
        lengths,
        starts=None,
        *,
        lq=1,
        heads=(8, 2),
        dim=64,
        page=None,
        window=None,
        layout="head-major",
        index=np.int32,
        dtype=bfloat16,
        spare=3,
        listed=None,
    ):
        """`listed` has for each sequence the positions of the only keys that may be read."""
        self.backend, self.window, self.dtype = backend, window, dtype
        self.spans = list(zip(starts or [0] * len(lengths), lengths, strict=True))
        self.options, self.q_offsets = {}, None
        if isinstance(lq, list):
            # There are rows of NaN before the first sequence and after the last.
            self.options["q_offsets"] = self.q_offsets = offsets_of(
                lq, rng.choice([0, 2, 70]), index
            )
            self.q = backend.nans(
                (self.q_offsets[-1] + rng.choice([0, 3, 150]), heads[0], dim), dtype
            )
            self.q[self.q_offsets[0] : self.q_offsets[-1]] = backend.normal(
                rng, (sum(lq), heads[0], dim), dtype
            )
        else:
            self.q, lq = (
                backend.normal(rng, (len(lengths), heads[0], lq, dim), dtype),
                [lq] * len(lengths),
            )
        capacity = -(-(max(lengths) + spare) // (page or 1)) * (page or 1)
        self.clean = rng.standard_normal(
            (2, len(lengths), heads[1], capacity, dim), np.float32
        ).astype(dtype)
        slots = np.arange(capacity)
        live = np.array(
            [
                (slots >= max(a, z - n - window + 1 if window else 0)) & (slots < z)
                for (a, z), n in zip(self.spans, lq, strict=True)
            ]
        )
        for own, (first, _), positions in zip(live, self.spans, listed or (), strict=False):
            own &= np.isin(slots - first, positions)
        stored = np.where(live[:, None, :, None], self.clean, dtype(np.nan))
        if layout == "ragged":
            self._store_ragged(stored, index)
        else:
            self.options["kv_lengths"] = np.array(lengths, index)
            if starts:
                self.options["kv_starts"] = np.array(starts, index)
            self._store(self._page(rng, stored, live, page, index) if page else stored, layout)
        self.options = {name: backend.put(array.copy()) for name, array in self.options.items()}

    def _store_ragged(self, stored, index):
        pieces = [stored[:, b, :, a:z] for b, (a, z) in enumerate(self.spans)]
        self.options["kv_offsets"] = offsets_of([piece.shape[2] for piece in pieces], 2, index)
        padded = np.pad(
            np.concatenate(pieces, axis=2), [(0, 0), (0, 0), (2, 5), (0, 0)], constant_values=np.nan
        )
        self.k, self.v = self.backend.put(np.ascontiguousarray(padded.swapaxes(1, 2)))

    def _page(self, rng, stored, live, page, index):
        _, batch, heads, capacity, dim = stored.shape
        order = rng.permutation(batch * capacity // page)
        used = live.reshape(batch, -1, page).any(axis=2)
        self.options["page_table"] = np.where(used, order.reshape(batch, -1), -1).astype(index)
        pages = stored.reshape(2, batch, heads, -1, page, dim).swapaxes(2, 3)
        return pages.reshape(2, -1, heads, page, dim)[:, np.argsort(order)]

    def _store(self, stored, layout):
        _, self.k, self.v = empty_caches(self.backend, layout, stored.shape[1:], self.dtype)
        self.k[...], self.v[...] = self.backend.put(stored)

    def share(self, channels, cuts=()):
        """Makes v the first channels of k. With `cuts`, k is a concat of separate arrays."""
        if cuts:
            edges = list(map(slice, (0, *cuts), (*cuts, None)))
            self.k = raddle.concat([self.k[..., edge] * 1 for edge in edges])
        self.v, self.clean[1] = self.k[..., :channels], self.clean[0]
        return self

    def attend(self, mask=None, **options):
        rows, sums = tuple(self.q.shape[:-1]), float if self.dtype == np.float64 else np.float32
        self.out = (
            self.backend.nans((*rows, self.v.shape[-1]), self.dtype),
            self.backend.nans(rows, sums),
        )
        raddle.attention(
            self.q,
            self.k,
            self.v,
            mask=mask_of(self.window) if mask is None else mask,
            return_lse=True,
            out=self.out,
            **self.options,
            **options,
        )
        raddle.check()

    def sequence(self, array, b):
        return (
            array[b : b + 1]
            if self.q_offsets is None
            else rows_of(array, *self.q_offsets[b : b + 2])
        )

    def compare(self, sequences=None, q_start=None):
        for b in range(len(self.spans)) if sequences is None else sequences:
            k, v = self.clean[:, b : b + 1, :, slice(*self.spans[b])]
            out, lse = exact_attention(self.sequence(self.q, b), k, v, self.window, q_start=q_start)
            assert_close(self.sequence(self.out[0], b), out)
            np.testing.assert_allclose(
                wide(self.sequence(self.out[1], b)), lse, rtol=2e-5, atol=1e-4
            )
        if self.q_offsets is not None and sequences is None:
            for outside in (slice(self.q_offsets[0]), slice(self.q_offsets[-1], None)):
                assert (wide(self.out[0][outside]) == 0).all()
                assert (wide(self.out[1][outside]) == -np.inf).all()

    def check(self, **options):
        self.attend(**options)
        self.compare()
