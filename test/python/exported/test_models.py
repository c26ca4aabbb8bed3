"""Transformers' own eager attention, under the backend with Inductor."""

import pytest
import torch

import raddle.torch
from spellings import assert_same

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
DECODER = SIZES | {"vocab_size": 99, "num_key_value_heads": 2, "head_dim": 16}
WHISPER = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 64))
}
# Each model's configuration, and how many attentions it has.
MODELS = {
    "gpt2": ({"vocab_size": 99, "n_embd": 64, "n_head": 4, "n_layer": 1}, 1),
    "bert": (SIZES | {"vocab_size": 99, "num_hidden_layers": 1}, 1),
    "t5": (
        {"vocab_size": 99, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_heads": 4, "num_layers": 1},
        3,
    ),
    "vit": (SIZES | {"image_size": 32, "patch_size": 8, "num_hidden_layers": 1}, 1),
    "whisper": (WHISPER | {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 30}, 3),
    "llama": (DECODER | {"num_hidden_layers": 1}, 1),
    "gemma2": (DECODER | {"num_hidden_layers": 2, "sliding_window": 8}, 2),
}


def model_and_inputs(name):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, initializer_range=0.2, **MODELS[name][0])
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    ids, mask = torch.randint(5, 90, (2, 24)), torch.ones(2, 24, dtype=torch.long)
    # With padding on the left, a decoder's first rows see no key.
    mask[0, :5] = 0
    inputs = {
        "vit": {"pixel_values": torch.randn(2, 3, 32, 32)},
        "whisper": {"input_features": torch.randn(2, 8, 60), "decoder_input_ids": ids},
        "t5": {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids[:, :9]},
    }
    return model, inputs.get(name, {"input_ids": ids, "attention_mask": mask})


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_every_attention_goes_to_raddle(device, name):
    model, inputs = model_and_inputs(name)
    backend = raddle.torch.Backend()
    ours = torch.compile(model, backend=backend)(**inputs)
    assert [finding.reason for finding in backend.findings] == [None] * MODELS[name][1]
    # Convolutions on a GPU round to TF32.
    assert_same(ours.last_hidden_state, model(**inputs).last_hidden_state, 2e-3)
