"""ONNX's own node tests, and ONNX Runtime's results for its contributed ops."""

import functools
import importlib
import os
import random
import warnings

import numpy as np
import pytest

import raddle
from onnx_models import GQA_INPUTS, both, helper, model_of, moe_feeds, moe_node, normal
from support import angles, assert_close, tool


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


GQA_FORMS = {
    "plain": ({}, []),
    "packed": ({"scale": 0.3}, []),
    "window and softcap": ({"local_window_size": 5, "softcap": 2.0}, []),
    "rotary": ({"do_rotary": 1}, ["cos", "sin"]),
    "packed, interleaved": ({"do_rotary": 1, "rotary_interleaved": 1}, ["cos", "sin"]),
    "smooth": ({"smooth_softmax": 1}, []),
    "not causal": ({"causal": 0}, []),
    "idle attributes": ({"qk_norm_epsilon": 1e-6, "kv_cache_bit_width": 0}, []),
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


@pytest.mark.parametrize("symbols", [(), (0, 1)])
@pytest.mark.parametrize("positions", [False, True])
@pytest.mark.parametrize(("rows", "past"), [(1, 2), (3, 7)])
def test_group_query_attention_over_another_layers_cache(rows, past, positions, symbols):
    new, old = (1, 0, 32), (1, 2, past, 16)
    feeds = normal(q=(1, rows, 64), k=new, v=new, past_k=old, past_v=old)
    feeds |= {"last": np.int32([past - 1]), "total": np.array(past, np.int32)}
    feeds["cos"], feeds["sin"] = angles(40, 8)
    feeds |= {"positions": np.arange(20, 20 + rows)[None]} if positions else {}
    outputs = ["out", "present_k", "present_v"]
    node = helper.make_node(
        "GroupQueryAttention",
        list(feeds),
        outputs,
        domain="com.microsoft",
        num_heads=4,
        kv_num_heads=2,
        do_rotary=1,
    )
    for ours, theirs in zip(
        *both(model_of([node], feeds, outputs, symbols=symbols), feeds), strict=True
    ):
        assert_close(ours, theirs)


@pytest.mark.parametrize("symbols", [(), (0, 1)])
@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize("past", [0, 2])
@pytest.mark.parametrize("opset", [23, 24])
def test_a_mask_of_one_column_broadcasts_until_opset_24(opset, past, boolean, symbols):
    from onnx.reference import ReferenceEvaluator

    old = {"past_k": (2, 2, past, 8), "past_v": (2, 2, past, 8)} if past else {}
    feeds = normal(q=(2, 4, 3, 8), k=(2, 2, 5, 8), v=(2, 2, 5, 8), mask=(3, 1), **old)
    feeds["mask"] = np.array([[True], [False], [True]]) if boolean else feeds["mask"]
    outputs = ["y", "present_k", "present_v"][: 3 if past else 1]
    node = helper.make_node("Attention", list(feeds), outputs)
    ours = raddle.onnx.prepare(model_of([node], feeds, outputs, (), symbols, opset)).run(feeds)
    assert_close(raddle.onnx.run_node(node, list(feeds.values()), opset_version=opset)[0], ours[0])
    # The reference code pads at every opset, against the text of 23.
    feeds["mask"] = feeds["mask"].repeat(past + 5 if opset == 23 else 1, axis=1)
    exact = ReferenceEvaluator(model_of([node], feeds, outputs, opset=opset)).run(None, feeds)
    assert_close(ours[0], exact[0])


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


@pytest.mark.parametrize(("width", "gated"), [(24, False), (24, True), (48, True)])
def test_moe_with_weights_declared_as_in_by_out(width, gated):
    columns = width * (1 + gated)
    feeds = normal(
        x=(11, 48), logits=(11, 5), w_in=(5, 48, columns), b_in=(5, columns), w_out=(5, width, 48)
    )
    feeds["x"] /= 4
    node = moe_node(
        feeds, k=2, **{"activation_type": "swiglu", "swiglu_fusion": 1} if gated else {}
    )
    (ours,), (theirs,) = both(model_of([node], feeds, ["out"], ("w_in",)), feeds)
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


def test_damaged_models_are_refused_or_planned():
    import onnx

    from raddle.onnx._model import import_graph

    rng = random.Random(int(os.environ.get("FUZZ_SEED", 0)))
    cases, refused = list(node_cases().values()), 0
    for _ in range(1500):
        data = bytearray(rng.choice(cases).model.SerializeToString())
        for _ in range(rng.choice([1, 2, 4])):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 3, 7, rng.randrange(256)])
        try:
            model = onnx.load_from_string(bytes(data))
        except Exception:
            continue
        try:
            text = import_graph(model.graph, {}).text
            raddle._native.plan(text, "sm_90a", None)
        except raddle.Error:
            refused += 1
    assert 100 < refused < 1400
