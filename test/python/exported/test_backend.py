"""`torch.compile(backend="raddle")` and `raise_attention`, against PyTorch's eager results."""

import math
import random
import re
import shutil

import pytest
import torch

import raddle
import raddle.torch
from spellings import (
    COMMON,
    DELICATE,
    HEADS,
    NEAR_MISSES,
    OTHERS,
    Function,
    arrays,
    assert_same,
    behind,
    changed,
    filled,
    future,
    padding,
    parts_of,
    scores,
    sdpa,
    slopes,
)
from support import ROOT, python


@pytest.fixture
def compiled(device, monkeypatch):
    """Compiles with the backend, but for Inductor's C++, which takes seconds a graph."""
    import torch._inductor

    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(
        torch._inductor, "compile", lambda graph, inputs, _: aot_eager(graph, inputs)
    )

    def make(function, **options):
        torch.compiler.reset()
        backend = raddle.torch.Backend()
        return torch.compile(function, backend=backend, fullgraph=True, **options), backend.findings

    return make


@pytest.fixture
def programs(monkeypatch):
    """The text of each program that runs."""
    from raddle._ir import graph
    from raddle._replay import recording

    texts, find = [], graph.function_for
    monkeypatch.setattr(recording, "_eager", {})
    monkeypatch.setattr(
        graph, "function_for", lambda text, *x: (texts.append(str(text)), find(text, *x))[1]
    )
    return texts


def reasons(findings):
    return [finding.reason for finding in findings]


