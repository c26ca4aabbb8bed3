"""Tiny models of `transformers` with random weights, and prompts for them."""

import pytest

import raddle

SMALL = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15}
SMALL |= {"pad_token_id": 0, "eos_token_id": None, "bos_token_id": None}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "num_key_value_heads": 4}
LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
MODELS = {
    "Llama": {},
    "Qwen3": {"head_dim": 32},
    "Qwen3Moe": {"num_experts": 6, **EXPERTS},
    "Mixtral": {"num_local_experts": 4, "sliding_window": 6},
    "Gemma2": {"head_dim": 16, "attn_logit_softcapping": 0.5, **WINDOWS},
    "Gemma3Text": {"head_dim": 16, **WINDOWS},
    "GptOss": {"head_dim": 16, "num_local_experts": 8, **WINDOWS},
    "DeepseekV3": {**LATENT, **GROUPS, **EXPERTS},
}
WITH_EXPERTS = ("Qwen3Moe", "Mixtral", "GptOss", "DeepseekV3")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def model_of(name, implementation, device="cpu", dtype="float32", **changes):
    import torch
    import transformers

    raddle.hf.register()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{name}Config")(**SMALL | MODELS.get(name, {}) | changes),
        attn_implementation=implementation,
        **{"experts_implementation": implementation} if name in WITH_EXPERTS else {},
    )
    # Biases and sinks may start at 0, where leaving them out would go unseen.
    for label, value in model.requires_grad_(False).named_parameters():
        if "bias" in label or "sinks" in label:
            value.normal_(0, 0.5)
    return model.eval().to(device, getattr(torch, dtype))


def prompts(device, kept=lambda at: at >= at.new_tensor([[0], [7], [19]])):
    import torch

    ids = torch.randint(1, 128, (3, 20), generator=torch.Generator().manual_seed(0))
    mask = kept(torch.arange(20)).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def logits_of(model, given, **options):
    import torch

    steps = model.generate(
        **given,
        max_new_tokens=6,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(steps.logits)
