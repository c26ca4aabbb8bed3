"""`top_keys` as DeepSeek-V3.2's indexer, against DeepGEMM's scores and then `torch.topk`.

The queries are the last of their sequence. Decode reads pages, with a cold L2. DeepGEMM's schedule
is made ahead, and its lists are left unsorted.
"""

import functools
import math
from collections.abc import Callable, Container, Iterator
from types import ModuleType

import torch
from torch import Tensor

import raddle
from bench.caches import Pages
from bench.codes import E4M3, fill_normal, row_values
from bench.deepseek import LISTED, PAGE, keys_seen
from bench.measure import Cell, Check, compare
from bench.peers import Call, if_installed

HEADS, DIM = 64, 128
# Queries and keys.
PREFILLS = [(4096, 16384), (4096, 131072)]
# Sequences, and the queries and keys of each.
DECODES = [(1, 1, 131072), (128, 2, 16384), (128, 2, 131072)]
CHECKED_ROWS = 64
# The tensor cores sum FP8 products in fewer bits than f32 has, so near ties may go either way.
SHORTFALL_LIMIT = 0.02


def _coded_rows(*shape: int) -> tuple[Tensor, Tensor]:
    codes = torch.empty(*shape, DIM, dtype=torch.uint8, device="cuda")
    scales = torch.empty(*shape, 1, device="cuda")
    fill_normal(codes, scales)
    return codes, scales


class _Queries:
    """Each array starts with the axes `[B,Lq]`, as DeepGEMM takes them."""

    def __init__(self, batch: int, queries: int, keys: int) -> None:
        self.codes, self.scales = _coded_rows(batch, queries, HEADS)
        self.weights = torch.randn(batch, queries, HEADS, device="cuda")
        self.seen = keys_seen(batch, queries, keys)
        # DeepGEMM takes no scales for q. They are positive, so they can go into the weights.
        self.scaled_weights = (self.weights * self.scales[..., 0]).flatten(0, 1)

    def top_keys(self, codes: Tensor, scales: Tensor) -> Callable[..., Tensor]:
        q = raddle.Quantized(self.codes.transpose(1, 2), self.scales.transpose(1, 2), format="e4m3")
        k = raddle.Quantized(codes, scales, format="e4m3")
        return functools.partial(
            raddle.top_keys, q, k, self.weights.mT, LISTED, mask=raddle.mask.causal()
        )

    def shortfall(self, lists: Tensor, keys_of: Callable[[int], Tensor]) -> float:
        """The most by which a listed key scores under the last that belongs in the list.

        That is in standard deviations of the row's scores in f64, over a sample of the rows.
        """
        batch, queries = self.seen.shape
        last, worst = batch * queries - 1, 0.0
        for row in {last * n // (CHECKED_ROWS - 1) for n in range(CHECKED_ROWS)}:
            b, i = divmod(row, queries)
            listed, seen = lists[b, 0, i], int(self.seen[b, i])
            if len(listed[(listed >= 0) & (listed < seen)].unique()) != LISTED:
                return math.inf
            products = row_values(self.codes[b, i], self.scales[b, i]) @ keys_of(b)[:seen].T
            scores = self.weights[b, i].double() @ products.relu()
            gap = scores.topk(LISTED).values[-1] - scores[listed].min()
            worst = max(worst, float(gap / scores.std()))
        return worst


def _compare(
    phase: str,
    q: _Queries,
    call: Call,
    scorer: Callable[[ModuleType], Call],
    keys_of: Callable[[int], Tensor],
    rounds: int,
    only: Container[str],
) -> Cell:
    batch, queries = q.seen.shape

    def peer(deepgemm: ModuleType) -> Call:
        scores = scorer(deepgemm)
        return lambda: scores().topk(LISTED, sorted=False).indices.view(batch, 1, queries, LISTED)

    contenders = {"raddle": call, **if_installed("DeepGEMM", peer, only)}
    check: Check[Tensor] = Check(lambda lists: q.shortfall(lists, keys_of), SHORTFALL_LIMIT)
    return compare(
        {"phase": phase, "batch": batch, "queries": queries, "keys": int(q.seen.max())},
        2 * HEADS * DIM * int(q.seen.sum()),
        contenders,
        check.error_of,
        rounds,
        cold=phase == "decode",
        only=only,
        checks=dict.fromkeys(contenders, check),
    )


def prefill_cell(queries: int, keys: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    q, (codes, scales) = _Queries(1, queries, keys), _coded_rows(keys)
    call, values = q.top_keys(codes[None, None], scales[None, None]), row_values(codes, scales)

    def scorer(deepgemm: ModuleType) -> Call:
        arrays = q.codes[0].view(E4M3), (codes.view(E4M3), scales[:, 0]), q.scaled_weights
        starts, ends = torch.zeros_like(q.seen[0]), q.seen[0]
        return lambda: deepgemm.fp8_mqa_logits(*arrays, starts, ends, clean_logits=True)

    return _compare("prefill", q, call, scorer, lambda _: values, rounds, only)


def decode_cell(
    batch: int, queries: int, keys: int, rounds: int, *, only: Container[str] = ()
) -> Cell:
    q, pages = _Queries(batch, queries, keys), Pages([keys] * batch, PAGE)
    # A page holds all its tokens' codes, and then their scales.
    pool = torch.empty(pages.total, PAGE * (DIM + 4), dtype=torch.uint8, device="cuda")
    codes = pool[:, : PAGE * DIM].view(-1, 1, PAGE, DIM)
    scales = pool[:, PAGE * DIM :].view(torch.float32).view(-1, 1, PAGE, 1)
    fill_normal(codes, scales)
    call = functools.partial(
        q.top_keys(codes, scales), kv_lengths=pages.kv_lengths, page_table=pages.table
    )

    def scorer(deepgemm: ModuleType) -> Call:
        arrays = q.codes.view(E4M3), pool.view(-1, PAGE, 1, DIM + 4), q.scaled_weights
        schedule = deepgemm.get_paged_mqa_logits_metadata(q.seen, PAGE, deepgemm.get_num_sms())
        seen_by_all = keys - queries + 1
        hidden = torch.arange(seen_by_all, keys, device="cuda") >= q.seen.view(-1, 1)

        def scores() -> Tensor:
            result: Tensor = deepgemm.fp8_paged_mqa_logits(
                *arrays, q.seen, pages.table, schedule, keys, clean_logits=False
            )
            # Its paged kernel cannot mask.
            result[:, seen_by_all:].masked_fill_(hidden, -math.inf)
            return result

        return scores

    def keys_of(b: int) -> Tensor:
        return row_values(pages.sequence(codes, b), pages.sequence(scales, b))[0]

    return _compare("decode", q, call, scorer, keys_of, rounds, only)


def cells(rounds: int) -> Iterator[Cell]:
    yield from (prefill_cell(*shape, rounds) for shape in PREFILLS)
    yield from (decode_cell(*shape, rounds) for shape in DECODES)
