"""Puts Raddle's op in the place of each attention in an FX graph."""

import functools
import math
import operator
import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import SymInt, Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from raddle._native import Error
from raddle._raising.found import Call, Finding, Found, inputs_of, match, tables_of
from raddle.torch import _flex
from raddle.torch._found import Tensors
from raddle.torch._recording import DEVICES, Recording, arguments_of, example_of, record
from raddle.torch._sketching import ELEMENTS, Sketcher

_DTYPES = {element: dtype for dtype, element in ELEMENTS.items()}


class Context(NamedTuple):
    """What is known of a graph beside its nodes."""

    is_guarded: bool
    """Whether it is traced again if a size that the rewrite fixes changes, if a stride does, or if
    a tensor comes to need a gradient.
    """
    constants: Mapping[str, Tensor] = {}
    """The values of placeholders that never change."""
    pinned: Container[str] = ()
    """The names of nodes that must stay."""


def _insert(
    recording: Recording,
    before: fx.Node,
    function: Callable[..., object],
    inputs: Sequence[tuple[fx.Node, object]],
    composite: bool = False,
    autocasts: bool = False,
) -> fx.node.Argument:
    """Adds the ATen nodes that `function` comes down to, and gives those of its result.

    `composite` ones work on any strides, where a `reshape` would else become a `view`.
    """
    devices = {x.device.type for _, x in inputs if isinstance(x, Tensor)} & {*DEVICES}
    device = max(devices, default="cpu")
    narrow = recording.autocasts_to[before].get(device) if autocasts else None
    # A tensor that is given twice would be traced as one input.
    examples = [x.view_as(x) if isinstance(x, Tensor) else x for _, x in inputs]
    with (
        recording.mode,
        enable_python_dispatcher(),
        torch.set_grad_enabled(recording.tracks_gradients[before]),
        torch.autocast(device, narrow, enabled=bool(narrow), cache_enabled=False),
    ):
        traced = make_fx(function, pre_dispatch=composite)(*examples)
    traced.graph.eliminate_dead_code()
    graph = before.graph
    copies = dict(
        zip(traced.graph.find_nodes(op="placeholder"), (x for x, _ in inputs), strict=True)
    )
    given = set(copies)
    with graph.inserting_before(before):
        result = graph.graph_copy(traced.graph, copies)
    for original, copy in copies.items():
        if original not in given:
            copy.meta = before.meta | {
                key: original.meta.get("val") for key in {"val", "example_value"} & {*before.meta}
            }
    return result


def _replace(old: fx.Node, new: fx.Node) -> None:
    """An exported program knows its results by their names."""
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    new.name = old.name


def _laid_out(x: Tensor, order: Sequence[int]) -> Tensor:
    """Later nodes may take views that only the original's order of axes in memory allows."""
    if list(order) == sorted(order):
        return x.contiguous()
    return x.permute(*order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])


def _takes_any_layout(node: fx.Node) -> bool:
    """Whether its users, perhaps through views, work on any strides and do not pass them on."""
    return all(
        user.target in ("contiguous", torch.nn.functional.linear)
        or (user.target in ("transpose", "permute", "reshape") and _takes_any_layout(user))
        for user in node.users
    )


def _fix_head_sizes(recording: Recording) -> None:
    """Makes the numbers of heads and the head dims static, since they are compiled in."""
    if not (sizes := recording.mode.shape_env) or not sizes.var_to_range:
        return
    # The user may have marked some sizes as ones that must stay dynamic.
    marked = {
        symbol
        for x in sizes.tracked_fakes or ()
        for axis, constraint in enumerate(getattr(x.symbolic_context, "constraint_sizes", ()))
        if constraint
        and not constraint.warn_only
        and isinstance(size := x.fake.shape[axis], SymInt)
        for symbol in size.node.expr.free_symbols
    }
    sketcher = Sketcher(recording, {}, is_guarded=True, as_example=True)
    arrays = [
        (cast(Tensor, sketcher.named[int(name)][1]), order)
        for found in match(sketcher.sketch)[0]
        for name, order in (
            (found["result"], found["order"]),
            *((x["name"], x["order"]) for x in (found["q"], found["k"], found["v"])),
        )
        if name.isdigit()
    ]
    for step in recording.steps:
        if step.node.target is torch.ops.higher_order.flex_attention:
            arrays += [(x.tensor, [0, 1, 2, 3]) for x in step.operands[:3]]
    for x, order in arrays:
        shape = cast(Sequence[int | SymInt], x.shape)
        for size in (shape[axis] for axis in (*order[1:-2], order[-1])):
            if (
                isinstance(size, SymInt)
                and size.node.has_hint()
                and marked.isdisjoint(size.node.expr.free_symbols)
            ):
                int(size)


