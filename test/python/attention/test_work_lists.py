"""Layers that share one list of work, and steps whose two routes run side by side."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import Batch
from support import launches_of, wide

LENGTHS = [900, 40, 3000, 0, 500, 700]


@pytest.mark.parametrize("lq", [[1, 3, 1, 0, 300, 20], 1], ids=["ragged", "even"])
def test_later_layers_launch_no_planning(backend, lq):
    work, launches = raddle.WorkList(), []
    first = Batch(backend, np.random.default_rng(0), LENGTHS, lq=lq, page=16, window=0)
    for _ in range(4):
        first.q, first.v = first.q * -1, first.v * 1
        launches.append(launches_of(lambda: first.check(work=work))[1])
    # The first layer's v has other strides, so the second lists again.
    assert launches[2] == launches[3] == launches[0] - 1


def test_a_list_gives_the_bits_of_a_call_that_plans(backend):
    batch = Batch(backend, np.random.default_rng(1), LENGTHS, lq=[1, 3, 1, 0, 300, 20], window=0)
    batch.attend()
    alone, work = batch.out, raddle.WorkList()
    for _ in range(3):
        batch.attend(work=work)
        np.testing.assert_array_equal(wide(batch.out[0]), wide(alone[0]))


def test_layers_with_other_masks_or_offsets_get_lists_of_their_own(backend):
    work = raddle.WorkList()
    batches = [
        Batch(backend, np.random.default_rng(2), LENGTHS, lq=lq, page=16, window=window)
        for lq in ([1, 3, 1, 0, 300, 20], [20, 1, 300, 0, 3, 1])
        for window in (0, 100)
    ]
    for batch in batches * 2:
        batch.check(work=work)


def test_a_list_for_other_lengths_gives_right_results(backend):
    batch, work = (
        Batch(backend, np.random.default_rng(3), [3000, 2000, 100], window=0),
        raddle.WorkList(),
    )
    lengths = batch.options["kv_lengths"]
    true = lengths * 1
    lengths[...] = backend.put(np.array([70, 1900, 1], np.int32))
    batch.attend(work=work)
    lengths[...] = true
    batch.check(work=work)


@pytest.mark.parametrize("decodes", [1, 9, 60])
@pytest.mark.parametrize("prompt", [0, 20, 900])
def test_any_share_of_decodes_and_prompts(backend, decodes, prompt):
    rng = np.random.default_rng([decodes, prompt])
    lengths = [*rng.integers(1, 1500, decodes).tolist(), prompt + 30]
    Batch(backend, rng, lengths, lq=[1] * decodes + [prompt], page=16, window=0).check()


@pytest.mark.gpu
def test_a_captured_step_lists_its_work_at_every_replay():
    import torch

    q, k = (
        torch.randn(shape, device="cuda").bfloat16() for shape in ((600, 8, 64), (3, 2, 4000, 64))
    )
    offsets, lengths = (
        torch.zeros(4, dtype=torch.int32, device="cuda"),
        torch.zeros(3, dtype=torch.int32, device="cuda"),
    )
    options = {"q_offsets": offsets, "kv_lengths": lengths, "mask": raddle.mask.causal()}
    work, graph = raddle.WorkList(), torch.cuda.CUDAGraph()
    raddle.attention(q, k, k, work=work, **options)
    with torch.cuda.graph(graph):
        outs = [raddle.attention(q, k, k, work=work, **options) for _ in range(3)]
    for edges, keys in (([0, 1, 2, 600], [4000, 9, 700]), ([0, 400, 401, 403], [400, 3000, 2000])):
        offsets.copy_(torch.tensor(edges))
        lengths.copy_(torch.tensor(keys))
        for _ in range(20):
            graph.replay()
        expected = raddle.attention(q, k, k, **options)
        assert all(torch.equal(out, expected) for out in outs)


def test_what_a_list_cannot_serve_is_refused():
    q = np.zeros((2, 1, 1, 16), bfloat16)
    for option in ({"invariant": True}, {"partitions": 2}, {"max_scratch_bytes": 1 << 20}):
        with pytest.raises(raddle.Error, match="work excludes"):
            raddle.attention(q, q, q, work=raddle.WorkList(), **option)
    with pytest.raises(raddle.Error, match=r"work must be a raddle\.WorkList, got list"):
        raddle.attention(q, q, q, work=[])
    with pytest.raises(raddle.Error, match=r"cannot be used under raddle\.jit"):
        raddle.jit(lambda q: raddle.attention(q, q, q, work=raddle.WorkList()))(q)
