"""A model's call of its attention, as Raddle's."""

import torch

import raddle
from raddle._arguments.views import Concat
from raddle._calls.attention import Options
from raddle._native import Error
from raddle.hf import _batching, _latent, _packed
from raddle.hf._keywords import HARMLESS, check_keyword, refuse_hidden_request_for_weights
from raddle.hf._structure import Structure
from raddle.mask import Mask
from raddle.torch._calls import attention_by_token, autocast


def _implied_mask(
    module: torch.nn.Module, is_causal: bool | None, window: int | None
) -> Mask | None:
    """For a model that gives no mask. Encoders often have no `is_causal` at all."""
    if getattr(module, "is_causal", False) if is_causal is None else is_causal:
        return raddle.mask.causal() if window is None else raddle.mask.window(window)
    return None if window is None else raddle.mask.band(window - 1, window - 1)


def _check_sizes(structure: Structure, queries: int, keys: int) -> None:
    """Some models extend a mask only if it is a tensor, and would pass ours on unchanged."""
    if structure.bidirectional and structure.array is None:
        return
    # A dense mask of one row broadcasts, and a bidirectional one is the same for every row.
    any_rows = structure.mask is None or structure.bidirectional
    if keys != structure.keys or not (any_rows or queries == structure.queries):
        raise Error(
            f"the model made a mask for {structure.queries} queries and {structure.keys} keys, but "
            f"attends with {queries} and {keys}, which raddle.hf does not support"
        )


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor | Concat[torch.Tensor],
    value: torch.Tensor,
    attention_mask: Structure | Mask | torch.Tensor | None,
    dropout: float = 0.0,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    read_index: list[torch.Tensor] | None = None,
    write_index: list[torch.Tensor] | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    """It runs for each layer of each step, where the host's time counts.

    As in the eager code, a mask overrules `is_causal` and `sliding_window`. Only the layers that
    `_sparse.py` wraps give a `Mask`, or a latent cache as a `Concat`.
    """
    refuse_hidden_request_for_weights()
    for name, x in others.items():
        if x is not None and name not in HARMLESS:
            check_keyword(name, x, attention_mask)
    options: Options = {}
    if dropout:
        options["dropout"] = dropout
    if scaling is not None:
        options["scale"] = scaling
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux
    if position_bias is not None:
        options["bias"] = position_bias

    if read_index is not None and (
        position_bias is not None or isinstance(attention_mask, torch.Tensor | Mask)
    ):
        raise Error("continuous batching does not support a model with its own bias or mask")
    if isinstance(attention_mask, Mask):
        # The lists already leave out padding, later tokens and other samples.
        options["mask"] = attention_mask
        if isinstance(key, Concat):
            return _latent.attend(module, query, key, options), None
        return attention_by_token(*autocast(query, key, value), **options), None
    assert not isinstance(key, Concat)

    if read_index is not None:
        assert cu_seq_lens_q is not None
        others |= {"read_index": read_index, "write_index": write_index}
        key, value, offsets = _batching.read_pages(
            module, key, value, others | {"cu_seq_lens_k": cu_seq_lens_k}
        )
        options["mask"] = _batching.mask_of_layer(module)
        query, key, value = autocast(query, key, value)
        return _packed.attend_ragged(query, key, value, cu_seq_lens_q, offsets, options), None

    query, key, value = autocast(query, key, value)
    (q_batch, _, queries, _), (batch, _, keys, _) = query.shape, key.shape
    if q_batch != batch and q_batch == 1:
        # Learned queries are shared by the batch.
        query = query.expand(batch, -1, -1, -1)
    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise Error("cu_seq_lens_q and cu_seq_lens_k must be given together")

    if isinstance(attention_mask, Structure):
        structure = attention_mask
        _check_sizes(structure, queries, keys)
    elif attention_mask is None:
        mask = _implied_mask(module, is_causal, sliding_window)
        if cu_seq_lens_q is not None and cu_seq_lens_k is not None and position_bias is None:
            options["mask"] = mask
            out = _packed.attend_ragged(query, key, value, cu_seq_lens_q, cu_seq_lens_k, options)
            return out, None
        # As for PyTorch's attention, one query comes after every key, and several start at key 0.
        q_start = keys - 1 if queries == 1 else 0
        structure = Structure(queries, keys, q_start, mask, None)
    else:
        dense = attention_mask[..., :keys]
        if dense.dtype != torch.bool:
            options["bias"] = dense if position_bias is None else position_bias + dense
        array = dense if dense.dtype == torch.bool else None
        structure = Structure(queries, keys, keys - queries, None, array)

    if (
        cu_seq_lens_q is None
        or cu_seq_lens_k is None
        or _packed.continues_one_sample(cu_seq_lens_q, batch, structure)
    ):
        options |= structure.options
    else:
        _packed.check_offsets(cu_seq_lens_q, cu_seq_lens_k, batch, structure)
        if position_bias is None and (mask := _packed.mask_of_each(structure, batch)) is not None:
            options["mask"] = mask
            out = _packed.attend_ragged(query, key, value, cu_seq_lens_q, cu_seq_lens_k, options)
            return out, None
        options |= _packed.keep_apart(structure, cu_seq_lens_q.to(query.device), batch)
    return attention_by_token(query, key, value, **options), None
