"""DeepSeek-V3.2 and its kin under Raddle, against their eager code."""

import pytest

import raddle
from hf_models import DEVICES, EXPERTS, GROUPS, LATENT, logits_of, model_of, prompts
from support import assert_close, wide

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif(
    not hasattr(transformers.Cache, "update_compressed_states"), reason="needs a later transformers"
)

# With few heads, many keys would score exactly 0, and PyTorch breaks such ties in no set order.
SIZES = LATENT | GROUPS | EXPERTS | {"index_topk": 6, "index_n_heads": 32, "index_head_dim": 16}
SPARSE = {
    "DeepseekV32": {},
    "AXK2": {},
    "GlmMoeDsa": {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
}


def sparse(way, device="cpu", name="DeepseekV32", **changes):
    return model_of(name, way, device, **SIZES | SPARSE[name] | changes)


def check_logits(model, eager, given):
    kept = given["attention_mask"] == 1
    assert_close(model(**given).logits[kept], wide(eager(**given).logits[kept]), 1e-4)


@pytest.fixture
def calls(monkeypatch):
    """For each call of attention so far, whether it read v as part of k, and its kind of mask."""
    found, attention = [], raddle.attention

    def note(q, k, v, **options):
        found.append((raddle.plan(q, k, v, **options).shares_kv, options["mask"]._op.split()[0]))
        return attention(q, k, v, **options)

    monkeypatch.setattr(raddle, "attention", note)
    return found


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SPARSE)
def test_generate_on_a_left_padded_batch(device, name, calls, monkeypatch):
    expected = logits_of(sparse("eager", device, name), prompts(device))
    model = sparse("raddle", device, name)
    # The dense scores end in the first of these, and the dense mask starts in the second.
    monkeypatch.delattr(f"{type(model).__module__}.select_indexer_tokens")
    monkeypatch.delattr(transformers.masking_utils, "build_selection_mask")
    assert_close(logits_of(model, prompts(device)), wide(expected), 1e-4)
    raddle.check()
    assert calls == [(True, "select")] * 6 * model.config.num_hidden_layers


@pytest.mark.parametrize(
    "options",
    [
        {"cache_implementation": "static", "disable_compile": True},
        {"num_beams": 2},
        {"prefill_chunk_size": 8},
    ],
    ids=str,
)
def test_other_ways_to_generate(options):
    ours, theirs = (logits_of(sparse(x), prompts("cpu"), **options) for x in ("raddle", "eager"))
    assert_close(ours, wide(theirs), 1e-4)


@pytest.mark.parametrize("form", ["right padding", "holes", "lists longer than the prompt"])
def test_other_masks(form):
    ends = torch.tensor([[20], [7], [1]])
    given = prompts("cpu", lambda at: (at % ends != 3) if form == "holes" else at < ends)
    n = 32 if "longer" in form else 6
    check_logits(sparse("raddle", index_topk=n), sparse("eager", index_topk=n), given)


def packed():
    offsets = torch.tensor([0, 9, 10, 20])
    positions = torch.cat([torch.arange(n) for n in offsets.diff()])
    given = {"input_ids": prompts("cpu")["input_ids"][:1], "position_ids": positions[None]}
    return given | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}


def test_each_packed_sample_is_alone():
    given, eager = packed(), sparse("eager")
    alone = [eager(ids).logits for ids in given["input_ids"].split([9, 1, 10], 1)]
    assert_close(sparse("raddle")(**given).logits, wide(torch.cat(alone, 1)), 1e-4)


def test_a_model_compiles_as_one_graph(calls):
    torch.compiler.reset()
    model = sparse("raddle", first_k_dense_replace=2)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    check_logits(compiled, sparse("eager", first_k_dense_replace=2), prompts("cpu"))
    assert calls == [(True, "select")] * 2


@pytest.mark.parametrize("how", ["bfloat16", "autocast"])
def test_bf16_is_as_near_as_the_eager_code(how):
    given, errors = prompts("cpu"), []
    kept = given["attention_mask"] == 1
    exact = sparse("eager")(**given).logits[kept]
    for way in ("raddle", "eager"):
        model = sparse(way, dtype="float32" if how == "autocast" else how)
        with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
            # A rounding may change a token's keys, so the middle token speaks for all.
            errors.append((model(**given).logits[kept] - exact).abs().amax(1).median())
    assert errors[0] < 1.5 * errors[1]


def test_a_projection_that_is_more_than_its_weight_still_runs(calls):
    models = sparse("raddle"), sparse("eager")
    for model in models:
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *x: x[2].tanh())
    check_logits(*models, prompts("cpu"))
    assert calls == [(False, "select"), (True, "select")]


def test_the_implementation_may_change_later(calls):
    model = sparse("sdpa")
    model(**prompts("cpu"))
    assert calls == []
    model.set_attn_implementation("raddle")
    check_logits(model, sparse("eager"), prompts("cpu"))
    assert len(calls) == 2


def test_another_sparse_model_keeps_its_dense_mask():
    ours, theirs = (model_of("HYV4", way, **SIZES) for way in ("raddle", "eager"))
    check_logits(ours, theirs, prompts("cpu"))


def test_refusals():
    model, given = sparse("raddle"), prompts("cpu")
    past = model(given["input_ids"][:1]).cache
    for changed, message in [
        (given | {"output_attentions": True}, "output_attentions is set"),
        (given | {"temperature": 2.0}, "gives its attention 'temperature'"),
        (packed() | {"input_ids": given["input_ids"]}, "one row .* but there are 3"),
        (packed() | {"cache": past}, "takes only an empty dynamic cache"),
    ]:
        with pytest.raises(raddle.Error, match=message):
            model(**changed)
    with pytest.raises(raddle.Error, match="index_topk is 9000, but Raddle lists 1 to 8192"):
        sparse("raddle", index_topk=9000)(**given)
    with pytest.raises(raddle.Error, match="gradient"):
        model.requires_grad_(True)(**given)
