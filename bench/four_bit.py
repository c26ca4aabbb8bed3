"""A whole expert layer in MXFP4 and in INT4, with a cold L2.

The peer is vLLM's Marlin. Raddle's bf16 on the same values is there for scale.
"""

from collections.abc import Container, Iterator

from torch import Tensor

import raddle
from bench import marlin
from bench.coded_mixtures import CodedMixture
from bench.measure import ERROR_LIMIT, Cell, Check, compare, normal, relative_error
from bench.mixtures import MODELS, interleaved
from bench.peers import if_installed

TOKENS = (64, 8192)
FORMATS = {"e2m1": "MXFP4", "uint4": "INT4"}


def layer_of(model: str, format: str) -> CodedMixture:
    """INT4 has a scale for each 128 weights, or each 64 where 128 does not divide a row."""
    group = 32 if format == "e2m1" else 64 if MODELS[model][0] % 128 else 128
    return CodedMixture(model, format, (1, group))


def cell(layer: CodedMixture, tokens: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    x, logits = normal(tokens, layer.hidden), layer.logits(tokens)
    exact, first = layer.exact(x, logits), layer.coded_in
    # gpt-oss stores the rows of its gate and of its up projection in turn.
    in_turn = first._replace(codes=interleaved(first.codes), scales=interleaved(first.scales))
    w_in, w_out = in_turn.view().mT, layer.coded_out.view().mT

    def as_gpt_oss() -> Tensor:
        chosen = raddle.moe_route(logits, layer.top, normalize=False)
        return raddle.moe(x, w_in, w_out, *chosen, gate="interleaved")

    def error_of(result: Tensor) -> float:
        return relative_error(result, exact)

    return compare(
        {"model": layer.model, "format": FORMATS[first.format], "tokens": tokens},
        layer.operations(tokens),
        {
            "raddle": lambda: layer.from_codes(x, logits),
            "raddle, interleaved": as_gpt_oss,
            "raddle, bf16": lambda: layer.in_raddle(x, logits),
            **if_installed("Marlin", lambda peer: marlin.layer_call(peer, layer, x, logits), only),
        },
        error_of,
        rounds,
        cold=True,
        only=only,
        # It rounds the gate and the up projection to bf16 as well.
        checks={"Marlin": Check(error_of, 2 * ERROR_LIMIT)},
        bytes_read=layer.live_bytes(logits),
    )


def cells(rounds: int) -> Iterator[Cell]:
    for model in MODELS:
        for format in FORMATS:
            layer = layer_of(model, format)
            for tokens in TOKENS:
                yield cell(layer, tokens, rounds)
