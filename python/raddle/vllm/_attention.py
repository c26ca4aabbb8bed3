"""Ordinary attention: decoders over a paged cache, and encoders."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import raddle
from raddle._calls.attention import Options
from raddle._native import Error
from raddle._tracing import Traced
from raddle.mask import Mask
from raddle.vllm._batch import Batch, Images, to_device
from raddle.vllm._layer import Module, Rules, stored
from raddle.vllm._variants import ScoreFunction


def _alibi(slopes: Sequence[float], by_root: bool) -> ScoreFunction:
    table = torch.tensor(slopes, dtype=torch.float32)

    def score(s: Traced, b: Traced, h: Traced, p: Traced, j: Traced) -> object:
        distance = abs(p - j) * 1.0
        return s - table[h] * (raddle.math.sqrt(distance) if by_root else distance)

    return score


def _within_images(images: Images, window: int | None) -> Mask:
    """The tokens of one image see each other, but those `window` or more behind."""
    firsts, lasts, shifts = map(raddle.table, images)

    def sees(b: Traced, h: Traced, p: Traced, j: Traced) -> object:
        token = p + shifts[b]
        return (firsts[token] <= j) & (j <= lasts[token])

    mask = raddle.mask.where(sees)
    return mask & raddle.mask.band(window - 1, None) if window else mask


class Attention(AttentionImpl):  # type: ignore[misc]
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Sequence[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        use_alibi_sqrt: bool = False,
        **others: object,
    ) -> None:
        if others:
            raise Error(f"Raddle does not serve attention with {', '.join(others)}")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype
        self._encodes, self._window = attn_type != AttentionType.DECODER, sliding_window
        self._rules = Rules(
            num_heads,
            Options(scale=self.scale, softcap=logits_soft_cap or None, sinks=sinks),
            None if alibi_slopes is None else _alibi(alibi_slopes, use_alibi_sqrt),
        )

    def _bind(self, layer: Module, cache: Tensor, like: Tensor) -> bool:
        """Whether there is a cache. For a new one, it compiles all that a request can need."""
        if self._rules.bind(layer.layer_name, cache, like.device):
            window = self._window
            behind = raddle.mask.window(window) if window else raddle.mask.causal()
            around = raddle.mask.band(window - 1, window - 1) if window else None
            self._behind, self._clamps = (
                behind,
                getattr(layer, "mm_prefix_clamp_sliding_window", False),
            )
            self._masks = {True: self._rules.mask(behind), False: self._rules.mask(around)}
            if cache.numel():
                self._k = stored(cache[..., : self.head_size], self.kv_cache_dtype, layer._k_scale)
                self._v = stored(cache[..., self.head_size :], self.kv_cache_dtype, layer._v_scale)
                self._compile(like)
        return cache.numel() != 0

    def _compile(self, like: Tensor) -> None:
        config, device = self._rules.config, like.device
        k, v = (like.new_zeros(1, self.num_kv_heads, x.shape[-1]) for x in (self._k, self._v))
        raddle.append_kv(self._k, self._v, k, v, slots=to_device([-1], device).long())
        q, out = (like.new_zeros(1, self.num_heads, x.shape[-1]) for x in (k, v))
        for batch in Batch.for_compiling(device):
            self._decode(q, batch, out)
            if config.attention_config.use_non_causal:
                self._decode(q, replace(batch, causal=False), out)
            if config.model_config.is_mm_prefix_lm:
                images = Images(*to_device([[-1], [-1], [0]], device))
                self._decode(q, replace(batch, images=images), out)

    def _decode(self, q: Tensor, batch: Batch, out: Tensor) -> None:
        mask = self._masks[batch.causal]
        if batch.images and batch.causal:
            window = self._window if self._clamps else None
            mask = self._rules.mask(self._behind | _within_images(batch.images, window))
        options: Options = {**self._rules.options, **batch.options(), "mask": mask}
        raddle.attention(
            batch.rows(q), self._k, self._v, work=batch.work, out=batch.rows(out), **options
        )

    def _encode(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, out: Tensor) -> None:
        q, k, v, out = (x[: batch.num_actual_tokens] for x in (q, k, v, out))
        offsets = Options(q_offsets=batch.q_offsets, kv_offsets=batch.q_offsets)
        options: Options = {**self._rules.options, **offsets, "mask": self._masks[False]}
        raddle.attention(q, k, v, work=batch.work, out=out, **options)

    def do_kv_cache_update(
        self, layer: Module, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self._encodes and self._bind(layer, kv_cache, key):
            if len(key) != (tokens := len(slot_mapping)):
                key, value = key[:tokens], value[:tokens]
            raddle.append_kv(self._k, self._v, key, value, slots=slot_mapping)

    def forward(
        self,
        layer: Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise Error("Raddle does not quantise attention's result; turn off fuse_attn_quant")
        self._bind(layer, kv_cache, query)
        if attn_metadata is None:
            # vLLM runs the model without a batch while it starts.
            if self._encodes:
                self._encode(query, key, value, Batch.for_compiling(query.device)[0], output)
            return output.zero_()
        if self._encodes:
            self._encode(query, key, value, attn_metadata, output)
        else:
            self._decode(query, attn_metadata, output)
        return output
