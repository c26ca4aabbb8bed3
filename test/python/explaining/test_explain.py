"""The log, `explain`, pictures of masks, and `benchmark`."""

import logging
import pickle
import re
import time
import weakref

import numpy as np
import pytest
import torch

import raddle
from raddle import mask
from support import python

Q = np.zeros((2, 4, 256, 32), np.float32)
CALL = "import numpy, raddle\nq = numpy.ones((1, 2, 9, 12), 'f4')\n"


def test_the_log_has_each_new_variant_once(tmp_path):
    code = CALL + "for n in (9, 5, 9): raddle.attention(q[:, :, :n], q, q)"
    first = python(code, RADDLE_LOG=1, RADDLE_CACHE_DIR=tmp_path)
    assert len(re.findall(r"(?m)^raddle: compiled attention for cpu in [\d.]+ s$", first)) == 1
    assert "q tensor<1x2x9x12xf32>" in first
    assert "slow, padded head" in first
    second = python(code, RADDLE_LOG=1, RADDLE_CACHE_DIR=tmp_path)
    assert second.startswith("raddle: read attention for cpu from the disk cache in ")
    assert python(code, RADDLE_LOG=0, RADDLE_CACHE_DIR=tmp_path) == ""
    assert "RADDLE_LOG is 'yes', expected 0 or 1" in python(code, fails=True, RADDLE_LOG="yes")


def test_logging_gets_the_plans_of_jit_and_of_compile(caplog):
    q = np.ones((1, 3, 7, 24), np.float32)
    step = raddle.jit(lambda q: raddle.attention(raddle.attention(q, q, q), q, q, softcap=9.0))
    with caplog.at_level(logging.INFO, "raddle"):
        step(q)
        step(q)
        raddle.compile(step.mlir(q), "cpu")
    jitted, compiled = caplog.messages
    assert jitted.count("q tensor<1x3x7x24xf32>") == 2
    assert compiled.count("q tensor<?x3x?x24xf32>") == 2


def test_a_wrong_call_has_its_own_error_under_the_log(caplog):
    q = np.ones((2, 5, 7, 40), np.float32)
    with caplog.at_level(logging.INFO, "raddle"), pytest.raises(raddle.Error, match="batch"):
        raddle.attention(q, q[:1], q[:1])


def test_a_model_of_transformers_is_logged_and_explained(caplog):
    transformers = pytest.importorskip("transformers")
    raddle.hf.register()
    sizes = {"hidden_size": 60, "intermediate_size": 8, "num_attention_heads": 3, "vocab_size": 9}
    config = transformers.LlamaConfig(num_hidden_layers=2, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation="raddle")
    ids = torch.ones(1, 5, dtype=torch.long)
    with caplog.at_level(logging.INFO, "raddle"):
        plans = raddle.explain(lambda: model(ids).last_hidden_state.sum().backward())
    assert [plan.op for plan in plans] == ["attention", "attention_grad"]
    assert [path.name for path in plans[0].slow_paths] == ["padded head"]
    assert str(plans[0]).splitlines()[1] in caplog.text


def test_a_warm_jitted_function_is_explained_and_runs():
    cache, ones = np.zeros((2, 2, 4, 300, 32), np.float32), np.ones((2, 4, 1, 32), np.float32)

    @raddle.jit
    def step(q, k, v, lengths):
        raddle.append_kv(k, v, q, q, lengths)
        return raddle.attention(q, k, v, kv_lengths=lengths + 1)

    for n in range(3):
        step(ones, *cache, np.full(2, n))
    (plan,) = raddle.explain(lambda: step(ones, *cache, np.full(2, 3)), target="sm_80")
    assert (plan.route, cache[:, :, :, 3].min()) == ("split", 1)
    assert "on sm_80" in str(plan)


def test_a_jitted_program_says_where_its_inputs_come_from():
    cos = np.ones((9, 16), np.float32)

    @raddle.jit
    def step(q, keys, lengths):
        q, k = (raddle.rope(x, cos, cos, lengths[:, None]) for x in (q, keys))
        return raddle.attention(q, k, k, kv_lengths=lengths)

    text = step.mlir(Q[:, :, :1], Q[:, :, 1:2], lengths=np.ones(2, np.int32))
    notes = re.findall(r"(?m)^// %([a-z_]+)_\d+ (.*)$", text)
    assert [note for name, note in notes if name == "x"] == ["is q", "is keys"]
    assert {("positions", "comes from lengths"), ("kv_lengths", "is lengths")} < set(notes)
    assert dict(notes)["scale"].startswith("was 0.1767")


def drawn(seen, rows=64, columns=64):
    def mark(block):
        return "#" if block.all() else "+" if block.any() else "."

    return [
        "".join(mark(seen[i : i + rows, j : j + columns]) for j in range(0, seen.shape[1], columns))
        for i in range(0, len(seen), rows)
    ]


def test_a_picture_has_the_blocks_that_the_arrays_give(device):
    q, ids = torch.zeros(Q.shape), torch.tensor([[0] * 128 + [1] * 128, [0] * 100 + [1] * 156])
    plan = raddle.plan(q, q, q, mask=mask.document(ids) & mask.causal(), target="cpu")
    for sequence, own in enumerate(ids.cpu().numpy()):
        assert plan.picture(sequence).splitlines()[1:] == drawn(np.tril(own[:, None] == own))
    ids.fill_(0)
    assert plan.picture(1, 3).splitlines()[1:] == ["+...", "#+..", "##+.", "###+"]
    with pytest.raises(raddle.Error, match="head is 4, but the call has 4"):
        plan.picture(head=4)


