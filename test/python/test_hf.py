"""Whole models of `transformers` under Raddle, against their own implementations."""

import pytest

import raddle
from support import assert_close, launches_of, wide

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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    raddle.hf.register()
    return request.param


def model_of(name, implementation, device, dtype="float32"):
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{name}Config")(**SMALL | MODELS[name]),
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


@pytest.mark.parametrize("name", MODELS)
def test_generate_on_a_left_padded_batch(device, name, monkeypatch):
    import transformers

    expected = logits_of(model_of(name, "eager", device), prompts(device))
    model, calls = model_of(name, "raddle", device), []
    monkeypatch.delattr(transformers.masking_utils, "sdpa_mask")
    for call in ("attention", "moe"):
        own = getattr(raddle, call)
        monkeypatch.setattr(raddle, call, lambda *x, f=own, **y: calls.append((f, y)) or f(*x, **y))
    assert_close(logits_of(model, prompts(device)), wide(expected), 1e-4)
    raddle.check()
    masks = [options.get("mask") for f, options in calls if f.__name__ == "attention"]
    assert len(masks) == 2 * 6
    assert not any("array" in str(mask) for mask in masks)
    assert (len(calls) > len(masks)) == (name in WITH_EXPERTS)


@pytest.mark.parametrize("name", ["Llama", "GptOss"])
def test_bf16_is_as_near_as_the_eager_code(device, name):
    given = prompts(device)
    exact, theirs, ours = (
        wide(model_of(name, way, device, dtype)(**given).logits[given["attention_mask"] == 1])
        for way, dtype in [("eager", "float32"), ("eager", "bfloat16"), ("raddle", "bfloat16")]
    )
    # A rounding may change a token's experts, so the middle token speaks for all.
    errors = [sorted(abs(x - exact).max(1))[len(exact) // 2] for x in (ours, theirs)]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize("name", ["Llama", "Gemma2"])
def test_a_static_cache(device, name):
    expected = logits_of(model_of(name, "eager", device), prompts(device))
    options = {"cache_implementation": "static", "disable_compile": True}
    ours = logits_of(model_of(name, "raddle", device), prompts(device), **options)
    assert_close(ours, wide(expected), 1e-4)


@pytest.mark.parametrize("form", ["right padding", "holes", "packed", "dense"])
def test_other_masks(device, form, monkeypatch):
    import torch
    import transformers

    ends = torch.tensor([[20], [7], [1]])
    given = prompts(device, lambda at: (at % ends != 3) if form == "holes" else at < ends)
    kept = given["attention_mask"] == 1
    if form == "packed":
        given = {"input_ids": given["input_ids"][:1], "use_cache": False}
        given["position_ids"], kept = torch.arange(20, device=device)[None] % 8, kept[:1]
    elif form == "dense":
        given["attention_mask"] = torch.randn(3, 1, 20, 20, device=device)
    theirs = model_of("Gemma2", "eager", device)(**given).logits
    monkeypatch.delattr(transformers.masking_utils, "sdpa_mask")
    ours = model_of("Gemma2", "raddle", device)(**given).logits
    assert_close(ours[kept], wide(theirs[kept]), 1e-4)


def test_a_model_compiles_as_one_graph(device):
    import torch

    given = prompts(device) | {"use_cache": False}
    model, kept = model_of("GptOss", "raddle", device), given["attention_mask"] == 1
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        if torch.__version__ < "2.16":
            model(**given)
        assert_close(compiled(**given).logits[kept], wide(model(**given).logits[kept]), 1e-4)


def test_autocast_and_a_changed_activation():
    import torch

    raddle.hf.register()
    models = [model_of("Mixtral", way, "cpu") for way in ("raddle", "eager")]
    for model in models:
        model(**prompts("cpu"))
        model.model.layers[0].mlp.experts.act_fn = torch.nn.GELU()
    ours, theirs = (model(**prompts("cpu")).logits[0] for model in models)
    assert_close(ours, wide(theirs), 1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (
            model_of("Llama", way, "cpu")(**prompts("cpu")).logits[0] for way in ("raddle", "eager")
        )
    assert_close(ours, wide(theirs), 5e-2)


def test_what_would_change_the_result_is_refused():
    import torch
    import transformers

    raddle.hf.register()
    with pytest.raises(raddle.Error, match="gives its attention 'block_indices'"):
        model_of("Llama", "raddle", "cpu")(**prompts("cpu"), block_indices=torch.zeros(3))
    config = transformers.BloomConfig(vocab_size=128, n_layer=1)
    bloom = transformers.AutoModel.from_config(config, attn_implementation="raddle")
    with pytest.raises(raddle.Error, match="works on its mask as a tensor"):
        bloom(**prompts("cpu"))


def test_training_and_weights_are_refused():
    raddle.hf.register()
    model = model_of("Llama", "raddle", "cpu")
    model.model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(raddle.Error, match="Raddle has no dropout"):
        model.train()(**prompts("cpu"))
    with pytest.raises(raddle.Error, match="gradient"):
        model.eval().requires_grad_(True)(**prompts("cpu"))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_trained_model_writes_the_same_text(name):
    import transformers

    raddle.hf.register()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    lines = ["The capital of France is", "Once upon a time, in a village by the sea, there lived"]

    def write(implementation):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation=implementation, dtype="float32"
        )
        given = tokenizer(lines, padding=True, return_tensors="pt")
        ids = model.generate(**given, min_new_tokens=32, max_new_tokens=32, do_sample=False)
        return tokenizer.batch_decode(ids)

    ours, launches = launches_of(write, "raddle")
    assert ours == write("sdpa")
    assert launches >= 32 * 12
