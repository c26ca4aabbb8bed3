"""`linalg` ops that give the rows which see no key another value than attention's 0."""

from raddle._ir.linalg import empty_like, generic
from raddle._ir.program import Value
from raddle._ir.types import Type


def hidden_rows_text(out: Value, lse: Value, v: Value | None, result: Value) -> str:
    """Such a row becomes the mean of the rows of `v`, or without it NaN. There must be keys."""
    element, real = out.type.element, lse.type.element
    widen, narrow = ("bitcast", "bitcast") if element == real else ("extf", "truncf")
    nan, infinity = (
        ("0x7FF8" + "0" * 12, "0xFFF" + "0" * 13) if real == "f64" else ("0x7FC00000", "0xFF800000")
    )
    lines = [f"%hidden = arith.constant {infinity} : {real}", empty_like("%room", out, result)]
    inputs, fill = {"own": out, "log": lse}, f"%fill = arith.constant {nan} : {real}"
    if v:
        batch, heads, _, channels = out.type.sizes or ()
        kv_heads = (v.type.sizes or ())[1] or 1
        sums, copies, inputs["sum"] = (
            Value(name, Type(real, (batch, *sizes, channels)), name)
            for name, sizes in (
                ("%sums", [kv_heads]),
                ("%copies", [kv_heads, (heads or 0) // kv_heads]),
                ("%each", [heads]),
            )
        )
        fill = f"%fill = arith.divf %sum, %count : {real}"
        lines += [
            "%rows = arith.constant 2 : index",
            f"%keys = tensor.dim {v.name}, %rows : {v.type}",
            "%whole = arith.index_cast %keys : index to i64",
            f"%count = arith.sitofp %whole : i64 to {real}",
            f"%zero = arith.constant 0.0 : {real}",
            empty_like("%small", out, sums),
            f"%zeros = linalg.fill ins(%zero : {real}) outs(%small : {sums.type}) -> {sums.type}",
            empty_like("%large", out, copies),
            generic(
                sums,
                {"x": v},
                "%zeros",
                f"%wide = arith.{widen} %x : {element} to {real}\n"
                f"%next = arith.addf %so_far, %wide : {real}",
                {"so_far": "d0, d1, d3"},
            ),
            generic(copies, {"next": sums}, "%large", "", {"next": "d0, d1, d3"}),
            f"%each = tensor.collapse_shape %copies [[0], [1, 2], [3]] "
            f": {copies.type} into {inputs['sum'].type}",
        ]
    body = f"""{fill}
        %other = arith.{narrow} %fill : {real} to {element}
        %is_hidden = arith.cmpf oeq, %log, %hidden : {real}
        %next = arith.select %is_hidden, %other, %own : {element}"""
    return "\n".join(
        [*lines, generic(result, inputs, "%room", body, {"sum": "d0, d1, d3"} if v else None)]
    )