def test_a_picture_follows_offsets_pages_and_a_bias():
    q, pool = np.zeros((230, 4, 32), np.float32), np.zeros((50, 2, 16, 32), np.float32)
    offsets, lengths = np.array([0, 30, 230]), np.array([90, 330])
    seen = np.tri(200, 330, 130, bool) & ~np.tri(200, 330, 30, bool)
    same = {"q_offsets": offsets, "mask": mask.window(100), "target": "cpu"}
    table = np.zeros((2, 900), np.int32)
    paged = raddle.plan(q, pool, pool, page_table=table, kv_lengths=lengths, **same)
    assert paged.picture(1).splitlines()[1:] == drawn(seen)
    k = np.zeros((420, 2, 32), np.float32)
    ragged = raddle.plan(q, k, k, kv_offsets=np.array([0, 90, 420]), **same)
    assert ragged.picture(1) == paged.picture(1)
    bias = np.where(np.tri(256).T, 0.5, np.finfo(np.float32).min).astype(np.float32)
    assert raddle.plan(Q, Q, Q, bias=bias).picture().splitlines()[1:] == drawn(np.tri(256).T)


def test_a_plan_shows_itself_in_a_notebook():
    plan = raddle.plan(Q, Q, Q, mask=mask.prefix(np.array([128, 0])))
    page = plan._repr_html_()
    assert re.findall(r"<title>(\d+)%", page) == ["100", "100", "0", "0"] * 4
    assert "tensor&lt;2x4x256x32xf32&gt;" in page
    # These two have no arrays to read.
    q = torch.empty(Q.shape, device="meta")
    for other in (pickle.loads(pickle.dumps(plan)), raddle.plan(q, q, q)):
        assert "<svg" not in other._repr_html_()
        with pytest.raises(raddle.Error, match="no picture"):
            other.picture()


def test_benchmark_counts_the_visible_pairs_and_times_the_whole_call():
    lengths = np.array([256, 100])

    def call():
        time.sleep(0.01)
        raddle.attention(Q[:, :, :1], Q[:, :2], Q[:, 2:], kv_lengths=lengths)
        raddle.attention(Q, Q, Q.copy(), mask=mask.causal())

    timing = raddle.benchmark(call)
    assert timing.operations == 4 * 32 * (4 * 356 + 8 * 256 * 257 / 2)
    assert timing.bytes == 2 * 32 * 4 * (2 * 356 + 8) + 4 * Q.nbytes
    assert 0.01 < timing.host_seconds <= timing.seconds < 1
    assert (timing.least_seconds, len(timing.plans)) == (None, 2)
    assert "TFLOP/s" in str(timing)


def test_benchmark_counts_experts_and_names_what_it_leaves_out():
    x, w = np.ones((40, 16), np.float32), np.ones((1, 16, 24), np.float32)
    q = Q[:1, :, :3]

    def call():
        raddle.grouped_matmul(x, w, np.array([0, 40]))
        raddle.top_keys(q, Q[:1, :1], q[..., 0], 4)

    timing = raddle.benchmark(call)
    assert (timing.operations, timing.bytes) == (2 * 40 * 16 * 24, w.nbytes)
    assert timing.uncounted == ("top_keys",)
    assert "no call of Raddle" in str(raddle.benchmark(lambda: None))
    with pytest.raises(raddle.Error, match="must be a function"):
        raddle.benchmark(x)


def test_benchmark_counts_each_call_with_the_lengths_that_it_had():
    lengths = np.zeros(2, np.int32)

    def call():
        for n in (32, 1):
            lengths[:] = n
            raddle.attention(Q[:, :, :1], Q, Q.copy(), kv_lengths=lengths)

    assert raddle.benchmark(call).operations == 4 * 32 * 8 * 33


def test_calls_that_jit_would_refuse_are_explained():
    lists, logits = np.zeros((1, 1, 3, 4), np.int32), np.ones((5, 8), np.float32)
    routed = np.zeros((5, 2), np.float32), np.zeros((5, 2), np.int32)

    def call():
        raddle.moe_route(logits, 2, out=routed)
        raddle.top_keys(Q[:1, :, :3], Q[:1, :1], Q[:1, :, :3, 0].copy(), 4, out=lists)

    assert [plan.op for plan in raddle.explain(call)] == ["top_keys"]


def test_explain_keeps_one_layers_bias_at_most():
    biases = []

    def call():
        for _ in range(4):
            biases.append(weakref.ref(bias := np.zeros((256, 256), np.float32)))
            raddle.attention(Q, Q, Q, bias=bias)

    plans = raddle.explain(call)
    assert (len(plans), sum(bias() is not None for bias in biases)) == (1, 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "bound"), [(4096, "the tensor cores"), (1, "memory")])
def test_benchmark_stays_within_the_gpus_limits(queries, bound):
    q, k, v = (torch.randn(16, 16, n, 128, device="cuda").bfloat16() for n in (queries, 4096, 4096))
    timing = raddle.benchmark(lambda: raddle.attention(q, k, v))
    assert timing.bound == bound
    assert 0 < timing.least_seconds < timing.seconds
