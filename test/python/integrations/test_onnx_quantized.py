"""GroupQueryAttention's quantised cache, and QMoE."""

import ml_dtypes
import numpy as np
import pytest

import raddle
from onnx_models import GQA_INPUTS, both, helper, model_of, moe_node, normal
from support import angles, assert_close, exact_attention

DEVICES = ["CPU", pytest.param("CUDA", marks=pytest.mark.gpu)]
E4M3 = ml_dtypes.float8_e4m3fn
PRESENTS = ["out", "present_k", "present_v"]


def group_query(kind, rows=3, past=4, codes=np.int8, changes=(), **attributes):
    """A model with a cache of codes, and its inputs. Some new keys are too large for them."""
    rng, old = np.random.default_rng(1), (1, 2, past, 32)
    feeds = normal(q=(1, rows, 128), k=(1, rows, 64), v=(1, rows, 64))
    feeds["k"][..., 20:24] = 500
    feeds["k"] /= 4
    feeds |= {name: rng.integers(-127, 128, old).astype(codes) for name in ("past_k", "past_v")}
    feeds |= {"last": np.int32([past + rows - 1]), "total": np.array(past + rows, np.int32)}
    shape = (1, 2, 1, 32) if kind == "PER_CHANNEL" else (1,)
    feeds["k_scale"] = rng.uniform(0.01, 0.02, shape).astype(np.float32)
    feeds["v_scale"] = rng.uniform(0.04, 0.08, shape).astype(np.float32)
    if attributes.get("do_rotary"):
        feeds["cos"], feeds["sin"] = angles(40, 8)
    feeds = {name: x for name, x in (feeds | dict(changes)).items() if x is not None}
    attributes = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": 8} | attributes
    names = [name * (name in feeds) for name in (*GQA_INPUTS, "k_scale", "v_scale")]
    node = helper.make_node(
        "GroupQueryAttention",
        names,
        PRESENTS,
        domain="com.microsoft",
        num_heads=4,
        kv_num_heads=2,
        **attributes,
    )
    return model_of([node], feeds, PRESENTS, ["k_scale"] * ("k_scale" in feeds)), feeds


def untyped(model):
    """ONNX Runtime would hold `model_of` to its guess that outputs are floats."""
    for output in model.graph.output:
        output.ClearField("type")
    return model


@pytest.mark.parametrize(
    ("kind", "rows", "past", "attributes"),
    [
        ("PER_TENSOR", 3, 4, {}),
        ("PER_TENSOR", 1, 20, {"do_rotary": 1, "local_window_size": 9}),
        ("PER_CHANNEL", 9, 0, {}),
        ("PER_CHANNEL", 1, 20, {}),
    ],
    ids=str,
)
def test_a_cache_of_int8(kind, rows, past, attributes):
    model, feeds = group_query(kind, rows, past, **attributes)
    ours, theirs = both(untyped(model), feeds)
    assert_close(ours.out, theirs[0])
    for present, expected in zip(ours[1:], theirs[1:], strict=True):
        assert present.dtype == np.int8
        np.testing.assert_array_equal(present, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["PER_TENSOR", "PER_CHANNEL"])
