"""The text of small `linalg` ops on a graph's values."""

from collections.abc import Mapping

from raddle._ir.program import Value, listed


def empty_like(name: str, like: Value, result: Value) -> str:
    """Each dynamic axis of `result` has the size of that of `like`."""
    axes = [axis for axis, size in enumerate(result.type.sizes or ()) if size is None]
    lines = [
        f"{name}_axis{axis} = arith.constant {axis} : index\n"
        f"{name}_size{axis} = tensor.dim {like.name}, {name}_axis{axis} : {like.type}"
        for axis in axes
    ]
    sizes = ", ".join(f"{name}_size{axis}" for axis in axes)
    return "\n".join([*lines, f"{name} = tensor.empty({sizes}) : {result.type}"])


def generic(
    result: Value,
    inputs: dict[str, Value],
    start: str,
    body: str,
    indices: Mapping[str, str] | None = None,
) -> str:
    """`body` has the elements of `inputs` by their names, and the result's as `%so_far`.

    An array is indexed by the first loops, unless `indices` has others for it, as in "d0, d2".
    """
    ranks = {name: len(x.type.sizes or ()) for name, x in (inputs | {"so_far": result}).items()}
    loops = [f"d{axis}" for axis in range(max(ranks.values()))]
    own = {name: ", ".join(loops[:n]) for name, n in ranks.items()} | dict(indices or {})
    maps = (f"affine_map<({', '.join(loops)}) -> ({x})>" for x in own.values())
    kinds = ('"parallel"' if loop in own["so_far"] else '"reduction"' for loop in loops)
    elements = (f"%{name}: {x.type.element}" for name, x in (inputs | {"so_far": result}).items())
    return (
        f"{result.name} = linalg.generic "
        f"{{indexing_maps = [{', '.join(maps)}], iterator_types = [{', '.join(kinds)}]}} "
        f"ins({listed(list(inputs.values()))}) outs({start} : {result.type}) {{\n"
        f"^bb0({', '.join(elements)}):\n{body}\n"
        f"linalg.yield %next : {result.type.element}\n}} -> {result.type}"
    )
