"""The router's tiles against others, for the head dims of each row of its table."""

import functools
from collections.abc import Iterator

import raddle
from bench.measure import Cell, brief_seconds, compare, normal, relative_error

_OVERLAPPING = "overlap = true, hold = true, claim = true"
_PREFETCHING = "prefetch = true, " + _OVERLAPPING
_IN_PARTS = "depth = 64, width = 256"
# For each target and head dim, other plans for the tiled route and for the split route.
OTHERS = {
    ("sm_90a", 64): (["rows = 128, keys = 128, stages = 4, " + _PREFETCHING], ["keys = 64"]),
    ("sm_90a", 128): (["rows = 128, keys = 96, stages = 3, " + _PREFETCHING], ["keys = 128"]),
    ("sm_90a", 192): (["rows = 128, keys = 64, stages = 3, " + _OVERLAPPING], ["keys = 32"]),
    ("sm_90a", 256): (["rows = 128, keys = 64, " + _OVERLAPPING], ["keys = 32, stages = 4"]),
    ("sm_90a", 512): (
        ["rows = 64, keys = 48, width = 256", "rows = 128, keys = 64, stages = 3, " + _IN_PARTS],
        ["keys = 64, stages = 3, " + _IN_PARTS],
    ),
    ("sm_90a", 576): (
        ["rows = 128, keys = 64, stages = 3, " + _IN_PARTS],
        ["keys = 64, stages = 1, width = 256"],
    ),
    ("sm_80", 64): (
        ["rows = 128, keys = 64, stages = 3", "rows = 128, keys = 96", "rows = 64, keys = 128"],
        ["keys = 64, stages = 3"],
    ),
    ("sm_80", 128): (
        ["rows = 128, keys = 64, stages = 1", "rows = 128, keys = 48", "rows = 64, keys = 64"],
        ["keys = 32, stages = 4", "keys = 128, stages = 1"],
    ),
    ("sm_80", 192): (
        [
            "rows = 128, keys = 32",
            "rows = 128, keys = 64, stages = 1",
            "rows = 64, keys = 64, stages = 1",
        ],
        ["keys = 32, stages = 3", "keys = 32"],
    ),
    ("sm_80", 256): (
        ["rows = 128, keys = 32, stages = 1", "rows = 64, keys = 32"],
        ["keys = 32"],
    ),
    ("sm_80", 576): (
        [
            "rows = 64, keys = 32, depth = 192, width = 192",
            "rows = 64, keys = 64, depth = 64, width = 192",
        ],
        ["keys = 64, depth = 64, width = 192"],
    ),
}
FILLS = {"sm_90a": 132, "sm_80": 264}


def _function(target: str, heads: tuple[int, int], dim: int, words: str) -> raddle.Function:
    q, k = (f"tensor<?x{n}x?x{dim}xbf16>" for n in heads)
    text = f"""func.func @f(%q: {q}, %k: {k}, %v: {k}) -> {q} {{
      %causal = raddle.mask.causal
      %out = raddle.attention %q, %k, %v mask(%causal) {words} : {q}, {k}, {k} -> {q}
      return %out : {q}
    }}"""
    return raddle.compile(text, target)["f"]


def _cell(target: str, dim: int, route: str, plan: str, rounds: int) -> Cell:
    (batch, queries), heads = ((4, 4096), (8, 8)) if route == "tiled" else ((16, 1), (32, 8))
    q, (k, v) = normal(batch, heads[0], queries, dim), normal(2, batch, heads[1], 4096, dim)
    given = f"#raddle.plan<{plan}>" if route == "tiled" else f"#raddle.plan<rows = 64, {plan}>"
    words = (
        f"plan({given})"
        if route == "tiled"
        else f"split(#raddle.split<plan = {given}, queries = 16, fill = {FILLS[target]}>)"
    )
    ours, other = (
        functools.partial(_function(target, heads, dim, each), q, k, v)
        for each in (f'route("{route}")', words)
    )
    exact = raddle.attention(q[:1].float(), k[:1].float(), v[:1].float(), mask=raddle.mask.causal())
    return compare(
        {"target": target, "D": dim, "route": route, "the other plan": plan},
        4 * dim * batch * heads[0] * (queries * (2 * 4096 - queries + 1) // 2),
        {"raddle": ours, "other": other},
        lambda result: relative_error(result[:1], exact.double()),
        rounds,
        cold=route == "split",
        timer=brief_seconds,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for (target, dim), (tiled, split) in OTHERS.items():
        for route, plans in (("tiled", tiled), ("split", split)):
            for plan in plans:
                yield _cell(target, dim, route, plan, rounds)
