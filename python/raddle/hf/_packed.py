"""Samples that share a row, and are told apart by `cu_seq_lens_q` and `cu_seq_lens_k`."""

import torch

import raddle
import raddle.torch
from raddle._calls.attention import Options
from raddle._native import Error
from raddle.hf._structure import Structure, can_wait_for
from raddle.mask import Mask


def attend_ragged(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    q_offsets: torch.Tensor,
    kv_offsets: torch.Tensor,
    options: Options,
) -> torch.Tensor:
    """Takes `[B,H,L,D]`, whose `B * L` tokens the offsets count, and gives `[B,Lq,Hq,Dv]`."""
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    options = {
        **options,
        "q_offsets": q_offsets.to(q.device),
        "kv_offsets": kv_offsets.to(q.device),
    }
    out = raddle.torch.attention(q, k, v, **options)
    return torch.unflatten(out, 0, (query.shape[0], query.shape[2]))


def continues_one_sample(offsets: torch.Tensor, batch: int, structure: Structure) -> bool:
    """Whether one sample goes on from a cache. The offsets then add nothing to the model's mask."""
    one = batch == 1 and isinstance(offsets, torch.Tensor) and offsets.shape == (2,)
    return one and structure.keys != structure.queries


def check_offsets(
    q_offsets: torch.Tensor, kv_offsets: torch.Tensor, batch: int, structure: Structure
) -> None:
    """Refuses offsets that do not describe the tokens of this call."""
    for name, x in (("cu_seq_lens_q", q_offsets), ("cu_seq_lens_k", kv_offsets)):
        if not isinstance(x, torch.Tensor) or x.ndim != 1 or x.is_floating_point() or len(x) < 2:
            raise Error(f"{name} must be a tensor of integers with one axis, such as [0, 3, 5]")
    if structure.bidirectional and structure.keys != structure.whole_row:
        raise Error("cu_seq_lens_q packs several samples, but the keys are of another sequence")
    checked = structure.checked_offsets
    if not can_wait_for(q_offsets) or (
        checked is not None and checked[0] is q_offsets and checked[1] is kv_offsets
    ):
        return
    if (torch.as_tensor(structure.q_start) != structure.rows_cut).any():
        raise Error("cu_seq_lens_q packs several samples, but the cache already holds tokens")
    ends, tokens = q_offsets.tolist(), batch * structure.whole_row
    if ends[0] != 0 or ends != sorted(ends) or ends[-1] > tokens:
        raise Error(f"cu_seq_lens_q must rise from 0 to at most the {tokens} tokens of the call")
    if kv_offsets.tolist() != ends:
        raise Error("cu_seq_lens_k differs from cu_seq_lens_q, but the model's mask is for one row")
    structure.checked_offsets = q_offsets, kv_offsets


def mask_of_each(structure: Structure, batch: int) -> Mask | None:
    """The mask for a ragged call, where each sample's positions start from 0, if there is one."""
    if (
        structure.mask is None
        or structure.array is not None
        or structure.queries != structure.whole_row
        # A static cache has unused slots after each row.
        or (batch > 1 and structure.keys != structure.queries)
    ):
        return None
    if structure.chunk is not None:
        return raddle.mask.chunked(structure.chunk)
    return structure.mask if structure.mask._follows_distances else None


def keep_apart(structure: Structure, offsets: torch.Tensor, batch: int) -> Options:
    """The model's mask, in which each token also sees only its own sample."""
    if structure.chunk is not None:
        raise Error(
            "the model's chunks cannot start again with each sample of cu_seq_lens_q in a call "
            "that is compiled, or has padding or a mask function of its own"
        )
    tokens = torch.arange(batch * structure.whole_row, device=offsets.device)
    ids = torch.searchsorted(offsets.contiguous(), tokens, right=True).view(batch, -1)
    return {"mask": structure.by_slot() & raddle.mask.document(ids), "q_start": structure.q_start}
