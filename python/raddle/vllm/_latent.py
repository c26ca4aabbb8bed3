"""Latent attention (MLA), over all keys or over those that an indexer lists."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)

import raddle
from raddle._arguments.views import View
from raddle._calls.attention import Options
from raddle._native import Error
from raddle.vllm._batch import Batch, to_device
from raddle.vllm._latent_batch import Chunk, LatentBatch, Prompts, plan_prompts
from raddle.vllm._layer import Module, Rules, stored

SPARSE_FP8, SPARSE_FP8_BYTES = "fp8_ds_mla", 656
"""vLLM's name for FlashMLA's rows: 512 codes, a scale for each 128 of them, and 64 bf16."""
_UNUSED = frozenset(
    ("num_kv_heads", "attn_type", "q_lora_rank", "qk_head_dim", "kv_sharing_target_layer_name")
)


class _Indexer(Protocol):
    topk_indices_buffer: Tensor


def _values_in(cache: Tensor, kind: str, scale: Tensor) -> "Tensor | View[Tensor]":
    if kind != SPARSE_FP8:
        return stored(cache, kind, scale)
    scales = cache[..., 512:528].view(torch.float32)
    latent = raddle.Quantized(
        cache[..., :512], scales, format="e4m3", block=(128,), scaling="absmax"
    )
    return raddle.concat([latent, cache[..., 528:].view(torch.bfloat16)])


class NoPrefill(MLAPrefillBackend):  # type: ignore[misc]
    """vLLM's layer wants one of these, though only its own backends call it."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @classmethod
    def supports_dtype(cls, dtype: torch.dtype) -> bool:
        return True

    def run_prefill_new_tokens(self, *arguments: object, **named: object) -> None:
        raise Error("this model asks for an MLA prefill backend, but Raddle has none of its own")

    run_prefill_context_chunk = run_prefill_new_tokens


