"""The one place that decides whether a tensor of PyTorch's is memory that a kernel may use.

A tensor's address says little: a subclass may stand for something else, a transform may carry more
beside it, and a tracer would miss the kernel. Only `check_plain` lets a tensor through. A repeated
call skips it if its `facts` are those of a call that passed, and `is_intercepted` is false.
"""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad

from raddle._arguments.alignment import ROW_ALIGNMENT
from raddle._native import Error

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias

# The types whose meaning PyTorch fixes. Any other takes `check_plain` at each call.
ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
# A CausalBias stands for a mask, and its memory is never filled.
_CAUSAL_BIAS = "torch.nn.attention.bias", "CausalBias"
# PyTorch no longer has `torch.jit.trace`, and may drop this too.
_is_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", bool)
_MODES = torch._C._TorchDispatchModeKey


def facts(x: Tensor) -> Hashable:
    """All that `check_plain` and a compiled call depend on, for a tensor of an ordinary type.

    For a tensor without strides or storage, PyTorch raises a RuntimeError here.
    """
    storage = x.untyped_storage()
    address, size = x.data_ptr(), storage.nbytes()
    # Without memory, a tensor's address is its offset.
    is_null = address <= size and not storage.data_ptr()
    refused = is_null or x.is_neg() or (x.requires_grad and is_grad_enabled())
    # A number is quicker to make, to hash and to compare than a `torch.device`.
    device = x.get_device() if x.is_cuda else -1 if x.is_cpu else x.device
    return x.dtype, x.shape, x.stride(), device, not address % ROW_ALIGNMENT, refused or size


def _traces_before_dispatch() -> bool:
    return bool(torch._ops._len_torch_dispatch_stack_pre_dispatch())


def is_watched() -> bool:
    """Whether a tracer or a dispatch mode is running, which sees a call only as a custom op."""
    return bool(
        _len_torch_dispatch_stack()
        or _is_tracing()
        or (_len_torch_function_stack() and _traces_before_dispatch())
    )


def is_intercepted() -> bool:
    """Whether anything is running that can give a tensor of an ordinary type another meaning."""
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active() or is_watched()


def is_causal_bias(x: object) -> TypeGuard["CausalBias"]:
    return any((kind.__module__, kind.__name__) == _CAUSAL_BIAS for kind in type(x).__mro__)


def _refuse_what_is_running(name: str, x: Tensor) -> None:
    if _is_tracing() or _traces_before_dispatch() or torch._C._get_dispatch_mode(_MODES.PROXY):
        raise Error(
            "PyTorch is tracing, and would not record this call; use its form in raddle.torch"
        )
    if torch._C._functorch.is_functorch_wrapped_tensor(x) or torch._is_functional_tensor(x):
        raise Error(
            f"{name} belongs to a transform of torch.func, such as vmap or jvp, which Raddle does "
            "not support"
        )
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
        raise Error(f"{name} has a forward-mode tangent, and Raddle computes no such derivatives")


def _check_subclass(name: str, x: Tensor) -> None:
    kind = type(x).__name__
    if is_causal_bias(x):
        raise Error(
            f"{name} is a {kind}, which holds no values; pass mask=raddle.mask.causal(), or give "
            "it to raddle.torch.scaled_dot_product_attention"
        )
    refusal = (
        f"{name} is a {kind}, whose elements are not plain memory; pass the tensor that holds them"
    )
    with torch._C.DisableTorchFunctionSubclass():
        try:
            has_memory = x.untyped_storage().device.type != "meta" and (
                x.untyped_storage().data_ptr() or not x.numel()
            )
        except RuntimeError:
            has_memory = False
        if not has_memory and not (
            x.is_meta and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
        ):
            raise Error(refusal)
    try:
        # A subclass that changes what its tensors mean answers with other memory.
        meant = torch.detach(x)
    except (RuntimeError, TypeError) as error:
        raise Error(refusal) from error
    with torch._C.DisableTorchFunctionSubclass():
        if not isinstance(meant, Tensor) or _place(meant) != _place(x):
            raise Error(refusal)


def _place(x: Tensor) -> Hashable:
    return x.data_ptr(), x.dtype, x.shape, x.stride()


def needs_gradient(name: str) -> str:
    return (
        f"{name} needs a gradient, and Raddle computes none for it; use torch.no_grad() or detach "
        "it. Autograd works with attention, merge and rope in raddle.torch"
    )


def check_plain(name: str, x: Tensor) -> None:
    """Raises an error that names the cause, unless `x` is its memory and no more."""
    if x.requires_grad and is_grad_enabled():
        raise Error(needs_gradient(name))
    _refuse_what_is_running(name, x)
    if x.layout is not torch.strided or x.is_nested or x.is_neg() or x._is_zerotensor():
        raise Error(f"{name} must be a plain strided tensor")
    if type(x) not in ORDINARY_TYPES:
        _check_subclass(name, x)
    last = x.storage_offset() + sum(
        (n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)
    )
    if x.numel() and (last + 1) * x.element_size() > x.untyped_storage().nbytes():
        raise Error(f"{name} reaches past the end of its storage, which was freed or made smaller")
