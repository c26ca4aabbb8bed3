"""Models that Raddle and ONNX Runtime share. ONNX Runtime alone is the oracle."""

import numpy as np
import pytest
import torch

import raddle
from spellings import COMMON, NEAR_MISSES, OTHERS, Function, arrays

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")
helper = onnx.helper


def check(model, *runs, device="CPU"):
    """Gives the reason for each attention."""
    prepared = raddle.onnx.prepare(model, device)
    session = runtime.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    )
    for feeds in runs:
        launches = raddle.stats().launches
        for ours, theirs in zip(prepared.run(feeds), session.run(None, feeds), strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
        taken = sum(finding.reason is None for finding in prepared.findings)
        assert raddle.stats().launches - launches >= taken
    return [finding.reason for finding in prepared.findings]


def export(model, inputs, dynamic, **options):
    pytest.importorskip("onnxscript")
    return torch.onnx.export(
        model.eval(), inputs, dynamic_shapes=dynamic and (dynamic,), verbose=False, **options
    ).model_proto


def feeds_of(model, tensors):
    return {x.name: tensor.numpy() for x, tensor in zip(model.graph.input, tensors, strict=True)}


@pytest.mark.parametrize("optimiser", ["none", "the session's", "that for transformers"])
def test_minilm(tmp_path, optimiser, capfd):
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    if optimiser == "the session's":
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "model.onnx")
        runtime.InferenceSession(path, options)
        path = options.optimized_model_filepath
    elif optimiser != "none":
        from onnxruntime.transformers.optimizer import optimize_model

        path = optimize_model(path, "bert", 12, 384).model
        assert sum(node.op_type == "Attention" for node in path.graph.node) == 6

    def sentences(*lengths):
        ids = np.random.default_rng(0).integers(1000, 9000, (len(lengths), max(lengths)))
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}

    assert check(path, sentences(9), sentences(70, 33, 1)) == [None] * 6
    assert optimiser != "none" or "Removing initializer" not in capfd.readouterr().err


