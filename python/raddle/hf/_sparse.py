"""Makes DeepSeek-V3.2 and its kin list their keys, with no dense scores and no dense mask.

Such a layer expands its cache, scores every key and builds a mask, all before it calls its
attention. The library has no hook for these three steps, so each is wrapped. The rest of the
layer's code runs as it is, and so does all of it under another `attn_implementation`.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType

from torch import Tensor, nn
from transformers import PreTrainedConfig

import raddle
from raddle.hf import _indexer, _latent

# Each model's folder, the start of its classes' names, and the rope of its indexer.
_MODELS = (
    ("deepseek_v32", "DeepseekV32", "apply_rotary_pos_emb"),
    ("axk2", "AXK2", "apply_rotary_pos_emb"),
    ("glm_moe_dsa", "GlmMoeDsa", "apply_rotary_pos_emb_interleave"),
)
# Earlier releases lack some of these, and their layers take other arguments.
_NEEDED = "build_attention_mask_from_topk", "create_compression_mask", "prepare_indexer_keys"


def _is_ours(config: PreTrainedConfig) -> bool:
    return bool(config._attn_implementation == "raddle")


def _wrap(code: ModuleType, indexer: type, layer: type, rotate: _indexer.Rotate) -> None:
    own_scores: Callable[..., Tensor] = vars(indexer)["forward"]
    own_expand: Callable[..., object] = vars(layer)["expand_kv"]
    own_mask: Callable[..., object] = code.build_attention_mask_from_topk
    choose: Callable[..., Tensor] = _indexer.choose_keys
    compact: _indexer.Compact = code.prepare_indexer_keys

    @functools.wraps(own_scores)
    def forward(self: nn.Module, *given: object, **named: object) -> Tensor:
        if not _is_ours(self.config):
            return own_scores(self, *given, **named)
        if "past_key_values" in named:
            named.setdefault("cache", named.pop("past_key_values"))
        return choose(self, rotate, compact, *given, **named)

    @functools.wraps(own_expand)
    def expand_kv(self: nn.Module, kv_nope: Tensor, k_rot: Tensor) -> object:
        if _is_ours(self.config) and _latent.can_absorb(self):
            return raddle.concat([kv_nope, k_rot]), kv_nope
        return own_expand(self, kv_nope, k_rot)

    @functools.wraps(own_mask)
    def mask(
        config: PreTrainedConfig, topk_indices: Tensor, *more: object, **named: object
    ) -> object:
        if _is_ours(config):
            return raddle.mask.select(topk_indices[:, None])
        return own_mask(config, topk_indices, *more, **named)

    vars(mask)["lists_keys"] = True
    for owner, name, wrapper in (
        (indexer, "forward", forward),
        (layer, "expand_kv", expand_kv),
        (code, "build_attention_mask_from_topk", mask),
    ):
        setattr(owner, name, wrapper)


def list_keys_of_sparse_layers() -> None:
    for folder, prefix, rope in _MODELS:
        if importlib.util.find_spec(f"transformers.models.{folder}") is None:
            continue
        code = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
        layer = getattr(code, f"{prefix}Attention")
        if (
            all(hasattr(code, name) for name in (*_NEEDED, rope))
            and "expand_kv" in vars(layer)
            and not hasattr(code.build_attention_mask_from_topk, "lists_keys")
        ):
            _wrap(code, getattr(code, f"{prefix}Indexer"), layer, getattr(code, rope))
