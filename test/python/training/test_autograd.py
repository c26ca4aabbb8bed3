"""Gradients and dropout through `raddle.torch`, against PyTorch's own."""

import functools
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import raddle
import raddle.torch as ours
from raddle import mask
from support import angles

CAUSAL = mask.causal()


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def gradients_of(function, arrays, dtype=None):
    """Those of a fixed random sum of the results. With `dtype`, of the arrays in that type."""
    arrays = [x.detach().to(dtype or x.dtype).requires_grad_() for x in arrays]
    results = function(*arrays)
    results, rng = results if isinstance(results, tuple) else (results,), np.random.default_rng(0)
    given = [torch.tensor(rng.integers(-16, 17, x.shape) / 8).to(x.dtype) for x in results]
    return torch.autograd.grad(results, arrays, given)


def assert_same_gradients(first, second, arrays):
    torch.testing.assert_close(
        gradients_of(first, arrays), gradients_of(second, arrays), rtol=1e-4, atol=1e-4
    )


def option_sets():
    slopes, tensor = raddle.table(torch.rand(4, dtype=torch.float64)), torch.tensor
    return {
        "plain": {},
        "window": {"mask": mask.window(4), "q_start": tensor([2, 6]), "scale": -0.7},
        "documents": {"mask": mask.document(tensor([[0, 0, 1, 1, 1, 2, 2, 2, 2]] * 2)) & CAUSAL},
        "scores": {"softcap": 1.5, "score": lambda s, b, h, p, j: s * s / 4 - slopes[h] * (p - j)},
        "cache": {"kv_lengths": tensor([9, 6]), "kv_starts": tensor([2, 0]), "mask": CAUSAL},
        "ragged": {"q_offsets": tensor([0, 3, 7]), "kv_offsets": tensor([0, 9, 13])},
        "padded": {"q_offsets": tensor([1, 3, 5]), "kv_offsets": tensor([0, 9, 13])},
        "lists": {"mask": mask.select(torch.randint(-1, 9, (2, 1, 5, 3)))},
        "dropout": {"dropout": 0.4, "dropout_seed": tensor([5])},
    }


@pytest.mark.parametrize("name", option_sets())
def test_gradcheck(device, name):
    options = option_sets()[name]
    shapes = [(2, 4, 5, 3), (2, 2, 9, 3), (2, 2, 9, 2)]
    if "q_offsets" in options:
        shapes = [(7, 4, 3), (14, 2, 3), (14, 2, 2)]
    if name in ("scores", "cache", "ragged", "padded"):
        shapes += [(4, 1, 9) if name == "cache" else (2, 1, 5, 9), (4,)]

    def attend(q, k, v, bias=None, sinks=None):
        out, lse = ours.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **options)
        return out, lse.clamp(min=-1e3)

    assert gradcheck(attend, leaves(*shapes, dtype=torch.float64), fast_mode=device == "cuda")


def without_gradient(s):
    with torch.no_grad():
        return s.abs() + 1


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s * s.detach(),
        lambda s: s + (s.floor() - s).detach(),
        lambda s: s / without_gradient(s),
        lambda s: torch.log2(s - s.detach() + 4) * 3,
        lambda s: s + (s - s.detach()) ** 2.5,
    ],
    ids=["detach", "straight through", "no_grad", "log2 of a power of 2", "a power of 0"],
)
def test_a_score_function_has_pytorchs_gradient(device, change):
    assert_same_gradients(
        lambda *x: ours.attention(*x, scale=0.25, score=lambda s, b, h, p, j: change(s)),
        lambda q, k, v: change(q @ k.mT / 4).softmax(-1) @ v,
        leaves(*[(1, 2, 20, 8)] * 3),
    )


@pytest.mark.parametrize("shape", [(2, 2, 3, 4), (5, 2, 4)])
def test_gradcheck_of_merge(device, shape):
    def merge(*parts):
        return ours.merge(parts[:3], parts[3:])

    assert gradcheck(merge, leaves(*[shape] * 3, *[shape[:-1]] * 3, dtype=torch.float64))


