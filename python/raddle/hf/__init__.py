"""Raddle as an implementation of attention and of experts in `transformers`."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from raddle.hf._attention import attend
from raddle.hf._batching import allow_continuous_batching
from raddle.hf._experts import run_experts
from raddle.hf._loading import keep_stored_experts
from raddle.hf._masks import describe_mask
from raddle.hf._sparse import list_keys_of_sparse_layers

__all__ = ["register"]


def register() -> None:
    """Makes `attn_implementation="raddle"` and `experts_implementation="raddle"` work."""
    # For continuous batching, earlier releases switch a model to the second name.
    for name in ("raddle", "paged|raddle"):
        AttentionInterface.register(name, attend)
        AttentionMaskInterface.register(name, describe_mask)
    ExpertsInterface.register("raddle", run_experts)
    allow_continuous_batching()
    keep_stored_experts()
    list_keys_of_sparse_layers()
