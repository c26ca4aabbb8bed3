"""For each page whose snippets are excerpts, the names that they take as given."""

import shutil

import numpy as np

import raddle


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def python():
    k_cache, v_cache = normal(2, 2, 2, 16, 64)
    q, lengths, table = normal(2, 8, 1, 64), np.int32([3, 9]), np.int32([[0], [1]])
    return {"raddle": raddle, "caches": [(k_cache, v_cache)] * 2, **locals()}


def masks():
    import torch

    heads, (q, k, v) = 4, torch.randn(3, 1, 4, 20, 16)
    return {"raddle": raddle, **locals()}


def experts():
    x, logits = normal(4, 32), normal(4, 16)
    gate_up_proj, down_proj = normal(16, 48, 32), normal(16, 32, 24)
    return {"raddle": raddle, **locals()}


def sparse():
    q, cache, scale = normal(1, 16, 1, 576), normal(2, 1, 64, 576), 0.1
    index_q, index_cache, index_weights = normal(1, 8, 1, 32), normal(2, 1, 64, 32), normal(1, 8, 1)
    lengths, table = np.int32([100]), np.int32([[1, 0]])
    return {"raddle": raddle, **locals()}


def pytorch():
    import torch

    query, key, value = torch.randn(3, 1, 1, 8192, 16)
    ids, slopes = torch.arange(8192) // 256, torch.ones(1)
    q8, k8, v8 = torch.randn(3, 1, 20, 2, 32).to(torch.float8_e4m3fn)
    sq, sk, sv = torch.ones(3, 1, 2)
    return {"raddle": raddle, **locals()}


def integrations():
    import onnx
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    name, sizes = "model", {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=32, num_hidden_layers=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(name)
    text = """<ir_version: 10, opset_import: ["": 23]>
        f (float[1,2,4,8] x) => (float[1,2,4,8] y) { y = Attention(x, x, x) }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    return {"raddle": raddle, "torch": torch, "inputs": {"x": normal(1, 2, 4, 8)}, **locals()}


def exported():
    import torch
    import torch_mlir.fx
    from huggingface_hub import hf_hub_download

    class Layer(torch.nn.Module):
        def forward(self, x):
            return (x @ x.mT / 4).softmax(-1) @ x

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    shutil.copy(path, "all-MiniLM-L6-v2.onnx")
    model, layer, x = Layer(), Layer(), torch.randn(1, 2, 9, 16)
    ids, mask, types = np.ones((3, 1, 7), np.int64)
    return {"example": (x,), "torch_mlir": torch_mlir, **locals()}
