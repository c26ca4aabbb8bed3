"""Views in `raddle.torch`, eagerly and under `torch.compile`."""

import numpy as np
import pytest

import raddle
from codes import assert_same, get
from raddle import Quantized, concat

torch = pytest.importorskip("torch")


def layer_of(calls):
    """Uses each call of `calls`, which is `raddle` or `raddle.torch`."""

    def layer(x, keys, codes, scales, spare, lengths, gate, up, w_out):
        values = Quantized(codes, scales, format="int8", block=(16,), scaling="absmax")
        calls.append_kv(keys, values, x, concat([x[..., 8:], x[..., :8]]), lengths)
        lengths = lengths + x.shape[2]
        calls.copy_kv(values, Quantized(spare, 0.25), lengths)
        q = calls.quantize(x, "e4m3")
        v = concat([values[..., 16:], keys[..., :16]])
        rows = calls.attention(q, keys, v, kv_lengths=lengths).flatten(0, 2)
        chosen = calls.moe_route(rows[:, :2], 1)
        y = calls.moe(
            rows, concat([gate.mT, up.mT]), w_out, *chosen, quantize="e4m3", scaling="pow2"
        )
        offsets = torch.arange(3, device=x.device) * len(y) // 2
        z = calls.grouped_matmul(calls.quantize(y, "e4m3", scales=0.125), w_out, offsets)
        return z, calls.dequantize(v[:1], torch.float16), calls.quantize(z, "int8", block=(2, 8))

    return layer


def layer_inputs(rows):
    torch.manual_seed(rows)
    codes, spare = (torch.zeros(2, 2, 12, 32, dtype=t) for t in (torch.uint8, torch.float8_e5m2))
    keys = Quantized(torch.randn(2, 2, 12, 32).to(torch.float8_e4m3fn), torch.tensor(0.5))
    weights = [
        Quantized(torch.randn(2, 32, 32).to(torch.float8_e4m3fn), torch.rand(2, 32, 1) / 4)
        for _ in range(3)
    ]
    x, scales, lengths = torch.randn(2, 2, rows, 32), torch.ones(2, 2, 12, 2), torch.tensor([4, 0])
    return x, keys, codes, scales, spare, lengths, *weights[:2], weights[2].mT


def check_layer(layer, lengths):
    for rows in lengths:
        found = []
        for function in (layer, layer_of(raddle)):
            given = layer_inputs(rows)
            z, values, made = function(*given)
            assert (made.format, made.block, made.dtype) == ("int8", (2, 8), "float32")
            found.append([z, values, made.codes, made.scales, given[1].codes, *given[2:5]])
        for actual, expected in zip(*found, strict=True):
            assert get(expected).astype(float).any()
            assert_same(actual, get(expected))


def test_eagerly(device):
    check_layer(layer_of(raddle.torch), (5,))


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_every_call_compiles_into_one_graph(device, backend, dynamic):
    layer = torch.compile(layer_of(raddle.torch), fullgraph=True, backend=backend, dynamic=dynamic)
    check_layer(layer, (5, 7) if dynamic else (5,))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_fields_of_one_buffer_are_written(device, backend):
    def append(calls, raw, k):
        scales = raw[..., 32:36].view(torch.float32)
        latent = Quantized(raw[..., :32], scales, format="e4m3", scaling="pow2")
        cache = concat([latent, raw[..., 36:].view(torch.bfloat16)])
        calls.append_kv(cache, None, k, None, 1)
        return calls.dequantize(cache)

    k = torch.randn(1, 1, 2, 38).bfloat16()
    # These bytes are finite in every type, and show any change to the rows that are not written.
    before = torch.randint(1, 64, (1, 1, 4, 48), dtype=torch.uint8)
    raw, expected = before.clone(), before.clone()
    compiled = torch.compile(append, fullgraph=True, backend=backend)
    if backend == "inductor" and torch.__version__ < "2.16":
        with pytest.raises(RuntimeError, match=r"before PyTorch 2\.16, Inductor corrupts a cache"):
            compiled(raddle.torch, raw, k)
        assert torch.equal(raw, before)
    else:
        assert torch.equal(compiled(raddle.torch, raw, k), append(raddle, expected, k))
        assert torch.equal(raw, expected) and not torch.equal(raw, before)


def test_the_shape_functions_agree_with_the_ops():
    from raddle.torch._views import flatten

    x, ops = torch.randn(2, 2, 5, 32), torch.ops.raddle
    k = raddle.quantize(x.half(), "e4m3")
    w, rows = raddle.quantize(x[0], "int8").mT, {"x": x[0, 0]}
    options = "", [], "", [], *[None] * 11, False, None, None, None
    for op, *arguments in [
        (ops.attention_on_views, *flatten({"q": k, "k": k, "v": k}), *options),
        (ops.copy_kv_on_views, *flatten({"a": x, "b": k}, ("b",)), torch.tensor([1, 2])),
        (ops.grouped_matmul_on_views, *flatten({**rows, "w": w}), torch.tensor([0, 2, 5]), None),
        (ops.dequantize, *flatten({"a": w}), "bfloat16"),
        (ops.quantize, x, "int8", [2, 7], "pow2", None, None),
        (ops.quantize, x, "e5m2", [], "fixed", None, 2.0),
    ]:
        checks = "test_schema", "test_faketensor"
        results = torch.library.opcheck(op, tuple(arguments), test_utils=checks)
        assert set(results.values()) == {"SUCCESS"}


def test_what_a_trace_cannot_hold_is_refused():
    from torch.fx.experimental.proxy_tensor import make_fx

    codes = torch.zeros(4, dtype=torch.int8)

    def trace(scales):
        make_fx(lambda x: raddle.torch.dequantize(Quantized(x, scales)))(codes)

    with pytest.raises(raddle.Error, match="a needs a gradient"):
        trace(torch.ones(4, requires_grad=True))
    with pytest.raises(raddle.Error, match="a can hold only tensors, got ndarray"):
        trace(np.ones(4, np.float32))
