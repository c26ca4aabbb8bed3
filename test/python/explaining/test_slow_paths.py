"""For each slow path of docs/slow.md, a call that takes it and a twin that does not."""

import re

import pytest
import torch

import raddle
from raddle import Quantized, mask
from support import ROOT

CAUSAL = mask.causal()
FP8 = torch.float8_e4m3fn


def empty(*shape, dtype=torch.bfloat16):
    """It has no data, so a call only checks its sizes."""
    return torch.empty(shape, dtype=dtype, device="meta")


def integers(*shape):
    return empty(*shape, dtype=torch.int32)


def booleans(*shape):
    return empty(*shape, dtype=torch.bool)


def heads(batch=2, queries=4096, keys=4096, dim=128, kv_heads=8, dtype=torch.bfloat16):
    k, v = (empty(batch, kv_heads, keys, dim, dtype=dtype) for _ in range(2))
    return {"q": empty(batch, 32, queries, dim, dtype=dtype), "k": k, "v": v}


def coded(x, *scales):
    scales = empty(*scales or (1, 1, 1, 1), dtype=torch.float32)
    block = {"block": (32,)} if scales.shape[-1] > 1 else {}
    return Quantized(x.to(FP8), scales, dtype="bfloat16", **block)


def attend(**given):
    return lambda: raddle.attention(**PREFILL | given)


def decode(**given):
    return attend(**DECODE | given)


