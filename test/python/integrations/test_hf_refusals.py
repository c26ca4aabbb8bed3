"""What raddle.hf cannot honour is refused by name."""

import pytest

import raddle
from hf_models import EXPERTS, GROUPS, LATENT, model_of, prompts
from support import assert_close, wide


@pytest.mark.parametrize("name", ["Llama", "GPT2"])
def test_attention_weights(name):
    model = model_of(name, "raddle")
    with pytest.raises(raddle.Error, match="output_attentions is set"):
        model(**prompts("cpu"), output_attentions=True)
    with pytest.raises(raddle.Error, match="output_attentions is set"):
        model.generate(
            **prompts("cpu"), max_new_tokens=1, output_attentions=True, return_dict_in_generate=True
        )


def test_a_layer_that_keeps_output_attentions_to_itself():
    """Falcon's does."""
    import torch
    from transformers import AttentionInterface

    def forward(x, output_attentions):
        return AttentionInterface()["raddle"](None, x, x, x, None)

    raddle.hf.register()
    x = torch.randn(1, 4, 1, 16)
    assert_close(forward(x, False)[0], wide(x.transpose(1, 2)))
    with pytest.raises(raddle.Error, match="output_attentions is set"):
        forward(x, True)


def test_other_outputs_are_harmless():
    given = prompts("cpu") | {"output_hidden_states": True, "output_router_logits": True}
    given |= {"labels": given["input_ids"], "output_attentions": False, "return_dict": True}
    ours, theirs = (model_of("Mixtral", way)(**given) for way in ("raddle", "eager"))
    assert_close(ours.hidden_states[-1][0], wide(theirs.hidden_states[-1][0]), 1e-4)


def test_unknown_keywords():
    import torch

    model = model_of("Mixtral", "raddle")
    for name, value in {
        "block_indices": torch.zeros(3),
        "temperature": 2.0,
        "span": (1, 2),
    }.items():
        with pytest.raises(raddle.Error, match=f"gives its attention '{name}'"):
            model(**prompts("cpu"), **{name: value})
    chosen = torch.randn(5, 4).topk(2)
    with pytest.raises(raddle.Error, match="gives its experts 'scales'"):
        model.model.layers[0].mlp.experts(
            torch.randn(5, 64), chosen.indices, chosen.values, scales=2
        )


def test_sparse_indices_that_are_not_in_the_mask():
    """In earlier releases, DeepSeek-V3.2 leaves its choice of keys to the attention function."""
    import torch
    from transformers import masking_utils

    sizes = LATENT | GROUPS | EXPERTS | {"index_topk": 4, "index_n_heads": 32, "index_head_dim": 16}
    ours, theirs = (model_of("DeepseekV32", way, **sizes) for way in ("raddle", "eager"))
    given = {"input_ids": prompts("cpu")["input_ids"][:1]}
    if hasattr(masking_utils, "build_attention_mask_from_topk"):
        assert_close(ours(**given).logits, wide(theirs(**given).logits), 1e-4)
    else:
        with pytest.raises(raddle.Error, match="gives its attention 'indices'"):
            ours(**given, attention_mask=torch.full((1, 1, 20, 20), -torch.inf).triu(1))


def test_experts_do_not_train():
    with pytest.raises(raddle.Error, match="needs a gradient"):
        model_of("Mixtral", "raddle").requires_grad_(True)(**prompts("cpu"))


def test_a_model_that_computes_on_its_mask():
    import transformers

    raddle.hf.register()
    config = transformers.BloomConfig(vocab_size=128, n_layer=1)
    bloom = transformers.AutoModel.from_config(config, attn_implementation="raddle")
    with pytest.raises(raddle.Error, match="works on its mask as a tensor"):
        bloom(**prompts("cpu"))


def causal_mask(length):
    import torch
    from transformers.masking_utils import create_causal_mask

    return create_causal_mask(
        model_of("Llama", "raddle").config, torch.zeros(1, length, 64), None, None
    )


@pytest.mark.parametrize(
    "use",
    [
        "mask == 0",
        "mask != 0",
        "x == mask",
        "mask - 1",
        "mask > 0",
        "mask & (x > 0)",
        "(x > 0) | mask",
        "x + mask",
        "torch.cat([mask, x])",
        "mask.float()",
        "mask[:, 0]",
        "mask[..., :2]",
        "mask[:, :, ::2]",
        "mask[:, :, [0]]",
    ],
)
def test_uses_of_a_mask(use):
    import torch

    with pytest.raises(raddle.Error, match="works on its mask as a tensor"):
        eval(use, {"torch": torch, "mask": causal_mask(5), "x": torch.zeros(1, 1, 5, 5)})


def test_a_mask_for_other_keys():
    """DeepSeek-V4 appends keys, and in some releases extends only a mask that is a tensor."""
    import torch
    from transformers import AttentionInterface

    mask, q, k = causal_mask(5), torch.randn(1, 4, 5, 16), torch.randn(1, 4, 7, 16)
    with pytest.raises(raddle.Error, match="5 queries and 5 keys, but attends with 5 and 7"):
        AttentionInterface()["raddle"](None, q, k, k, mask)
