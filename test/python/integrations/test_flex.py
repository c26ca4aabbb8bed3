"""`raddle.torch.flex_attention`, against PyTorch's eager one, on all of attention-gym."""

import importlib
import inspect
import math
import pkgutil

import attn_gym.masks
import attn_gym.mods
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask

import raddle
from raddle.torch import flex_attention
from support import assert_close, launches_of, wide

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")

BATCH, HEADS, TOKENS = 2, 4, 576
GYM = {
    name: function
    for package in (attn_gym.masks, attn_gym.mods)
    for found in pkgutil.iter_modules(package.__path__)
    for module in [importlib.import_module(f"{package.__name__}.{found.name}")]
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__
}
causal = GYM["causal_mask"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    # The CPU takes the H100's tiles, so that it meets the same blocks.
    monkeypatch.setenv("RADDLE_PLAN_FOR", "sm_90a")
    # Eager flex_attention then runs its functions as they are, without seconds of Dynamo for each.
    monkeypatch.setattr(theirs, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    # Its gradients are plain PyTorch too, but this check refuses them on the CPU.
    monkeypatch.setattr(theirs, "_validate_device", lambda *_: None)
    with torch.device(request.param):
        yield request.param


def arrays(lq=TOKENS, lk=TOKENS, dim=64, kv_heads=HEADS, dtype=torch.float16):
    shapes = (HEADS, lq), (kv_heads, lk), (kv_heads, lk)
    return [torch.randn(BATCH, *shape, dim).to(dtype) for shape in shapes]


def check(q, k, v, *, seen=None, trains=False, **options):
    """Eager flex_attention ignores the lists of blocks, so it takes what they hide as `seen`."""
    leaves = [x.detach().requires_grad_(trains) for x in (q, k, v)]
    out, aux = flex_attention(*leaves, return_aux=AuxRequest(lse=True), **options)
    if seen is not None:
        options["block_mask"] = create_block_mask(
            lambda b, h, p, j: seen[b, h, p, j], *seen.shape, device=q.device
        )
    singles = [x.detach().float().requires_grad_(trains) for x in (q, k, v)]
    expected, their = theirs.flex_attention(*singles, return_aux=AuxRequest(lse=True), **options)
    assert_close(out.detach(), wide(expected.detach()))
    torch.testing.assert_close(aux.lse, their.lse, rtol=1e-3, atol=2e-3)
    if trains:
        given = torch.randn_like(out), torch.randn_like(aux.lse)
        found = torch.autograd.grad((out, aux.lse), leaves, given)
        wanted = torch.autograd.grad((expected, their.lse), singles, (given[0].float(), given[1]))
        for own, other in zip(found, wanted, strict=True):
            assert (own - other).norm() <= 1.5e-3 * other.norm()


def offsets():
    return torch.tensor([0, 140, 141, 400, TOKENS]).cumsum(0).diff(prepend=torch.zeros(1).long())


def tiles(count, top=3):
    return torch.rand(BATCH, HEADS, count, count).topk(top).indices


def tile_sizes(count, size):
    return torch.randint(size // 2, 2 * size, (count,)).clamp(max=size)


def graph():
    return torch.rand(BATCH, 40, 40) < 0.06


def edge_bias():
    types, lengths = GYM["shortest_path_edge_types"](graph(), torch.randint(5, (BATCH, 40, 40)), 3)
    return torch.randn(HEADS, 3, 5), types, lengths


def ancestors(device):
    return GYM["build_tree_ancestor_matrix"]([-1, *(n // 3 for n in range(39))], device)


# The arguments of each of the gym's makers. The sizes are no multiples of a block's.
MASKS = {
    "batchify_mask_mod": lambda _: (causal, 200),
    "generate_block_diffusion_mask": lambda _: (TOKENS // 2, 24),
    "generate_dilated_sliding_window": lambda _: (150, 3),
    "generate_doc_mask_mod": lambda _: (causal, offsets()),
    "generate_packed_causal_doc_mask_mod": lambda _: (offsets(),),
    "generate_vision_cross_attention_mask_mod": lambda _: (
        torch.tensor([[10, 200], [200, 500], [130, 576]]),
        192,
    ),
    "generate_global_sliding_window": lambda _: (30, torch.rand(TOKENS) < 0.003),
    "generate_jetspec_tree_causal_mask_mod": lambda device: (TOKENS - 40, ancestors(device)),
    "generate_jetspec_training_mask_mod": lambda _: (170, 16),
    "generate_natten": lambda _: (24, 24, 7, 5),
    "generate_tiled_natten": lambda _: (24, 24, 7, 7, 8, 8),
    "generate_morton_natten": lambda _: (32, 32, 7, 7),
    "generate_prefix_lm_mask": lambda _: (200,),
    "generate_shared_prefix_mask_mod": lambda _: (offsets(), torch.tensor([0, 0, 2, 0])),
    "generate_sliding_window": lambda _: (150,),
    "generate_sta_mask_mod_2d": lambda _: ((16, 32), (8, 24), (8, 8), 50),
    "generate_sta_mask_mod_3d": lambda _: ((8, 8, 8), (4, 8, 4), (4, 4, 4), 64),
    "generate_spatial_head_mask_mod": lambda _: (26, 5, 110, 2, True),
    "generate_temporal_head_mask_mod": lambda _: (26, 5, 110),
    "generate_vsa_mask_mod": lambda _: (tiles(9), 64, tile_sizes(9, 64)),
    "generate_vsa_padding_mask_mod": lambda _: (tile_sizes(9, 64), 64),
}
SCORES = {
    "generate_activation_score_mod": lambda _: (),
    "generate_alibi_bias": lambda _: (HEADS,),
    "generate_graphormer_spatial_bias": lambda _: (
        torch.randn(HEADS, 7),
        GYM["shortest_path_distances"](graph(), 5),
    ),
    "generate_graphormer_edge_bias": lambda _: edge_bias(),
    "generate_mla_rope_score_mod": lambda _: (
        torch.randn(BATCH, HEADS, 40, 64),
        torch.randn(BATCH, 1, 40, 64),
        HEADS,
        0.1,
    ),
    "generate_sandwich_bias": lambda device: (HEADS, 40, 128, device),
    "generate_tanh_softcap": lambda _: (2,),
}
BLOCK_MASKS = {
    "create_causal_block_mask_fast": lambda device: (
        None,
        HEADS,
        TOKENS,
        TOKENS,
        device,
        128,
        False,
    ),
    "create_vsa_block_mask": lambda _: (tiles(9), 64, 9),
    "create_vsa_flash_block_mask": lambda _: (tiles(3, 2), 192, 3, 64, tile_sizes(3, 192)),
}


def test_all_of_the_gym_is_here():
    makers = {name for name in GYM if name.startswith(("generate_", "create_", "batchify_"))}
    assert makers - {"generate_random_lengths", "create_vsa_tile_metadata"} == {
        *MASKS,
        *SCORES,
        *BLOCK_MASKS,
    }


@pytest.mark.parametrize("name", ["causal_mask", *MASKS])
def test_each_mask_of_the_gym(device, name):
    mask_mod = GYM[name](*MASKS[name](device)) if name in MASKS else causal
    lq, shared = 40 if "tree" in name else TOKENS, (BATCH, HEADS) if "vsa" in name else (None, None)
    blocks = create_block_mask(mask_mod, *shared, lq, TOKENS, device)
    check(*arrays(lq), block_mask=blocks, trains=True)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        *((name, ()) for name in SCORES),
        ("generate_activation_score_mod", (F.relu,)),
        ("generate_activation_score_mod", (torch.sigmoid, 0.5)),
        ("generate_tanh_softcap", (True,)),
    ],
)
def test_each_score_of_the_gym(device, name, more):
    check(*arrays(40, 40), score_mod=GYM[name](*SCORES[name](device), *more), trains=True)


def seen_by(blocks, lq, lk):
    """The lists of blocks and the `mask_mod`, as `[B,H,Lq,Lk]`."""
    rows, columns = blocks.BLOCK_SIZE
    listed = blocks.to_dense().bool().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    kept = theirs.create_mask(blocks.mask_mod, BATCH, HEADS, lq, lk, listed.device)
    return listed[..., :lq, :lk] & kept


@pytest.mark.parametrize("name", BLOCK_MASKS)
def test_each_block_mask_of_the_gym(device, name):
    blocks = GYM[name](*BLOCK_MASKS[name](device))
    check(*arrays(), block_mask=blocks, seen=seen_by(blocks, TOKENS, TOKENS), trains=True)


def random_lists(batch, heads, lq, lk, size, mask_mod):
    """Each row lists up to all of its blocks, in any order, and splits them in two."""
    rows, columns = -(-lq // size[0]), -(-lk // size[1])
    order = torch.rand(batch, heads, rows, columns).argsort(-1).int()
    counts = torch.randint(columns // 2 + 1, (2, batch, heads, rows)).int()
    lists = counts[0], order, counts[1], order.flip(-1)
    return BlockMask.from_kv_blocks(*lists, size, mask_mod, seq_lengths=(lq, lk))


@pytest.mark.parametrize(
    ("shared", "size", "mask_mod"),
    [
        ((1, 1), (128, 128), None),
        ((BATCH, HEADS), (128, 128), lambda b, h, p, j: (p + 400 >= j) & (p - j < 170)),
        ((1, HEADS), (256, 32), lambda b, h, p, j: (p ^ j) % 3 > 0),
        ((BATCH, 1), (5, 3), None),
    ],
)
def test_the_lists_hide_keys_that_the_mask_mod_keeps(device, shared, size, mask_mod):
    for lq, lk in [(300, 700), (1, 2000), (530, 130)]:
        blocks = random_lists(*shared, lq, lk, size, mask_mod)
        check(
            *arrays(lq, lk, 128, 2),
            block_mask=blocks,
            enable_gqa=True,
            seen=seen_by(blocks, lq, lk),
        )


def test_hidden_blocks_are_never_read(device):
    q, k, v = arrays(300, 700)
    blocks = create_block_mask(
        lambda b, h, p, j: j // 128 == p // 128 * 2, None, None, 300, 700, device
    )
    expected = flex_attention(q, k, v, block_mask=blocks)
    blocks.mask_mod = theirs.noop_mask
    for x in (k, v):
        x[:, :, torch.arange(700) // 128 % 2 == 1] = math.nan
    assert torch.equal(flex_attention(q, k, v, block_mask=blocks), expected)


def test_new_lists_lengths_and_captured_tensors_compile_nothing(device):
    slope, start = torch.tensor(0.0), raddle.stats().compiles
    for lq, lk in [(130, 130), (130, 130), (700, 300), (1, 90)]:
        ids = torch.randint(2, (max(lq, lk),))
        blocks = random_lists(1, 1, lq, lk, (64, 64), lambda b, h, p, j, ids=ids: ids[p] >= ids[j])
        slope.add_(0.01)
        check(
            *arrays(lq, lk, 40),
            score_mod=lambda s, b, h, p, j: s + slope * (j - p),
            block_mask=blocks,
            seen=seen_by(blocks, lq, lk),
        )
    assert raddle.stats().compiles == start + 1


def test_a_spelled_softcap_is_the_built_in_one(device):
    q, k, v = arrays()
    ours = flex_attention(q * 8, k, v, GYM["generate_tanh_softcap"](30))
    assert torch.equal(ours, raddle.attention(q * 8, k, v, softcap=30.0))
    check(q, k, v, score_mod=lambda s, b, h, p, j: torch.tanh(s * (1 / 3)) * 3 - h * (p > j))


def test_operators_mean_what_they_do_on_tensors(device):
    blocks = create_block_mask(
        lambda b, h, p, j: (p > j) * (j > 3) + (j < 2), None, None, 40, 40, device
    )
    check(
        *arrays(40, 40),
        score_mod=lambda s, b, h, p, j: s + ((p > j) + (j > 9)) * (2**h & j),
        block_mask=blocks,
    )


def test_an_operator_in_place_changes_a_tensor_under_all_its_names():
    def score(s, b, h, p, j):
        own = alias = j * 0.1
        own *= h
        return s + alias

    q, k, v = arrays(40, 40)
    assert torch.equal(
        flex_attention(q, k, v, score),
        flex_attention(q, k, v, lambda s, b, h, p, j: s + j * 0.1 * h),
    )


def test_compiled_code_may_capture_a_size_that_changes():
    def decode(q, k, v):
        past = k.shape[2] - q.shape[2]
        return flex_attention(
            q, k, v, lambda s, b, h, p, j: torch.where(j <= p + past - 3, s, -math.inf)
        )

    torch.compiler.reset()
    compiled = torch.compile(decode, fullgraph=True, backend="aot_eager")
    for keys in (20, 21, 22):
        given = arrays(2, keys)
        torch.testing.assert_close(compiled(*given), decode(*given))


def test_the_rest_of_the_signature(device):
    ours, their = (
        inspect.signature(f).parameters.values() for f in (flex_attention, theirs.flex_attention)
    )
    assert [(x.name, x.kind, x.default) for x in ours] == [
        (x.name, x.kind, x.default) for x in their
    ]
    q, k, v = arrays(40, 50, dtype=torch.float32)
    q, blocks = (
        q.transpose(1, 2).contiguous().transpose(1, 2),
        create_block_mask(causal, BATCH, None, 40, 50, device),
    )
    check(q, k[:1], v[:1, ..., :32], block_mask=blocks, scale=0.3, kernel_options={"BLOCK_M": 64})
    (out, lse), launches = launches_of(lambda: flex_attention(q, k, v, return_lse=True))
    assert (out.stride(), lse.shape, launches) == (q.stride(), (BATCH, HEADS, 40), 1)
    assert flex_attention(q, k, v, return_aux=AuxRequest())[1] == (None, None)
    with torch.autocast(device, torch.bfloat16):
        assert flex_attention(q, k, v).dtype == torch.bfloat16


def adding(bias):
    return lambda s, b, h, p, j: s + bias[j]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            lambda blocks: {"block_mask": blocks(64, 50)},
            "is for 64 queries and 50 keys, but there are 40",
        ),
        (lambda blocks: {"block_mask": blocks(40, 50, 3)}, r"lists for \[1, 3, 1\].* 1 or 4"),
        (lambda blocks: {"block_mask": torch.ones(40, 50)}, "must be a BlockMask"),
        (lambda blocks: {"block_mask": blocks(40, 50)[0]}, "sliced"),
        (lambda blocks: {"return_aux": AuxRequest(max_scores=True)}, "max_scores"),
        (lambda blocks: {"kernel_options": {"dropout": 0.1}}, "kernel_options has 'dropout'"),
        (lambda blocks: {"key": torch.ones(BATCH, 2, 50, 64).half()}, "needs enable_gqa=True"),
        (
            lambda blocks: {"score_mod": adding(torch.ones(49))},
            "an axis of 49 by the keys, of which there are 50",
        ),
        (
            lambda blocks: {"score_mod": adding(torch.ones(50, requires_grad=True))},
            "needs a gradient",
        ),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    def blocks(lq, lk, heads=None):
        return create_block_mask(causal, None, heads, lq, lk, "cpu")

    given = dict(zip(("query", "key", "value"), arrays(40, 50), strict=True))
    with pytest.raises(raddle.Error, match=message):
        flex_attention(**given | options(blocks))


@pytest.mark.parametrize(
    "options", [{"backend": "eager"}, {"backend": "aot_eager", "dynamic": True}, {}], ids=str
)
def test_it_compiles_into_one_graph(device, options):
    def layer(q, k, v, blocks, weights):
        slopes = weights.sigmoid()
        q = q.transpose(1, 2)
        out = flex_attention(
            q, k, v, lambda s, b, h, p, j: s + slopes[h - 1, 0] * (j - p) / 9, blocks
        )
        return out.transpose(1, 2).view(BATCH, q.shape[2], -1), flex_attention(
            q, k, v, return_lse=True
        )[1]

    compiled = torch.compile(layer, fullgraph=True, **options)
    for length in (200, 300):
        ids, (q, k, v) = torch.arange(length) // 70, arrays(length, length)
        blocks = create_block_mask(
            lambda b, h, p, j, ids=ids: ids[p] == ids[j], None, None, length, length, device
        )
        given = q.transpose(1, 2).contiguous(), k, v, blocks, torch.randn(HEADS, 2)
        torch.testing.assert_close(compiled(*given), layer(*given), rtol=2e-3, atol=2e-3)


@pytest.mark.gpu
def test_a_captured_call_reads_the_lists_at_each_replay():
    with torch.device("cuda"):
        q, k, v = arrays()
        blocks, other = (
            random_lists(1, HEADS, TOKENS, TOKENS, (128, 128), causal) for _ in range(2)
        )

    def attend(blocks):
        return flex_attention(
            q,
            k,
            v,
            lambda s, b, h, p, j: torch.where(j != 3, s, torch.tensor(-9.0, device=s.device)),
            blocks,
        )

    attend(blocks)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(blocks)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        getattr(blocks, name).copy_(getattr(other, name))
    graph.replay()
    assert torch.equal(out, attend(other))
