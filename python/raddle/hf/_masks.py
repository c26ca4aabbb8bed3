"""The mask functions of `transformers`, as Raddle's masks."""

import functools
import operator
from collections.abc import Callable
from typing import cast

import torch
from transformers import PreTrainedConfig, masking_utils

import raddle
from raddle._native import Error
from raddle.hf._keywords import NO_WEIGHTS
from raddle.hf._structure import Structure, can_wait_for
from raddle.mask import Mask

MaskFunction = Callable[[int, int, int, int], bool]

_TRACES_CLOSURES = torch.__version__ >= "2.16"
_RESTARTS = "remap_positions_for_packed_sequence"


def _maker_of(function: MaskFunction) -> str:
    """The function of `masking_utils` that returned this closure, or "" for any other."""
    own = getattr(function, "__module__", None) == masking_utils.__name__
    return function.__qualname__.split(".")[0] if own and function.__closure__ else ""


def _has_part(function: MaskFunction, maker: str) -> bool:
    """Whether it is the `and_masks` of a function from `maker`, and others."""
    if torch.compiler.is_compiling() and not _TRACES_CLOSURES:
        return False
    if _maker_of(function) != "and_masks" or not (cells := function.__closure__):
        return False
    parts = cells[function.__code__.co_freevars.index("mask_functions")].cell_contents
    return maker in [_maker_of(part) for part in parts]


def _translate(function: MaskFunction, kv_offset: int, packed: bool = False) -> Mask | None:
    """The mask of a function that the library made, for keys from `kv_offset` on; else None.

    If `packed`, it need be right only within each document.
    """
    if function is masking_utils.causal_mask_function:
        return raddle.mask.causal()
    if function is getattr(masking_utils, "bidirectional_mask_function", None):
        return raddle.mask.band(None, None)
    if (torch.compiler.is_compiling() and not _TRACES_CLOSURES) or not (
        maker := _maker_of(function)
    ):
        return None
    names, cells = function.__code__.co_freevars, function.__closure__ or ()
    given = {name: cells[i].cell_contents for i, name in enumerate(names)}
    if maker in ("and_masks", "or_masks"):
        packed = packed or _has_part(function, "packed_sequence_mask_function")
        found = [_translate(part, kv_offset, packed) for part in given["mask_functions"]]
        parts = [part for part in found if part is not None]
        join = operator.and_ if maker == "and_masks" else operator.or_
        return functools.reduce(join, parts) if parts and len(parts) == len(found) else None
    if maker == _RESTARTS:
        # Within a document, positions are as far apart as slots.
        inner = _translate(given["mask_function"], kv_offset)
        return inner if packed and inner is not None and inner._follows_distances else None
    if maker == "sliding_window_overlay":
        return raddle.mask.band(given["sliding_window"] - 1, None)
    if maker == "sliding_window_bidirectional_overlay":
        return raddle.mask.band(given["sliding_window"], given["sliding_window"])
    if maker == "packed_sequence_mask_function":
        return raddle.mask.document(given["packed_sequence_mask"][:, kv_offset:])
    if maker == "chunked_overlay" and not torch.compiler.is_compiling():
        shift, size = raddle.table(kv_offset - given["left_padding"]), given["chunk_size"]
        return raddle.mask.where(
            lambda b, h, p, j: (j + shift[b]) // size == (p + shift[b]) // size
        )
    return None


def describe_mask(
    *,
    batch_size: int,
    kv_length: int,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | Structure | None = None,
    config: PreTrainedConfig | None = None,
    **more: torch.Tensor | int | None,
) -> Structure:
    """Takes what `masking_utils.sdpa_mask` does. `attention_mask` is False for padding."""
    if isinstance(attention_mask, Structure):
        return attention_mask
    if getattr(config, "output_attentions", False):
        raise Error(NO_WEIGHTS)
    # Earlier releases give the queries' positions, instead of the first and their number.
    positions = more.get("cache_position")
    q_offset: torch.Tensor | int | None
    if "q_offset" not in more and isinstance(positions, torch.Tensor):
        q_offset, queries = positions[0], positions.shape[0]
    else:
        q_offset, queries = more.get("q_offset", 0), cast("int", more["q_length"])
    assert q_offset is not None and queries is not None
    q_start = q_offset - kv_offset
    if isinstance(q_start, torch.Tensor):
        q_start = q_start.expand(batch_size).contiguous()
    chunk = getattr(config, "attention_chunk_size", None)
    if more.get("local_size") != chunk or _has_part(mask_function, _RESTARTS):
        chunk = None

    mask = _translate(mask_function, kv_offset)
    if mask is None:
        dense = masking_utils.sdpa_mask(
            batch_size=batch_size,
            kv_length=kv_length,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            **more | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False},
        )
        return Structure(queries, kv_length, q_start, None, dense, chunk)
    if attention_mask is None:
        return Structure(queries, kv_length, q_start, mask, None, chunk)
    kept = torch.nn.functional.pad(
        attention_mask[:, kv_offset : kv_offset + kv_length],
        (0, max(kv_offset + kv_length - max(attention_mask.shape[1], kv_offset), 0)),
    )
    if can_wait_for(kept) and kept.all():
        return Structure(queries, kv_length, q_start, mask, None, chunk)
    # Padding on the left alone moves every position alike, which changes no band.
    left = can_wait_for(kept) and mask._follows_distances and (kept[:, 1:] >= kept[:, :-1]).all()
    starts = kv_length - kept.sum(1) if left else None
    return Structure(queries, kv_length, q_start, mask, kept[:, None, None], chunk, starts)
