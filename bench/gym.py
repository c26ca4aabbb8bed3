"""attention-gym's sparse masks through `raddle.torch.flex_attention`, against the compiled one."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from attn_gym.masks import causal_mask, document_mask, natten, sta
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import raddle
from bench.measure import Cell, compare, normal, relative_error

MaskMod = Callable[..., Tensor]

BATCH, HEADS = 1, 16
DOCUMENTS = [2100, 300, 1500, 4000, 700, 1200, 90, 2600, 1000, 494, 1800, 600]


def _documents(repeats: int) -> MaskMod:
    offsets = document_mask.length_to_offsets(DOCUMENTS * repeats, "cuda")
    return document_mask.generate_doc_mask_mod(causal_mask, offsets)  # type: ignore[no-any-return]


# Each has its number of tokens, and what makes it.
MASKS: dict[str, tuple[int, Callable[[], MaskMod]]] = {
    "causal in 12 documents": (16384, lambda: _documents(1)),
    "causal in 24 documents": (32768, lambda: _documents(2)),
    "NATTEN 13x13": (16384, lambda: natten.generate_natten(128, 128, 13, 13)),
    "tiled NATTEN 13x13": (16384, lambda: natten.generate_tiled_natten(128, 128, 13, 13, 8, 8)),
    "Morton NATTEN 13x13": (16384, lambda: natten.generate_morton_natten(128, 128, 13, 13)),
    "sliding tile, 2-D": (
        16384,
        lambda: sta.generate_sta_mask_mod_2d((128, 128), (48, 48), (16, 16)),
    ),
    "sliding tile, 3-D, with text": (
        24 * 32 * 32 + 200,
        lambda: sta.generate_sta_mask_mod_3d((24, 32, 32), (18, 24, 24), (6, 8, 8), 200),
    ),
}


def cell(name: str, dim: int, rounds: int) -> Cell:
    tokens, sees = MASKS[name][0], MASKS[name][1]()
    q, k, v = normal(3, BATCH, HEADS, tokens, dim)
    positions, zero = torch.arange(tokens, device="cuda"), torch.zeros((), device="cuda").long()
    pairs = sum(
        int(sees(zero, zero, rows[:, None], positions).sum()) for rows in positions.split(2048)
    )
    # A sample of the last head's rows, since all of them would not fit in f64.
    rows = positions[:: tokens // 2039]
    scores = q[-1, -1, rows].double() @ k[-1, -1].double().T / math.sqrt(dim)
    hidden = ~sees(zero, zero, rows[:, None], positions)
    exact = scores.masked_fill(hidden, -math.inf).softmax(-1) @ v[-1, -1].double()
    # Dynamo stops compiling a function after a few variants of it.
    torch.compiler.reset()
    blocks = create_block_mask(sees, None, None, tokens, tokens)
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return compare(
        {"mask": name, "tokens": tokens, "D": dim},
        4 * dim * BATCH * HEADS * pairs,
        {
            "raddle": functools.partial(raddle.torch.flex_attention, q, k, v, block_mask=blocks),
            "FlexAttention": functools.partial(compiled, q, k, v, block_mask=blocks),
        },
        lambda result: relative_error(result[-1, -1, rows], exact),
        rounds,
    )


def cells(rounds: int) -> Iterator[Cell]:
    return (cell(name, dim, rounds) for name in MASKS for dim in (64, 128))