def paged(size, dim=128, keys=16384, **given):
    arrays = {name: empty(512, 8, size, dim) for name in "kv"}
    places = {"page_table": integers(64, keys // size), "kv_lengths": integers(64)}
    return attend(**{"q": empty(64, 32, 1, dim)} | arrays | places | given)


def mixed(dim):
    return paged(16, dim, q=empty(4096, 32, dim), q_offsets=integers(65))


def latent(stored):
    values, rotated = empty(64, 1, 16384, 512), empty(64, 1, 16384, stored)[..., :64]
    return attend(q=empty(64, 128, 1, 576), k=raddle.concat([values, rotated]), v=values)


def chain(length):
    def score(s, b, h, p, j):
        for _ in range(length):
            s = raddle.math.erf(s)
        return s

    return score


def looks_up(size):
    table = raddle.table(empty(size, size))
    return lambda s, b, h, p, j: s + table[p, j]


def backward(arrays=None, **given):
    q, k, v = (arrays or PREFILL).values()
    lse = empty(*q.shape[:3], dtype=torch.float32)
    return lambda: raddle.attention_grad(q, k, v, q, lse, q, **given)


def rank(dtype=torch.bfloat16, **given):
    q, k = empty(1, 64, 512, 128, dtype=dtype), empty(1, 1, 8192, 128, dtype=dtype)
    return lambda: raddle.top_keys(q, k, empty(1, 64, 512, dtype=torch.float32), 64, **given)


def experts(inner=768, dtype=torch.bfloat16, block=None, **given):
    up, down = empty(8, 512, 2 * inner, dtype=dtype), empty(8, inner, 512, dtype=dtype)
    if block:
        scales = empty(8, 512 // block, 1, dtype=torch.float32)
        up = Quantized(up.to(FP8), scales, block=(block, 2 * inner), dtype="bfloat16")
    x, logits = empty(64, 512, dtype=dtype), empty(64, 8, dtype=torch.float32)
    return lambda: raddle.moe(x, up, down, *raddle.moe_route(logits, 2), **given)


def where(function):
    return attend(**heads(dim=64), mask=mask.where(function))


PREFILL, DECODE = heads(), heads(batch=64, queries=1, keys=16384)
ALL_FP8 = {name: coded(x) for name, x in PREFILL.items()}
LISTS = integers(64, 1, 1, 2048)
SHORT = {name: empty(256 * 128, 32, 128) for name in "qkv"}
SMALL = heads(batch=8, queries=1, keys=4096) | {"kv_lengths": integers(8)}
ALONE = heads(batch=1, queries=1, keys=2048)

# Each has its slow path's name, the call, its fast twin, and perhaps the target.
CASES = {
    "a padded row of k": (
        "misaligned",
        decode(k=empty(64, 8, 16384, 129)[..., :128]),
        decode(k=empty(64, 8, 16384, 136)[..., :128]),
    ),
    "a q that is copied": ("misaligned", attend(q=empty(2, 32, 4096, 129)[..., :128]), attend()),
    "a bias": (
        "misaligned",
        attend(bias=empty(4096, 4097)[:, :4096]),
        attend(bias=empty(4096, 4096)),
    ),
    "experts' inner size": ("misaligned", experts(inner=764), experts()),
    "gaps": ("strided", attend(v=empty(2, 8, 128, 4096).mT), attend()),
    "gaps on the CPU": ("strided", attend(v=empty(2, 8, 128, 4096).mT), attend(), "cpu"),
    "gaps in a bias": (
        "strided",
        attend(bias=empty(4096, 4096).mT),
        attend(bias=empty(4096, 4096)),
    ),
    "gaps in out": (
        "strided",
        attend(out=empty(2, 32, 128, 4096).mT),
        attend(out=empty(2, 32, 4096, 128)),
    ),
    "a second part": ("misaligned", latent(65), latent(64)),
    "72, backward": ("padded head", backward(heads(dim=72)), backward()),
    "pages of 4": ("small pages", paged(4), paged(16)),
    "f32": ("wide floats", attend(**heads(dtype=torch.float32)), attend()),
    "f64 experts": ("wide floats", experts(dtype=torch.float64), experts()),
    "f32 top_keys": ("wide floats", rank(torch.float32), rank()),
    "72 channels": ("padded head", attend(**heads(dim=72)), attend(**heads(dim=80))),
    "36 on the CPU": ("padded head", attend(**heads(dim=36)), attend(**heads(dim=40)), "cpu"),
    "576 channels": ("wide values", attend(**heads(dim=576)), attend(**heads(dim=512))),
    "invariant at 256": (
        "wide values",
        attend(**heads(dim=256), invariant="all"),
        attend(invariant="all"),
    ),
    "1,024 channels": ("composed", attend(**heads(dim=1024)), attend(**heads(dim=256))),
    "a decode's array": (
        "array by element",
        decode(mask=mask.array(booleans(64, 1, 1, 16384))),
        decode(kv_lengths=integers(64)),
    ),
    "a small table": ("array by element", attend(score=looks_up(64)), attend(score=looks_up(4096))),
    "a bias, backward": (
        "array by element",
        backward(bias=empty(4096, 4096)),
        backward(mask=CAUSAL),
    ),
    "a score": ("long function", attend(score=chain(8)), attend(score=chain(2))),
    "an activation": (
        "long function",
        experts(activation=lambda gate, up: chain(8)(gate, 0, 0, 0, 0) * up),
        experts(activation=lambda gate, up: chain(1)(gate, 0, 0, 0, 0) * up),
    ),
    "a predicate": (
        "predicate on narrow heads",
        where(lambda b, h, p, j: (j <= p) | (j < 100)),
        where(lambda b, h, p, j: j <= p),
    ),
    "a mask by head": (
        "map for each head",
        attend(mask=mask.where(lambda b, h, p, j: (j <= p) | (j < 8 * h))),
        attend(mask=mask.where(lambda b, h, p, j: (j <= p) | (j < 8))),
    ),
    "a list under |": (
        "list as table",
        decode(mask=mask.select(LISTS) | mask.window(64)),
        decode(mask=mask.select(LISTS) & CAUSAL),
    ),
    "a list, backward": (
        "list as table",
        backward(mask=mask.select(integers(2, 1, 4096, 64))),
        backward(mask=CAUSAL),
    ),
    "scales along a head": (
        "view by element",
        decode(k=coded(DECODE["k"], 1, 1, 1, 4)),
        decode(k=coded(DECODE["k"])),
    ),
    "blocks of 4": ("view by element", experts(block=4), experts(block=128)),
    "FP8 with a bias": (
        "no FP8 products",
        attend(**ALL_FP8, bias=empty(4096, 4096)),
        attend(**ALL_FP8),
    ),
    "FP8 on sm_80": ("no FP8 products", attend(**ALL_FP8), attend(), "sm_80"),
    "scales of tokens": (
        "scale for each token",
        decode(k=coded(DECODE["k"], 64, 8, 16384, 1)),
        decode(k=coded(DECODE["k"], 1, 8, 1, 1)),
    ),
    "a mixed batch": ("prompts and decodes in turn", mixed(64), mixed(128)),
    "ragged and short": (
        "short sequences",
        attend(**SHORT, q_offsets=integers(257), kv_offsets=integers(257)),
        attend(**heads(256, 128, 128), kv_lengths=integers(256)),
    ),
    "a small cache": (
        "unbalanced",
        attend(**SMALL),
        lambda: raddle.attention(**SMALL, work=raddle.WorkList()),
    ),
    "one short sequence": (
        "invariant partitions",
        attend(**ALONE, invariant=True),
        decode(invariant=True),
    ),
    "a masked indexer": (
        "hidden keys scored",
        rank(mask=mask.document(integers(1, 8192))),
        rank(mask=CAUSAL),
    ),
    "one KV head": ("few KV heads", backward(heads(kv_heads=1)), backward()),
}


def plans_of(call, target="sm_90a"):
    plans = raddle.explain(call, target=target)
    assert plans
    return plans


@pytest.mark.parametrize("case", CASES)
def test_a_plan_names_a_slow_path_and_says_nothing_of_its_twin(case):
    name, slow, fast, *target = CASES[case]
    plans = plans_of(slow, *target)
    found = [(plan, path) for plan in plans for path in plan.slow_paths]
    assert {path.name for _, path in found} == {name}
    for plan, path in found:
        assert f"slow, {name}: {path.cause}\n    remedy: {path.remedy}" in str(plan)
    for plan in plans_of(fast, *target):
        assert plan.slow_paths == ()
        assert "slow," not in str(plan)


def test_the_docs_and_the_compiler_have_these_slow_paths():
    tested = {name for name, *_ in CASES.values()}
    table = (ROOT / "docs/slow.md").read_text().partition("| slow path |")[2].partition("\n\n")[0]
    assert set(re.findall(r"(?m)^\| `([^`]+)`", table)) == tested
    source = (ROOT / "lib/Compiler/SlowPaths.cpp").read_text()
    assert set(re.findall(r'add\(\s*"([^"]+)"', source)) == tested


def test_an_address_alone_can_be_misaligned():
    q, room = torch.zeros(1, 4, 1, 64).half(), torch.zeros(4 * 64 * 64 + 8).half()
    aligned, shifted = (room[i : i + 4 * 64 * 64].view(1, 4, 64, 64) for i in (8, 1))
    (path,) = raddle.plan(q, shifted, aligned, target="sm_90a").slow_paths
    assert (path.name, path.cause[:2]) == ("misaligned", "k ")
    assert raddle.plan(q, shifted, aligned, target="cpu").slow_paths == ()


def test_a_plan_takes_the_remedy_of_a_work_list():
    assert raddle.plan(**SMALL, target="sm_90a").slow_paths
    assert not raddle.plan(**SMALL, work=raddle.WorkList(), target="sm_90a").slow_paths


def test_short_sequences_lose_nothing_to_a_predicate():
    arrays, seen = heads(256, 128, 128, 64), mask.where(lambda b, h, p, j: (j <= p) | (j < 9))
    assert raddle.plan(**arrays, mask=seen, target="sm_90a").slow_paths == ()


def test_under_jit_a_verdict_stands_with_its_own_op():
    @raddle.jit
    def three(x, bias, out):
        first = raddle.attention(x, x, x)
        second = raddle.attention(first, x, x, bias=bias)
        return raddle.attention(second, x, x, softcap=9.0, out=out)

    x, bias = torch.zeros(1, 1, 32, 16), torch.zeros(32, 32).mT
    plans = plans_of(lambda: three(x, bias, torch.zeros(1, 1, 16, 32).mT), "cpu")
    assert [[path.cause[:4] for path in plan.slow_paths] for plan in plans] == [
        [],
        ["bias"],
        ["out "],
    ]
