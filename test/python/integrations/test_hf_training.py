"""Models of `transformers` train on Raddle as they do on their eager attention."""

import sys

import pytest
import torch

from hf_models import DEVICES, model_of, prompts
from support import EXAMPLES, run


def gradients_of(name, implementation, device, given, checkpoints=False):
    model = model_of(name, implementation, device).requires_grad_(True).train()
    if name == "GptOss":
        model.set_experts_implementation("eager")
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    logits = model(**given, use_cache=False).logits
    (logits.square().mean(-1) * given.get("attention_mask", 1)).mean().backward()
    return {label: x.grad for label, x in model.named_parameters()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["Llama", "Gemma2", "GptOss"])
def test_padded_and_packed_rows(device, name):
    padded = prompts(device)
    positions = torch.cat([torch.arange(n, device=device) for n in (9, 4, 7)])[None]
    packed = {"input_ids": padded["input_ids"][:1], "position_ids": positions}
    for given in (padded, packed) if name != "GptOss" else (padded,):
        torch.testing.assert_close(
            gradients_of(name, "raddle", device, given, checkpoints=given is packed),
            gradients_of(name, "eager", device, given),
            rtol=1e-3,
            atol=2e-5,
        )


def test_dropout_acts_only_in_training():
    model, given = model_of("Llama", "raddle", attention_dropout=0.5), prompts("cpu")
    assert torch.equal(model(**given).logits, model(**given).logits)
    assert not torch.equal(model.train()(**given).logits, model(**given).logits)


def test_the_example():
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    printed = run(sys.executable, EXAMPLES / "finetune.py", "--steps=4")
    assert "the losses differ by at most" in printed
    assert "after 0 launches" not in printed
