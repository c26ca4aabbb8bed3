"""One step's requests, for latent attention.

A request with few queries takes the absorbed form, in which all heads read the cache as it is. One
with many takes the expanded form: its keys are first projected for each head, which then has under
a third of the arithmetic for each query.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from raddle._native import Error
from raddle.vllm._batch import Batch, Builder, to_device

MOST_ABSORBED_QUERIES = 128
"""With DeepSeek-V3's sizes, the two forms have the same arithmetic at 171."""


class Chunk(NamedTuple):
    """A run of the prompts' keys, when those of all lie end to end."""

    kv_offsets: Tensor
    q_start: Tensor
    """For each prompt, the position of its first query, counted from its first key in the chunk."""
    places: tuple[Tensor, Tensor] | None
    """Each key's page and slot, or None if the keys are the step's own tokens."""


class Prompts(NamedTuple):
    q_offsets: Tensor
    chunks: list[Chunk]


@dataclass
class LatentBatch:
    """vLLM's layer reads the numbers, and `decode`."""

    num_actual_tokens: int
    num_decodes: int
    num_decode_tokens: int
    num_prefills: int
    decode: Batch
    prompts: Prompts | None


def plan_prompts(
    offsets: npt.NDArray[np.int32],
    lengths: npt.NDArray[np.int32],
    table: Tensor,
    page: int,
    most: int,
) -> Prompts:
    """Cuts the keys of prompts with these offsets and lengths into chunks of up to `most`."""
    device, contexts = table.device, lengths - np.diff(offsets)
    q_offsets = to_device(offsets - offsets[0], device)
    if not contexts.any():
        return Prompts(q_offsets, [Chunk(q_offsets, to_device(contexts, device), None)])
    edges, chunks = np.cumsum([0, *lengths]), []
    for begin in range(0, edges[-1], most):
        own = np.clip(edges - begin, 0, most)
        before = np.clip(begin - edges[:-1], 0, lengths)
        requests = np.repeat(np.arange(len(lengths)), np.diff(own))
        positions = np.arange(own[-1]) + (before - own[:-1])[requests]
        rows, entries, slots = to_device([requests, positions // page, positions % page], device)
        starts = to_device(contexts - before, device)
        chunks.append(Chunk(to_device(own, device), starts, (table[rows, entries], slots)))
    return Prompts(q_offsets, chunks)


class AbsorbingBuilder(Builder):
    """Every request takes the absorbed form. Listed keys have no other, and equal bits need one."""

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> LatentBatch:
        common = common_attn_metadata
        if common.causal is not True:
            raise Error("Raddle serves latent attention only if it is causal")
        count, tokens = common.num_reqs, common.num_actual_tokens
        batch = self.first_requests(common, count, tokens, common.max_query_len)
        return LatentBatch(tokens, count, tokens, 0, batch, None)


class ExpandingBuilder(AbsorbingBuilder):
    def __init__(
        self, spec: AttentionSpec, layers: list[str], config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(spec, layers, config, device)
        # vLLM then puts the requests with more queries last.
        self.reorder_batch_threshold = MOST_ABSORBED_QUERIES
        # It keeps room for this many projected keys, and each is copied once more here.
        self.chunk_keys = (
            MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(config) // 2
        )

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec) -> object:
        return AttentionCGSupport.UNIFORM_BATCH

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> LatentBatch:
        common, count = common_attn_metadata, common_attn_metadata.num_reqs
        offsets = common.query_start_loc_cpu.numpy()[: count + 1]
        queries = np.diff(offsets)
        is_long = queries > self.reorder_batch_threshold
        if common.causal is not True or not is_long.any():
            return super().build(common_prefix_len, common)
        first = int(is_long.argmax())
        tokens = int(offsets[first])
        decodes = self.first_requests(common, first, tokens, int(queries[:first].max(initial=0)))
        # This bound is exact for a prompt.
        lengths = common.seq_lens_cpu_upper_bound.numpy()[first:count]
        table, page = common.block_table_tensor[first:count], self.kv_cache_spec.block_size
        prompts = plan_prompts(offsets[first:], lengths, table, page, self.chunk_keys)
        return LatentBatch(common.num_actual_tokens, first, tokens, count - first, decodes, prompts)


def latent_builder() -> type[AbsorbingBuilder]:
    return AbsorbingBuilder if envs.VLLM_BATCH_INVARIANT else ExpandingBuilder
