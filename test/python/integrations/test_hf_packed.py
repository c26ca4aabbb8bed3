"""Several samples in one row: packed by the caller, or by continuous batching."""

import itertools

import pytest

import raddle
from hf_models import DEVICES, model_of
from support import assert_close, launches_of, wide

LENGTHS = 3, 2, 11, 8
CHUNKS = {"attention_chunk_size": 4, "head_dim": 16, "intermediate_size_mlp": 48}
CHUNKS |= {"num_local_experts": 2, "no_rope_layers": [1, 0]}


def packed(device="cpu"):
    """The samples, and the arguments that `DataCollatorWithFlattening` makes of them."""
    import torch

    ids = torch.randint(1, 128, (sum(LENGTHS),), generator=torch.Generator().manual_seed(0))
    offsets = torch.tensor([0, *itertools.accumulate(LENGTHS)], dtype=torch.int32, device=device)
    positions = torch.cat([torch.arange(n) for n in LENGTHS])
    given = {"input_ids": ids[None].to(device)}
    given |= {"position_ids": positions[None].to(device)}
    given |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets.clone()}
    given |= {"max_length_q": max(LENGTHS), "max_length_k": max(LENGTHS)}
    return ids.to(device).split(LENGTHS), given


def alone(model, samples):
    import torch

    return wide(torch.cat([model(sample[None]).logits[0] for sample in samples]))


@pytest.mark.parametrize("device", DEVICES)
def test_each_sample_is_alone(device):
    samples, given = packed(device)
    ours = model_of("Llama", "raddle", device)(**given).logits[0]
    assert_close(ours, alone(model_of("Llama", "eager", device), samples), 1e-4)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("name", ["Gemma2", "GptOss", "Llama4Text"])
def test_windows_sinks_and_chunks(name, use_cache):
    (samples, given), changes = packed(), CHUNKS if name == "Llama4Text" else {}
    model, exact = (model_of(name, way, **changes) for way in ("raddle", "eager"))
    # Llama 4 scales some queries by their slot in the row, before any attention sees them.
    for layer in (*model.model.layers, *exact.model.layers):
        layer.self_attn.attn_temperature_tuning = False
    assert_close(model(**given, use_cache=use_cache).logits[0], alone(exact, samples), 1e-4)


@pytest.mark.parametrize("form", ["ones", "padding", "dense", "static cache", "compiled"])
def test_with_the_models_other_arguments(form):
    import torch
    import transformers

    (samples, given), model = packed(), model_of("Llama", "raddle")
    expected, kept = alone(model_of("Llama", "eager"), samples), slice(None)
    if form in ("ones", "padding"):
        # The first sample becomes padding.
        kept = slice(LENGTHS[0] if form == "padding" else 0, None)
        given["attention_mask"] = (torch.arange(24) >= kept.start).long()[None]
    elif form == "dense":
        given["attention_mask"] = torch.full((1, 1, 24, 24), -torch.inf).triu(1)
    elif form == "static cache":
        given["past_key_values"] = transformers.StaticCache(model.config, 30)
    else:
        model = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_close(model(**given).logits[0, kept], expected[kept], 1e-4)


