"""The backend for `torch.compile`, and the same rewrite for a `torch.export` program."""

import collections
import copy
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, fx
from torch.export import ExportedProgram

from raddle._native import Error
from raddle._raising.found import Finding

_MOST_FINDINGS = 10_000


class Backend:
    """For `torch.compile(model, backend=...)`: Raddle takes attention, and Inductor the rest."""

    def __init__(self) -> None:
        self.findings: collections.deque[Finding] = collections.deque(maxlen=_MOST_FINDINGS)
        """What became of each attention in the graphs that it has compiled, the latest last."""
        self.__name__ = "raddle"

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[object],
        *,
        mode: str | None = None,
        options: Mapping[str, object] | None = None,
    ) -> Callable[..., object]:
        """`mode` and `options` are Inductor's."""
        from torch import _inductor

        from raddle.torch._rewriting import Context, rewrite

        findings = rewrite(module, Context(is_guarded=True))
        settings = {**_inductor.list_mode_options(mode or "default"), **(options or {})}
        settings = {name.replace("-", "_"): value for name, value in settings.items()}
        compiled: Callable[..., object] = _inductor.compile(module, inputs, settings)  # type: ignore[arg-type]
        # Dynamo may have given this graph up, to trace it again.
        self.findings += findings
        return compiled


backend = Backend()
"""The one that `backend="raddle"` names."""


def raise_attention(program: ExportedProgram) -> tuple[ExportedProgram, list[Finding]]:
    """A program in which Raddle computes the attention, and what became of each.

    It shares its weights with `program`, which stays as it is.
    """
    from raddle.torch._rewriting import Context, rewrite

    if not isinstance(program, ExportedProgram):
        raise Error(f"program must come from torch.export, got {type(program).__name__}")
    module = copy.deepcopy(program.graph_module)
    lifted = program.graph_signature.inputs_to_lifted_tensor_constants
    constants = {
        name: x for name, key in lifted.items() if isinstance(x := program.constants[key], Tensor)
    }
    signatures = [x.signature for x in program.module_call_graph if x.signature]
    pinned = {x.name for own in signatures for x in (*own.inputs, *own.outputs)}
    findings = rewrite(module, Context(False, constants, pinned))
    changed = ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=copy.deepcopy(program.graph_signature),
        state_dict=program.state_dict,
        range_constraints=dict(program.range_constraints),
        module_call_graph=copy.deepcopy(program.module_call_graph),
        example_inputs=program.example_inputs,
        constants=program.constants,
        verifiers=program.verifiers,
    )
    return changed, findings
