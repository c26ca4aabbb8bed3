"""The gradients of one part of a `merge`, as `linalg` ops.

A part has the weight `w = exp(part_lse - lse)`, or 0 if it has no keys. Then

    d_part     = w * d_merged
    d_part_lse = w * (d_lse + sum(d_merged * (part - merged)))
"""

from collections.abc import Sequence

from raddle._ir.linalg import empty_like, generic
from raddle._ir.program import Value


def merge_grad_text(rows: Sequence[Value], logs: Sequence[Value], results: Sequence[Value]) -> str:
    """`rows` and `logs` are those of the part, of the merge, and the merge's gradients."""
    (part, merged, d_merged), (part_lse, lse, d_lse), (d_part, d_part_lse) = rows, logs, results
    element, real = part.type.element, lse.type.element
    dot = d_part_lse._replace(name="%dot")

    def cast(to: str, source: str, op: str, types: tuple[str, str]) -> str:
        return (
            f"%{to} = arith.{'bitcast' if element == real else op} %{source} : {' to '.join(types)}"
        )

    def widened(*names: str) -> str:
        return "\n".join(cast(f"wide_{x}", x, "extf", (element, real)) for x in names)

    def weighed(name: str, x: str) -> str:
        return f"""%below = arith.subf %own, %all : {real}
            %weight = math.exp %below : {real}
            %size = math.absf %own : {real}
            %has_keys = arith.cmpf une, %size, %infinity : {real}
            %product = arith.mulf %weight, %{x} : {real}
            %{name} = arith.select %has_keys, %product, %zero : {real}"""

    infinity = "0x7FF0000000000000" if real == "f64" else "0x7F800000"
    shares = {"own": part_lse, "all": lse}
    return "\n".join(
        [
            f"%zero = arith.constant 0.0 : {real}",
            f"%infinity = arith.constant {infinity} : {real}",
            empty_like("%rows", part, d_part),
            empty_like("%logs", part_lse, d_part_lse),
            f"%zeros = linalg.fill ins(%zero : {real}) outs(%logs : {dot.type}) -> {dot.type}",
            generic(
                d_part,
                shares | {"d": d_merged},
                "%rows",
                f"""{widened("d")}
                {weighed("wide", "wide_d")}
                {cast("next", "wide", "truncf", (real, element))}""",
            ),
            generic(
                dot,
                {"x": part, "y": merged, "d": d_merged},
                "%zeros",
                f"""{widened("x", "y", "d")}
                %gap = arith.subf %wide_x, %wide_y : {real}
                %term = arith.mulf %gap, %wide_d : {real}
                %next = arith.addf %so_far, %term : {real}""",
            ),
            generic(
                d_part_lse,
                shares | {"sum": dot, "d": d_lse},
                "%logs",
                f"""%both = arith.addf %sum, %d : {real}
                {weighed("next", "both")}""",
            ),
        ]
    )
