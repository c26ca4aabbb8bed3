"""A model's experts as `raddle.moe`."""

import math
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Protocol

import torch

import raddle
import raddle.torch
from raddle._arguments.views import View
from raddle._native import Error
from raddle._tracing import Region, Traced
from raddle.hf._layouts import Layout
from raddle.torch._calls import autocast

# Each formula takes its functions as `m`, so that it can be both tried in PyTorch and traced.
_Formula = Callable[..., Traced]
_TORCH = SimpleNamespace(
    sigmoid=torch.sigmoid,
    erf=torch.erf,
    tanh=torch.tanh,
    clamp=torch.clamp,
    maximum=torch.clamp_min,
    minimum=torch.clamp_max,
)
_PLAIN: list[_Formula] = [
    lambda m, x: x * m.sigmoid(x),
    lambda m, x: x / 2 * (1 + m.erf(x * math.sqrt(0.5))),
    lambda m, x: x / 2 * (1 + m.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    lambda m, x: m.maximum(x, 0.0),
    lambda m, x: m.maximum(x, 0.0) * m.maximum(x, 0.0),
]


class _Experts(Protocol):
    """The attributes that `transformers` gives every module of experts."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    _raddle_activation: tuple[object, str]

    def act_fn(self, x: torch.Tensor, /) -> torch.Tensor: ...
    def _apply_gate(self, x: torch.Tensor, /) -> torch.Tensor: ...


def _numbers_of(module: _Experts) -> tuple[object, ...]:
    return tuple(
        getattr(module, name, getattr(module, f"swiglu_{name}", default))
        for name, default in (("alpha", 1.0), ("limit", None))
    )


def _gated_formulas(module: _Experts) -> list[_Formula]:
    formulas: list[_Formula] = [lambda m, gate, up, f=f: f(m, gate) * up for f in _PLAIN]
    alpha, limit = _numbers_of(module)

    if isinstance(limit, int | float):

        def clamped(
            m: ModuleType | SimpleNamespace, gate: Traced, up: Traced, shift: float
        ) -> Traced:
            gate = m.minimum(gate, limit)
            return (m.clamp(up, -limit, limit) + shift) * gate * m.sigmoid(gate * alpha)

        formulas.append(
            lambda m, gate, up: (
                m.minimum(gate * m.sigmoid(gate), limit) * m.clamp(up, -limit, limit)
            )
        )
        formulas += [
            lambda m, gate, up, shift=shift: clamped(m, gate, up, shift) for shift in (1.0, 0.0)
        ]
    return formulas


def _find_activation(module: _Experts, dtype: torch.dtype) -> Region:
    """A class may gate in any way, so each known formula is tried against its own."""
    points = torch.linspace(-7, 7, 41, dtype=torch.float64, device="cpu").sinh()
    inputs = torch.cartesian_prod(points, points).unbind(1) if module.has_gate else (points,)
    if not module.has_gate:
        theirs = module.act_fn(points)
    elif getattr(module, "is_concatenated", True):
        theirs = module._apply_gate(torch.cat(inputs)[None])[0]
    else:
        theirs = module._apply_gate(torch.stack(inputs, 1).flatten()[None])[0]
    for formula in _gated_formulas(module) if module.has_gate else _PLAIN:
        if torch.allclose(formula(_TORCH, *inputs), theirs.double(), rtol=1e-6, atol=1e-6):
            return raddle.torch.trace_activation(
                lambda *x, f=formula: f(raddle.math, *x), dtype, gated=module.has_gate
            )
    raise Error(f"{type(module).__name__} has an activation that raddle.hf does not know")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _activation_text(module: _Experts, dtype: torch.dtype) -> str:
    return _find_activation(module, dtype).text


def _activation_of(module: _Experts, dtype: torch.dtype) -> Region:
    """It is kept on the module, where PyTorch can read it while it compiles."""
    key = dtype, getattr(module, "act_fn", None), *_numbers_of(module)
    known, text = getattr(module, "_raddle_activation", (None, ""))
    if known != key:
        text = _activation_text(module, dtype)
        if not torch.compiler.is_compiling():
            module._raddle_activation = key, text
    return Region(text, ())


def weight_names(has_gate: bool) -> tuple[str, str]:
    return "gate_up_proj" if has_gate else "up_proj", "down_proj"


def _matrices(module: _Experts, name: str, x: torch.Tensor) -> torch.Tensor | View[torch.Tensor]:
    """The weights of that name, as `[E,K,N]`."""
    layout: Layout | None = getattr(module, "_raddle_layout", None)
    if layout is None:
        _, w = autocast(x, getattr(module, name))
        return w if module.is_transposed else w.mT
    codes, scales = getattr(module, name + layout.codes), getattr(module, name + layout.scales)
    if name != "gate_up_proj" or not layout.block or codes.shape[1] // 2 % layout.block[0] == 0:
        return layout.view(codes, scales).mT
    # The gate was quantised alone, so its last block is short.
    halves = zip(codes.chunk(2, 1), scales.chunk(2, 1), strict=True)
    return raddle.concat([layout.view(*half).mT for half in halves])


def run_experts(
    module: _Experts,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    *more: object,
    **named: object,
) -> torch.Tensor:
    if more or named:
        extra = repr(next(iter(named))) if named else "a fourth argument"
        raise Error(f"the model gives its experts {extra}, which raddle.hf does not know")
    if getattr(module, "has_post_expert_norm", False):
        raise Error(f"{type(module).__name__} normalises each expert's result, which Raddle cannot")
    names = weight_names(module.has_gate)
    stored = [getattr(module, f"{name}_bias") for name in names if module.has_bias]
    x, *biases = autocast(hidden_states, *stored)
    b_in, b_out = biases or (None, None)
    gate = "first" if getattr(module, "is_concatenated", True) else "interleaved"
    out = raddle.torch.moe(
        x,
        _matrices(module, names[0], x),
        _matrices(module, names[1], x),
        top_k_weights,
        top_k_index,
        activation=_activation_of(module, x.dtype),
        gate=gate if module.has_gate else None,
        b_in=b_in,
        b_out=b_out,
    )
    # Under autocast, the eager code still sums the experts in the type of the rows.
    return out if x is hidden_states else out.to(hidden_states.dtype)
