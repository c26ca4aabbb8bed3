"""A whole expert layer in E4M3 blocks, against bf16 on the same values, with a cold L2."""

import functools
from collections.abc import Container, Iterator

from bench.coded_mixtures import CodedMixture, fp8_mixtures
from bench.measure import FP8_LAYER_LIMIT, Cell, Check, compare, normal, relative_error

TOKENS = (1, 64, 512, 8192)


def cell(layer: CodedMixture, tokens: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    x, logits = normal(tokens, layer.hidden), layer.logits(tokens)
    exact = layer.exact(x, logits)
    rounded = layer.exact(x, logits, functools.partial(layer.expert, quantize="e4m3"))
    # The limit is promised for 64 tokens or more, and one token may stray further.
    limit = FP8_LAYER_LIMIT * (1 if tokens >= 64 else 2)
    return compare(
        {"model": layer.model, "tokens": tokens},
        layer.operations(tokens),
        {
            "raddle": lambda: layer.from_codes(x, logits, "e4m3"),
            "raddle, 16-bit rows": lambda: layer.from_codes(x, logits),
            "bf16": lambda: layer.in_raddle(x, logits),
        },
        lambda result: relative_error(result, exact),
        rounds,
        cold=True,
        only=only,
        checks={"raddle": Check(lambda result: relative_error(result, rounded), limit)},
        bytes_read=layer.live_bytes(logits),
    )


def cells(rounds: int) -> Iterator[Cell]:
    for layer in fp8_mixtures():
        for tokens in TOKENS:
            yield cell(layer, tokens, rounds)
