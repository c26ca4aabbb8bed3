"""The gate-and-up grouped matmul in E4M3, with a cold L2. All contenders read the same values.

The weights have a scale for each 128 x 128, and the rows for each 128 channels. DeepGEMM needs each
expert's rows padded, which is not timed.
"""

from collections.abc import Container, Iterator

import torch
from torch import Tensor

import raddle
from bench import deepgemm
from bench.coded_mixtures import FP8_BLOCK, CodedMixture, fp8_mixtures
from bench.codes import encode
from bench.measure import FP8_MATMUL_LIMIT, Cell, Check, compare, normal, relative_error
from bench.peers import if_installed

TOKENS = (512, 8192)


def cell(layer: CodedMixture, tokens: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    _, _, ends = layer.route(layer.logits(tokens))
    offsets = torch.cat([ends.new_zeros(1), ends])
    coded = encode(normal(tokens * layer.top, layer.hidden), "e4m3", (1, FP8_BLOCK))
    x, x8, w8 = coded.values().bfloat16(), coded.view(), layer.coded_in.view().mT
    counts = offsets.diff().tolist()
    groups, owners = coded.values().split(counts), deepgemm.owners_of(counts)
    exact = torch.cat([rows @ layer.coded_in.at(e).values().T for e, rows in enumerate(groups)])

    def error_of(result: Tensor) -> float:
        return relative_error(result, exact)

    return compare(
        {"model": layer.model, "tokens": tokens},
        2 * exact.numel() * layer.hidden,
        {
            "raddle": lambda: raddle.grouped_matmul(x8, w8, offsets),
            "raddle, 16-bit rows": lambda: raddle.grouped_matmul(x, w8, offsets),
            "raddle, bf16": lambda: raddle.grouped_matmul(x, layer.w_in, offsets),
            **if_installed(
                "DeepGEMM",
                lambda peer: deepgemm.fp8_matmul_call(peer, coded, layer.coded_in, owners),
                only,
            ),
        },
        error_of,
        rounds,
        cold=True,
        only=only,
        checks={
            "raddle": Check(error_of, FP8_MATMUL_LIMIT),
            "DeepGEMM": Check(lambda result: error_of(result[owners >= 0]), 2 * FP8_MATMUL_LIMIT),
        },
        bytes_read=sum(len(rows) > 0 for rows in groups) * layer.coded_in.size // layer.experts,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for layer in fp8_mixtures():
        for tokens in TOKENS:
            yield cell(layer, tokens, rounds)
