"""An expert layer whose router sends half of the tokens to one expert, against an even one."""

from collections.abc import Iterator

from bench.measure import Cell, compare, normal, relative_error
from bench.mixtures import Mixture, mixtures

TOKENS = 8192


def _cell(layer: Mixture, tokens: int, rounds: int) -> Cell:
    x, even = normal(tokens, layer.hidden), layer.logits(tokens)
    skewed = even.clone()
    skewed[::2, 0] = 4
    exact_even, exact_skewed = layer.exact(x, even), layer.exact(x, skewed)
    return compare(
        {"model": layer.model, "tokens": tokens},
        layer.operations(tokens),
        {
            "raddle": lambda: (layer.in_raddle(x, even), exact_even),
            "raddle, skewed": lambda: (layer.in_raddle(x, skewed), exact_skewed),
        },
        lambda pair: relative_error(*pair),
        rounds,
        cold=True,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for layer in mixtures():
        yield _cell(layer, TOKENS, rounds)
