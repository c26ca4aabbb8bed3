"""The gradients of one part of a `merge`, as `linalg` ops.

A part has the weight `w = exp(part_lse - lse)`, or 0 if it has no keys. Then

    d_part     = w * d_merged
    d_part_lse = w * (d_lse + sum(d_merged * (part - merged)))
"""

from collections.abc import Sequence

from raddle._ir.program import Value, listed


def _empty_like(name: str, like: Value, result: Value) -> str:
    axes = [axis for axis, size in enumerate(like.type.sizes or ()) if size is None]
    lines = [
        f"{name}_axis{axis} = arith.constant {axis} : index\n"
        f"{name}_size{axis} = tensor.dim {like.name}, {name}_axis{axis} : {like.type}"
        for axis in axes
    ]
    sizes = ", ".join(f"{name}_size{axis}" for axis in axes)
    return "\n".join([*lines, f"{name} = tensor.empty({sizes}) : {result.type}"])


def _generic(result: Value, inputs: dict[str, Value], start: str, body: str) -> str:
    """`body` has the elements of `inputs` by their names, and the result's as `%so_far`."""
    ranks = [len(x.type.sizes or ()) for x in (*inputs.values(), result)]
    loops = [f"d{axis}" for axis in range(max(ranks))]
    maps = (f"affine_map<({', '.join(loops)}) -> ({', '.join(loops[:n])})>" for n in ranks)
    kinds = ('"parallel"' if axis < ranks[-1] else '"reduction"' for axis in range(len(loops)))
    elements = (f"%{name}: {x.type.element}" for name, x in (inputs | {"so_far": result}).items())
    return (
        f"{result.name} = linalg.generic "
        f"{{indexing_maps = [{', '.join(maps)}], iterator_types = [{', '.join(kinds)}]}} "
        f"ins({listed(list(inputs.values()))}) outs({start} : {result.type}) {{\n"
        f"^bb0({', '.join(elements)}):\n{body}\n"
        f"linalg.yield %next : {result.type.element}\n}} -> {result.type}"
    )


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
            _empty_like("%rows", part, d_part),
            _empty_like("%logs", part_lse, d_part_lse),
            f"%zeros = linalg.fill ins(%zero : {real}) outs(%logs : {dot.type}) -> {dot.type}",
            _generic(
                d_part,
                shares | {"d": d_merged},
                "%rows",
                f"""{widened("d")}
                {weighed("wide", "wide_d")}
                {cast("next", "wide", "truncf", (real, element))}""",
            ),
            _generic(
                dot,
                {"x": part, "y": merged, "d": d_merged},
                "%zeros",
                f"""{widened("x", "y", "d")}
                %gap = arith.subf %wide_x, %wide_y : {real}
                %term = arith.mulf %gap, %wide_d : {real}
                %next = arith.addf %so_far, %term : {real}""",
            ),
            _generic(
                d_part_lse,
                shares | {"sum": dot, "d": d_lse},
                "%logs",
                f"""%both = arith.addf %sum, %d : {real}
                {weighed("next", "both")}""",
            ),
        ]
    )
