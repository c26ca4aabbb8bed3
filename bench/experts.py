"""A whole expert layer, from the router's logits to its output, with a cold L2."""

from collections.abc import Iterator

from bench.measure import Cell, compare, normal, relative_error
from bench.mixtures import TOKENS, Mixture, mixtures


def _cell(layer: Mixture, tokens: int, rounds: int) -> Cell:
    x, logits = normal(tokens, layer.hidden), layer.logits(tokens)
    exact, live = layer.exact(x, logits), len(logits.topk(layer.top).indices.unique())
    megabytes = round(live * 6 * layer.hidden * layer.inner / 1e6)
    return compare(
        {"model": layer.model, "tokens": tokens, "live weights, MB": megabytes},
        layer.operations(tokens),
        {
            "raddle": lambda: layer.in_raddle(x, logits),
            "PyTorch": lambda: layer.in_torch(x, logits),
        },
        lambda result: relative_error(result, exact),
        rounds,
        cold=True,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for layer in mixtures():
        for tokens in TOKENS:
            yield _cell(layer, tokens, rounds)
