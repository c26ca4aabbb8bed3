"""What ordinary and latent attention layers have in common."""

from collections.abc import Hashable
from typing import Protocol, cast

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank

import raddle
from raddle._calls.attention import Options
from raddle._calls.masks import trace_score
from raddle._tracing import Traced
from raddle.mask import Mask
from raddle.vllm._batch import invariance
from raddle.vllm._variants import Layer, ScoreFunction, chooser_in, variant_of

FORMATS = {"fp8": "e4m3", "fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2"}
"""Raddle's name for each of vLLM's types of cache that has one scale for a layer or a head."""


class Module(Protocol):
    """What is read of vLLM's attention layer."""

    layer_name: str
    _k_scale: Tensor
    _v_scale: Tensor


def stored(cache: Tensor, kind: str, scale: Tensor) -> "Tensor | raddle.Quantized[Tensor]":
    """What `[pages, heads, slots, channels]` of a cache stand for, in vLLM's `kind` of cache."""
    if kind not in FORMATS:
        return cache
    return raddle.Quantized(cache.view(torch.uint8), scale.view(-1, 1, 1), format=FORMATS[kind])


class Rules:
    """The scale, masks and scores of one layer: the model's own, and then the user's."""

    def __init__(self, heads: int, own: Options, score: ScoreFunction | None = None) -> None:
        self.config = get_current_vllm_config()
        self._chooser = chooser_in(self.config.additional_config)
        self._heads, self._score = heads, score
        self._mask: Mask | None = None
        self._bound: Hashable = None
        self.options: Options = {**own, **invariance()}

    def bind(self, name: str, cache: Tensor, device: torch.device) -> bool:
        """Whether the layer has another cache than at the last call. The first applies the variant.

        vLLM tells a backend neither a layer's name nor its cache until it runs that layer. It does
        so once with the final cache before it takes a request.
        """
        if self._bound == (now := (cache.data_ptr(), cache.shape)):
            return False
        if self._bound is None:
            first = self._heads * get_tensor_model_parallel_rank()
            self._apply(Layer(name, self._heads, first, device))
        self._bound = now
        return True

    def mask(self, own: Mask | None) -> Mask | None:
        if own is None or self._mask is None:
            return self._mask if own is None else own
        return own & self._mask

    def _apply(self, layer: Layer) -> None:
        variant = variant_of(self._chooser, layer)
        self._mask = variant.mask
        functions = [f for f in (self._score, variant.score) if f is not None]

        def score(s: Traced, b: Traced, h: Traced, p: Traced, j: Traced) -> object:
            for function in functions:
                s = cast(Traced, function(s, b, h, p, j))
            return s

        if functions:
            self.options["score"] = trace_score(score, wide=False)
