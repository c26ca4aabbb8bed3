"""The gate-and-up grouped matmul of an expert layer, with a cold L2.

DeepGEMM needs each expert's rows padded, which is not timed.
"""

from collections.abc import Container, Iterator

import torch
from torch import Tensor

import raddle
from bench import deepgemm
from bench.measure import ERROR_LIMIT, Cell, Check, compare, normal, relative_error
from bench.mixtures import Mixture, mixtures
from bench.peers import if_installed

TOKENS = (512, 8192)


def cell(layer: Mixture, tokens: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    _, order, ends = layer.route(layer.logits(tokens))
    x, w = normal(tokens, layer.hidden)[order // layer.top], layer.w_in
    offsets, turned = torch.cat([ends.new_zeros(1), ends]), w.contiguous()
    counts = offsets.diff().tolist()
    groups, owners = x.split(counts), deepgemm.owners_of(counts)
    exact = torch.cat([rows.double() @ w[e].double() for e, rows in enumerate(groups)])

    def error_of(result: Tensor) -> float:
        return relative_error(result, exact)

    return compare(
        {"model": layer.model, "tokens": tokens},
        2 * exact.numel() * layer.hidden,
        {
            "raddle": lambda: raddle.grouped_matmul(x, w, offsets),
            "torch._grouped_mm": lambda: torch._grouped_mm(x, w, ends),
            "raddle, N contiguous": lambda: raddle.grouped_matmul(x, turned, offsets),
            **if_installed(
                "DeepGEMM", lambda peer: deepgemm.matmul_call(peer, x, w.mT, owners), only
            ),
        },
        error_of,
        rounds,
        cold=True,
        only=only,
        checks={"DeepGEMM": Check(lambda result: error_of(result[owners >= 0]), ERROR_LIMIT)},
    )


def cells(rounds: int) -> Iterator[Cell]:
    for layer in mixtures():
        for tokens in TOKENS:
            yield cell(layer, tokens, rounds)