@pytest.mark.parametrize(("implementation", "opset"), [("eager", 18), ("sdpa", 18), ("sdpa", 23)])
def test_a_decoder_with_a_past(implementation, opset):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=99,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        attn_implementation=implementation,
    )

    def step(model, ids, mask, *past):
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, past[0].shape[2] :]
        logits = model(ids, mask, positions, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    def inputs(batch, new, old):
        mask = torch.ones(batch, old + new, dtype=torch.long)
        mask[0, :2] = 0
        return (
            torch.randint(99, (batch, new)),
            mask,
            *(torch.randn(batch, 2, old, 16) for _ in range(4)),
        )

    torch.manual_seed(0)
    free = torch.export.Dim.DYNAMIC
    dynamic = *[{0: free, 1: free}] * 2, *[{0: free, 2: free}] * 4
    model = export(
        Function(step, transformers.LlamaForCausalLM(config)),
        inputs(2, 3, 5),
        dynamic,
        opset_version=opset,
    )
    runs = [feeds_of(model, inputs(*sizes)) for sizes in ((2, 20, 0), (2, 1, 20), (3, 4, 9))]
    assert check(model, *runs) == [None] * 2


@pytest.mark.parametrize(
    "name",
    [
        "softcap",
        "einsum",
        "alibi",
        "hidden rows of NaN",
        "fills that tie",
        "probabilities that are returned",
    ],
)
def test_a_spelling(name):
    function = (COMMON | OTHERS | NEAR_MISSES)[name][0]
    model = export(Function(function), arrays(), ({2: torch.export.Dim("length")},) * 3)
    (reason,) = check(model, feeds_of(model, arrays(77)))
    assert NEAR_MISSES[name][1] in reason if name in NEAR_MISSES else reason is None


def test_sizes_that_broadcast_only_at_a_run_go_to_onnx_runtime():
    """The triangle of one query shows every key, and keys may be shared by a batch."""
    node, real = helper.make_node, onnx.TensorProto.FLOAT
    nodes = [
        constant("one", np.array(1)),
        constant("axis", np.array([1])),
        node("Shape", ["q"], ["sizes"]),
        node("Gather", ["sizes", "axis"], ["rows"]),
        node("Concat", ["rows", "rows"], ["square"], axis=0),
        node(
            "ConstantOfShape",
            ["square"],
            ["all"],
            value=onnx.numpy_helper.from_array(np.array([-np.inf], np.float32)),
        ),
        node("Trilu", ["all", "one"], ["future"]),
        node("Transpose", ["k"], ["keys"], perm=[0, 2, 1]),
        node("MatMul", ["q", "keys"], ["products"]),
        node("Add", ["products", "future"], ["scores"]),
        node("Softmax", ["scores"], ["weights"]),
        node("MatMul", ["weights", "k"], ["out"]),
    ]
    inputs = [helper.make_tensor_value_info(x, real, ["batch", f"{x}_rows", 8]) for x in "qk"]
    graph = helper.make_graph(
        nodes, "g", inputs, [helper.make_tensor_value_info("out", real, None)]
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    q, k = np.random.default_rng(0).standard_normal((2, 2, 6, 8), np.float32)
    assert check(model, {"q": q, "k": k}) == [None]
    assert "were taken as equal" in check(model, {"q": q[:, :1], "k": k})[0]
    assert "ran the whole model" in check(model, {"q": q, "k": k[:1]})[0]


def around_attention(nodes, inputs=(), outputs=(), keys="x", weights="weights"):
    """A model that attends from `x` to `keys`. `nodes` may make those, or change the weights."""
    node, real = helper.make_node, onnx.TensorProto.FLOAT
    nodes = [
        *nodes,
        node("Transpose", [keys], ["columns"], perm=[0, 2, 1]),
        node("MatMul", ["x", "columns"], ["products"]),
        node("Softmax", ["products"], ["weights"]),
        node("MatMul", [weights, keys], ["out"]),
    ]
    known, ordered = {"x", *(x.name for x in inputs)}, []
    while nodes:
        ordered.append(nodes.pop([known.issuperset(x.input) for x in nodes].index(True)))
        known.update(ordered[-1].output)
    graph = helper.make_graph(
        ordered,
        "g",
        [helper.make_tensor_value_info("x", real, ["batch", "rows", 8]), *inputs],
        [helper.make_tensor_value_info("out", real, None), *outputs],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def constant(name, value):
    return helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(value))


X = np.random.default_rng(0).standard_normal((2, 6, 8), np.float32)


def test_a_slice_that_ends_where_an_input_says():
    nodes = [
        constant("zero", np.array([0])),
        constant("one", np.array([1])),
        helper.make_node("Slice", ["x", "zero", "end", "one"], ["kept"]),
    ]
    end = helper.make_tensor_value_info("end", onnx.TensorProto.INT64, [1])
    check(
        around_attention(nodes, [end], keys="kept"),
        *({"x": X, "end": np.array([n])} for n in (3, -2, 99)),
    )


def test_dropout_that_is_off():
    nodes = [helper.make_node("Dropout", ["weights"], ["kept"])]
    assert check(around_attention(nodes, weights="kept"), {"x": X}) == [None]


def test_sequences_and_strings_pass_by():
    kinds = onnx.TensorProto
    inputs = [
        helper.make_tensor_sequence_value_info("parts", kinds.FLOAT, [2, None, 8]),
        helper.make_tensor_value_info("names", kinds.STRING, [None]),
    ]
    nodes = [
        helper.make_node("ConcatFromSequence", ["parts"], ["joined"], axis=1),
        helper.make_node("Identity", ["names"], ["labels"]),
    ]
    outputs = [
        helper.make_tensor_value_info("joined", kinds.FLOAT, None),
        helper.make_tensor_value_info("labels", kinds.STRING, None),
    ]
    prepared = raddle.onnx.prepare(around_attention(nodes, inputs, outputs))
    _, joined, labels = prepared.run({"x": X, "parts": [X[:, :2], X[:, 2:]], "names": ["a", "ü"]})
    np.testing.assert_array_equal(joined, X)
    assert (list(labels), [x.reason for x in prepared.findings]) == (["a", "ü"], [None])


@pytest.mark.gpu
def test_attention_on_a_gpu():
    model = export(Function(OTHERS["padding and a triangle"][0]), arrays(), None)
    assert check(model, feeds_of(model, arrays()), device="CUDA") == [None]


def fused(op, feeds, inputs, outputs, **attributes):
    node = helper.make_node(
        op, inputs, outputs, "fused", domain="com.microsoft", num_heads=4, **attributes
    )
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
        if name in inputs
    ]
    graph = helper.make_graph(
        [node],
        "g",
        declared,
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    return check(
        helper.make_model(graph, ir_version=10, opset_imports=opsets),
        {x.name: feeds[x.name] for x in declared},
    )


def fused_feeds():
    rng = np.random.default_rng(0)
    shapes = dict.fromkeys("qkv", (2, 6, 32)) | {
        "w": (32, 96),
        "shift": (96,),
        "bias": (1, 4, 6, 11),
    }
    shapes |= {
        "past": (2, 2, 4, 5, 8),
        "past_k": (2, 4, 5, 8),
        "past_v": (2, 4, 5, 8),
        "packed": (2, 6, 4, 3, 8),
    }
    feeds = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    masks = {
        "ends": [11, 7],
        "spans": [11, 9, 0, 2],
        "keys": np.arange(11) >= [[0], [7]],
        "pairs": rng.random((2, 6, 11)) < 0.7,
    }
    return feeds | {name: np.array(x, np.int32) for name, x in masks.items()}


@pytest.mark.parametrize(
    "options",
    [{}, {"unidirectional": 1, "scale": 0.2, "mask_filter_value": -3.4028234663852886e38}],
)
@pytest.mark.parametrize("mask", ["", "ends", "spans", "keys", "pairs"])
def test_fused_nodes_with_a_past(mask, options):
    feeds = fused_feeds()
    assert fused(
        "Attention", feeds, ["q", "w", "shift", mask, "past"], ["y", "present"], **options
    ) == [None]
    if mask != "spans":
        inputs = ["q", "k", "v", "shift", mask, "bias", "past_k", "past_v"]
        assert fused(
            "MultiHeadAttention", feeds, inputs, ["y", "keys_now", "values_now"], **options
        ) == [None]


def test_a_fused_node_that_raddle_cannot_run_is_left_with_its_reason():
    reasons = fused(
        "MultiHeadAttention",
        fused_feeds(),
        ["q", "k", "v", "", "", "", "past_k", "past_v"],
        ["y", "keys_now", "values_now", "scores"],
    )
    assert reasons == ["its output 'scores' is not supported"]