def test_a_merge_of_two_halves_has_the_gradients_of_the_whole(device):
    def halves(q, k, v):
        # The first rows see none of the second half.
        parts = [
            ours.attention(
                q, k[:, :, at:end], v[:, :, at:end], mask=CAUSAL, q_start=-at, return_lse=True
            )
            for at, end in ((0, 20), (20, 50))
        ]
        return ours.merge(*zip(*parts, strict=True))

    arrays = leaves(*[(1, 2, 50, 32)] * 3, dtype=torch.float16)
    whole = gradients_of(functools.partial(ours.attention, mask=CAUSAL, return_lse=True), arrays)
    torch.testing.assert_close(gradients_of(halves, arrays), whole, rtol=5e-3, atol=5e-3)


def test_the_shares_of_a_merge_add_up_beside_a_huge_fill(device):
    lses = [torch.full((1, 1, 2), -1e30)] * 2
    assert_same_gradients(
        lambda *outs: ours.merge(outs, lses)[0],
        lambda a, b: (a + b) / 2,
        leaves(*[(1, 1, 2, 8)] * 2),
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_gradcheck_of_rope(device, interleaved):
    cos, sin = map(torch.tensor, angles(9, 2))
    rope = functools.partial(
        ours.rope, cos=cos, sin=sin, positions=torch.tensor([3, 8, 1]), interleaved=interleaved
    )
    assert gradcheck(rope, leaves((2, 2, 3, 6), dtype=torch.float64))


@pytest.mark.parametrize(
    ("dtype", "dim", "causal"),
    [(torch.bfloat16, 64, True), (torch.float16, 128, False), (torch.bfloat16, 256, True)],
)
def test_errors_in_16_bits_are_at_most_twice_pytorchs(device, dtype, dim, causal):
    length = 2048 if device == "cuda" else 300
    arrays = leaves((2, 4, length, dim), *[(2, 2, length, dim)] * 2, dtype=dtype)
    options = {"is_causal": causal, "enable_gqa": True}
    with sdpa_kernel(SDPBackend.MATH):
        theirs = functools.partial(F.scaled_dot_product_attention, **options)
        exact, rounded = gradients_of(theirs, arrays, torch.float64), gradients_of(theirs, arrays)
    found = gradients_of(functools.partial(ours.scaled_dot_product_attention, **options), arrays)
    for own, other, right in zip(found, rounded, exact, strict=True):
        assert (own - right).norm() <= 2 * (other - right).norm()


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 4, 9, 8), (2, 4, 11, 8), (2, 4, 11, 8), (4, 9, 11)],
        [(3, 9, 8), (1, 11, 8), (3, 11, 4), (1, 11)],
    ],
)
def test_sdpa_with_a_learned_bias(device, shapes):
    with sdpa_kernel(SDPBackend.MATH):
        assert_same_gradients(
            ours.scaled_dot_product_attention, F.scaled_dot_product_attention, leaves(*shapes)
        )


def test_sdpa_with_a_mask_from_inference_mode(device):
    with torch.inference_mode():
        seen = torch.ones(9, 9, dtype=torch.bool).tril()
    assert_same_gradients(
        functools.partial(ours.scaled_dot_product_attention, attn_mask=seen),
        functools.partial(F.scaled_dot_product_attention, attn_mask=seen),
        leaves(*[(1, 2, 9, 8)] * 3),
    )


def test_a_bias_that_only_repeats_still_has_a_gradient_for_each_element(device):
    arrays = leaves(*[(1, 2, 9, 8)] * 3)
    bias = torch.randn(9).expand(1, 2, 9, 9).requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        assert_same_gradients(
            ours.scaled_dot_product_attention, F.scaled_dot_product_attention, [*arrays, bias]
        )


