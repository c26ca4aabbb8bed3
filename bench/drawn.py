"""Shapes drawn at random, on which nothing was tuned: four each from five of the other tables."""

import dataclasses
import itertools
import math
import random
from collections.abc import Callable, Iterator

from bench import experts, grouped, paged, prefill, variants
from bench.caches import Pages, lengths_up_to
from bench.measure import Cell
from bench.mixtures import Mixture

SEED, EACH = 20270104, 4
HEADS = [(8, 8), (16, 16), (16, 4), (24, 8), (32, 8), (32, 32), (40, 8), (64, 8)]
# H, I, E and the choices of each token.
MODELS = {
    "OLMoE": (2048, 1024, 64, 8),
    "DeepSeek-V2-Lite": (2048, 1408, 64, 6),
    "Qwen3-235B": (4096, 1536, 128, 8),
    "GLM-4.5-Air": (4096, 1408, 128, 8),
    "Phi-3.5-MoE": (4096, 6400, 16, 2),
    "Granite-3B": (1536, 512, 40, 8),
    "ERNIE-21B": (2560, 1536, 64, 6),
}


def _between(draw: random.Random, least: int, most: int) -> int:
    """Evenly on a logarithmic scale."""
    return round(math.exp(draw.uniform(math.log(least), math.log(most))))


def _prefill(draw: random.Random, rounds: int) -> Cell:
    n, dim, causal = _between(draw, 512, 16384), draw.choice((64, 128, 256)), draw.random() < 0.5
    batch, heads = max(_between(draw, 4096, 24576) // n, 1), draw.choice(HEADS)
    cell = prefill.cell(dim, causal, n, rounds, batch=batch, heads=heads)
    return dataclasses.replace(cell, problem={"batch": batch, "heads": heads, **cell.problem})


def _variant(draw: random.Random, rounds: int) -> Cell:
    # FlashAttention-4's mask functions may read a whole block of their arrays.
    n = _between(draw, 16, 96) * 128
    sizes = variants.Sizes(max(16384 // n, 1), *draw.choice(HEADS), n, 128)
    cuts = [0, *sorted(draw.sample(range(1, n), draw.randint(2, 11))), n]
    lengths = [end - start for start, end in itertools.pairwise(cuts)]
    choices = [
        variants.window(_between(draw, 64, n // 2)),
        variants.window_with_sinks(_between(draw, 64, 512), sizes._replace(dim=64)),
        variants.softcap(draw.choice((20, 30, 50))),
        variants.alibi(sizes),
        variants.prefix(draw.randint(1, n // 2), sizes),
        variants.documents(lengths, sizes),
        variants.ragged(lengths),
    ]
    variant = draw.choice(choices)
    sizes = sizes._replace(dim=variant.sizes.dim)
    cell = variants.cell(variant._replace(sizes=sizes), rounds)
    return dataclasses.replace(cell, problem={**cell.problem, **sizes._asdict()})


def _decode(draw: random.Random, rounds: int) -> Cell:
    batch, heads = _between(draw, 1, 256), draw.choice((32, 64))
    most = _between(draw, 512, min(65536, (1 << 19) // batch))
    pages = Pages(lengths_up_to(batch, most), paged.PAGE)
    return paged.cell(f"{batch} of up to {most:,}", heads, pages, None, rounds)


def _mixture(draw: random.Random) -> Mixture:
    return Mixture(*draw.choice(list(MODELS.items())))


def _experts(draw: random.Random, rounds: int) -> Cell:
    return experts.cell(_mixture(draw), _between(draw, 1, 8192), rounds)


def _grouped(draw: random.Random, rounds: int) -> Cell:
    return grouped.cell(_mixture(draw), _between(draw, 512, 8192), rounds)


TABLES: dict[str, Callable[[random.Random, int], Cell]] = {
    "prefill": _prefill,
    "variants": _variant,
    "paged-decode": _decode,
    "experts": _experts,
    "grouped": _grouped,
}


def cell(table: str, number: int, rounds: int) -> Cell:
    found = TABLES[table](random.Random(f"{SEED} {table} {number}"), rounds)
    shape = ", ".join(f"{key} {value}" for key, value in found.problem.items())
    return dataclasses.replace(found, problem={"table": table, "shape": shape}, bandwidth=None)


def cells(rounds: int) -> Iterator[Cell]:
    for table in TABLES:
        for number in range(EACH):
            yield cell(table, number, rounds)
