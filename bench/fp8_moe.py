"""A whole expert layer in E4M3 blocks, with a cold L2. All contenders read the same values."""

import functools
from collections.abc import Container, Iterator

from torch import Tensor

from bench import deepgemm, triton_experts
from bench.coded_mixtures import CodedMixture, fp8_mixtures
from bench.measure import (
    FP8_LAYER_LIMIT,
    FP8_PEER_LIMIT,
    Cell,
    Check,
    compare,
    normal,
    relative_error,
)
from bench.peers import if_installed

TOKENS = (1, 64, 512, 8192)


def cell(layer: CodedMixture, tokens: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    x, logits = normal(tokens, layer.hidden), layer.logits(tokens)
    exact = layer.exact(x, logits)
    rounded = layer.exact(x, logits, functools.partial(layer.expert, quantize="e4m3"))
    # The limit is promised for 64 tokens or more, and one token may stray further.
    limit = FP8_LAYER_LIMIT * (1 if tokens >= 64 else 2)

    def error_of(result: Tensor) -> float:
        return relative_error(result, exact)

    peers = if_installed(
        "vLLM's Triton", lambda peer: triton_experts.fp8_layer_call(peer, layer, x, logits), only
    ) | if_installed(
        "vLLM's DeepGEMM", lambda peer: deepgemm.layer_call(peer, layer, x, logits), only
    )
    return compare(
        {"model": layer.model, "tokens": tokens},
        layer.operations(tokens),
        {
            "raddle": lambda: layer.from_codes(x, logits, "e4m3"),
            "raddle, 16-bit rows": lambda: layer.from_codes(x, logits),
            "raddle, bf16": lambda: layer.in_raddle(x, logits),
            **peers,
        },
        error_of,
        rounds,
        cold=True,
        only=only,
        checks={
            "raddle": Check(lambda result: relative_error(result, rounded), limit),
            **dict.fromkeys(peers, Check(error_of, FP8_PEER_LIMIT)),
        },
        bytes_read=layer.live_bytes(logits),
    )


def cells(rounds: int) -> Iterator[Cell]:
    for layer in fp8_mixtures():
        for tokens in TOKENS:
            yield cell(layer, tokens, rounds)
