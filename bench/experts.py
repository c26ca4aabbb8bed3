"""A whole expert layer, from the router's logits to its output, with a cold L2."""

from collections.abc import Container, Iterator

from torch import Tensor

from bench import sonic_moe, triton_experts
from bench.measure import ERROR_LIMIT, Cell, Check, compare, normal, relative_error
from bench.mixtures import Mixture, mixtures
from bench.peers import if_installed

TOKENS = (1, 64, 256, 512, 2048, 8192)


def cell(layer: Mixture, tokens: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    x, logits = normal(tokens, layer.hidden), layer.logits(tokens)
    exact, live = layer.exact(x, logits), len(logits.topk(layer.top).indices.unique())

    def error_of(result: Tensor) -> float:
        return relative_error(result, exact)

    peers = if_installed(
        "vLLM's Triton", lambda peer: triton_experts.layer_call(peer, layer, x, logits), only
    ) | if_installed("SonicMoE", lambda peer: sonic_moe.layer_call(peer, layer, x, logits), only)
    return compare(
        {"model": layer.model, "tokens": tokens},
        layer.operations(tokens),
        {
            "raddle": lambda: layer.in_raddle(x, logits),
            "PyTorch": lambda: layer.in_torch(x, logits),
            **peers,
        },
        error_of,
        rounds,
        cold=True,
        only=only,
        # They round the gate and the up projection to bf16 as well.
        checks=dict.fromkeys(("PyTorch", *peers), Check(error_of, 2 * ERROR_LIMIT)),
        bytes_read=6 * live * layer.hidden * layer.inner,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for layer in mixtures():
        for tokens in TOKENS:
            yield cell(layer, tokens, rounds)
