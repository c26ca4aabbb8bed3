"""The keywords that a model gives its attention. Each is used, known to be harmless, or refused."""

import sys
from types import SimpleNamespace

import torch
from transformers import masking_utils

from raddle._native import Error
from raddle.mask import Mask

NO_WEIGHTS = (
    "output_attentions is set, but Raddle stores no attention weights; for those, use "
    'attn_implementation="eager"'
)

# Hints for FlashAttention's kernels, and for layers that are not attention.
_HINTS = {
    "deterministic",
    "max_length_q",
    "max_length_k",
    "max_seqlen_q",
    "max_seqlen_k",
    "seq_idx",
}
# A model hands its `**kwargs` down through every layer, so these reach attention too. The
# model's other code has used them already, or they have no effect.
_OF_THE_MODEL = {
    "cache",
    "cache_params",
    "cache_position",
    "decoder_attention_mask",
    "decoder_input_ids",
    "decoder_inputs_embeds",
    "decoder_position_ids",
    "encoder_outputs",
    "image_sizes",
    "input_ids",
    "inputs_embeds",
    "interpolate_pos_encoding",
    "mm_token_type_ids",
    "num_lookahead_tokens",
    "past_key_values",
    "position_embeddings",
    "position_ids",
    "second_per_grid_ts",
    "token_type_ids",
    "use_cache",
    "vision_aspect_ratio",
    "vision_feature_layer",
    "vision_feature_select_strategy",
}
_OF_THE_RESULT = {
    "debug_io",
    "debug_io_dir",
    "labels",
    "logits_indices",
    "logits_processor_args",
    "logits_to_keep",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "prune_layers",
    "return_dict",
    "return_loss",
    "return_shared_kv_states",
    "shift_labels",
}
HARMLESS = frozenset(_HINTS | _OF_THE_MODEL | _OF_THE_RESULT)

# Releases that have this function put a sparse attention's `indices` into the mask as well.
_MASKS_INDICES = hasattr(masking_utils, "build_attention_mask_from_topk")
try:
    from transformers.utils.output_capturing import _active_collector as _COLLECTOR
except ImportError:
    # The first releases of version 5 have no hooks.
    _COLLECTOR = SimpleNamespace(get=lambda: None, global_var=None)


def check_keyword(name: str, value: object, mask: object) -> None:
    """For a keyword that is neither used nor in `HARMLESS`."""
    if name == "output_attentions":
        if value:
            raise Error(NO_WEIGHTS)
    elif not (name == "indices" and _MASKS_INDICES and isinstance(mask, torch.Tensor | Mask)):
        raise Error(f"the model gives its attention {name!r}, which raddle.hf does not know")


def refuse_hidden_request_for_weights() -> None:
    """For `attend` to call, since some models do not pass `output_attentions` on to it.

    GPT-2 leaves it to hooks to collect the weights, and Falcon keeps the flag in the layer's
    `forward`.
    """
    if torch.compiler.is_compiling():
        # PyTorch cannot trace a context variable, so the collector then keeps a plain one.
        wanted = _COLLECTOR.global_var
    else:
        wanted, layer = _COLLECTOR.get(), sys._getframe(2)
        if "output_attentions" in layer.f_code.co_varnames and layer.f_locals.get(
            "output_attentions"
        ):
            raise Error(NO_WEIGHTS)
    for name in wanted or ():
        if name.endswith("attentions"):
            raise Error(NO_WEIGHTS)
