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

# The options of a model's call, under Raddle's names.
_TAKEN = {"scaling": "scale", "softcap": "softcap", "position_bias": "bias", "s_aux": "sinks"}
# These change nothing, or are part of the mask. Any other tensor may change the result.
_IGNORED = {
    "position_ids",
    "cache_position",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
    "seq_idx",
}
_IGNORED |= {
    "token_type_ids",
    "num_items_in_batch",
    "labels",
    "shift_labels",
    "use_cache",
    "sliding_window",
}


_NO_WEIGHTS = 'Raddle stores no attention weights; for those, use attn_implementation="eager"'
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

    options: dict[str, Any]
    """Of `raddle.attention`."""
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
    if getattr(given.get("config"), "output_attentions", False):
        raise Error(_NO_WEIGHTS)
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
        return Structure({"mask": raddle.mask.array(masking_utils.sdpa_mask(**given | no_skips))})
    q_start = q_offset - kv_offset
    if isinstance(q_start, torch.Tensor):
        q_start = q_start.expand(batch).contiguous()
    plain: dict[str, Any] = {"mask": mask, "q_start": q_start}
    if not torch.compiler.is_compiling() and type(q_start) is int and q_start >= keys - 1:
        # Every query comes after every key.
        plain = {} if mask == raddle.mask.causal() else plain
    if padding is None:
        return Structure(plain)

    kept = torch.nn.functional.pad(
        padding[:, kv_offset : kv_offset + keys],
        (0, max(kv_offset + keys - max(padding.shape[1], kv_offset), 0)),
    )
    if _can_wait_for(kept):
        if kept.all():
            return Structure(plain)
        # Padding on the left alone moves every position alike, which changes no band.
        if mask._follows_distances and (kept[:, 1:] >= kept[:, :-1]).all():
            starts = keys - kept.sum(1)
            return Structure({"mask": mask, "q_start": q_start - starts, "kv_starts": starts})
    return Structure({"mask": mask & raddle.mask.array(kept[:, None, None]), "q_start": q_start})


def _check_option(name: str, value: Any, attention_mask: Any) -> None:
    if name == "output_attentions" and value:
        raise Error(_NO_WEIGHTS)
    if name == "cu_seq_lens_q":
        if not isinstance(attention_mask, Structure):
            raise Error(
                "packed sequences need the model's own mask, or position_ids that start again"
            )
    # A model that gives `indices` has also made them into a dense mask.
    elif isinstance(value, torch.Tensor) and not (
        name == "indices" and isinstance(attention_mask, torch.Tensor)
    ):
        raise Error(f"the model gives its attention {name!r}, which raddle.hf does not know")


def attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    **options: Any,
) -> tuple[Any, None]:
    """It runs for each layer of each step, where the host's time counts."""
    ours = {}
    if dropout:
        raise Error(f"dropout is {dropout}, but Raddle has no dropout; call model.eval()")
    for name, x in options.items():
        if x is None or name in _IGNORED:
            continue
        if name in _TAKEN:
            ours[_TAKEN[name]] = x
        else:
            _check_option(name, x, attention_mask)
    if type(attention_mask) is Structure:
        ours.update(attention_mask.options)
    elif attention_mask is None:
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        if causal and query.shape[2] > 1:
            ours.update(mask=raddle.mask.causal(), q_start=0)
    elif (dense := attention_mask[..., : key.shape[2]]).dtype == torch.bool:
        ours["mask"] = raddle.mask.array(dense)
    else:
        ours["bias"] = ours["bias"] + dense if "bias" in ours else dense
    return attention_by_token(*autocast(query, key, value), **ours), None