def with_gradients(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    weights = torch.arange(out.numel(), device=out.device).view(out.shape).cos().to(out.dtype)
    return [out, *torch.autograd.grad(out, leaves, weights)]


@pytest.mark.parametrize("name", COMMON | OTHERS)
def test_a_spelling_goes_to_raddle(compiled, programs, name):
    function, parts = (COMMON | OTHERS)[name]
    ours, findings = compiled(function, dynamic=True)
    for inputs in (arrays(), arrays(77, batch=3)):
        assert_same(ours(*inputs), function(*inputs))
    assert reasons(findings) == [None]
    assert parts_of(programs[0]) == parts


@pytest.mark.parametrize(
    "name",
    [
        "an additive mask",
        "softcap",
        "repeated heads",
        "alibi",
        "hidden rows of means",
        "causal sdpa",
    ],
)
def test_gradients(compiled, name):
    function, inputs = (COMMON | OTHERS)[name][0], arrays()
    ours, findings = compiled(function)
    assert_same(with_gradients(ours, inputs), with_gradients(function, inputs))
    assert reasons(findings) == [None]


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_with_its_reason(compiled, programs, name):
    (function, words), inputs = NEAR_MISSES[name], arrays()
    ours, findings = compiled(function)
    assert_same(ours(*inputs), function(*inputs))
    assert [words in reason for reason in reasons(findings)] == [True]
    assert not programs


@pytest.mark.parametrize("name", DELICATE)
def test_delicate_arithmetic_keeps_its_result(compiled, name):
    function, inputs = DELICATE[name], arrays()
    ours, findings = compiled(function)
    assert_same(ours(*inputs), function(*inputs))
    assert reasons(findings)[0] is None


def test_a_mask_in_16_bits_wraps(compiled):
    function, inputs = filled(lambda q, k: behind(q).short() * 3000 < 0, -math.inf), arrays()
    ours, findings = compiled(function)
    assert_same(ours(*inputs), function(*inputs))
    assert reasons(findings) == [None]


def random_change(rng):
    """A few steps of the kinds that models have, on hidden rows too."""
    hiders = [
        lambda n: lambda q, k: behind(q) < n,
        lambda n: lambda q, k: behind(q).abs() > 5 + n,
        lambda n: lambda q, k: behind(q) // 4 == n,
        lambda n: padding,
    ]

    def step():
        hidden, number = rng.choice(hiders)(rng.randint(-2, 3)), rng.choice([0.5, 2.0, -1.0])
        fill = rng.choice([-math.inf, -1e9, -1e30, torch.finfo(torch.float32).min, -7.0])
        # An addend of -1e9 would leave only the rounding of the scores.
        added = -math.inf if fill == -1e9 else fill
        return rng.choice([
            lambda s, q, k: s.masked_fill(hidden(q, k), fill),
            lambda s, q, k: torch.where(hidden(q, k), fill, s),
            lambda s, q, k: s + torch.where(hidden(q, k), added, 0.0),
            lambda s, q, k: s * abs(number),
            lambda s, q, k: s + number * k[:, :, None, :, 1],
            lambda s, q, k: s - slopes(q) * behind(q),
            lambda s, q, k: (s * number).tanh() * 4,
            lambda s, q, k: s.clamp(min=fill),
        ])  # fmt: skip

    steps = [step() for _ in range(rng.randint(2, 4))]

    def change(s, q, k):
        for each in steps:
            s = each(s, q, k)
        return s

    return change


@pytest.mark.parametrize("seed", range(24))
def test_random_arithmetic_keeps_its_result(compiled, seed):
    function, inputs = changed(random_change(random.Random(seed))), arrays()
    ours, findings = compiled(function)
    assert_same(ours(*inputs), function(*inputs))
    assert reasons(findings) == [None]


def in_place(q, k, v):
    s = q @ k.mT
    s /= 8
    s.masked_fill_(future(q, k), -math.inf)
    return s.softmax(-1) @ v


def through_a_view(q, k, v):
    s = scores(q, k)
    s[..., :3] = 0
    return s.softmax(-1) @ v


def overwritten_keys(q, k, v):
    k = k.clone()
    s = scores(q, k)
    k.mul_(2)
    return s.softmax(-1) @ v + k


@pytest.mark.parametrize(
    ("function", "taken"), [(in_place, True), (through_a_view, False), (overwritten_keys, None)]
)
def test_ops_that_work_in_place(compiled, function, taken):
    inputs = arrays()
    ours, findings = compiled(function)
    assert_same(ours(*inputs), function(*inputs))
    assert taken is None or [reason is None for reason in reasons(findings)] == [taken]


def into_a_buffer(q, k, v):
    room = torch.zeros_like(q)
    torch.matmul(scores(q, k).softmax(-1), v, out=room)
    return scores(room, k).softmax(-1) @ v


def partly_overwritten(q, k, v):
    s = scores(q, k)
    s.masked_fill_(future(q, k), -math.inf)
    weights = s.softmax(-1)
    means = weights.mean(1)
    means[:, :, 0] = 0
    return weights @ v, means


def viewed_afterwards(q, k, v):
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    return (scores(q, k).softmax(-1) @ v).reshape(q.shape).view(-1)


def added_in_f32(q, k, v):
    return (scores(q, k) + torch.where(behind(q) < 3, -65504.0, 0.0)).softmax(-1) @ v


def beside_a_transform(q, k, v):
    return torch.vmap(lambda x: x.softmax(-1))(q) + scores(q, k).softmax(-1) @ v


def in_inference_mode(q, k, v):
    bias = k[0, 0, :, 0]
    with torch.inference_mode():
        return (scores(q, k) + bias).softmax(-1) @ v


def without_keys(q, k, v):
    return (scores(q, k[:, :, :0]) + q[..., :1]).softmax(-1) @ v[:, :, :0]


@pytest.mark.parametrize(
    "function",
    [
        into_a_buffer,
        partly_overwritten,
        viewed_afterwards,
        added_in_f32,
        beside_a_transform,
        in_inference_mode,
        without_keys,
    ],
)
def test_the_graph_around_attention_keeps_its_meaning(compiled, function):
    inputs = arrays()
    ours, findings = compiled(function)
    assert_same(ours(*inputs), function(*inputs), 1e-2 if function is added_in_f32 else None)
    assert findings


def less_the_greatest(q, k, v):
    s = scores(q, k)
    return (s - s.amax(-1, keepdim=True).detach()).softmax(-1) @ v


def without_nan(q, k, v):
    return scores(q, k).masked_fill(behind(q) < 3, -math.inf).softmax(-1).nan_to_num() @ v


def no_dropout(q, k, v):
    return torch.native_dropout(scores(q, k).softmax(-1), 0.5, False)[0] @ v


def by_keywords(q, k, v):
    return torch.matmul(input=torch.softmax(input=scores(q, k), dim=-1), other=v)


def result_overwritten(q, k, v):
    return (scores(q, k).softmax(-1) @ v).mul_(2)


@pytest.mark.parametrize(
    "function", [less_the_greatest, without_nan, no_dropout, by_keywords, result_overwritten]
)
def test_habits_of_model_code(compiled, function):
    inputs = arrays()
    ours, findings = compiled(function)
    assert_same(with_gradients(ours, inputs), with_gradients(function, inputs))
    assert reasons(findings) == [None]


@torch.library.custom_op("others::tanh", mutates_args=())
def no_tanh(x: torch.Tensor) -> torch.Tensor:
    return x * 3


no_tanh.register_fake(torch.empty_like)


def test_an_op_of_another_library_is_not_known_by_its_name(compiled):
    function, inputs = changed(lambda s, q, k: no_tanh(s)), arrays()
    ours, findings = compiled(function)
    assert_same(ours(*inputs), function(*inputs))
    assert None not in reasons(findings)


def test_no_gradient_crosses_no_grad(compiled):
    def attend(q, k, v):
        with torch.no_grad():
            weights = scores(q, k).softmax(-1)
        return weights @ v + q + k

    inputs = arrays()
    ours, findings = compiled(attend)
    assert_same(with_gradients(ours, inputs), with_gradients(attend, inputs))
    assert reasons(findings) == ["a part of it is computed without gradients"]


def test_a_length_stays_dynamic_where_channels_come_first(compiled):
    def attend(q, k, v):
        return torch.einsum("bts,bcs->bct", torch.einsum("bct,bcs->bts", q, k).softmax(-1), v)

    ours, findings = compiled(attend, dynamic=True)
    for length in (20, 30):
        inputs = list(torch.randn(3, 5, 16, length))
        assert_same(ours(*inputs), attend(*inputs))
    assert reasons(findings) == [None]


def test_what_learns_is_a_bias_or_keeps_attention_from_being_taken(compiled):
    def alibi(q, k, v, rates):
        return (scores(q, k) - rates.view(-1, 1, 1) * behind(q).abs()).softmax(-1) @ v

    def tempered(q, k, v, rates):
        return (scores(q, k) * rates.view(-1, 1, 1)).softmax(-1) @ v

    inputs = *arrays(), torch.rand(HEADS)
    for function, reason in (
        (alibi, None),
        (tempered, "its score function reads a tensor that needs a gradient"),
    ):
        ours, findings = compiled(function)
        assert_same(with_gradients(ours, inputs), with_gradients(function, inputs), 1e-3)
        assert reasons(findings) == [reason]


def test_a_scale_that_changes_from_call_to_call(compiled):
    def attend(q, k, v, scale):
        return (q @ k.mT * scale).softmax(-1) @ v

    ours, findings = compiled(attend, dynamic=True)
    inputs = arrays()
    for scale in (0.1, 0.3):
        assert_same(ours(*inputs, scale), attend(*inputs, scale))
    assert set(reasons(findings)) == {None}


def test_an_offset_that_changes_from_call_to_call(compiled):
    def step(q, k, v):
        places = torch.arange(k.shape[2], device=q.device)
        hidden = places > torch.arange(q.shape[2], device=q.device)[:, None] + (
            k.shape[2] - q.shape[2]
        )
        return scores(q, k).masked_fill(hidden, -math.inf).softmax(-1) @ v

    ours, findings = compiled(step, dynamic=True)
    for queries, keys in ((5, 40), (9, 70)):
        inputs = arrays(queries)[0], *arrays(keys)[1:]
        assert_same(ours(*inputs), step(*inputs))
    assert reasons(findings) == [None]


@pytest.mark.parametrize("fused", [False, True])
def test_dropout_keeps_its_rate(compiled, fused):
    def attend(q, k, v):
        if fused:
            return sdpa(q, k, v, dropout_p=0.25)
        return torch.nn.functional.dropout(scores(q, k).softmax(-1), 0.25) @ v

    q, k, _ = arrays(64)
    ours, findings = compiled(attend)
    weights = ours(q, k, torch.eye(64).expand(2, HEADS, 64, 64))
    assert abs((weights == 0).float().mean() - 0.25) < 0.02
    assert abs(weights.sum(-1).mean() - 1) < 0.03
    assert reasons(findings) == [None]


def test_autocast_and_checkpointing(compiled, programs, device):
    attend, inputs = filled(future, -math.inf), arrays()

    def model(q, k, v):
        with torch.autocast(device, torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(attend, q, k, v, use_reentrant=False)

    ours, findings = compiled(model)
    assert_same(with_gradients(ours, inputs), with_gradients(model, inputs), 5e-2)
    assert reasons(findings) == [None]
    assert "x32xbf16>" in programs[0]


def test_scores_that_autocast_leaves_in_f32_stay_so(compiled, programs, device):
    def attend(q, k, v):
        weights = (q @ k.mT * 4).softmax(-1)
        with torch.autocast(device, torch.bfloat16):
            return weights @ v

    inputs = arrays()
    ours, _ = compiled(attend)
    assert_same(ours(*inputs), attend(*inputs))
    assert "x32xf32>" in programs[0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["softcap", "alibi", "a window"])
def test_memory_is_linear_in_the_length(name):
    n, function = 16384, (COMMON | OTHERS)[name][0]
    torch.compiler.reset()
    inputs = [x.cuda() for x in arrays(n, 64, torch.bfloat16, batch=1)]
    with torch.autocast("cuda", torch.bfloat16):
        ours = torch.compile(function, backend=raddle.torch.Backend())
        ours(*inputs)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ours(*inputs)
    assert torch.cuda.max_memory_allocated() - before < 3 * inputs[0].nbytes < n * n / 8


def test_flex_attention(compiled):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, k, v = arrays(200)
    rates = slopes(q).flatten()
    blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, 200, 200, device=q.device)

    def flexible(q, k, v):
        return flex_attention(
            q, k, v, lambda s, b, h, i, j: s + rates[h] * (j - i), blocks, 0.125, return_lse=True
        )

    expected = (scores(q, k) - slopes(q) * behind(q)).masked_fill(future(q, k), -math.inf)
    ours, findings = compiled(lambda *x: flexible(*x)[0] if q.is_cpu else flexible(*x))
    wanted = expected.softmax(-1) @ v, expected.logsumexp(-1)
    assert_same(ours(q, k, v), wanted[0] if q.is_cpu else wanted)
    assert reasons(findings) == [None]


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
def test_the_layer_of_pytorch(compiled, device, need_weights, narrow):
    layer, x = torch.nn.MultiheadAttention(64, HEADS, batch_first=True), torch.randn(2, 40, 64)

    def model(x):
        with torch.autocast(device, torch.bfloat16, enabled=narrow):
            return layer(x, x, x, attn_mask=behind(x) < 0, need_weights=need_weights)[0]

    ours, findings = compiled(model)
    assert_same(with_gradients(ours, [x]), with_gradients(model, [x]), narrow and 3e-2)
    assert reasons(findings) == [None]


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("name", ["padding and a triangle", "causal sdpa", "alibi"])
def test_an_exported_program(tmp_path, name, decomposed):
    function, length = (COMMON | OTHERS)[name][0], torch.export.Dim("length", min=4)
    program = torch.export.export(
        Function(function), arrays(), dynamic_shapes=(({2: length},) * 3,)
    )
    program = program.run_decompositions() if decomposed else program
    before = str(program)
    raised, findings = raddle.torch.raise_attention(program)
    assert (reasons(findings), str(program)) == ([None], before)
    assert "raddle.attention" in str(raised.graph)
    assert not any(
        op in str(raised.graph)
        for op in ("aten.softmax", "aten._softmax", "aten.matmul", "aten.bmm")
    )
    torch.export.save(raised, tmp_path / "raised.pt2")
    inputs = arrays(77)
    assert_same(torch.export.load(tmp_path / "raised.pt2").module()(*inputs), function(*inputs))


def test_an_exported_program_takes_other_strides_and_gradients():
    function = changed(lambda s, q, k: s + k[:, :, None, :, 0].detach())
    raised, findings = raddle.torch.raise_attention(
        torch.export.export(Function(function), arrays())
    )
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in arrays()]
    assert_same(with_gradients(raised.module(), inputs), with_gradients(function, inputs))
    assert reasons(findings) == [None]