def _obstacle_to(found: Found, sketcher: Sketcher) -> str | None:
    names = [*inputs_of(found), found["result"]]
    if any(not name.isdigit() for name in names[:-1]):
        return "one of its arrays is overwritten in place, or lies within another op"
    step = sketcher.steps[found["result"]]
    if step.results[0].node is not step.node:
        return f"it lies within {step.node.name}"
    if step.results[0].tensor.requires_grad and step.results[0] in sketcher.cut_off:
        return "a part of it is computed without gradients"
    if step.results[0].tensor.device.type not in DEVICES:
        return f"its tensors are on {step.results[0].tensor.device.type}"
    if any(
        type(sketcher.named[int(name)][1]).__name__ not in ("FakeTensor", "SymInt")
        for name in names[:-1]
    ):
        return "one of its tensors is of a subclass"
    if any(getattr(sketcher.named[int(x)][1], "requires_grad", False) for x in tables_of(found)):
        return "its score function reads a tensor that needs a gradient"
    return None


def _take(
    found: Found,
    sketcher: Sketcher,
    recording: Recording,
    new: dict[fx.Node, fx.Node],
    is_guarded: bool,
) -> None:
    step, names = sketcher.steps[found["result"]], inputs_of(found)
    like = step.results[0].tensor
    own = {*found["between"], found["result"]}
    dropout = 1 - math.prod(1 - sketcher.dropouts.get(name, 0) for name in own)
    dtype = like.dtype if sketcher.autocasts(own) else _DTYPES[found["type"]]
    infers = is_guarded and not like.requires_grad
    library = Tensors(dtype, like.device, dropout, infers)
    heads = [int(like.shape[axis]) if i else -1 for i, axis in enumerate(found["order"][:-2])]
    order = None if _takes_any_layout(step.node) else like.dim_order()

    inputs = [(new.get(node, node), x) for node, x in (sketcher.named[int(name)] for name in names)]
    # PyTorch cannot compile a view, within `inference_mode`, of a tensor from outside it.
    foreign = [
        like.is_inference() and isinstance(x, Tensor) and not x.is_inference() for _, x in inputs
    ]

    def attend(*arrays: Tensor) -> Tensor:
        arrays = tuple(
            x.clone() if copies else x for x, copies in zip(arrays, foreign, strict=True)
        )
        call = Call(found, library, dict(zip(names, arrays, strict=True)))
        out = call.run(heads).to(like.dtype)
        # Unlike a product's backward pass, that of attention reads its result.
        out = out.clone() if step.results[0].is_overwritten and not infers else out
        return _laid_out(out, order) if order else out

    made = _insert(recording, step.node, attend, inputs, composite=not is_guarded)
    new[step.node] = cast(fx.Node, made)
    _replace(step.node, new[step.node])


def _erase_unused(
    graph: fx.Graph,
    recording: Recording,
    sketcher: Sketcher,
    spent: set[fx.Node],
    pinned: Container[str],
) -> None:
    """Erases the `spent` nodes, which may work in place or be random, and what only they needed."""
    # A node that gives a tensor without any step gives one that it was given.
    pure = {
        x
        for x, result in recording.results.items()
        if x.op.startswith("call") and isinstance(result, Tensor)
    }
    pure -= {step.node for step in recording.steps}
    pure |= {step.node for step in sketcher.steps.values()}
    pure -= {step.node for step in recording.steps if step.op and step.op._schema.is_mutable}
    for node in reversed(graph.nodes):
        checks = node.target is torch.ops.aten._assert_tensor_metadata.default
        if (
            not node.users
            and node.name not in pinned
            and (node in spent or node in pure or (checks and node.args[0] in spent | pure))
        ):
            graph.erase_node(node)


def _take_flex(node: fx.Node, module: fx.GraphModule, recording: Recording) -> Finding:
    """PyTorch's op gives `out`, `lse` in base 2, and perhaps each row's greatest score."""
    if any(x.target is not operator.getitem or (x.args[1] == 2 and x.users) for x in node.users):
        return Finding(node.name, "its greatest scores are used")
    nodes = [x for x in node.all_input_nodes if x.op != "get_attr" or example_of(x) is not None]
    order = cast(Sequence[Tensor], recording.results[node])[0].dim_order()

    def attend(*values: object) -> tuple[Tensor, Tensor]:
        known = dict(zip(nodes, values, strict=True))
        given, _ = arguments_of(
            node, lambda x: known[x] if x in known else module.get_submodule(str(x.target))
        )
        # The seventh has options for PyTorch's kernel.
        out, lse = cast(Callable[..., tuple[Tensor, Tensor]], _flex.from_op)(*given[:6], *given[7:])
        return _laid_out(out, order), lse * math.log2(math.e)

    try:
        results = _insert(recording, node, attend, [(x, recording.results[x]) for x in nodes])
    except Error as error:
        return Finding(node.name, str(error))
    for user in list(node.users):
        if user.users:
            made = cast(Sequence[fx.Node], results)[cast(int, user.args[1])]
            recording.results[made] = recording.results[user]
            _replace(user, made)
        else:
            node.graph.erase_node(user)
    node.graph.erase_node(node)
    return Finding(node.name)


