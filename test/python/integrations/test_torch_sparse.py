"""`top_keys`, `mask.select` and latent caches in `raddle.torch`, against PyTorch's dense code."""

import inspect
import sys

import pytest

import raddle
from raddle import Quantized, concat
from raddle.mask import causal, select
from support import EXAMPLES, assert_close, python, run, wide

torch = pytest.importorskip("torch")

WAYS = {
    "eager": lambda f: f,
    "traced": lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    "dynamic": lambda f: torch.compile(f, fullgraph=True, backend="aot_eager", dynamic=True),
    "inductor": lambda f: torch.compile(f, fullgraph=True),
}


def whole(*shape):
    """Small integers, whose scores are exact in every type and so rank alike."""
    return torch.randint(-3, 4, shape).float()


def before(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def exact_lists(q, k, weights, n, seen):
    scores = (weights[..., None] * (q @ k.mT).relu()).sum(1, keepdim=True)
    best, at = scores.masked_fill(~seen, -torch.inf).sort(descending=True, stable=True)
    at = at.masked_fill(best.isinf(), 9999)[..., :n].sort().values
    return torch.nn.functional.pad(at.masked_fill(at == 9999, -1), (0, n - at.shape[-1]), value=-1)


def exact_out(q, k, v, seen):
    scores = q.double() @ k.double().mT * q.shape[-1] ** -0.5
    return wide(scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v.double())


def listed(lists, keys, block=1):
    return (lists[..., None] == torch.arange(keys) // block).any(-2)


@pytest.fixture
def shared(monkeypatch):
    """For each call of attention so far, whether its v was read as part of its k."""
    found, attention = [], raddle.attention

    def note(q, k, v, **options):
        found.append(raddle.plan(q, k, v, **options).shares_kv)
        return attention(q, k, v, **options)

    monkeypatch.setattr(raddle, "attention", note)
    return found


@pytest.mark.parametrize("way", WAYS)
def test_a_step_appends_lists_and_attends_in_one_graph(device, way, shared):
    def step(cache, new, q, index_q, index_k, weights):
        raddle.torch.append_kv(cache, None, new, None, cache.shape[2] - new.shape[2])
        lists = raddle.torch.top_keys(index_q, index_k, weights, 8, mask=causal())
        return lists, raddle.torch.attention(q, cache, cache[..., :32], mask=select(lists))

    step = WAYS[way](step)
    for queries, keys in ((5, 40), (6, 9)):
        cache, new, q = (torch.randn(2, *x, 48) for x in ((1, keys), (1, queries), (4, queries)))
        index = whole(2, 3, queries, 16), whole(2, 1, keys, 16), whole(2, 3, queries)
        rows = torch.cat([cache[:, :, :-queries], new], 2)
        lists, out = step(cache, new, q, *index)
        expected = exact_lists(*index, 8, before(queries, keys))
        assert (lists.dtype, lists.tolist()) == (torch.int32, expected.tolist())
        assert_close(out, exact_out(q, rows, rows[..., :32], listed(expected, keys)))
    assert shared == [True] * 2


@pytest.mark.parametrize("way", ["eager", "inductor"])
def test_blocks_that_pytorch_chose(device, way):
    def attend(q, k, v, merits):
        mask = select(merits.topk(3).indices, block=4) & causal()
        return raddle.torch.attention(q, k, v, mask=mask)

    q, (k, v) = torch.randn(2, 2, 5, 16), torch.randn(2, 2, 2, 30, 16)
    merits = torch.rand(2, 2, 5, 8)
    seen = listed(merits.topk(3).indices, 30, 4) & before(5, 30)
    assert_close(WAYS[way](attend)(q, k, v, merits), exact_out(q, k, v, seen))


@pytest.mark.parametrize("way", ["eager", "traced", "inductor"])
def test_each_form_of_a_latent_cache_is_read_once(device, way, shared):
    def attend(q, latent, rotated, codes, scales):
        joined = torch.cat([latent * 2, rotated], -1)
        packed = concat([Quantized(codes, scales, block=(16,)), rotated])
        return [
            raddle.torch.attention(q, joined, joined[..., :32]),
            raddle.torch.attention(
                concat([q[..., :32], q[..., 32:]]), concat([latent, rotated]), latent
            ),
            raddle.torch.attention(q, packed, packed[..., :32]),
        ]

    q, latent, rotated = torch.randn(2, 4, 3, 48), torch.randn(2, 1, 20, 32), whole(2, 1, 20, 16)
    codes, scales = latent.to(torch.float8_e4m3fn), torch.rand(2, 1, 20, 2)
    values = latent * 2, latent, codes.float() * scales.repeat_interleave(16, -1)
    for out, v in zip(WAYS[way](attend)(q, latent, rotated, codes, scales), values, strict=True):
        assert_close(out, exact_out(q, torch.cat([v, rotated], -1), v, torch.tensor(True)))
    assert shared == [True] * 3


def test_inductors_first_graph_reads_a_computed_latent_cache_once():
    """It computes a `cat` on a GPU as it is made to here."""
    code = """
import torch, raddle.torch
attention = raddle.attention
raddle.attention = lambda *x, **y: (print(raddle.plan(*x, **y).shares_kv), attention(*x, **y))[1]

def attend(q, latent):
    joined = torch.cat([latent * 2, latent], -1)
    return raddle.torch.attention(q, joined, joined[..., :16])

compiled = torch.compile(attend, fullgraph=True, options={"force_pointwise_cat": True})
compiled(torch.randn(1, 2, 3, 32), torch.randn(1, 1, 20, 16))"""
    assert "True" in python(code, TORCHINDUCTOR_FX_GRAPH_CACHE=0).splitlines()


@pytest.mark.parametrize("way", ["eager", "traced", "dynamic"])
@pytest.mark.parametrize("form", ["quantized k", "both quantized", "concat"])
def test_lists_of_views_in_pages(device, way, form):
    def lists(q, pool, weights, table, lengths):
        k = Quantized(pool.to(torch.float8_e4m3fn), 2.0)
        if form == "both quantized":
            q = Quantized(q.to(torch.float8_e4m3fn), 0.5)
        if form == "concat":
            q, k = concat([q[..., :16], q[..., 16:]]), concat([k[..., :16], 2 * pool[..., 16:]])
        return raddle.torch.top_keys(q, k, weights, 12, page_table=table, kv_lengths=lengths)

    q, pool, weights = whole(2, 4, 3, 32), whole(6, 1, 8, 32), whole(2, 4, 3)
    table, lengths = torch.randperm(6).view(2, 3), torch.tensor([21, 7])
    seen = torch.arange(24) < lengths.view(2, 1, 1, 1)
    expected = exact_lists(q, pool[table].view(2, 1, 24, 32), weights, 12, seen)
    assert WAYS[way](lists)(q, pool, weights, table, lengths).tolist() == expected.tolist()


def test_ragged_lists(device):
    def lists(q, k, weights, q_offsets, kv_offsets):
        return raddle.torch.top_keys(
            q, k, weights, 4, mask=causal(), q_offsets=q_offsets, kv_offsets=kv_offsets
        )

    q, k, weights = whole(7, 3, 16), whole(20, 1, 16), whole(7, 3)
    found = WAYS["inductor"](lists)(q, k, weights, *torch.tensor([[0, 2, 7], [0, 14, 20]]))
    for rows, keys in ((slice(0, 2), slice(0, 14)), (slice(2, 7), slice(14, 20))):
        one = [x.transpose(0, 1)[None] for x in (q[rows], k[keys], weights[rows])]
        expected = exact_lists(*one, 4, before(len(q[rows]), len(k[keys])))
        assert found[rows, 0].tolist() == expected[0, 0].tolist()


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("start", [5, torch.tensor([5])])
def test_every_option_of_top_keys_is_passed_on(traced, start, monkeypatch):
    names = list(inspect.signature(raddle.top_keys).parameters)
    assert [*inspect.signature(raddle.torch.top_keys).parameters, "out", "stream"] == names
    given = {name: torch.full((1,), n) for n, name in enumerate(names[4:-2])}
    given |= {"mask": causal(), "q_start": start, "max_scratch_bytes": 99}
    q, passed = torch.zeros(1, 1, 1, 8), {}
    monkeypatch.setattr(raddle, "top_keys", lambda *_, **named: passed.update(named) or q.int())
    monkeypatch.setattr(raddle.torch._calls, "is_traced", lambda: traced)
    raddle.torch.top_keys(q, q, q[..., 0], 8, **given)
    assert passed.pop("mask")._op == given.pop("mask")._op
    assert passed == given


def test_the_shape_function_agrees_with_the_op():
    q, k, offsets = whole(2, 3, 5, 16), whole(2, 1, 9, 16), torch.tensor([0, 1])
    assert raddle.torch
    for arguments in [
        (q, k, q[..., 0], 4, "", [], *[None] * 8),
        (q[0], q[0, :, :1], q[0, ..., 0], 4, "", [], *[None] * 3, *[3 * offsets] * 2, *[None] * 3),
    ]:
        results = torch.library.opcheck(
            torch.ops.raddle.top_keys, arguments, test_utils=("test_schema", "test_faketensor")
        )
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("way", ["eager", "traced"])
def test_refusals(way):
    torch.compiler.reset()
    q, k, lists = whole(1, 2, 3, 16), whole(1, 1, 9, 16), WAYS[way](raddle.torch.top_keys)
    for n in (-1, 0, 8193):
        with pytest.raises(raddle.Error, match=f"n is {n}, expected 1 to 8192"):
            lists(q, k, q[..., 0], n)
    with pytest.raises(raddle.Error, match="weights"):
        lists(q, k, q[0, 0, 0], 4)
    # PyTorch reports an error in a whole graph as one of its own, with our message in it.
    with pytest.raises((raddle.Error, RuntimeError), match="gradient"):
        lists(q, k, q[..., 0].clone().requires_grad_(), 4)


@pytest.mark.parametrize("way", ["eager", "traced"])
def test_groups_of_experts_rank_by_their_best_one(device, way):
    def route(logits):
        by_best = raddle.torch.moe_route(logits, 2, groups=(2, 1), group_rank="best")
        by_default = torch.ops.raddle.moe_route(logits, 2, "softmax", True, None, (2, 1), 1.0)
        return by_best[1], by_default[1]

    assert raddle.torch
    found = WAYS[way](route)(torch.tensor([[3.0, -5.0, 2.9, 2.8]]))
    assert [ids.tolist() for ids in found] == [[[0, 1]], [[2, 3]]]


def test_the_sparse_decode_example():
    assert run(sys.executable, EXAMPLES / "sparse_decode.py").count("passed") == 4
