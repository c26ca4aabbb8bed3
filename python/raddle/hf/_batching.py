"""Continuous batching, which `model.generate_batch` runs: all requests' tokens in one row."""

import functools
import inspect
from collections.abc import Callable

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
)

import raddle
from raddle._native import Error
from raddle.mask import Mask

_TAKES_INDICES = "read_index" in inspect.signature(PagedAttentionCache.update).parameters


def allow_continuous_batching() -> None:
    """The manager replaces or refuses any attention but its own, and has no hook to say so."""
    switch: Callable[..., None] | None = getattr(
        ContinuousBatchingManager, "switch_to_cb_friendly_attn", None
    )
    if switch is None or hasattr(switch, "keeps_raddle"):
        return

    @functools.wraps(switch)
    def keep_raddle(
        manager: ContinuousBatchingManager, model: PreTrainedModel, *more: object, **named: object
    ) -> None:
        if model.config._attn_implementation != "raddle":
            switch(manager, model, *more, **named)
            return
        # The manager only logs an error from its thread, so refuse what we can before it starts.
        for kind in getattr(model.config.get_text_config(), "layer_types", None) or ():
            if kind not in ("full_attention", "sliding_attention"):
                raise Error(f"continuous batching does not support layers of the type {kind!r}")

    vars(keep_raddle)["keeps_raddle"] = True
    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_raddle


def _layer_type(module: torch.nn.Module) -> str:
    """The type of a layer, by the rule that the paged cache uses."""
    if kinds := getattr(module.config, "layer_types", None):
        return str(kinds[module.layer_idx])
    slides = getattr(module.config, "sliding_window", None) is not None
    return "sliding_attention" if slides else "full_attention"


def mask_of_layer(module: torch.nn.Module) -> Mask:
    if _layer_type(module) == "sliding_attention":
        config: PreTrainedConfig = module.config
        return raddle.mask.window(config.sliding_window)
    return raddle.mask.causal()


def read_pages(
    module: torch.nn.Module, key: torch.Tensor, value: torch.Tensor, step: dict[str, object]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Every request's keys and values, `[1,Hkv,total,D]`, and their offsets.

    `step` holds the manager's keywords. In the latest releases the model has updated the cache
    itself, and does not pass it on.
    """
    cache = step.get("cache")
    if isinstance(cache, PagedAttentionCache):
        if _TAKES_INDICES:
            indices = step["read_index"], step["write_index"]
            both = cache.update(key, value, module.layer_idx, *indices)
            key, value = (x.transpose(0, 1)[None] for x in both)
        else:
            key, value = cache.update(key, value, module.layer_idx, step)
    offsets = step["cu_seq_lens_k"]
    offsets = offsets[_layer_type(module)] if isinstance(offsets, dict) else offsets
    assert isinstance(offsets, torch.Tensor)
    return key, value, offsets