def test_an_exported_program_reads_a_number_at_each_call():
    def attend(q, k, v, scale):
        return (q @ k.mT * scale.item()).softmax(-1) @ v

    program = torch.export.export(Function(attend), (*arrays(), torch.tensor(0.1)))
    inputs = *arrays(), torch.tensor(0.3)
    assert_same(raddle.torch.raise_attention(program)[0].module()(*inputs), attend(*inputs))


def test_an_exported_program_keeps_the_signatures_that_it_preserves():
    model = Function(lambda layer, q, k, v: layer(q, k).softmax(-1) @ v, Function(scores))
    inputs = arrays()
    program = torch.export.export(model, inputs, preserve_module_call_signature=("layer",))
    raised, _ = raddle.torch.raise_attention(program)
    assert_same(torch.export.unflatten(raised)(*inputs), model(*inputs))


def test_inductor_computes_the_mask_of_many_layers_once(device):
    from torch._inductor.utils import run_and_get_code

    def layers(x, padding):
        is_padding = padding[torch.arange(2)[:, None, None, None], torch.arange(9)]
        for _ in range(3):
            x = (x @ x.mT / 8).masked_fill(is_padding, -math.inf).softmax(-1) @ x
        return x

    x, padding = torch.randn(2, 2, 9, 16), torch.arange(18).view(2, 9) % 7 == 0
    with torch._inductor.config.patch(force_disable_caches=True), torch.no_grad():
        ours = torch.compile(layers, backend=raddle.torch.backend)
        out, (code,) = run_and_get_code(ours, x, padding)
    assert_same(out, layers(x, padding))
    masks = re.findall(r"= torch.ops.raddle.found_attention.*None, \[(\w+)\]", code)
    assert masks == masks[:1] * 3 != []


def test_only_an_exported_program_is_taken():
    with pytest.raises(raddle.Error, match=r"must come from torch\.export, got Linear"):
        raddle.torch.raise_attention(torch.nn.Linear(2, 2))


def test_the_name_needs_no_import(tmp_path):
    info = tmp_path / "plugins-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 0\n")
    shutil.copy(ROOT / "python/entry_points.txt", info)
    code = f"""
import sys, torch
sys.path.append({str(tmp_path)!r})
attend = lambda q: (q @ q.mT).softmax(-1) @ q
q = torch.randn(1, 2, 9, 8)
torch.testing.assert_close(torch.compile(attend, backend="raddle", mode="default")(q), attend(q))
print(*sys.modules["raddle.torch"].backend.findings)
"""
    assert python(code).strip() == "softmax: taken"
