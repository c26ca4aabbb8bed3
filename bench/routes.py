"""The router's choice against each forced route, on both sides of where it changes."""

import functools
import itertools
from collections.abc import Iterator

import raddle
from bench.measure import Cell, brief_seconds, compare, normal, relative_error, targeting

ROUTES = ("tiled", "split", "composed")
QUERIES = (16, 17, 32, 64, 65, 128, 129, 256, 257, 512, 513, 1023, 1024)
# Head dim, batch, KV heads of 32, and keys.
SHAPES = [
    (128, 1, 8, 1024),
    (128, 1, 8, 16384),
    (128, 4, 8, 4096),
    (128, 32, 8, 2048),
    (128, 2, 32, 4096),
    (128, 16, 32, 1024),
    (64, 1, 4, 4096),
    (64, 8, 8, 2048),
    (256, 1, 8, 4096),
    (256, 4, 32, 1024),
]


def _cell(target: str, shape: tuple[int, int, int, int], queries: int, rounds: int) -> Cell:
    dim, batch, kv_heads, keys = shape
    q, (k, v) = normal(batch, 32, queries, dim), normal(2, batch, kv_heads, keys, dim)
    call = functools.partial(raddle.attention, q, k, v, mask=raddle.mask.causal())
    exact = raddle.attention(q.float(), k.float(), v.float(), mask=raddle.mask.causal()).double()
    chosen = raddle.plan(q, k, v, mask=raddle.mask.causal()).route
    return compare(
        {
            "target": target,
            "D": dim,
            "batch": batch,
            "KV heads": kv_heads,
            "keys": keys,
            "queries": queries,
            "route": chosen,
        },
        4 * dim * queries * keys * batch * 32,
        {"raddle": call} | {route: functools.partial(call, route=route) for route in ROUTES},
        lambda result: relative_error(result, exact),
        rounds,
        cold=True,
        timer=brief_seconds,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for target, shape, queries in itertools.product(("sm_90a", "sm_80"), SHAPES, QUERIES):
        with targeting(target):
            yield _cell(target, shape, queries, rounds)
