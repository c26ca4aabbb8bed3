"""ONNX's own node tests, and ONNX Runtime's results for its contributed ops."""

import functools
import importlib
import warnings

import numpy as np
import pytest

import raddle
from support import angles, assert_close, tool

onnx = pytest.importorskip("onnx")
helper = onnx.helper


@functools.cache
def node_cases():
    """Each op's file makes its cases as it is imported."""
    from onnx.backend.test.case import node

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in ("attention", "rotaryembedding"):
            importlib.import_module(f"onnx.backend.test.case.node.{name}")
    ours = ("Attention", "RotaryEmbedding")
    return {
        case.name: case
        for case in node._NodeTestCases
        if case.model.graph.node[0].op_type in ours and "expanded" not in case.name
    }


def test_there_are_node_tests():
    assert len(node_cases()) > 80


@pytest.mark.parametrize("name", node_cases())
def test_node(name):
    from onnx.backend.test.runner import Runner

    case = node_cases()[name]
    if any(case.model.graph.node[0].output[3:]):
        with pytest.raises(raddle.Error, match="qk_matmul_output is not supported"):
            raddle.onnx.prepare(case.model)
        return
    for inputs, expected in case.data_sets:
        Runner.assert_similar_outputs(
            expected, raddle.onnx.prepare(case.model).run(inputs), case.rtol, case.atol
        )


def model_of(nodes, feeds, outputs, stored=(), symbols=()):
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
        opset_imports=[helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)],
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
GQA_FORMS = {
    "plain": ({}, []),
    "packed": ({"scale": 0.3}, []),
    "window and softcap": ({"local_window_size": 5, "softcap": 2.0}, []),
    "rotary": ({"do_rotary": 1}, ["cos", "sin"]),
    "packed, interleaved": ({"do_rotary": 1, "rotary_interleaved": 1}, ["cos", "sin"]),
    "smooth": ({"smooth_softmax": 1}, []),
    "bias and sinks": ({}, ["bias", "sinks"]),
}


@pytest.mark.parametrize("form", GQA_FORMS)
@pytest.mark.parametrize(
    ("rows", "pasts", "capacity"), [(9, [0, 0], 0), (1, [12, 7], 12), (4, [10], 30)]
)
def test_group_query_attention(form, rows, pasts, capacity):
    (attributes, more), batch, total = GQA_FORMS[form], len(pasts), max(pasts) + rows
    new, past = (batch, rows, 64), (batch, 2, capacity, 32)
    feeds = normal(
        q=(batch, rows, 128),
        k=new,
        v=new,
        past_k=past,
        past_v=past,
        bias=(1, 4, rows, total),
        sinks=(4,),
    )
    feeds |= {"last": np.int32(pasts) + rows - 1, "total": np.array(total, np.int32)}
    feeds["cos"], feeds["sin"] = angles(40, 16)
    feeds["last"] = feeds["last"][:, None] if form == "smooth" and rows != 1 else feeds["last"]
    if "packed" in form:
        feeds["q"] = np.concatenate([feeds["q"], feeds.pop("k"), feeds.pop("v")], axis=2)
    feeds = {name: x for name, x in feeds.items() if name in GQA_INPUTS[:7] + more}
    outputs = ["out", "present_k", "present_v"]
    node = helper.make_node(
        "GroupQueryAttention",
        [name * (name in feeds) for name in GQA_INPUTS],
        outputs,
        domain="com.microsoft",
        num_heads=4,
        kv_num_heads=2,
        **attributes,
    )
    ours, theirs = both(
        model_of([node], feeds, outputs, symbols=(0, 1, 2) if rows == 1 else ()), feeds
    )
    assert_close(ours.out, theirs[0])
    for present, expected in zip(ours[1:], theirs[1:], strict=True):
        assert present.shape == expected.shape
        for b, before in enumerate(pasts):
            assert_close(present[b, :, : before + rows], expected[b, :, : before + rows])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_gpu_gives_what_the_cpu_does(dtype):
    past = 2, 2, 5, 12
    feeds = moe_feeds((2, 9), 24, k=(2, 9, 24), past=past, mask=(9, 14))
    feeds = {name: x.astype(dtype) for name, x in feeds.items()}
    inputs, outputs = ["x", "k", "k", "mask", "past", "past"], ["mean", "keys", "values"]
    node = helper.make_node(
        "Attention", inputs, outputs, q_num_heads=4, kv_num_heads=2, is_causal=1
    )
    model = model_of([node, moe_node(feeds, "mean")], feeds, ["out", "keys"], ("w_in", "w_out"))
    given = [feeds[x.name] for x in model.graph.input]
    for ours, exact in zip(
        *(raddle.onnx.prepare(model, on).run(given) for on in ("CUDA", "CPU")), strict=True
    ):
        assert_close(ours, exact.astype(float), 2e-3 if dtype == np.float16 else None)


