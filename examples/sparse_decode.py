"""Decoding with DeepSeek-V3.2's sparse attention, checked against PyTorch in f64.

Each token is cached twice, in pages: as a latent row, which is the key and the value of every
head, and as a small FP8 key for the indexer. At each step the indexer lists a query's best keys,
and attention reads only those. It runs in bf16, on the GPU if there is one.
"""

import torch
from torch import Tensor

import raddle

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADS, LATENT, ROPE, SCALE = 16, 512, 64, 192**-0.5
INDEX_HEADS, INDEX_DIM = 64, 128
# The model keeps 2,048 keys. The second prompt is shorter than a list, which then ends in -1.
KEPT, PROMPTS, STEPS = 256, (1000, 100, 510), 4
PAGE, PAGES_EACH = 64, 16


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE).bfloat16()


class Cache:
    """Two pools of pages, which share one table."""

    def __init__(self, batch: int) -> None:
        slots = batch * PAGES_EACH, 1, PAGE
        self.latent = torch.zeros(*slots, LATENT + ROPE, dtype=torch.bfloat16, device=DEVICE)
        self.codes = torch.zeros(*slots, INDEX_DIM, dtype=torch.float8_e4m3fn, device=DEVICE)
        self.scales = torch.ones(*slots, 1, device=DEVICE)
        self.index = raddle.Quantized(self.codes, self.scales, scaling="pow2")
        self.table = torch.randperm(slots[0], device=DEVICE).int().view(batch, PAGES_EACH)
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=DEVICE)

    def append(self, latent: Tensor, index_k: Tensor, which: slice = slice(None)) -> None:
        """Adds tokens `[B,1,L,D]` to some sequences. The indexer's keys become codes and scales."""
        starts, table = self.lengths[which], self.table[which]
        raddle.append_kv(self.latent, None, latent, None, starts, page_table=table)
        raddle.append_kv(self.index, None, index_k, None, starts, page_table=table)
        starts += latent.shape[2]


def decode(cache: Cache, q: Tensor, index_q: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The lists `[B,1,1,KEPT]` and the result `[B,HEADS,1,LATENT]` of each newest token."""
    table, lengths = cache.table, cache.lengths
    lists = raddle.top_keys(
        index_q, cache.index, weights, KEPT, page_table=table, kv_lengths=lengths
    )
    out = raddle.attention(
        q,
        cache.latent,
        cache.latent[..., :LATENT],  # The values are a view of the keys, and are read once.
        mask=raddle.mask.select(lists),
        scale=SCALE,
        page_table=table,
        kv_lengths=lengths,
    )
    return lists, out


def check(
    cache: Cache, q: Tensor, index_q: Tensor, weights: Tensor, lists: Tensor, out: Tensor
) -> float:
    """The largest relative error of a sequence's result. A wrong list ends the program."""
    errors, index = [], cache.codes.double() * cache.scales
    for b, (pages, length) in enumerate(zip(cache.table, cache.lengths.tolist(), strict=True)):
        keys, rows = (pool[pages].flatten(0, 2)[:length].double() for pool in (index, cache.latent))
        scores = weights[b, :, 0].double() @ (index_q[b, :, 0].double() @ keys.T).relu()
        best, listed = scores.topk(min(KEPT, length)).values, lists[b][lists[b] >= 0].unique()
        # Rounding may swap two keys whose scores are almost equal, so compare the scores.
        found = scores[listed].sort(descending=True).values
        if len(found) != len(best) or not torch.allclose(found, best, atol=1e-2):
            raise SystemExit(f"FAILED: sequence {b} does not list its best keys")
        exact = (q[b, :, 0].double() @ rows[listed].T * SCALE).softmax(1) @ rows[listed, :LATENT]
        errors.append(float((out[b, :, 0] - exact).norm() / exact.norm()))
    return max(errors)


def main() -> None:
    torch.manual_seed(0)
    batch = len(PROMPTS)
    cache = Cache(batch)
    for b, n in enumerate(PROMPTS):
        cache.append(randn(1, 1, n, LATENT + ROPE), randn(1, 1, n, INDEX_DIM), slice(b, b + 1))

    for step in range(STEPS):
        # A model would project all five arrays from the new token's hidden state.
        cache.append(randn(batch, 1, 1, LATENT + ROPE), randn(batch, 1, 1, INDEX_DIM))
        q = randn(batch, HEADS, 1, LATENT + ROPE)
        index_q, weights = randn(batch, INDEX_HEADS, 1, INDEX_DIM), randn(batch, INDEX_HEADS, 1)
        lists, out = decode(cache, q, index_q, weights)

        error = check(cache, q, index_q, weights, lists, out)
        if not error < 6e-3:
            raise SystemExit(f"step {step} FAILED: its relative error is {error:.1e}")
        print(f"step {step} on {DEVICE}: relative error {error:.1e}, passed")


if __name__ == "__main__":
    main()
