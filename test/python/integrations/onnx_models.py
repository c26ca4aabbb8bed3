"""Small ONNX models, random inputs for them, and ONNX Runtime as their oracle."""

import numpy as np
import pytest

import raddle

onnx = pytest.importorskip("onnx")
helper = onnx.helper


def model_of(nodes, feeds, outputs, stored=(), symbols=(), opset=23):
    """The sizes of the axes in `symbols` are not in the model."""
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [f"{name}{i}" if i in symbols else n for i, n in enumerate(x.shape)],
        )
        for name, x in feeds.items()
        if name not in stored
    ]
    results = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs
    ]
    graph = helper.make_graph(
        nodes,
        "g",
        declared,
        results,
        [onnx.numpy_helper.from_array(feeds[name], name) for name in stored],
    )
    return helper.make_model(
        graph,
        ir_version=10,
        opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)],
    )


def both(model, feeds):
    runtime = pytest.importorskip("onnxruntime")
    feeds = {x.name: feeds[x.name] for x in model.graph.input}
    session = runtime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return raddle.onnx.prepare(model).run(feeds), session.run(None, feeds)


def normal(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


GQA_INPUTS = [
    "q",
    "k",
    "v",
    "past_k",
    "past_v",
    "last",
    "total",
    "cos",
    "sin",
    "positions",
    "bias",
    "sinks",
]


def moe_node(feeds, x="x", **attributes):
    names = [
        x,
        *(name * (name in feeds) for name in ("logits", "w_in", "b_in", "w_out", "b_out", "w_up")),
    ]
    return helper.make_node("MoE", names, ["out"], domain="com.microsoft", **attributes)


def moe_feeds(tokens, width, **more):
    feeds = normal(
        x=(*tokens, 48), logits=(np.prod(tokens), 5), w_in=(5, width, 48), w_out=(5, 48, 24), **more
    )
    return {name: x / 4 if name[0] == "w" else x for name, x in feeds.items()}
