"""Computes an attention that the matcher has found, on PyTorch's tensors."""

import functools
import json
import math
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple, cast

import torch
from torch import SymInt, Tensor, fx

from raddle._calls.attention import Options
from raddle._calls.hidden_rows import HiddenRows, run_with_hidden_rows
from raddle._replay.recording import replayable
from raddle._tracing import Region
from raddle.torch import _ops
from raddle.torch._calls import _add_seed, _attention_op, _outermost_first


class _Settings(NamedTuple):
    """What a call of the op has beside its tensors."""

    mask: str
    mask_arrays: int
    score: str
    scale: float
    softcap: float | None
    hidden_rows: HiddenRows
    by_token: bool


@functools.lru_cache(maxsize=1024)
def _settings_of(text: str) -> _Settings:
    return _Settings(*json.loads(text))


def _empty_result(q: Tensor, v: Tensor, text: str) -> Tensor:
    (batch, heads, rows, _), channels = q.shape, v.shape[3]
    if not _settings_of(text).by_token:
        return q.new_empty((batch, heads, rows, channels))
    strides = rows * heads * channels, channels, heads * channels, 1
    return q.new_empty_strided((batch, heads, rows, channels), strides)


@replayable()
def _attend(
    text: str, q: Tensor, k: Tensor, v: Tensor, out: Tensor, bias: Tensor | None, *tables: Tensor
) -> Tensor:
    """With a shortcut of its own, a warm call builds no mask and no score function."""
    mask, count, score, scale, softcap, hidden_rows, _ = _settings_of(text)
    return run_with_hidden_rows(
        q,
        k,
        v,
        hidden_rows,
        out=out,
        mask=_ops.mask_of(mask, tables),
        score=Region(score, tuple(tables[count:])) if score else None,
        scale=scale,
        softcap=softcap,
        bias=bias,
        q_start=0,
    )


def _infer(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, tables: list[Tensor], text: str
) -> Tensor:
    return _attend(text, q, k, v, _empty_result(q, v, text), bias, *tables)


# Small models wait for the host. An op without gradients, and with few arguments, takes a fraction
# of the time that `raddle::attention` does.
_library = torch.library.Library("raddle", "FRAGMENT")
_library.define(
    "found_attention(Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor[] tables, str settings)"
    " -> Tensor"
)
_library.impl("found_attention", _infer, "CompositeExplicitAutograd")


def _share_tables(lowering: ModuleType) -> None:
    """Has Inductor store a mask or a bias once. By itself it computes one for each layer."""
    op = torch.ops.raddle.found_attention.default

    def constrain(node: fx.Node, *args: object) -> object:
        *_, bias, tables, _ = args
        for x in (bias, *cast(Sequence[object], tables)):
            if isinstance(x, lowering.TensorBox):
                x.realize()
        return lowering.constrain_to_fx_strides(node, *args)

    if op not in lowering.lowerings:
        lowering.make_fallback(op, constrain, warn=False)


def _fake(q: Tensor, k: Tensor, v: Tensor, bias: object, tables: object, text: str) -> Tensor:
    _ops.keep_slices_as_views("found_attention")
    if lowering := sys.modules.get("torch._inductor.lowering"):
        _share_tables(lowering)
    return _empty_result(q, v, text)


torch.library.register_fake("raddle::found_attention", _fake, lib=_library)


class Tensors:
    """The `Library` of PyTorch. With `infers`, it gives no gradients."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, dropout: float, infers: bool
    ) -> None:
        self._dtype, self._device, self._dropout = dtype, device, dropout
        self._infers = infers and not dropout

    def shape(self, x: Tensor) -> Sequence[int]:
        return x.shape

    def permute(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return x if list(order) == sorted(order) else x.permute(*order)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x.reshape(shape)

    def times(self, x: Tensor, factor: float) -> Tensor:
        return x.to(_ops.sums(x.dtype)) * factor

    def operand(self, x: Tensor) -> Tensor:
        x = x.to(self._dtype)
        return x if x.stride(-1) == 1 else x.contiguous()

    def table(self, x: Tensor | SymInt) -> Tensor:
        if not isinstance(x, Tensor):
            return torch.full((1,), x, dtype=torch.int64, device=self._device)
        x = x.to(self._device) if x.ndim else x.to(self._device).reshape(1)
        return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, options: Options, hidden_rows: HiddenRows
    ) -> Tensor:
        by_token = _outermost_first(q) == [0, 2, 1]
        if self._infers:
            mask, tables = _ops.flatten(options["mask"])
            score = cast(Region | None, options["score"]) or Region("", ())
            numbers = cast(float, options["scale"]), options["softcap"]
            settings = _Settings(
                mask, len(tables), _ops.one_line(score.text), *numbers, hidden_rows, by_token
            )
            given = options["bias"], [*tables, *score.tables], json.dumps(settings)
            return cast(Tensor, torch.ops.raddle.found_attention.default(q, k, v, *given))
        all_options: dict[str, object] = {
            **options,
            "dropout": self._dropout or None,
            "return_lse": True,
        }
        _add_seed(q, all_options)
        out, lse = _attention_op(q, k, v, all_options, by_token=by_token)
        if hidden_rows == "zero":
            return out
        has_keys = torch.full((), k.shape[2], device=self._device) > 0
        is_hidden = (lse == -math.inf).unsqueeze(-1) & has_keys
        if hidden_rows == "nan":
            return out.masked_fill(is_hidden, math.nan)
        means = v.mean(2, keepdim=True, dtype=_ops.sums(v.dtype)).to(out.dtype)
        return torch.where(is_hidden, means.repeat_interleave(q.shape[1] // v.shape[1], 1), out)