def _open_up(node: fx.Node, recording: Recording) -> None:
    """Replaces a function that has attention somewhere inside by its ops."""
    nodes = node.all_input_nodes

    def call(*values: object) -> object:
        args, kwargs = arguments_of(node, dict(zip(nodes, values, strict=True)).get)
        return cast(Callable[..., object], node.target)(*args, **kwargs)

    inputs = [(x, recording.results[x]) for x in nodes]
    made = _insert(recording, node, call, inputs, composite=True, autocasts=True)
    results = cast(Sequence[fx.Node | None], made)
    for user in list(node.users):
        user.replace_all_uses_with(results[cast(int, user.args[1])])  # type: ignore[arg-type]
        node.graph.erase_node(user)
    node.graph.erase_node(node)


def _may_attend(node: fx.Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    return (
        node.op.startswith("call")
        and bool(re.search("(?<!log_)softmax|attention|encoder_layer", name))
        and getattr(node.target, "namespace", "") != "raddle"
    )


def _rewrite_graph(module: fx.GraphModule, context: Context) -> list[Finding]:
    graph, (is_guarded, constants, pinned) = module.graph, context
    if not any(map(_may_attend, graph.nodes)):
        return []
    calls = functools.partial(graph.find_nodes, op="call_function")
    recording = record(graph, pinned)
    if recording and (layers := calls(target=torch.nn.functional.multi_head_attention_forward)):
        for node in layers:
            if all(user.target is operator.getitem for user in node.users):
                _open_up(node, recording)
        recording = record(graph, pinned)
    if not recording:
        return [Finding("the graph", "its nodes have no example values")]
    if is_guarded:
        _fix_head_sizes(recording)
    sketcher = Sketcher(recording, constants, is_guarded)
    attentions, left = match(sketcher.sketch)
    places = {node.name: i for i, node in enumerate(graph.nodes)}
    suspects = [node.name for node in graph.nodes if node.users and _may_attend(node)]
    findings = [Finding(sketcher.steps[name].node.name, reason) for name, reason in left.items()]
    spent: set[fx.Node] = set()
    new: dict[fx.Node, fx.Node] = {}
    for found in attentions:
        reason = _obstacle_to(found, sketcher)
        if reason is None:
            try:
                _take(found, sketcher, recording, new, is_guarded)
                spent |= {sketcher.steps[x].node for x in found["between"] if x in sketcher.steps}
            except GuardOnDataDependentSymNode:
                reason = "its layout depends on a size that is known only from data"
        findings.append(Finding(sketcher.steps[found["softmax"]].node.name, reason))
    if new:
        _erase_unused(graph, recording, sketcher, spent, pinned)
    recording.results |= {made: recording.results[old] for old, made in new.items()}
    for node in calls(target=torch.ops.higher_order.flex_attention):
        findings.append(_take_flex(node, module, recording))
    named = {finding.name for finding in findings}
    findings += [
        Finding(name, "it lies within an op or a transform that Raddle cannot look into")
        for name in suspects
        if name not in named
    ]
    module.recompile()
    return sorted(findings, key=lambda finding: places[finding.name])


def _has_gradients(graph: fx.Graph) -> bool:
    made = [example_of(node) for node in graph.nodes if node.op.startswith("call")]
    return any(isinstance(x, Tensor) and x.grad_fn for x in made)


def rewrite(module: fx.GraphModule, context: Context) -> list[Finding]:
    """Changes `module` and the graphs in it, such as those of checkpointed regions."""
    root, *regions = (x for x in module.modules() if isinstance(x, fx.GraphModule))
    findings = _rewrite_graph(root, context)
    for region in regions:
        # A region's graph does not say that it lies within `enable_grad`, but its examples do.
        with torch.set_grad_enabled(torch.is_grad_enabled() or _has_gradients(region.graph)):
            findings += _rewrite_graph(region, Context(context.is_guarded))
    return findings
