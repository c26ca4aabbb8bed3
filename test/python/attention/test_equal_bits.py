"""`invariant="all"`: a row's bits depend on its query and its keys alone."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import Batch, offsets_of, rows_of
from raddle import mask
from support import assert_close, exact_attention, wide

ALL = {"invariant": "all", "return_lse": True}


def assert_same_bits(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(wide(ours), wide(theirs))


def in_chunks(backend, q, k, v, edges, **options):
    """Each chunk of the queries is a call, which sees the keys so far."""
    for begin, end in edges:
        lengths = backend.put(np.array([end], np.int32))
        yield raddle.attention(q[:, :, begin:end], k, v, kv_lengths=lengths, **ALL, **options)


def check_chunks(backend, q, k, v, edges, **options):
    (whole,) = in_chunks(backend, q, k, v, [(0, q.shape[2])], **options)
    for (begin, end), own in zip(edges, in_chunks(backend, q, k, v, edges, **options), strict=True):
        assert_same_bits(own, [x[:, :, begin:end] for x in whole])
    return whole


def test_a_prompt_its_chunks_and_its_decodes_have_the_same_bits(router):
    """FP8 decoding once differed from its prefill from position 97 on, in FlashAttention-3."""
    rng, n = np.random.default_rng(0), 2100
    q, (k, v) = (
        router.normal(rng, (1, 2, n, 128), bfloat16),
        router.normal(rng, (2, 1, 1, n, 128), bfloat16),
    )
    chunks = [(i, min(i + 97, n)) for i in range(0, n, 97)]
    # A CPU that runs a GPU's tiles takes a millisecond for each of their steps.
    singles = [(i, i + 1) for i in range(0, n, 29 if router.as_gpu else 1)]
    out, lse = check_chunks(router, q, k, v, chunks + singles, mask=mask.causal())
    exact = exact_attention(q, k, v, window=0)
    assert_close(out, exact[0])
    np.testing.assert_allclose(wide(lse), exact[1], rtol=2e-5, atol=1e-4)


def coded(backend, x, format, by_token=False):
    scales = np.linspace(0.01, 0.03, x.shape[2], dtype=np.float32)[:, None] if by_token else 0.02
    scales = backend.put(scales) if by_token else scales
    view = raddle.quantize(backend.put(wide(x).astype(np.float32)), format, scales=scales)
    return raddle.Quantized(view.codes, view.scales, format=format, dtype="bfloat16")


FORMS = {
    "narrow heads, a window and sinks": (64, 64, bfloat16),
    "a softcap, a score and a predicate": (128, 128, np.float16),
    "a bias": (64, 64, bfloat16),
    "wide heads": (256, 256, bfloat16),
    "latent": (576, 512, bfloat16),
    "f32": (40, 40, np.float32),
    "codes": (128, 128, bfloat16),
    "codes with a scale a token": (64, 64, bfloat16),
    "FP8 products": (128, 128, bfloat16),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_keeps_its_bits(backend, form):
    rng, n, (dim, channels, dtype) = np.random.default_rng(1), 1100, FORMS[form]
    q, (k, v) = (
        backend.normal(rng, (1, 2, n, dim), dtype),
        backend.normal(rng, (2, 1, 1, n, dim), dtype),
    )
    options = {"mask": mask.causal()}
    if "window" in form:
        options = {"mask": mask.window(600), "sinks": backend.normal(rng, (2,), np.float32)}
    elif "softcap" in form:
        options["mask"] &= mask.where(lambda b, h, p, j: (j % 700 < 200) | (p == j))
        options.update(softcap=5.0, score=lambda s, b, h, p, j: s - 0.01 * (h + 1) * (p - j))
    elif "bias" in form:
        options["bias"] = backend.normal(rng, (n,), np.float32)
    elif form == "latent":
        v = k[..., :channels]
    elif "codes" in form or "FP8" in form:
        k, v = (coded(backend, x, "e4m3", "token" in form) for x in (k, v))
        q = coded(backend, q, "e4m3") if "FP8" in form else q
    edges = [(0, 1), (3, 20), (500, 530), (511, 513), (700, 1030), (1024, 1025), (1090, 1100)]
    out, _ = check_chunks(backend, q, k, v, edges, **options)
    usual = raddle.attention(q, k, v, **options)
    assert_close(out, wide(usual), 0.05 if "FP8" in form else 0.008)


@pytest.mark.parametrize("page", [16, 5])
def test_a_row_has_the_same_bits_in_a_mixed_batch_as_alone(backend, page):
    """The short sequences are whole items, and the long ones are cut."""
    lengths = [700] * 40 + [5000, 1300, 600, 0, 2100]
    counts = [1] * 39 + [4, 2, 150, 17, 0, 1]
    starts = [3] + [0] * 44
    rng = np.random.default_rng(2)
    batch = Batch(backend, rng, lengths, starts, lq=counts, heads=(4, 2), page=page, window=0)
    batch.check(invariant="all")
    for b in (0, 1, 38, 39, 40, 41, 42, 44):
        k, v = backend.put(batch.clean[:, b : b + 1, :, starts[b] : lengths[b]])
        alone = raddle.attention(batch.sequence(batch.q, b), k, v, mask=mask.causal(), **ALL)
        assert_same_bits([batch.sequence(x, b) for x in batch.out], alone)


def test_a_batch_that_outgrows_its_scratch_keeps_its_bits(backend):
    batch = Batch(
        backend, np.random.default_rng(3), [3000, 2500, 1500], lq=[1, 3, 2], page=16, window=0
    )
    batch.check(invariant="all")
    roomy = batch.out
    batch.check(invariant="all", max_scratch_bytes=40_000)
    assert_same_bits(batch.out, roomy)


def test_listed_keys_keep_their_bits_for_any_number_of_queries(backend):
    rng, n = np.random.default_rng(4), 40
    q, (k, v) = (
        backend.normal(rng, (1, 4, n, 64), bfloat16),
        backend.normal(rng, (2, 1, 1, 900, 64), bfloat16),
    )
    lists = backend.put(rng.integers(0, 900, (1, 1, n, 400), np.int32))
    whole = raddle.attention(q, k, v, mask=mask.select(lists), **ALL)
    one = raddle.attention(q[:, :, 7:8], k, v, mask=mask.select(lists[:, :, 7:8]), **ALL)
    assert_same_bits(one, [x[:, :, 7:8] for x in whole])


def test_ragged_keys_keep_their_bits(backend):
    rng, counts = np.random.default_rng(5), [70, 1, 600]
    q, k, v = backend.normal(rng, (3, sum(counts), 2, 64), bfloat16)
    offsets = offsets_of(counts)
    given = dict.fromkeys(("q_offsets", "kv_offsets"), backend.put(offsets))
    together = raddle.attention(q, k, v, mask=mask.causal(), **given, **ALL)
    for rows in itertools.pairwise(offsets):
        alone = raddle.attention(*(rows_of(x, *rows) for x in (q, k, v)), mask=mask.causal(), **ALL)
        assert_same_bits([rows_of(x, *rows) for x in together], alone)


def test_scratch_follows_the_batch_and_not_the_capacity():
    def scratch(tokens, sequences, capacity):
        def shaped(*shape, dtype=bfloat16):
            return np.lib.stride_tricks.as_strided(
                np.zeros(shape[-1], dtype),
                shape,
                (*[0] * (len(shape) - 1), np.dtype(dtype).itemsize),
            )

        cache = shaped(64, 8, 16, 128)
        return raddle.plan(
            shaped(tokens, 32, 128),
            cache,
            cache,
            mask=mask.causal(),
            q_offsets=shaped(sequences + 1, dtype=np.int32),
            kv_lengths=shaped(sequences, dtype=np.int32),
            page_table=shaped(sequences, capacity // 16, dtype=np.int32),
            invariant="all",
            target="sm_90a",
        ).scratch_bytes

    assert scratch(8192, 256, 1 << 17) == scratch(8192, 256, 1 << 20) < 33 << 20
    assert scratch(4, 4, 1 << 17) < 4 << 20


@pytest.mark.parametrize("option", [{"route": "split"}, {"partitions": 2}])
def test_routes_and_partitions_are_refused(option):
    q = np.zeros((1, 1, 4, 16), np.float32)
    with pytest.raises(raddle.Error, match=r"invariant.* excludes"):
        raddle.attention(q, q, q, invariant="all", **option)
