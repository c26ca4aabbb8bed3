"""Raddle as a backend of vLLM: `vllm serve MODEL --attention-backend CUSTOM`.

vLLM finds `register` through an entry point, and calls it in each of its processes.
"""

import os

from raddle.vllm._variants import Layer, Variant

__all__ = ["Layer", "Variant", "register"]

_EXPERTS = "VLLM_RADDLE_EXPERTS"


def register() -> None:
    """Offers Raddle's attention under the name CUSTOM, unless another plugin has taken that.

    With `VLLM_RADDLE_EXPERTS=1`, it also takes over the model's experts.
    """
    from vllm import envs
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, "raddle.vllm._backend.Chooser")
    if (wanted := os.environ.get(_EXPERTS, "0")) not in ("0", "1"):
        raise ValueError(f"{_EXPERTS} is {wanted!r}, expected 0 or 1")
    if wanted == "1":
        from raddle.vllm._experts import take_over

        # vLLM keys its cache of compiled models by the variables that it knows.
        envs.environment_variables[_EXPERTS] = lambda: True
        take_over()
