"""A model's masks as Raddle's, and its attention."""

import functools
import operator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers import masking_utils

import raddle
from raddle._native import Error
from raddle.mask import Mask
from raddle.torch._calls import attention_by_token, autocast

# Any other tensor among a call's options may change its result.
_KNOWN_TENSORS = frozenset(
    (
        "position_bias",
        "s_aux",
        "position_ids",
        "cache_position",
        "cu_seq_lens_q",
        "cu_seq_lens_k",
        "max_length_q",
        "max_length_k",
        "seq_idx",
        "token_type_ids",
        "num_items_in_batch",
        "labels",
        "shift_labels",
    )
)


_TRACES_CLOSURES = torch.__version__ >= "2.16"


class _DenseMaskError(Error, AttributeError):
    pass


def _refuse_use(*_: Any, **__: Any) -> NoReturn:
    raise _DenseMaskError(
        "this model works on its mask as a tensor, which raddle.hf does not support"
    )


@dataclass
class Structure:
    """What stands in the place of a model's dense mask."""

    mask: Mask | None
    q_start: Any = None
    kv_starts: Any = None
    # `generate` may hand it back to the model, which takes four axes to mean a finished mask.
    ndim: int = 4

    __getattr__ = __getitem__ = __add__ = __radd__ = __rsub__ = __mul__ = __rmul__ = _refuse_use
    __invert__ = __lt__ = __torch_function__ = _refuse_use


def _maker_of(function: Any) -> str:
    own = getattr(function, "__module__", None) == masking_utils.__name__
    return str(function.__qualname__).split(".")[0] if own and function.__closure__ else ""


def _translate(function: Any, kv_offset: int, packed: bool = False) -> Mask | None:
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
    names = function.__code__.co_freevars
    given = {name: function.__closure__[i].cell_contents for i, name in enumerate(names)}
    if maker in ("and_masks", "or_masks"):
        if maker == "and_masks" and "packed_sequence_mask_function" in [
            _maker_of(part) for part in given["mask_functions"]
        ]:
            packed = True
        found = [_translate(part, kv_offset, packed) for part in given["mask_functions"]]
        parts = [part for part in found if part is not None]
        join = operator.and_ if maker == "and_masks" else operator.or_
        return functools.reduce(join, parts) if parts and len(parts) == len(found) else None
    if maker == "remap_positions_for_packed_sequence":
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


def _can_wait_for(x: Any) -> bool:
    return not torch.compiler.is_compiling() and not (
        x.is_cuda and torch.cuda.is_current_stream_capturing()
    )


def describe_mask(**given: Any) -> Structure:
    padding, batch, keys = given.get("attention_mask"), given["batch_size"], given["kv_length"]
    if isinstance(padding, Structure):
        return padding
    kv_offset = given.get("kv_offset", 0)
    # Earlier releases give the queries' positions instead of the first.
    q_offset = (
        given["cache_position"][0]
        if "q_offset" not in given and "cache_position" in given
        else given.get("q_offset", 0)
    )
    mask = _translate(given.get("mask_function", masking_utils.causal_mask_function), kv_offset)
    if mask is None:
        no_skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return Structure(raddle.mask.array(masking_utils.sdpa_mask(**given | no_skips)))
    q_start = q_offset - kv_offset
    if isinstance(q_start, torch.Tensor):
        q_start = q_start.expand(batch).contiguous()
    if padding is None:
        return Structure(mask, q_start)

    kept = torch.nn.functional.pad(
        padding[:, kv_offset : kv_offset + keys],
        (0, max(kv_offset + keys - max(padding.shape[1], kv_offset), 0)),
    )
    if _can_wait_for(kept):
        if kept.all():
            return Structure(mask, q_start)
        # Padding on the left alone moves every position alike, which changes no band.
        if mask._follows_distances and (kept[:, 1:] >= kept[:, :-1]).all():
            starts = keys - kept.sum(1)
            return Structure(mask, q_start - starts, starts)
    return Structure(mask & raddle.mask.array(kept[:, None, None]), q_start)


def attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Any, None]:
    if options.get("dropout"):
        raise Error(
            f"dropout is {options['dropout']}, but Raddle has no dropout; call model.eval()"
        )
    if options.get(
        "output_attentions", getattr(getattr(module, "config", None), "output_attentions", False)
    ):
        raise Error(
            'Raddle stores no attention weights; for those, use attn_implementation="eager"'
        )
    if options.get("cu_seq_lens_q") is not None and not isinstance(attention_mask, Structure):
        raise Error("packed sequences need the model's own mask, or position_ids that start again")
    for name, x in options.items():
        # A model that gives `indices` has also made them into a dense mask.
        covered = name == "indices" and isinstance(attention_mask, torch.Tensor)
        if isinstance(x, torch.Tensor) and name not in _KNOWN_TENSORS and not covered:
            raise Error(f"the model gives its attention {name!r}, which raddle.hf does not know")
    bias, structure = options.get("position_bias"), attention_mask
    if attention_mask is None:
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        structure = (
            Structure(raddle.mask.causal(), 0) if causal and query.shape[2] > 1 else Structure(None)
        )
    elif not isinstance(attention_mask, Structure):
        dense = attention_mask[..., : key.shape[2]]
        structure = Structure(raddle.mask.array(dense) if dense.dtype == torch.bool else None)
        if dense.dtype != torch.bool:
            bias = dense if bias is None else bias + dense
    out = attention_by_token(
        *autocast(query, key, value),
        mask=structure.mask,
        q_start=structure.q_start,
        kv_starts=structure.kv_starts,
        scale=options.get("scaling"),
        softcap=options.get("softcap"),
        bias=bias,
        sinks=options.get("s_aux"),
    )
    return out, None
