"""One step's requests, as Raddle's calls take them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec

import raddle
from raddle._calls.attention import Options
from raddle._native import Error

_MOST_EVEN_QUERIES = 16


def to_device(numbers: npt.ArrayLike, device: torch.device) -> Tensor:
    """As int32, without waiting for the device."""
    tensor = torch.from_numpy(np.asarray(numbers, np.int32))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _first(tensor: Tensor, count: int) -> Tensor:
    """A small model's steps wait for the host, where even a slice that changes nothing shows."""
    return tensor if tensor.shape[0] == count else tensor[:count]


class Images(NamedTuple):
    """For each of a step's tokens, the first and the last position of the image that it is in.

    Position `p` of request `b` is token `p + shifts[b]`. Outside an image, both are -1.
    """

    firsts: Tensor
    lasts: Tensor
    shifts: Tensor


@dataclass
class Batch:
    """The metadata that the layers of one step share."""

    num_actual_tokens: int
    q_offsets: Tensor
    lengths: Tensor
    page_table: Tensor
    queries: int
    """How many each request has, if that is a few for all of them, and else 0."""
    work: raddle.WorkList | None
    causal: bool = True
    images: Images | None = None

    @staticmethod
    def for_compiling(device: torch.device) -> "list[Batch]":
        """A batch of each form, whose one token sees no key."""
        offsets, zeros = to_device([0, 1], device), to_device([[0]], device)
        return [Batch(1, offsets, zeros[0], zeros, queries, _new_work()) for queries in (0, 1)]

    def rows(self, tokens: Tensor) -> Tensor:
        """The batch's rows of `[tokens, heads, channels]`, in the form that `options` are for."""
        tokens = _first(tokens, self.num_actual_tokens)
        if self.queries == 1:
            return tokens[:, :, None]
        return (
            torch.unflatten(tokens, 0, (-1, self.queries)).transpose(1, 2)
            if self.queries
            else tokens
        )

    def options(self) -> Options:
        options = Options(kv_lengths=self.lengths, page_table=self.page_table)
        if not self.queries:
            options["q_offsets"] = self.q_offsets
        return options


def invariance() -> Options:
    return Options(invariant="all") if envs.VLLM_BATCH_INVARIANT else Options()


def _new_work() -> raddle.WorkList | None:
    return None if envs.VLLM_BATCH_INVARIANT else raddle.WorkList()


def _images_of(common: CommonAttentionMetadata) -> Images | None:
    if not common.mm_req_doc_ranges:
        return None
    offsets = common.query_start_loc_cpu.numpy()
    # This bound is exact for a prompt, and only prompts have images.
    lengths = common.seq_lens_cpu_upper_bound.numpy()
    bounds = np.full((2, common.num_actual_tokens), -1)
    for request, ranges in common.mm_req_doc_ranges.items():
        shift = offsets[request + 1] - lengths[request]
        for first, last in ranges:
            begin, end = (
                max(first + shift, offsets[request]),
                min(last + shift + 1, offsets[request + 1]),
            )
            if first < last and begin < end:
                bounds[:, begin:end] = [[first], [last]]
    if (bounds < 0).all():
        return None
    firsts, lasts = to_device(bounds, common.seq_lens.device)
    requests = common.num_reqs
    return Images(
        firsts, lasts, common.query_start_loc[1 : requests + 1] - common.seq_lens[:requests]
    )


class Builder(AttentionMetadataBuilder):  # type: ignore[misc]
    """It launches nothing, and keeps nothing that a CUDA graph would have to find again."""

    def __init__(
        self, spec: AttentionSpec, layers: list[str], config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(spec, layers, config, device)
        if getattr(config.model_config, "rswa_window", None) is not None:
            raise Error("Raddle does not serve reference sliding window attention (rswa_window)")
        if config.parallel_config.decode_context_parallel_size > 1:
            raise Error("Raddle does not serve decode context parallelism")

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec) -> object:
        # A step with an image has another mask than one without.
        if vllm_config.model_config.is_mm_prefix_lm:
            return AttentionCGSupport.UNIFORM_BATCH
        return AttentionCGSupport.ALWAYS

    def first_requests(
        self, common: CommonAttentionMetadata, count: int, tokens: int, longest: int
    ) -> Batch:
        """The batch of the first `count` requests, which have `tokens` tokens."""
        # A graph of a mixed step is replayed for any lengths, whatever it was captured with.
        mode = self.vllm_config.compilation_config.cudagraph_mode
        may_change = mode is not None and mode.mixed_mode() == CUDAGraphMode.FULL
        even = tokens == count * longest and longest <= _MOST_EVEN_QUERIES and not may_change
        return Batch(
            tokens,
            _first(common.query_start_loc, count + 1),
            _first(common.seq_lens, count),
            _first(common.block_table_tensor, count),
            longest if even else 0,
            _new_work(),
        )

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> object:
        common = common_attn_metadata
        if not isinstance(common.causal, bool):
            raise Error("Raddle does not serve a step whose requests are causal only in part")
        batch = self.first_requests(
            common, common.num_reqs, common.num_actual_tokens, common.max_query_len
        )
        batch.causal, batch.images = common.causal, _images_of(common)
        return batch
