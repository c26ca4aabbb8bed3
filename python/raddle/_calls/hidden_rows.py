"""Attention whose rows that see no key get what a spelled-out softmax gives them."""

from typing import TYPE_CHECKING, Literal, TypeAlias

from raddle._arguments.protocols import ArrayLike, ArrayT, Out
from raddle._calls.attention import Options, options_in, record_attention
from raddle._ir.graph import graph_for
from raddle._ir.hidden_rows import hidden_rows_text
from raddle._replay.recording import replayable

if TYPE_CHECKING:
    from typing_extensions import Unpack

HiddenRows: TypeAlias = Literal["zero", "nan", "mean"]
"""The mean is that of the values."""


def run_with_hidden_rows(
    q: ArrayT,
    k: ArrayLike,
    v: ArrayLike,
    hidden_rows: HiddenRows,
    out: Out[ArrayT] = None,
    **options: "Unpack[Options]",
) -> ArrayT:
    """One call, where the caller's own ops would each cost the host as much again."""
    graph = graph_for("attention", None)
    # Without any keys, the product with the values is 0.
    fills = hidden_rows != "zero" and graph.stored("k", k).shape[2] != 0
    results = record_attention(graph, q, k, v, options_in(options), return_lse=fills)
    if fills:
        values = graph.tokens("values", v).value if hidden_rows == "mean" else None
        plain, lse = (x.value for x in results)
        results = [graph.result("filled", plain.type, results[0].shape)]
        graph.add(hidden_rows_text(plain, lse, values, results[0].value))
    return graph.finish(results, out, "attention")[0]


attention_with_hidden_rows = replayable()(run_with_hidden_rows)
