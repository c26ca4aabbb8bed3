"""The stand-ins for PyTorch's SDPA and for FlashAttention's calls without a cache."""

import inspect
import itertools
import math

import numpy as np
import pytest
import torch

import raddle
from raddle.torch import scaled_dot_product_attention as sdpa
from support import LIMITS, angles, assert_close, wide


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param


@pytest.mark.parametrize("dtype", LIMITS)
def test_pytorchs_own_samples(device, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    (op,) = (x for x in op_db if x.name == "nn.functional.scaled_dot_product_attention")
    samples = [
        x for x in op.sample_inputs(device, getattr(torch, dtype)) if not x.kwargs.get("dropout_p")
    ]
    assert len(samples) >= 7
    for sample in samples:
        exact = sample.transform(lambda x: x.double() if isinstance(x, torch.Tensor) else x)
        expected = torch.nn.functional.scaled_dot_product_attention(
            exact.input, *exact.args, **exact.kwargs
        )
        ours = sdpa(sample.input, *sample.args, **sample.kwargs)
        assert ours.dtype == sample.input.dtype
        assert_close(ours, wide(expected))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_result_is_laid_out_like_q(device, order):
    q = torch.randn(2, 3, 5, 16, device=device).permute(*order, 3)
    k = torch.randn_like(q)
    expected = raddle.attention(q, k, k)
    assert expected.is_contiguous()
    for call in (sdpa, torch.compile(sdpa, fullgraph=True, backend="aot_eager")):
        out = call(q, k, k)
        assert out.stride() == q.stride()
        assert torch.equal(out, expected)


def test_heads_that_were_split_from_a_row_can_be_joined_by_a_view(device):
    q, k, v = (x.transpose(1, 2) for x in torch.randn(2, 5, 3, 4, 16, device=device).unbind(2))
    assert sdpa(q, k, v, is_causal=True).transpose(1, 2).view(2, 5, -1).shape == (2, 5, 64)


def test_no_batch_size_compiles_on_three_axes(device):
    before = raddle.stats().compiles
    for batch in (1, 2, 3, 5, 8, 13):
        q, k = torch.randn(batch, 7, 24, device=device), torch.randn(batch, 9, 24, device=device)
        bias = torch.randn(batch, 7, 9, device=device)
        expected = (q.double() @ k.double().mT / 24**0.5 + bias).softmax(-1) @ k.double()
        assert_close(sdpa(q, k, k, bias), wide(expected))
    assert raddle.stats().compiles == before + 1


def exact(q, k, v, slopes, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    """One sequence as FlashAttention's documentation defines it: `out` `[L,H,D]`, and `lse`."""
    q, k, v = wide(q), *(wide(x).repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("ihd,jhd->hij", q, k) * (softmax_scale or q.shape[2] ** -0.5)
    scores = softcap * np.tanh(scores / softcap) if softcap > 0 else scores
    ahead = np.arange(len(k)) - (np.arange(len(q)) + len(k) - len(q))[:, None]
    left, right = (math.inf if n < 0 else n for n in window_size)
    weights = np.exp(scores - wide(slopes)[:, None, None] * abs(ahead))
    weights *= (-left <= ahead) & (ahead <= (0 if causal else right))
    total = weights.sum(2)
    with np.errstate(divide="ignore"):
        lse = np.where(total > 0, np.log(total), np.inf)
    return np.einsum("hij,jhd->ihd", weights / np.where(total > 0, total, 1)[..., None], v), lse


OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.2, "softcap": -1.0},
    {"window_size": (20, 3), "softcap": 2.0, "alibi": True},
]


def split(options, batch, device):
    """The options that `exact` takes, those of the call, and the slopes."""
    common = {name: x for name, x in options.items() if name != "alibi"}
    slopes = torch.rand(batch, 4, device=device) / 8 * ("alibi" in options)
    more = {"alibi_slopes": slopes} if "alibi" in options else {}
    return common, {**common, **more, "return_attn_probs": True, "deterministic": True}, slopes


def check(out, lse, expected):
    assert_close(out, expected[0])
    np.testing.assert_allclose(wide(lse), expected[1], atol=2e-3)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_flash_attn_func_and_its_packed_forms(device, options):
    common, given, slopes = split(options, 2, device)
    for lq, lk in [(150, 170), (40, 9), (1, 300)]:
        q, kv = (
            torch.randn(shape, device=device).half()
            for shape in [(2, lq, 4, 64), (2, lk, 2, 2, 64)]
        )
        out, lse, probs = raddle.torch.flash_attn_func(q, *kv.unbind(2), **given)
        assert (out.is_contiguous(), probs.numel()) == (True, 0)
        for b in range(2):
            check(out[b], lse[b], exact(q[b], *kv[b].unbind(1), slopes[b], **common))
        assert torch.equal(raddle.torch.flash_attn_kvpacked_func(q, kv, **given)[0], out)
    qkv = torch.randn(2, 50, 3, 4, 64, device=device).half()
    out, lse, _ = raddle.torch.flash_attn_qkvpacked_func(qkv, **given)
    check(out[1], lse[1], exact(*qkv[1].unbind(1), slopes[1], **common))


@pytest.mark.parametrize(
    "keys", ["packed", "seqused_k", "block_table", "block_table and seqused_k"]
)
@pytest.mark.parametrize("options", OPTIONS[1:], ids=str)
def test_flash_attn_varlen_func(device, options, keys):
    common, given, slopes = split(options, 4, device)
    lq, room, used = [140, 1, 0, 30], [160, 200, 7, 20], [150, 90, 7, 0]
    cu_q, cu_k = (torch.tensor([0, *n], device=device).cumsum(0).int() for n in (lq, room))
    lengths = used if "seqused_k" in keys else room
    if "seqused_k" in keys:
        given["seqused_k"] = torch.tensor(used, device=device).int()
    q, kv = (
        torch.randn(sum(lq), 4, 64, device=device).half(),
        torch.full((sum(room), 2, 2, 64), math.nan, device=device).half(),
    )
    own = [kv[cu_k[b] :][:n].normal_() for b, n in enumerate(lengths)]
    if "block_table" in keys:
        table = given["block_table"] = torch.randperm(4 * 13, device=device).view(4, 13).int()
        kv = kv.new_full((4 * 13, 16, 2, 2, 64), math.nan)
        for b, n in enumerate(lengths):
            slots = torch.arange(n, device=device)
            kv[table[b, slots // 16], slots % 16] = own[b]
    out, lse, _ = raddle.torch.flash_attn_varlen_func(
        q, *kv.unbind(-3), cu_q, cu_k, 140, 200, **given
    )
    raddle.check()
    for b, (first, end) in enumerate(itertools.pairwise(cu_q.tolist())):
        check(
            out[first:end],
            lse[:, first:end],
            exact(q[first:end], *own[b].unbind(1), slopes[b], **common),
        )


def test_the_packed_forms_of_flash_attn_varlen_func(device):
    qkv, offsets = (
        torch.randn(50, 3, 4, 64, device=device).half(),
        torch.tensor([0, 20, 50], device=device),
    )
    lengths, calls = (offsets, offsets, 30, 30), raddle.torch
    out = calls.flash_attn_varlen_qkvpacked_func(qkv, offsets, 30, causal=True)
    assert_close(out[20:], exact(*qkv[20:].unbind(1), torch.zeros(4), causal=True)[0])
    assert torch.equal(
        calls.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], *lengths, causal=True), out
    )
    compiled = torch.compile(calls.flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*qkv.unbind(1), *lengths, causal=True), out)