class Latent(MLAAttentionImpl):  # type: ignore[misc]
    supports_dcp = supports_pcp = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Callable[[Tensor], tuple[Tensor, object]],
        **others: object,
    ) -> None:
        if refused := [name for name, x in others.items() if x is not None and name not in _UNUSED]:
            raise Error(f"Raddle does not serve latent attention with {', '.join(refused)}")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_cache_dtype, self.kv_lora_rank, self._project = (
            kv_cache_dtype,
            kv_lora_rank,
            kv_b_proj,
        )
        self._plain, self._rotated, self._values = qk_nope_head_dim, qk_rope_head_dim, v_head_dim
        self._rules = Rules(num_heads, Options(scale=self.scale))
        self._dtype = torch.get_default_dtype()
        self._expands = not (self.is_sparse or envs.VLLM_BATCH_INVARIANT)
        chosen = self._rules.config.attention_config
        if chosen.mla_prefill_backend not in (None, MLAPrefillBackendEnum.CUSTOM):
            raise Error(
                "Raddle runs latent attention's prompts itself; leave out mla_prefill_backend"
            )
        register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM, f"{__name__}.NoPrefill")
        chosen.mla_prefill_backend = MLAPrefillBackendEnum.CUSTOM

    def _bind(self, cache: Tensor, scale: Tensor) -> None:
        """For a new cache, it compiles all that a request can need."""
        layers = self._rules.config.compilation_config.static_forward_context
        self._name: str = getattr(self, "_name", "") or next(
            name for name, layer in layers.items() if getattr(layer, "impl", None) is self
        )
        if not self._rules.bind(self._name, cache, cache.device):
            return
        self._mask, self._scale = self._rules.mask(raddle.mask.causal()), scale
        self._cache = cache if self.kv_cache_dtype == "auto" else cache.view(torch.uint8)
        self._k = _values_in(cache[:, None], self.kv_cache_dtype, scale)
        self._v = self._k[..., : self.kv_lora_rank]

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=self._dtype, device=cache.device)

        latent, rotated = zeros(1, self.kv_lora_rank), zeros(1, 1, self._rotated)
        self._write(latent, rotated, to_device([-1], cache.device).long())
        q = zeros(1, self.num_heads, self.kv_lora_rank), zeros(1, self.num_heads, self._rotated)
        for batch in Batch.for_compiling(cache.device):
            self._absorbed(q, batch)
        # A prompt whose keys make one chunk, and one whose keys make two.
        for most in (2, 1) if self._expands else ():
            table = to_device([[0]], cache.device)
            prompts = plan_prompts(
                np.array([0, 1], np.int32), np.array([2], np.int32), table, 2, most
            )
            q_wide = zeros(1, self.num_heads, self._plain + self._rotated)
            self._expanded(
                q_wide, latent, rotated, prompts, zeros(1, self.num_heads * self._values)
            )

    def _write(self, latent: Tensor, rotated: Tensor, slots: Tensor) -> None:
        tokens = len(slots)
        rows = raddle.concat([latent[:tokens, None], rotated[:tokens]])
        raddle.append_kv(self._k, None, rows, None, slots=slots)

    def _mask_for(self, batch: Batch) -> tuple[raddle.mask.Mask | None, raddle.WorkList | None]:
        return self._mask, batch.work

    def _absorbed(self, q: tuple[Tensor, Tensor] | Tensor, batch: Batch) -> Tensor:
        parts = [q] if isinstance(q, Tensor) else q
        out = parts[0].new_empty(batch.num_actual_tokens, self.num_heads, self.kv_lora_rank)
        mask, work = self._mask_for(batch)
        options: Options = {**self._rules.options, **batch.options(), "mask": mask}
        queries = raddle.concat([batch.rows(part) for part in parts])
        raddle.attention(queries, self._k, self._v, work=work, out=batch.rows(out), **options)
        return out

    def _keys_of(self, chunk: Chunk, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        """k and v of each head."""
        if chunk.places:
            rows = _values_in(
                self._cache[chunk.places][None, None], self.kv_cache_dtype, self._scale
            )
            values = rows if isinstance(rows, Tensor) else raddle.dequantize(rows, self._dtype)
            latent, rotated = values[0, 0].split([self.kv_lora_rank, self._rotated], -1)
            latent, rotated = latent.contiguous(), rotated[:, None]
        heads = self._project(latent)[0].view(-1, self.num_heads, self._plain + self._values)
        k = torch.cat([heads[..., : self._plain], rotated.expand(-1, self.num_heads, -1)], -1)
        return k, heads[..., self._plain :]

    def _expanded(
        self, q: Tensor, latent: Tensor, rotated: Tensor, prompts: Prompts, output: Tensor
    ) -> None:
        out, earlier = output.view(-1, self.num_heads, self._values), None
        for chunk in prompts.chunks:
            k, v = self._keys_of(chunk, latent, rotated)
            options: Options = {**self._rules.options, "mask": self._mask}
            options |= Options(
                q_offsets=prompts.q_offsets, kv_offsets=chunk.kv_offsets, q_start=chunk.q_start
            )
            if len(prompts.chunks) == 1:
                raddle.attention(q, k, v, out=out, **options)
                return
            own = raddle.attention(q, k, v, return_lse=True, **options)
            to = out if chunk is prompts.chunks[-1] else None
            earlier = (
                raddle.merge([earlier[0], own[0]], [earlier[1], own[1]], out=to) if earlier else own
            )

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor | None,
        kv_cache_dtype: str,
        k_scale: Tensor,
        scale_is_one: bool = False,
    ) -> None:
        if kv_cache.numel():
            self._bind(kv_cache, k_scale)
            if slot_mapping is not None:
                self._write(kv_c_normed, k_pe, slot_mapping.flatten())

    def forward_mqa(
        self, q: tuple[Tensor, Tensor] | Tensor, cache: Tensor, batch: LatentBatch, layer: Module
    ) -> tuple[Tensor, None]:
        self._bind(cache, layer._k_scale)
        return self._absorbed(q, batch.decode), None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        cache: Tensor,
        batch: LatentBatch,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        if batch.prompts is None or output_scale is not None:
            raise Error(
                "vLLM asked for latent attention's expanded form in a step that has no prompts"
            )
        self._bind(cache, k_scale)
        self._expanded(q, kv_c_normed, k_pe, batch.prompts, output)


class ListedLatent(Latent):
    """The model's indexer has left each token's list of positions in a buffer that layers share."""

    is_sparse, supports_dense_mha_prefill = True, False

    def __init__(
        self,
        *,
        indexer: _Indexer | None = None,
        topk_indices_buffer: Tensor | None = None,
        index_group_builder: object = None,
        **same: object,
    ) -> None:
        super().__init__(**same)  # type: ignore[arg-type]
        if topk_indices_buffer is None and indexer is not None:
            topk_indices_buffer = indexer.topk_indices_buffer
        if topk_indices_buffer is None:
            raise Error("sparse latent attention needs an indexer's buffer of lists")
        # vLLM's drafters put the target's buffer in this attribute.
        self.topk_indices_buffer = topk_indices_buffer

    def _mask_for(self, batch: Batch) -> tuple[raddle.mask.Mask | None, None]:
        listed = raddle.mask.select(batch.rows(self.topk_indices_buffer[:, None]))
        return self._rules.mask(listed & raddle.mask.causal()), None
