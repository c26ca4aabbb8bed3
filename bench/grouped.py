"""The gate-and-up grouped matmul of an expert layer, with a cold L2."""

from collections.abc import Iterator

import torch

import raddle
from bench.measure import Cell, compare, normal, relative_error
from bench.mixtures import TOKENS, Mixture, mixtures


def _cell(layer: Mixture, tokens: int, rounds: int) -> Cell:
    _, order, ends = layer.route(layer.logits(tokens))
    x, w = normal(tokens, layer.hidden)[order // layer.top], layer.w_in
    offsets, turned = torch.cat([ends.new_zeros(1), ends]), w.contiguous()
    groups = x.split(offsets.diff().tolist())
    exact = torch.cat([rows.double() @ w[e].double() for e, rows in enumerate(groups)])
    return compare(
        {"model": layer.model, "tokens": tokens},
        2 * exact.numel() * layer.hidden,
        {
            "raddle": lambda: raddle.grouped_matmul(x, w, offsets),
            "torch._grouped_mm": lambda: torch._grouped_mm(x, w, ends),
            "raddle, N contiguous": lambda: raddle.grouped_matmul(x, turned, offsets),
        },
        lambda result: relative_error(result, exact),
        rounds,
        cold=True,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for layer in mixtures():
        for tokens in TOKENS:
            yield _cell(layer, tokens, rounds)