def test_arguments_come_in_flash_attentions_order():
    shared = "dropout_p softmax_scale causal window_size softcap alibi_slopes"
    shared += " deterministic return_attn_probs"
    ragged = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    descales = "q_descale k_descale v_descale"
    for name, order in {
        "": f"q k v {shared} {descales}",
        "qkvpacked_": f"qkv {shared} {descales}",
        "kvpacked_": f"q kv {shared}",
        "varlen_": f"q k v {ragged} {shared} block_table seqused_k {descales}",
        "varlen_qkvpacked_": f"qkv cu_seqlens max_seqlen {shared}",
        "varlen_kvpacked_": f"q kv {ragged} {shared}",
    }.items():
        function = getattr(raddle.torch, f"flash_attn_{name}func")
        assert list(inspect.signature(function).parameters) == order.split()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x, n: f.flash_attn_func(x, x, x, 1.1), "dropout must be from 0 to 1"),
        (
            lambda f, x, n: f.flash_attn_func(x[0], x, x),
            r"q has shape \[3, 2, 8\], expected \[batch",
        ),
        (lambda f, x, n: f.flash_attn_qkvpacked_func(x), r"expected \[batch, length, 3, heads"),
        (lambda f, x, n: f.flash_attn_varlen_func(x[0], x[0], x[0], n), "cu_seqlens_k must be"),
        (
            lambda f, x, n: f.flash_attn_varlen_func(x[0], x, x, n, block_table=n[None]),
            "needs seqused_k",
        ),
        (
            lambda f, x, n: f.flash_attn_varlen_func(*x[[0, 0, 0]], n, n, seqused_k=n),
            "1 and 2 entries",
        ),
    ],
)
def test_a_wrong_call_of_flash_attentions(call, message):
    with pytest.raises(raddle.Error, match=message):
        call(raddle.torch, torch.ones(1, 3, 2, 8), torch.tensor([0, 3]))


@pytest.mark.parametrize(
    "options", [{"softcap": -1.0}, {"num_splits": -1}, {"window_size": (24, 10**12)}], ids=str
)
def test_values_that_turn_an_option_of_the_cache_call_off(device, options):
    new, caches = (
        torch.randn(3, 2, 3, 2, 32, device=device),
        torch.randn(2, 2, 24, 2, 32, device=device),
    )
    tables = [torch.tensor(x, device=device) for x in angles(24, 8)]
    off, plain = (
        raddle.torch.flash_attn_with_kvcache(new[0], *caches.clone(), *new[1:], *tables, 11, **each)
        for each in (options, {})
    )
    assert torch.equal(off, plain)


def test_a_part_without_keys_merges(device):
    q, k = torch.zeros(1, 1, 1, 64, device=device), torch.zeros(1, 4, 1, 64, device=device)
    v = k + torch.arange(1, 5, device=device)[:, None, None]
    outs, lses = zip(
        *(
            raddle.torch.flash_attn_with_kvcache(q, k, v, cache_seqlens=n, return_softmax_lse=True)
            for n in (4, 0)
        ),
        strict=True,
    )
    out, lse = raddle.merge(outs, lses)
    assert (lses[1].item(), out[0, 0, 0, 0].item(), lse.item()) == pytest.approx(
        (math.inf, 2.5, math.log(4))
    )
