"""Six models' layers, against the blocks of `transformers` and the reference interpreter."""

import importlib

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from experts import gpt_oss, integers
from support import assert_close, check_with_the_reference, wide

SIZES = {"hidden_size": 96, "intermediate_size": 72, "num_attention_heads": 2}
# The folder, the configuration, the block, and the configuration's own options.
MODELS = {
    "Mixtral": ("mixtral", "Mixtral", "MixtralSparseMoeBlock", {}),
    "Qwen3": (
        "qwen3_moe",
        "Qwen3Moe",
        "Qwen3MoeSparseMoeBlock",
        {"moe_intermediate_size": 40, "norm_topk_prob": True},
    ),
    "OLMoE": ("olmoe", "Olmoe", "OlmoeSparseMoeBlock", {}),
    "DeepSeek-V3": ("deepseek_v3", "DeepseekV3", "DeepseekV3MoE", {"moe_intermediate_size": 32}),
    "gpt-oss": ("gpt_oss", "GptOss", "GptOssMLP", {"num_local_experts": 32}),
    "Llama-4": ("llama4", "Llama4Text", "Llama4TextMoe", {}),
}
# The options of `moe_route`, and those of `moe`.
RECIPES = {
    "Mixtral": ({"top_k": 2}, {}),
    "Qwen3": ({"top_k": 8}, {}),
    "OLMoE": ({"top_k": 8, "normalize": False}, {}),
    "DeepSeek-V3": ({"top_k": 8, "score": "sigmoid", "groups": (8, 4), "scale": 2.5}, {}),
    "gpt-oss": ({"top_k": 4}, {"activation": gpt_oss, "gate": "interleaved"}),
    "Llama-4": ({"top_k": 1, "score": "sigmoid", "normalize": False}, {"weigh": "input"}),
}


def random_block(model):
    """In f32, with values that bf16 can hold, and shared experts that give 0."""
    import torch

    folder, config, block, options = MODELS[model]
    module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    config = getattr(module, f"{config}Config")(**SIZES, **options, experts_implementation="eager")
    block = getattr(module, block)(config).eval().requires_grad_(False)
    torch.manual_seed(0)
    for name, value in block.state_dict().items():
        value.copy_(torch.randn(value.shape).mul(0 if "shared" in name else 0.15).bfloat16())
    return block


@pytest.mark.parametrize("model", MODELS)
def test_a_models_block(backend, tmp_path, model):
    import torch

    block, dtype = random_block(model), bfloat16 if backend.on_gpu or backend.as_gpu else np.float32
    router, experts = getattr(block, "gate", None) or block.router, block.experts
    extras = {"choice_bias": getattr(router, "e_score_correction_bias", None)}
    extras |= {"b_in": getattr(experts, "gate_up_proj_bias", None)}
    extras |= {"b_out": getattr(experts, "down_proj_bias", None)}
    extras = {name: value.numpy() for name, value in extras.items() if value is not None}
    stored = [w.numpy().astype(dtype) for w in (experts.gate_up_proj, experts.down_proj)]

    def layer(x, logits, w_in, w_out, choice_bias=None, **biases):
        route, options = RECIPES[model]
        if model not in ("gpt-oss", "Llama-4"):
            w_in, w_out = w_in.mT, w_out.mT
        chosen = raddle.moe_route(logits, choice_bias=choice_bias, **route)
        return raddle.moe(x, w_in, w_out, *chosen, **biases, **options)

    for tokens in (700, 11):
        x = torch.randn(1, tokens, SIZES["hidden_size"]).bfloat16().float()
        logits = torch.nn.functional.linear(x[0], router.weight, getattr(router, "bias", None))
        arrays = x[0].numpy().astype(dtype), logits.numpy(), *stored
        out = layer(*map(backend.put, arrays), **{n: backend.put(a) for n, a in extras.items()})
        expected = block(x)
        assert_close(out, wide(expected[0]).reshape(tuple(out.shape)))

    # The graph's inputs, in the order of their first use.
    x, logits, w_in, w_out = arrays
    scale = RECIPES[model][0].get("scale", 1.0)
    inputs = (
        logits,
        extras.get("choice_bias"),
        scale,
        x,
        w_in,
        extras.get("b_in"),
        w_out,
        extras.get("b_out"),
    )
    text = raddle.jit(layer).mlir(*arrays, **extras)
    inputs = [given for given in inputs if given is not None]
    assert "passed" in check_with_the_reference(backend, tmp_path, text, inputs)


def test_deepseek_v2s_router(backend):
    import torch
    from transformers.models.deepseek_v2 import modeling_deepseek_v2 as code

    sizes = {"n_routed_experts": 160, "num_experts_per_tok": 6, "n_group": 8, "topk_group": 3}
    config = code.DeepseekV2Config(
        **SIZES, **sizes, topk_method="group_limited_greedy", routed_scaling_factor=16.0
    )
    router = code.DeepseekV2TopkRouter(config).requires_grad_(False)
    torch.manual_seed(0)
    router.weight.normal_(0, 0.15)
    logits, their_weights, their_ids = router(torch.randn(70, SIZES["hidden_size"]))
    weights, ids = raddle.moe_route(
        backend.put(logits.numpy()), 6, groups=(8, 3), group_rank="best", normalize=False, scale=16
    )
    # The router leaves its choices in no order.
    their_weights, order = their_weights.sort(descending=True)
    assert integers(ids).tolist() == their_ids.gather(1, order).tolist()
    assert_close(weights, wide(their_weights))
