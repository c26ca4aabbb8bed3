"""What raddle.onnx cannot honour is refused by name."""

import numpy as np
import pytest

import raddle
from onnx_models import GQA_INPUTS, helper, model_of, moe_feeds, moe_node, normal, onnx


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (
            helper.make_node("Attention", ["x", "x", "x"], ["y"], fancy=1),
            "attribute fancy = 1 is not supported",
        ),
        (
            helper.make_node("Attention", ["x", "x", "x"], ["y"], scale="big"),
            "scale has the wrong type",
        ),
        (helper.make_node("Attention", ["x", "x"], ["y"]), "input V is missing"),
        (helper.make_node("Attention", ["x", "x", "z"], ["y"]), "input 'z' is no array"),
        (
            helper.make_node("Attention", ["x", "x", "x"], ["y"], q_num_heads=5),
            "a multiple of its 5 heads",
        ),
    ],
)
def test_malformed_nodes(node, message):
    with pytest.raises(raddle.Error, match=message):
        raddle.onnx.prepare(model_of([node], normal(x=(1, 2, 8)), ["y"]))


def test_a_node_that_neither_knows_is_refused_by_onnx_runtime():
    feeds = normal(x=(1, 2, 8))
    prepared = raddle.onnx.prepare(
        model_of([helper.make_node("Fancy", ["x"], ["y"])], feeds, ["y"])
    )
    with pytest.raises(raddle.Error, match=r"ONNX Runtime failed: .*Fancy"):
        prepared.run(feeds)
    with pytest.raises(raddle.Error, match="no one graph"):
        prepared.mlir()
    with pytest.raises(raddle.Error, match="x holds float64, expected float32"):
        prepared.run([feeds["x"].astype(float)])


def node_of(op, **attributes):
    """A valid node but for the attributes, and its inputs."""
    if op == "MoE":
        feeds = moe_feeds((3,), 48)
        return moe_node(
            feeds, **{"activation_type": "swiglu", "swiglu_fusion": 1} | attributes
        ), feeds
    if op == "GroupQueryAttention":
        old = 1, 2, 2, 16
        feeds = normal(q=(1, 3, 64), k=(1, 3, 32), v=(1, 3, 32), past_k=old, past_v=old)
        feeds |= {"last": np.int32([4]), "total": np.array(5, np.int32)}
        attributes |= {"domain": "com.microsoft", "num_heads": 4, "kv_num_heads": 2}
    elif op == "Attention":
        feeds = normal(q=(1, 4, 3, 8), k=(1, 2, 5, 8), v=(1, 2, 5, 8))
    else:
        feeds = normal(x=(2, 2, 3, 8), cos=(2, 3, 4), sin=(2, 3, 4))
    return helper.make_node(op, list(feeds), ["out"], **attributes), feeds


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Attention", {"is_causal": 2}),
        ("Attention", {"q_num_heads": 2}),
        ("Attention", {"kv_num_heads": 4}),
        ("Attention", {"left_window_size": -2}),
        ("Attention", {"softmax_precision": onnx.TensorProto.INT64}),
        ("RotaryEmbedding", {"interleaved": 2}),
        ("GroupQueryAttention", {"do_rotary": 2}),
        ("GroupQueryAttention", {"rotary_interleaved": 2}),
        ("GroupQueryAttention", {"causal": 2}),
        ("GroupQueryAttention", {"local_window_size": 2, "causal": 0}),
        ("GroupQueryAttention", {"kv_cache_bit_width": 8}),
        ("GroupQueryAttention", {"sliding_window_cache": 1}),
        ("MoE", {"normalize_routing_weights": 2}),
        ("MoE", {"k": 0}),
        ("MoE", {"swiglu_limit": -1.0}),
        ("MoE", {"use_sparse_mixer": 1}),
    ],
    ids=str,
)
def test_attributes(op, attributes):
    node, feeds = node_of(op, **attributes)
    with pytest.raises(raddle.Error, match=f"its attribute {next(iter(attributes))} "):
        raddle.onnx.prepare(model_of([node], feeds, ["out"]))


@pytest.mark.parametrize(
    ("op", "place", "message"),
    [
        ("GroupQueryAttention", len(GQA_INPUTS), "its input k_scale"),
        ("GroupQueryAttention", 14, "its input q_norm_weight"),
        ("GroupQueryAttention", 16, "its input query_seqlens"),
        ("GroupQueryAttention", 17, "its input 17"),
        ("MoE", 7, "fc3_experts_bias, but no fc3_experts_weights"),
    ],
)
def test_inputs(op, place, message):
    node, feeds = node_of(op)
    node.input.extend([""] * (place - len(node.input)) + ["more"])
    with pytest.raises(raddle.Error, match=message):
        raddle.onnx.prepare(model_of([node], feeds | normal(more=(5, 24)), ["out"]))


@pytest.mark.parametrize("symbols", [(), (0, 1)])
@pytest.mark.parametrize(
    ("op", "opset", "shapes", "message"),
    [
        ("Attention", 23, {"mask": (3, 4)}, "padded only from opset 24"),
        ("Attention", 24, {"mask": (3, 6)}, "attn_mask has 6 columns for 0 past and 5 new keys"),
        ("RotaryEmbedding", 23, {"sin": (3, 2, 4)}, "3 rows a sequence, and sin_cache 2"),
        ("GroupQueryAttention", 23, {"k": (1, 2, 32), "v": (1, 2, 32)}, "3 tokens and key 2"),
    ],
)
def test_sizes(op, opset, shapes, message, symbols):
    node, feeds = node_of(op)
    node.input.extend(name for name in shapes if name not in feeds)
    feeds |= normal(**shapes)
    with pytest.raises(raddle.Error, match=message):
        raddle.onnx.prepare(model_of([node], feeds, ["out"], (), symbols, opset)).run(feeds)


def test_options_of_the_backend():
    node, feeds = node_of("Attention")
    model = model_of([node], feeds, ["out"])
    with pytest.raises(raddle.Error, match="prepare has no option 'strict'"):
        raddle.onnx.prepare(model, strict=True)
    with pytest.raises(raddle.Error, match="run has no option 'outputs'"):
        raddle.onnx.prepare(model, rtol=1e-3).run(feeds, outputs=["out"])
    with pytest.raises(raddle.Error, match="run_node has no option 'opset'"):
        raddle.onnx.run_node(node, list(feeds.values()), opset=23)


def test_a_later_definition_of_an_op():
    node, feeds = node_of("Attention")
    schema = onnx.defs.OpSchema("Attention", "", 26)
    onnx.defs.register_schema(schema)
    try:
        with pytest.raises(raddle.Error, match="knows Attention up to opset 25, but not 26's"):
            raddle.onnx.prepare(model_of([node], feeds, ["out"], opset=26))
    finally:
        onnx.defs.deregister_schema("Attention", 26, "")
