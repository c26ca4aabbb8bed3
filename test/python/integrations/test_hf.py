"""Whole models of `transformers` under Raddle, against their own implementations."""

import pytest

import raddle
from hf_models import DEVICES, MODELS, WITH_EXPERTS, logits_of, model_of, prompts
from support import assert_close, launches_of, wide


@pytest.fixture(params=DEVICES)
def device(request):
    raddle.hf.register()
    return request.param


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


@pytest.mark.parametrize("name", ["Mixtral", "GptOss"])
@pytest.mark.parametrize(
    ("rows", "weights"), [("float32", "bfloat16"), ("bfloat16", "float32"), ("float32", "float32")]
)
def test_experts_run_in_the_type_of_autocast(name, rows, weights, monkeypatch):
    import torch

    layers = [
        model_of(name, way, dtype=weights).model.layers[0].mlp.experts
        for way in ("raddle", "eager")
    ]
    x, types, own = torch.randn(30, 64).to(getattr(torch, rows)), [], raddle.moe
    chosen = torch.randn(30, 4).softmax(1).topk(2)
    monkeypatch.setattr(raddle, "moe", lambda *x, **y: types.extend(x[:3]) or own(*x, **y))
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (layer(x, chosen.indices, chosen.values) for layer in layers)
    assert {given.dtype for given in types} == {torch.bfloat16}
    assert ours.dtype == theirs.dtype
    assert_close(ours, wide(theirs), 1e-2)


def test_experts_that_clamp_their_activated_gate():
    import torch

    def gated(both):
        gate, up = both.chunk(2, -1)
        return torch.nn.functional.silu(gate).clamp(max=0.5) * up.clamp(-0.5, 0.5)

    # BailingHybrid gates so. The oracle is the library's code that calls `_apply_gate`.
    outs = []
    for way in ("raddle", "batched_mm"):
        model = model_of("Mixtral", "eager")
        model.set_experts_implementation(way)
        for layer in model.model.layers:
            layer.mlp.experts.limit, layer.mlp.experts._apply_gate = 0.5, gated
        outs.append(model(**prompts("cpu")).logits[0])
    assert_close(outs[0], wide(outs[1]), 1e-4)


GEMMA_4 = {"head_dim": 16, "global_head_dim": 16, "sliding_window": 6, "num_hidden_layers": 4}
GEMMA_4 |= {"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 8}
GEMMA_4 |= {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_gemma_4_with_shared_keys(cache):
    import torch

    ours, theirs = (model_of("Gemma4Text", way, **GEMMA_4) for way in ("raddle", "eager"))
    given, options = prompts("cpu"), {"cache_implementation": cache, "disable_compile": True}
    assert_close(logits_of(ours, given, **options), wide(logits_of(theirs, given)), 1e-4)
    given = {"input_ids": given["input_ids"][:1], "logits_to_keep": 3}
    if cache == "static":
        ours = torch.compile(ours, backend="eager")
    assert_close(ours(**given).logits, wide(theirs(**given).logits), 1e-4)


@pytest.mark.parametrize("form", ["plain", "left padding", "holes", "function"])
def test_rows_of_a_mask(form):
    import torch
    from transformers import AttentionInterface, masking_utils

    kept = {"left padding": torch.arange(9) >= 2, "holes": torch.arange(9) != 3}.get(form)
    more = {"and_mask_function": lambda b, h, p, j: (p - j) != 1} if form == "function" else {}
    ours, dense = (
        masking_utils.create_sliding_window_causal_mask(
            model_of("Mixtral", way).config,
            torch.zeros(1, 9, 64),
            None if kept is None else kept[None],
            None,
            **more,
        )
        for way in ("raddle", "eager")
    )
    q, k, v = torch.randn(3, 1, 4, 9, 16)
    for rows in (slice(-1, None), slice(-4, None), slice(4, 7), slice(-0, None)):
        part = ours[:, :, rows, :][..., :9]
        out, _ = AttentionInterface()["raddle"](None, q[:, :, rows], k, v, part)
        exact = (q[:, :, rows] @ k.mT / 4 + dense[:, :, rows]).softmax(-1) @ v
        seen = (dense[0, 0, rows] == 0).any(1)
        assert_close(out.transpose(1, 2)[:, :, seen], wide(exact[:, :, seen]))


def test_an_encoder_without_a_mask_is_not_causal():
    """Mllama's vision tower and its cross attention have no `is_causal`."""
    import torch
    from transformers.models.mllama import modeling_mllama as mllama

    raddle.hf.register()
    x, outs = torch.randn(2, 7, 64), []
    for way in ("raddle", "eager"):
        torch.manual_seed(0)
        config = mllama.MllamaVisionConfig(hidden_size=64, attention_heads=4)
        config._attn_implementation = way
        outs.append(mllama.MllamaVisionAttention(config).requires_grad_(False)(x)[0])
    assert_close(outs[0], wide(outs[1]))


@pytest.mark.parametrize("causal", [True, False])
def test_a_window_without_a_mask(causal):
    import torch
    from transformers import AttentionInterface

    raddle.hf.register()
    q, k, v = torch.randn(3, 1, 4, 9, 16)
    out, _ = AttentionInterface()["raddle"](None, q, k, v, None, is_causal=causal, sliding_window=3)
    seen = torch.ones(9, 9, dtype=torch.bool).triu(-2).tril(0 if causal else 2)
    exact = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen)
    assert_close(out.transpose(1, 2), wide(exact))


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