def test_the_stand_ins_for_flash_attention(device):
    def expected(qkv):
        q, k, v = (x.transpose(1, 2) for x in qkv.unbind(2))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)

    offsets = torch.tensor([0, 30, 60], dtype=torch.int32)
    for call in (
        lambda x: ours.flash_attn_qkvpacked_func(x, causal=True),
        lambda x: ours.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], causal=True),
        lambda x: ours.flash_attn_with_kvcache(*x.unbind(2), causal=True),
        lambda x: ours.flash_attn_varlen_qkvpacked_func(
            x.flatten(0, 1), offsets, 30, causal=True
        ).unflatten(0, (2, 30)),
        lambda x: ours.flash_attn_varlen_func(
            *x.flatten(0, 1).unbind(1), offsets, offsets, causal=True, seqused_k=offsets.diff()
        ).unflatten(0, (2, 30)),
    ):
        assert_same_gradients(call, expected, leaves((2, 30, 3, 2, 16)))


def test_unused_keys_between_packed_sequences(device):
    rows, slots, used = (torch.tensor(x).int() for x in ([0, 5, 12], [0, 20, 40], [9, 14]))

    def expected(q, k, v):
        parts = [
            ours.flash_attn_func(q[None, own], k[None, keys], v[None, keys], causal=True)[0]
            for own, keys in ((slice(0, 5), slice(0, 9)), (slice(5, 12), slice(20, 34)))
        ]
        return torch.cat(parts)

    assert_same_gradients(
        lambda *x: ours.flash_attn_varlen_func(*x, rows, slots, causal=True, seqused_k=used),
        expected,
        leaves((12, 2, 16), *[(40, 2, 16)] * 2),
    )


def test_a_result_and_its_gradients_lie_like_q():
    q, k, v = (x.transpose(1, 2) for x in leaves(*[(2, 9, 3, 8)] * 3))
    out = ours.scaled_dot_product_attention(q, k, v)
    assert {x.stride() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v)))} == {q.stride()}


def test_autocast(device):
    def attend(*arrays):
        with torch.autocast(device, torch.bfloat16):
            return ours.scaled_dot_product_attention(*arrays)

    arrays = leaves(*[(1, 2, 40, 16)] * 3)
    rounded = gradients_of(ours.scaled_dot_product_attention, arrays, torch.bfloat16)
    assert all(map(torch.equal, gradients_of(attend, arrays), [x.float() for x in rounded]))


