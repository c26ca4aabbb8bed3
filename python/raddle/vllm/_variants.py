"""A user's own mask or score function for the layers of a model."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raddle._native import Error
from raddle._tracing import Traced
from raddle.mask import Mask

if TYPE_CHECKING:
    import torch

SETTING = "raddle_variant"
ScoreFunction = Callable[[Traced, Traced, Traced, Traced, Traced], object]


@dataclass(frozen=True)
class Layer:
    """What a variant's function is told of one attention layer."""

    name: str
    """Such as "model.layers.3.self_attn.attn"."""
    heads: int
    """The query heads on this worker."""
    first_head: int
    """Under tensor parallelism, the model's number for this worker's head 0."""
    device: "torch.device"
    """Where the tensors that the mask or the score function reads must be."""


@dataclass(frozen=True)
class Variant:
    """Changes to one layer's attention. Their `p` and `j` are positions in a request.

    `mask` hides keys besides those that the model hides. `score` is applied after the model's own
    softcap and ALiBi.
    """

    mask: Mask | None = None
    score: ScoreFunction | None = None


Chooser = Callable[[Layer], object]


def chooser_in(additional_config: object) -> Chooser | None:
    """The function that vLLM's `--additional-config` names as "module:function", if any."""
    name = additional_config.get(SETTING) if isinstance(additional_config, dict) else None
    if name is None:
        return None
    try:
        found: object = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise Error(f"{SETTING} is {name!r}, which names no 'module:function': {error}") from error
    if not callable(found):
        raise Error(f"{SETTING} is {name!r}, which is no function")
    return found


def variant_of(chooser: Chooser | None, layer: Layer) -> Variant:
    variant = chooser(layer) if chooser else None
    if not isinstance(variant, Variant | None):
        raise Error(
            f"{SETTING} must return a raddle.vllm.Variant or None, got {type(variant).__name__}"
        )
    return variant or Variant()
