"""Checkpoints with quantised experts, saved in their published layouts and run as they are."""

import re

import pytest
import torch
import transformers

import raddle
from checkpoints import BLOCKS, CHANNELS, MXFP4, save, store_fp8, store_mxfp4
from hf_models import DEVICES, logits_of, model_of, prompts
from support import assert_close, wide


def qwen(config, inner=128):
    model = model_of(
        "Qwen3Moe", "eager", hidden_size=256, moe_intermediate_size=inner, initializer_range=0.06
    )
    return model, store_fp8(model, config), config


def gpt_oss():
    model = model_of("GptOss", "eager", intermediate_size=96)
    return model, store_mxfp4(model), MXFP4


CHECKPOINTS = {
    "MXFP4": gpt_oss,
    "FP8 blocks": lambda: qwen(BLOCKS),
    "FP8 blocks, the last short": lambda: qwen(BLOCKS, 192),
    "FP8 by channel": lambda: qwen(CHANNELS),
}


def load(folder, dtype=torch.float32, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, **{"experts_implementation": "raddle"} | options
    ).requires_grad_(False)


def bytes_of_experts(tensors):
    return sum(x.nbytes for name, x in tensors.items() if ".experts." in name)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_matches_its_dequantised_weights(kind, device, tmp_path):
    theirs, stored, config = CHECKPOINTS[kind]()
    save(tmp_path, theirs, stored, config)
    ours = load(tmp_path, attn_implementation="raddle").to(device)
    # Only scales of 16 bits may grow.
    assert bytes_of_experts(ours.state_dict()) < 1.02 * bytes_of_experts(stored)
    given = prompts(device)
    assert_close(logits_of(ours, given), wide(logits_of(theirs.to(device), given)), 2e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["MXFP4", "FP8 blocks"])
def test_experts_in_bf16_and_under_torch_compile(kind, device, tmp_path):
    theirs, stored, config = CHECKPOINTS[kind]()
    save(tmp_path, theirs, stored, config)
    placed = {"device_map": device} if device != "cpu" else {}
    model = load(tmp_path, torch.bfloat16, **placed)
    assert model.model.layers[0].self_attn.q_proj.weight.dtype == torch.bfloat16
    ours, exact = (m.model.layers[1].mlp.experts for m in (model, theirs.to(device)))
    x = torch.randn(9, theirs.config.hidden_size, device=device).bfloat16()
    weights, ids = torch.rand(9, 6, device=device).bfloat16().topk(2)
    out = ours(x, ids, weights)
    assert_close(out, wide(exact(x.float(), ids, weights.float())), 1e-2)
    torch.compiler.reset()
    assert torch.equal(
        torch.compile(ours, fullgraph=True, backend="aot_eager")(x, ids, weights), out
    )


def test_an_mxfp4_model_is_saved_as_it_was_loaded(tmp_path):
    save(tmp_path, *gpt_oss())
    first = load(tmp_path)
    first.save_pretrained(tmp_path / "again")
    given = prompts("cpu")
    assert torch.equal(load(tmp_path / "again")(**given).logits, first(**given).logits)


def test_layers_that_the_checkpoint_left_plain_stay_so(tmp_path):
    theirs, stored, config = qwen(BLOCKS)
    plain = r"layers\.0\.(mlp\.experts|self_attn\.o_proj)"
    stored = {name: x for name, x in stored.items() if not re.search(plain, name)}
    stored |= {name: x for name, x in theirs.state_dict().items() if re.search(plain, name)}
    # The config need not list a linear layer.
    save(tmp_path, theirs, stored, config | {"modules_to_not_convert": ["layers.0.mlp.experts"]})
    given = prompts("cpu", lambda at: at.expand(3, -1) >= 0)
    assert_close(load(tmp_path)(**given).logits, wide(theirs(**given).logits), 2e-4)


def test_a_request_to_dequantise_is_left_to_transformers(tmp_path):
    theirs, stored, config = gpt_oss()
    save(tmp_path, theirs, stored, config)
    model = load(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    ours, exact = (m.model.layers[0].mlp.experts.down_proj for m in (model, theirs))
    assert torch.equal(ours.float(), exact)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        (r"1\.mlp.*down_proj.weight_scale", r"nothing for model.layers.1.mlp.experts.down_proj_sc"),
        (r"0\.self_attn.k_proj.weight_scale", r"FP8 codes for model.layers.0.self_attn.k_proj"),
    ],
)
def test_fp8_without_scales_is_refused(lost, message, tmp_path):
    theirs, stored, config = qwen(BLOCKS)
    save(tmp_path, theirs, {k: x for k, x in stored.items() if not re.search(lost, k)}, config)
    with pytest.raises(raddle.Error, match=message):
        load(tmp_path)


def test_other_code_cannot_be_switched_to(tmp_path):
    save(tmp_path, *gpt_oss())
    model = load(tmp_path)
    model.set_experts_implementation("eager")
    with pytest.raises(raddle.Error, match="which 'eager' cannot read"):
        model(**prompts("cpu"))