def test_autocast_narrows_operands_of_mixed_types(device):
    q, k, v = leaves(*[(1, 2, 9, 8)] * 3)
    with torch.autocast(device, torch.bfloat16):
        out = ours.attention(q, k, v.bfloat16())
    assert torch.equal(out, ours.attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_drops_the_same_weights_again(device, reentrant):
    attend, found = functools.partial(ours.attention, dropout=0.5, mask=CAUSAL), []
    for call in (attend, functools.partial(checkpoint, attend, use_reentrant=reentrant)):
        torch.manual_seed(3)
        arrays = leaves(*[(1, 2, 40, 16)] * 3)
        call(*arrays).square().sum().backward()
        found.append([x.grad for x in arrays])
    assert all(map(torch.equal, *found))


def test_a_whole_layer_compiles_into_one_graph(device):
    cos, sin = map(torch.tensor, angles(64, 8))
    score = ours.trace_score(lambda s, b, h, p, j: s - (p - j) / 16)
    ids = mask.document(torch.arange(64)[None] // 20) & CAUSAL

    def layer(q, k, v, bias, sinks):
        q = ours.rope(q, cos, sin, torch.arange(q.shape[2], device=q.device))
        options = {"return_lse": True, "bias": bias, "sinks": sinks, "mask": ids, "score": score}
        first, second = ours.attention(q, k, v, **options), ours.attention(q, v, k, return_lse=True)
        out, lse = ours.merge([first[0], second[0]], [first[1], second[1]])
        by_token = [x.transpose(1, 2) for x in (out, k, v)]
        return checkpoint(ours.flash_attn_func, *by_token, use_reentrant=False), lse

    compiled = torch.compile(layer, fullgraph=True)
    for n in (40, 56):
        assert_same_gradients(compiled, layer, leaves(*[(1, 2, n, 16)] * 3, (n, n), (2,)))


def test_flex_attention_compiles_with_its_gradients(device):
    slopes = torch.rand(2)

    def attend(q, k, v):
        return ours.flex_attention(q, k, v, lambda s, b, h, p, j: s.tanh() + slopes[h] * (j - p))

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_same_gradients(compiled, attend, leaves(*[(1, 2, 40, 16)] * 3))


def dropped(attend):
    """Each weight as it reaches the result, and as it reaches v's gradient."""
    q, v = torch.zeros(1, 2, 64, 64), torch.eye(64).repeat(1, 2, 1, 1).requires_grad_()
    out = attend(q, q, v)
    return out.detach() * 64, torch.autograd.grad(out, v, v.detach())[0].mT * 64


def by_token(call):
    return lambda *x: call(*(each.transpose(1, 2) for each in x), 0.25).transpose(1, 2)


@pytest.mark.parametrize(
    "attend",
    [
        functools.partial(ours.attention, dropout=0.25),
        functools.partial(ours.scaled_dot_product_attention, dropout_p=0.25),
        by_token(ours.flash_attn_func),
        torch.compile(by_token(ours.flash_attn_func), fullgraph=True),
    ],
    ids=["attention", "sdpa", "flash", "compiled"],
)
def test_dropout_follows_pytorchs_generator(device, attend):
    runs = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        forward, backward = dropped(attend)
        torch.testing.assert_close(backward, forward)
        torch.testing.assert_close(forward, (forward > 0) / 0.75)
        assert abs((forward == 0).float().mean() - 0.25) < 0.02
        runs.append(forward)
    assert [torch.equal(runs[0], x) for x in runs[1:]] == [False, True]


def test_dropout_of_everything(device):
    assert not torch.stack(dropped(functools.partial(ours.attention, dropout=1))).any()


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_drops_other_weights():
    attend, graph = functools.partial(ours.attention, dropout=0.25), torch.cuda.CUDAGraph()
    with torch.device("cuda"):
        dropped(attend)
        with torch.cuda.graph(graph):
            forward, backward = dropped(attend)
    runs = []
    for _ in range(3):
        graph.replay()
        torch.testing.assert_close(backward, forward)
        runs.append(forward.clone())
    assert not any(itertools.starmap(torch.equal, itertools.combinations(runs, 2)))


def test_training_and_paged_decoding_give_a_row_the_same_bits(device):
    lengths, page = ([1100, 37, 700] if device == "cuda" else [530, 37]), 16
    offsets = torch.tensor([0, *itertools.accumulate(lengths)])
    q, k, v = leaves(*[(sum(lengths), heads, 128) for heads in (4, 2, 2)], dtype=torch.bfloat16)
    same = {"mask": CAUSAL, "invariant": "all", "return_lse": True}
    out, lse = ours.attention(q, k, v, q_offsets=offsets, kv_offsets=offsets, **same)
    out.sum().backward()
    assert q.grad.any()
    for first, count in zip(offsets.tolist(), lengths, strict=False):
        rows, pages = slice(first, first + count), -(-count // page)
        table, pools = torch.randperm(pages), torch.zeros(2, pages, 2, page, 128).bfloat16()
        with torch.no_grad():
            new = (x[None, rows].transpose(1, 2) for x in (k, v))
            raddle.append_kv(*pools, *new, 0, page_table=table[None])
            # Each row is a sequence of its own, which decodes one token.
            places = {"page_table": table.repeat(count, 1), "kv_lengths": torch.arange(count) + 1}
            decoded = raddle.attention(q[rows, :, None], *pools, **places, **same)
        assert torch.equal(decoded[0][:, :, 0], out[rows])
        assert torch.equal(decoded[1][:, :, 0], lse[rows])


def test_a_write_to_what_the_backward_pass_reads_is_noticed():
    (x,), lengths = leaves((1, 1, 4, 8)), torch.tensor([3])
    out = ours.attention(x, x, x, mask=mask.prefix(lengths))
    lengths += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_backward_pass_reads_numpys_arrays_as_they_were():
    (x,), lengths = leaves((1, 1, 4, 8)), np.array([3])
    outs = [
        ours.attention(x, x, x, mask=mask.prefix(n), kv_lengths=n)
        for n in (lengths, torch.tensor([3]))
    ]
    lengths -= 2
    assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in outs))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.floor()

    @staticmethod
    def backward(ctx, d_x):
        return d_x


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, d_x):
        return -d_x