def test_a_mask_of_integers_is_a_bias():
    feeds, node = (
        normal(x=(1, 2, 5, 8)),
        helper.make_node("Attention", ["x", "x", "x", "mask"], ["y"]),
    )
    mask = np.arange(25).reshape(5, 5) % 3
    ours, exact = (
        raddle.onnx.run_node(node, [*[feeds["x"]] * 3, m])[0] for m in (mask, np.float32(mask))
    )
    assert_close(ours, exact)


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


@pytest.mark.parametrize("tokens", [(11,), (2, 7)])
@pytest.mark.parametrize(
    "attributes",
    [
        {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1},
        {
            "activation_type": "swiglu",
            "swiglu_fusion": 1,
            "activation_alpha": 1.702,
            "activation_beta": 1.0,
            "swiglu_limit": 1.5,
        },
        {"k": 3},
        {"activation_type": "gelu", "k": 2},
        {"activation_type": "silu"},
        {"activation_type": "identity"},
    ],
    ids=str,
)
def test_moe(tokens, attributes):
    width = 48 if "swiglu_fusion" in attributes else 24
    feeds = moe_feeds(tokens, width, b_in=(5, width), b_out=(5, 48))
    symbols = range(len(tokens)) if "k" in attributes else ()
    (ours,), (theirs,) = both(
        model_of([moe_node(feeds, **attributes)], feeds, ["out"], ("w_in", "w_out"), symbols), feeds
    )
    assert_close(ours, theirs)


def test_a_separate_up_projection_equals_a_fused_one():
    feeds = moe_feeds((9,), 24, w_up=(5, 24, 48))
    apart = raddle.onnx.run_node(moe_node(feeds, activation_type="silu"), list(feeds.values()))
    feeds["w_in"] = np.concatenate([feeds["w_in"], feeds.pop("w_up")], axis=1)
    fused = raddle.onnx.run_node(
        moe_node(feeds, activation_type="swiglu", swiglu_fusion=2), list(feeds.values())
    )
    assert_close(apart[0], fused[0])


def test_several_nodes_are_one_graph_for_every_length(tmp_path):
    odd = 'q "1"\n\\ü'
    nodes = [
        helper.make_node("RotaryEmbedding", [odd, "cos", "sin", "at"], ["turned"], num_heads=3),
        helper.make_node(
            "Attention",
            ["turned", "turned", "x"],
            ["mean"],
            q_num_heads=3,
            kv_num_heads=3,
            is_causal=1,
        ),
    ]
    prepared, weights = None, normal(w_in=(5, 24, 48), w_out=(5, 48, 24))
    for length in (7, 20):
        feeds = moe_feeds((2, length), 24, **{odd: (2, length, 48)}) | weights
        feeds |= dict(
            zip(("cos", "sin"), angles(30, 8), strict=True), at=np.indices((2, length))[1]
        )
        model = model_of(
            [*nodes, moe_node(feeds, "mean")],
            feeds,
            ["out"],
            ("w_in", "w_out", "cos", "sin"),
            (0, 1),
        )
        model.graph.input[1].type.tensor_type.shape.dim[1].dim_value = 5
        prepared = prepared or raddle.onnx.prepare(model)
        before = raddle.stats()
        (ours,) = prepared.run([feeds[x.name] for x in model.graph.input])
        assert raddle.stats()[:2] == before[:2]
        assert_close(ours, both(model, feeds)[1][0])
    prepared.save(tmp_path / "model.mlir")
    assert prepared.mlir().count("func.func") == 1
    assert ".entry" in tool(
        "raddle-compile", tmp_path / "model.mlir", "--target=sm_90a", "--emit=ptx"
    )


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (helper.make_node("Relu", ["x"], ["y"], "first"), "node 'first' is a Relu"),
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
def test_refusals(node, message):
    with pytest.raises(raddle.Error, match=message):
        raddle.onnx.prepare(model_of([node], normal(x=(1, 2, 8)), ["y"]))
