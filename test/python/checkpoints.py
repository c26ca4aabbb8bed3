"""Quantised checkpoints in their published layouts."""

import json

import torch
from safetensors.torch import save_file

E4M3 = torch.float8_e4m3fn
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
BLOCKS |= {"weight_block_size": [128, 128], "modules_to_not_convert": ["lm_head"]}
CHANNELS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head", "re:.*mlp.gate$"],
    "kv_cache_scheme": None,
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True},
            "input_activations": {"type": "float", "num_bits": 8, "dynamic": True},
        }
    },
}
MXFP4 = {"quant_method": "mxfp4"}
MXFP4["modules_to_not_convert"] = [
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "lm_head",
]


def in_fp8(name, w, config):
    """The tensors that store the matrix w, which is rounded in place to their values."""
    rows, columns = config.get("weight_block_size", (1, w.shape[1]))
    # Scales that differ widely show any block that is given another's.
    scales = 2 ** torch.empty(-(-len(w) // rows), -(-w.shape[1] // columns)).uniform_(-8, -4)
    scales = scales.bfloat16() if config is CHANNELS else scales
    each = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(w), : w.shape[1]]
    codes = (w / each).clamp(-448, 448).to(E4M3)
    w.copy_(codes.float() * each)
    return {name: codes, name + ("_scale" if config is CHANNELS else "_scale_inv"): scales}


def store_fp8(model, config, dense=True):
    """Rounds the model's weights, and returns their tensors, with each expert's layers apart."""
    stored = {}
    for name, w in model.state_dict().items():
        prefix, _, last = name.rpartition(".")
        if prefix.endswith("experts"):
            parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
            for e, matrix in enumerate(w):
                for part, half in zip(parts, matrix.chunk(len(parts)), strict=True):
                    stored |= in_fp8(f"{prefix}.{e}.{part}.weight", half, config)
        else:
            stored |= in_fp8(name, w, config) if dense and prefix.endswith("_proj") else {name: w}
    return stored


def store_mxfp4(model):
    """Draws the experts' weights anew, and returns the model's tensors."""
    stored = {}
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, w in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, depth, columns = w.shape
            shape = experts, columns, depth // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, shape, dtype=torch.uint8)
            nibbles = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).long()
            values = torch.cat([sizes, -sizes])[nibbles] * 2.0 ** (scales[..., None] - 127.0)
            w.copy_(values.flatten(-2).mT)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        else:
            stored[name] = w
    return stored


def save(folder, model, stored, config):
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    entries = json.loads(model.config.to_json_string()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(entries))