def test_a_cache_of_fp8(kind, device):
    model, feeds = group_query(kind, codes=E4M3)
    ours = raddle.onnx.prepare(model, device).run([feeds[x.name] for x in model.graph.input])
    q, k, v = (feeds[name].reshape(1, 3, -1, 32).swapaxes(1, 2) for name in "qkv")
    values = []
    for name, new, present in zip("kv", (k, v), ours[1:], strict=True):
        scale = feeds[f"{name}_scale"]
        codes = np.concatenate(
            [feeds[f"past_{name}"], (new / scale).clip(-448, 448).astype(E4M3)], 2
        )
        assert present.dtype == E4M3
        np.testing.assert_array_equal(present.view(np.uint8), codes.view(np.uint8))
        values.append(codes.astype(np.float32) * scale)
    assert_close(ours.out, exact_attention(q, *values, 0)[0].swapaxes(1, 2).reshape(1, 3, -1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_bit_width": 4, "codes": np.uint8}, "kv_cache_bit_width is 4"),
        ({"codes": np.uint8}, "a past_key of int8 or float8e4m3fn"),
        ({"codes": np.float32}, "a past_key of int8 or float8e4m3fn"),
        ({"v_quant_type": "PER_TOKEN"}, "v_quant_type is 'PER_TOKEN'"),
        ({"changes": {"v_scale": None}}, "v_quant_type needs v_scale"),
        ({"changes": {"v_scale": np.ones(32, np.float32)}}, r"v_scale has shape \[32\]"),
        ({"changes": {"v_scale": np.ones(1)}}, "v_scale must hold f32"),
        ({"changes": {"q": np.ones((1, 3, 128), np.int8)}}, "'q' holds i8"),
        (
            {"k_quant_type": "NONE", "kv_cache_bit_width": 0, "changes": {"k_scale": None}},
            "past_key holds codes",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_caches_that_are_refused(options, message):
    with pytest.raises(raddle.Error, match=message):
        raddle.onnx.prepare(group_query("PER_TENSOR", **options)[0])


EXPERTS, HIDDEN, INNER = 4, 96, 160
QMOE_INPUTS = ["x", "logits"]
QMOE_INPUTS += [f"{part}{n}" for n in (1, 2, 3) for part in ("w", "scales", "bias")]
QMOE_INPUTS += ["zeros1", "zeros2", "zeros3", "router_weights", "global1", "global2", "act_scale"]
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1}
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def packed(nibbles):
    nibbles = np.pad(nibbles, [(0, 0)] * (nibbles.ndim - 1) + [(0, nibbles.shape[-1] % 2)])
    return np.ascontiguousarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4, np.uint8)


def projection(rng, rows, depth, zeros, attributes, bits):
    """Random arrays for one of QMoE's projections, and the values that they stand for."""
    kind, shape = attributes.get("quant_type", "int"), (EXPERTS, rows, depth)
    size = {"fp4": 32, "nvfp4": 16}.get(kind, attributes.get("block_size", 0))
    block = size if kind == "fp8" and size else 1, size or depth
    blocks = EXPERTS, -(-rows // block[0]), -(-depth // block[1])
    codes, scales = rng.integers(2**bits, size=shape), rng.uniform(0.2, 1, blocks) / 2**bits / 2
    made = {"scales": scales.astype(np.float32)}

    def each(x):
        return x.astype(np.float32).repeat(block[0], 1).repeat(block[1], 2)[:, :rows, :depth]

    if kind == "int":
        points = rng.integers(2**bits, size=blocks) if zeros else np.full(blocks, 2 ** (bits - 1))
        values = (codes - each(points)) * each(scales)
        pack = packed if bits == 4 else np.uint8
        made["w"], made["scales"] = pack(codes), made["scales"] if size else made["scales"][..., 0]
        return made | ({"zeros": pack(points if size else points[..., 0])} if zeros else {}), values
    factors = rng.uniform(0.002, 0.004, EXPERTS).astype(np.float32)
    if kind == "fp8":
        made["w"] = (codes - 128).astype(E4M3)
        made = made if size else {"w": made["w"], "global": factors}
        return made, made["w"].astype(np.float32) * (
            each(scales) if size else factors[:, None, None]
        )
    powers = 2.0 ** rng.integers(2, 5, blocks)
    made["scales"] = powers.astype(E4M3 if kind == "nvfp4" else ml_dtypes.float8_e8m0fnu)
    by_rows = attributes.get("weights_prepacked") == 1
    made["w"] = packed(codes if by_rows else codes.swapaxes(1, 2)).reshape(EXPERTS, depth, -1)
    values = np.concatenate([E2M1, -E2M1])[codes] * each(powers) * factors[:, None, None]
    return made | {"global": factors}, values


def quantized_moe(zeros=False, apart=False, changes=(), **attributes):
    """A model of one QMoE, its inputs, and the result of MoE on the values of its weights."""
    rng, layer = np.random.default_rng(2), {"activation_type": "silu", "k": 2} if apart else SWIGLU
    shapes = [(INNER * (2 - apart), HIDDEN), (HIDDEN, INNER), *[(INNER, HIDDEN)] * apart]
    feeds = normal(x=(7, HIDDEN), logits=(7, EXPERTS), bias1=(EXPERTS, shapes[0][0]))
    plain = {"x": feeds["x"], "logits": feeds["logits"], "b_in": feeds["bias1"]}
    for n, (name, shape) in enumerate(zip(("w_in", "w_out", "w_up"), shapes, strict=False), 1):
        bits = attributes.get(f"fc{n}_expert_weight_bits", attributes.get("expert_weight_bits", 4))
        made, values = projection(rng, *shape, zeros, attributes, bits)
        feeds |= {f"{part}{n}": x for part, x in made.items()}
        plain[name] = values.astype(np.float32)
    feeds = {name: x for name, x in (feeds | dict(changes)).items() if x is not None}
    names = [name * (name in feeds) for name in QMOE_INPUTS]
    node = helper.make_node("QMoE", names, ["out"], domain="com.microsoft", **layer | attributes)
    stored = [name for name in feeds if name not in ("x", "logits", "w2")]
    reference = model_of([moe_node(plain, **layer)], plain, ["out"])
    return (
        model_of([node], feeds, ["out"], stored),
        feeds,
        lambda: raddle.onnx.run_model(reference, plain)[0],
    )


FP8 = {"quant_type": "fp8", "expert_weight_bits": 8}
# Each has the error that ONNX Runtime's CPU code may have, which rounds some kinds' activations,
# or None if that code cannot run it.
LAYERS = {
    "int4 by row": ({}, 2e-5),
    "int4 by row, with zeros": ({"zeros": True, "weights_prepacked": 0}, 2e-5),
    "int4 in blocks, with zeros": ({"zeros": True, "block_size": 32}, 2e-5),
    "int8 by row": ({"expert_weight_bits": 8}, 2e-5),
    "int8 in blocks": ({"expert_weight_bits": 8, "block_size": 32}, 2e-2),
    "int8, then int4": ({"fc1_expert_weight_bits": 8}, None),
    "int4 with fc3": ({"apart": True, "block_size": 16}, None),
    "mxfp4": ({"quant_type": "fp4", "weights_prepacked": 1}, 1e-2),
    "nvfp4": ({"quant_type": "nvfp4", "weights_prepacked": 1}, 2e-2),
    "nvfp4, packed along N": ({"quant_type": "nvfp4"}, None),
    "fp8 in blocks": (FP8 | {"block_size": 128}, None),
    "fp8 by expert": (FP8, None),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LAYERS)
def test_quantized_moe(name, device):
    options, limit = LAYERS[name]
    model, feeds, exact = quantized_moe(**options)
    given = {x.name: feeds[x.name] for x in model.graph.input}
    (ours,) = raddle.onnx.prepare(model, device).run(given)
    assert_close(ours, exact())
    if limit and device == "CPU":
        pytest.importorskip("onnxruntime", "1.32" if "fp4" in name else None)
        assert_close(ours, both(model, feeds)[1][0], limit)


def test_only_a_graph_that_takes_the_models_own_arrays_is_saved():
    assert "raddle.quantized uint4" in raddle.onnx.prepare(quantized_moe()[0]).mlir()
    prepared = raddle.onnx.prepare(quantized_moe(expert_weight_bits=8)[0])
    with pytest.raises(raddle.Error, match="Raddle repacks 'w1' itself"):
        prepared.mlir()


def test_an_input_that_is_repacked_is_checked_first():
    model, feeds, _ = quantized_moe(expert_weight_bits=8)
    with pytest.raises(raddle.Error, match="w2 must hold uint8"):
        raddle.onnx.prepare(model).run([feeds["x"], feeds["logits"], feeds["w2"].view(np.int8)])


ONES = np.ones(EXPERTS, np.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expert_weight_bits": 2}, "attribute expert_weight_bits is 2"),
        ({"fc2_expert_weight_bits": 3}, "attribute fc2_expert_weight_bits is 3"),
        ({"fc3_expert_weight_bits": 8}, "fc3_expert_weight_bits must be fc1's"),
        ({"quant_type": "wfp4afp8"}, "quant_type is 'wfp4afp8'"),
        ({"quant_type": "fp4", "block_size": 16}, "block_size is 16, expected 32"),
        ({"weights_prepacked": 1}, "weights_prepacked is 1"),
        ({"use_sparse_mixer": 1}, "use_sparse_mixer"),
        ({"expert_weight_bits": 8, "zeros": True}, "fc1_zero_points is not supported"),
        ({"changes": {"global2": ONES}}, "fc2_global_scale is not supported"),
        ({"changes": {"act_scale": ONES}}, "its input fc1_act_scale"),
        ({"changes": {"router_weights": np.ones((7, EXPERTS))}}, "router_weights is not supported"),
        ({"changes": {"scales2": None}}, "fc2_scales is missing"),
        (FP8 | {"changes": {"global1": None}}, "fc1_global_scale is missing"),
        ({"changes": {"scales3": ONES}}, "fc3_scales, but no fc3_experts_weights"),
        ({"changes": {"scales1": ONES}}, r"fc1_scales has shape \[4\], expected \[4, 320\]"),
        ({"changes": {"w1": np.ones((EXPERTS, HIDDEN, INNER), np.uint8)}}, "prepacked for CUDA"),
        ({"changes": {"w1": np.ones((EXPERTS, 320, 48), E4M3)}}, "holds f8E4M3FN, expected ui8"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_layers_that_are_refused(options, message):
    with pytest.raises(raddle.Error, match=message):
        raddle.onnx.prepare(quantized_moe(**options)[0])
