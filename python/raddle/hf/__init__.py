"""Raddle as an implementation of attention and of experts in `transformers`."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from raddle.hf._attention import attend, describe_mask
from raddle.hf._experts import run_experts

__all__ = ["register"]


def register() -> None:
    """Makes `attn_implementation="raddle"` and `experts_implementation="raddle"` work."""
    AttentionInterface.register("raddle", attend)
    AttentionMaskInterface.register("raddle", describe_mask)
    ExpertsInterface.register("raddle", run_experts)