def test_offsets_count_through_the_rows_of_a_batch():
    import torch

    ids, offsets = torch.randint(1, 128, (2, 5)), torch.tensor([0, 3, 5, 6, 10])
    ours = model_of("Llama", "raddle")(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    samples = ids.flatten().split(offsets.diff().tolist())
    assert_close(ours.flatten(0, 1), alone(model_of("Llama", "eager"), samples), 1e-4)


def test_an_encoder():
    import transformers

    samples, given = packed()
    raddle.hf.register()
    config = transformers.BertConfig(
        vocab_size=128, hidden_size=64, num_hidden_layers=1, num_attention_heads=4
    )
    model = transformers.BertForMaskedLM(config).eval().requires_grad_(False)
    model.set_attn_implementation("eager")
    expected = alone(model, samples)
    model.set_attn_implementation("raddle")
    assert_close(model(**given).logits[0], expected)


def test_offsets_without_a_mask():
    """Vision towers call so. Queries and keys may then have different offsets."""
    import torch
    from transformers import AttentionInterface

    raddle.hf.register()
    q, (k, v) = torch.randn(1, 4, 5, 16), torch.randn(2, 1, 4, 9, 16)
    offsets = {"cu_seq_lens_q": torch.tensor([0, 3, 5]), "cu_seq_lens_k": torch.tensor([0, 2, 9])}
    out, _ = AttentionInterface()["raddle"](None, q, k, v, None, is_causal=False, **offsets)
    parts = zip(q.split([3, 2], 2), k.split([2, 7], 2), v.split([2, 7], 2), strict=True)
    exact = torch.cat([torch.nn.functional.scaled_dot_product_attention(*x) for x in parts], 2)
    assert_close(out.transpose(1, 2), wide(exact))


@pytest.mark.parametrize(
    ("q", "k", "message"),
    [
        ([0, 3, 24], None, "must be given together"),
        ([0, 3, 25], [0, 3, 25], "at most the 24 tokens"),
        ([0, 9, 3, 24], [0, 9, 3, 24], "must rise"),
        ([0, 3, 24], [0, 4, 24], "cu_seq_lens_k differs"),
        ([0.0, 24.0], [0, 24], "must be a tensor of integers"),
    ],
)
def test_bad_offsets(q, k, message):
    import torch

    given = packed()[1] | {"cu_seq_lens_q": torch.tensor(q), "cu_seq_lens_k": k and torch.tensor(k)}
    with pytest.raises(raddle.Error, match=message):
        model_of("Llama", "raddle")(**given)


def test_chunks_that_cannot_start_again():
    import torch

    given = packed()[1] | {"attention_mask": (torch.arange(24) > 0)[None]}
    with pytest.raises(raddle.Error, match="chunks cannot start again"):
        model_of("Llama4Text", "raddle", **CHUNKS)(**given)


def test_samples_cannot_go_on_from_a_cache():
    model, given = model_of("Llama", "raddle"), packed()[1]
    with pytest.raises(raddle.Error, match="the cache already holds tokens"):
        model(**given, past_key_values=model(**given).past_key_values)


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "cpu") for name in ("Llama", "Mixtral", "Gemma2", "GptOss")),
        pytest.param("Gemma2", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_generate_batch(name, device, monkeypatch):
    import transformers
    from transformers.generation.continuous_batching import cache

    # Without psutil, some releases find no free memory on a CPU.
    for owner in vars(cache).values():
        if isinstance(owner, type) and "get_available_memory" in vars(owner):
            monkeypatch.setattr(owner, "get_available_memory", lambda *_, **__: 1 << 30)
    samples, exact = packed(device)[0], model_of(name, "eager", device)
    expected = [
        exact.generate(x[None], max_new_tokens=9, do_sample=False)[0, len(x) :].tolist()
        for x in samples
    ]
    # With 7 tokens a step, prompts are cut, and run beside other requests' decoding.
    limits = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=7)
    results, launches = launches_of(
        lambda: model_of(name, "raddle", device).generate_batch(
            [x.tolist() for x in samples],
            transformers.GenerationConfig(max_new_tokens=9, do_sample=False),
            limits,
            progress_bar=False,
        )
    )
    assert [result.error for result in results.values()] == [None] * len(samples)
    assert [result.generated_tokens for result in results.values()] == expected
    assert launches >= 2 * 9


def test_generate_batch_refuses_chunks():
    with pytest.raises(raddle.Error, match="layers of the type 'chunked_attention'"):
        model_of("Llama4Text", "raddle", **CHUNKS).generate_batch([[1, 2, 3]], max_new_tokens=2)