@pytest.mark.parametrize("serving", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("attend", [raddle.attention, ours.attention])
def test_a_served_score_function_may_compute_with_parameters(serving, attend):
    x, rates = leaves((1, 2, 9, 8), (2,))
    with torch.inference_mode():
        heights = torch.rand(2)
    with serving():

        def score(s, b, h, p, j):
            return s * rates[h] + (rates * heights).exp()[h] * j + torch.as_tensor(rates[0])

        for _ in range(2):
            scores = x @ x.mT * rates[:, None, None]
            scores += (rates * heights).exp()[:, None, None] * torch.arange(9)
            out = attend(x, x, x, scale=1, score=score)
            torch.testing.assert_close(out, scores.softmax(-1) @ x, rtol=1e-4, atol=1e-4)
            rates /= 2


def test_a_function_with_its_own_backward_still_serves_inference():
    (x,), scale = leaves((1, 1, 4, 8)), torch.tensor(0.5, requires_grad=True)
    with torch.no_grad():
        rounded = ours.attention(
            x, x, x, score=lambda s, b, h, p, j: Rounded.apply(s) * scale.exp().detach()
        )
    spelled = ours.attention(x, x, x, score=lambda s, b, h, p, j: s.floor() * scale.exp().detach())
    assert torch.equal(rounded, spelled)


X, LEARNED = torch.randn(1, 1, 4, 8), torch.ones(1, requires_grad=True)
ZERO = torch.zeros(1, dtype=torch.int32)


def second_derivative(x):
    (first,) = torch.autograd.grad(ours.attention(x, x, x).square().sum(), x, create_graph=True)
    first.sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: ours.attention(x, X, X, page_table=ZERO[None], kv_lengths=ZERO),
            "page_table has no gradient",
        ),
        (lambda x: ours.attention(x, raddle.quantize(X, "int8"), X), "k is a Quantized"),
        (lambda x: ours.attention(X, X, raddle.concat([x])), "needs a gradient"),
        (
            lambda x: ours.attention(x, X, X, score=lambda s, b, h, p, j: s * LEARNED[h]),
            "needs a gradient",
        ),
        (
            lambda x: ours.attention(x, X, X, score=lambda s, b, h, p, j, t=LEARNED[0]: s * t),
            "needs a gradient",
        ),
        (
            lambda x: ours.attention(X, X, X, score=lambda s, b, h, p, j, t=LEARNED[0]: s * t),
            "needs a gradient",
        ),
        (
            lambda x: ours.flash_attn_func(x, x, x, alibi_slopes=LEARNED.expand(4)),
            "needs a gradient",
        ),
        (lambda x: ours.flash_attn_func(x, x, x, 0.1, return_attn_probs=True), "never stored"),
        (
            lambda x: ours.rope(x, x[0, 0, :, :4], X[0, 0, :, :4], ZERO.expand(4)),
            "cos needs a grad",
        ),
        (lambda x: ours.attention(x, x, x, dropout=0.1, invariant="all"), "excludes invariant"),
        (lambda x: ours.attention(x, x, x, dropout=-0.1), "dropout must be from 0 to 1"),
        (lambda x: raddle.attention(x, x, x), "q needs a gradient"),
        (lambda x: ours.attention(x, x, x, scale=LEARNED[0]), "scale needs a gradient"),
        (lambda x: ours.attention(x, x, x, mask=mask.causal), "such as causal.*; call it"),
        (lambda x: ours.attention(x, x, x, softcap="1"), "softcap must be"),
        (
            lambda x: ours.attention(x, x, x, score=lambda s, b, h, p, j: Rounded.apply(s)),
            "whose backward Raddle cannot trace",
        ),
        (
            lambda x: ours.attention(x, x, x, score=lambda s, b, h, p, j: Reversed.apply(s)),
            "whose backward Raddle cannot trace",
        ),
        (second_derivative, "no second derivatives"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(raddle.Error, match=message):
        call(X.clone().requires_grad_())
