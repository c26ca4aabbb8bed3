"""Trees of drafts, and the copies with which an engine keeps the accepted ones."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import LAYOUTS, empty_caches, offsets_of
from codes import as_tensor, get, put
from raddle import mask
from support import assert_close, check_with_the_reference, wide

PARENTS = [-1, 0, 0, 1, 1, 2, 4, 6]


def path_to(draft):
    return [*path_to(PARENTS[draft]), draft] if draft >= 0 else []


TREE = np.array([[d in path_to(i) for d in range(len(PARENTS))] for i in range(len(PARENTS))])
DEPTHS = TREE.sum(1).astype(np.int32) - 1
RULES = {
    "window": {"mask": mask.window(4)},
    "long window and ALiBi": {
        "mask": mask.window(130),
        "score": lambda s, b, h, p, j: s - 0.3 * (h + 1) * (p - j),
    },
    "chunks": {"mask": mask.chunked(101)},
    "a function": {"mask": mask.where(lambda b, h, p, j: (p - j) % 2 == 0)},
}


@pytest.mark.parametrize("ragged", [False, True], ids=["even", "ragged"])
@pytest.mark.parametrize("rule", RULES)
def test_a_draft_gets_what_serial_decoding_of_its_path_gives(backend, rule, ragged):
    rng, pasts, n = np.random.default_rng(0), [300, 0, 99], len(PARENTS)
    q = rng.standard_normal((3, 4, n, 64)).astype(bfloat16)
    k, v = rng.standard_normal((2, 3, 2, 320, 64)).astype(bfloat16)
    stored = k.copy(), v.copy()
    for array in stored if "window" in rule else ():
        array[0, :, : 300 - 129] = np.nan
    tree = mask.tree(*(backend.put(np.stack([x] * 3)) for x in (TREE, DEPTHS)))
    options = {**RULES[rule], "mask": tree & RULES[rule]["mask"]}
    options["kv_lengths"] = backend.put(np.array(pasts, np.int32) + n)
    queries = q.swapaxes(1, 2).reshape(-1, 4, 64) if ragged else q
    if ragged:
        options["q_offsets"] = backend.put(offsets_of([n] * 3))
    out = wide(raddle.attention(*map(backend.put, (queries, *stored)), **options))
    out = out.reshape(3, n, 4, 64).swapaxes(1, 2) if ragged else out
    for b, past in enumerate(pasts):
        for draft in range(n):
            slots = [*range(past), *(past + d for d in path_to(draft))]
            own = (
                wide(q[b : b + 1, :, draft : draft + 1]),
                *(wide(x[b : b + 1, :, slots]) for x in (k, v)),
            )
            serial = raddle.attention(*map(backend.put, own), **RULES[rule])
            assert_close(out[b : b + 1, :, draft : draft + 1], wide(serial), 8e-3)


def test_any_depths_agree_with_the_reference(backend, tmp_path):
    q, k = "tensor<2x2x8x16xf32>", "tensor<2x2x90x16xf32>"
    text = f"""func.func @f(%q: {q}, %k: {k}, %a: tensor<2x8x8xi1>, %d: tensor<2x5xi64>) -> {q} {{
      %tree = raddle.mask.tree %a depths(%d : tensor<2x5xi64>) : tensor<2x8x8xi1>
      %window = raddle.mask.window 3
      %m = raddle.mask.and %tree, %window
      %out = raddle.attention %q, %k, %k mask(%m) : {q}, {k}, {k} -> {q}
      return %out : {q}
    }}"""
    rng = np.random.default_rng(1)
    arrays = [rng.standard_normal((2, 2, n, 16), np.float32) for n in (8, 90)]
    depths = np.array([[0, 1, 1, 2, 3], [5, -(2**63), 2**63 - 1, 0, 2]])
    assert "passed" in check_with_the_reference(
        backend, tmp_path, text, [*arrays, rng.random((2, 8, 8)) < 0.7, depths]
    )


def moved(cache, sources, destinations, pages):
    """In NumPy."""
    after = cache.copy()
    for source, destination in zip(sources, destinations, strict=True):
        if min(source, destination) < 0:
            continue
        if pages:
            after[destination] = cache[source]
        else:
            (a, i), (z, j) = (divmod(x, cache.shape[2]) for x in (source, destination))
            after[z, :, j] = cache[a, :, i]
    return after


SOURCES, DESTINATIONS = np.array([2, 5, 7, -1, 1, 0]), np.array([1, 2, 3, 4, 5, -3])


@pytest.mark.parametrize("pages", [False, True], ids=["slots", "pages"])
@pytest.mark.parametrize("layout", list(LAYOUTS)[1::3])
def test_copies_read_every_source_before_they_write(backend, layout, pages):
    rng, shape = (
        np.random.default_rng(2),
        (9, 20, 3, 72) if layout == "token-major" else (9, 2, 19, 24),
    )
    _, k, v = empty_caches(backend, layout, shape, bfloat16)
    before = rng.standard_normal((2, *shape)).astype(bfloat16)
    k[...], v[...] = backend.put(before)
    sources = SOURCES * (1 if pages else 3)
    raddle.copy_slots(
        raddle.concat([k, v]),
        backend.put(sources),
        backend.put(DESTINATIONS.astype(np.int32)),
        pages=pages,
    )
    for cache, own in zip((k, v), before, strict=True):
        np.testing.assert_array_equal(wide(cache), wide(moved(own, sources, DESTINATIONS, pages)))


@pytest.mark.parametrize("pages", [False, True], ids=["slots", "pages"])
@pytest.mark.parametrize("sizes", [(8, 2, 4, 1), (2, 1, 1)], ids=["by token", "by head"])
def test_codes_move_with_their_scales(backend, sizes, pages):
    rng = np.random.default_rng(3)
    codes, scales = rng.integers(0, 256, (8, 2, 4, 48), np.uint8), rng.random(sizes, np.float32)
    cache = raddle.Quantized(put(backend, codes.copy()), put(backend, scales.copy()), format="e4m3")
    raddle.copy_slots(cache, backend.put(SOURCES), backend.put(DESTINATIONS), pages=pages)
    np.testing.assert_array_equal(get(cache.codes), moved(codes, SOURCES, DESTINATIONS, pages))
    expected = moved(scales, SOURCES, DESTINATIONS, pages) if len(sizes) == 4 else scales
    np.testing.assert_array_equal(get(cache.scales), expected)


@pytest.mark.parametrize("pages", [False, True], ids=["slots", "pages"])
def test_an_entry_past_the_cache_is_reported_and_the_rest_are_copied(backend, pages):
    before = np.random.default_rng(4).standard_normal((3, 1, 4, 8), np.float32)
    cache, past = backend.put(before.copy()), 3 if pages else 12
    with pytest.raises(raddle.Error, match="slot"):
        raddle.copy_slots(cache, *backend.put(np.array([[0, past, 1], [2, 1, 2**40]])), pages=pages)
        raddle.check()
    np.testing.assert_array_equal(wide(cache), moved(before, [0], [2], pages))


def test_copies_agree_with_the_reference(backend, tmp_path):
    cache, indices = "!raddle.cache<8x2x4x16xf32, nhd>", "tensor<6xi64>"
    text = f"""func.func @f(%c: {cache}, %s: {indices}, %d: {indices}) {{
      raddle.copy_slots %c from(%s) to(%d) : {cache}, {indices}, {indices}
      raddle.copy_slots %c from(%d) to(%s) pages : {cache}, {indices}, {indices}
      return
    }}"""
    values = np.random.default_rng(5).standard_normal((8, 2, 4, 16), np.float32)
    assert "passed" in check_with_the_reference(
        backend, tmp_path, text, [values, SOURCES, DESTINATIONS]
    )


def test_bad_copies_are_refused():
    cache, pair = np.zeros((3, 1, 4, 8), np.uint8), np.zeros((2, 2), np.int32)
    by_page = raddle.Quantized(cache, np.ones((3, 1, 1, 1), np.float32), format="e4m3")
    with pytest.raises(raddle.Error, match="a slot would change its values"):
        raddle.copy_slots(by_page, *pair)
    with pytest.raises(raddle.Error, match="destinations has 1 entries, but sources has 2"):
        raddle.copy_slots(by_page, pair[0], pair[1, :1], pages=True)


def test_copies_compile_in_pytorch(device):
    import torch

    codes = np.random.default_rng(6).integers(0, 120, (8, 2, 4, 16), np.uint8)
    scales, plain = torch.rand(8, 2, 4, 1), torch.rand(8, 2, 4, 16)
    view, before = (
        raddle.Quantized(as_tensor(codes, device), scales, format="e4m3"),
        [get(scales), get(plain)],
    )
    before = [x.copy() for x in before]

    @torch.compile(fullgraph=True, backend="aot_eager")
    def copy(sources, destinations):
        raddle.torch.copy_slots(view, sources, destinations)
        raddle.torch.copy_slots(plain, sources, destinations)

    copy(torch.tensor(SOURCES), torch.tensor(DESTINATIONS))
    for after, own in zip((view.codes, scales, plain), (codes, *before), strict=True):
        np.testing.assert_array_equal(get(after), moved(own, SOURCES, DESTINATIONS, False))
