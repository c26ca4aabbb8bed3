"""Raddle compiles attention and mixtures of experts for the CPU and for NVIDIA's GPUs."""

import importlib
from types import ModuleType

from raddle import mask, math
from raddle._arguments.protocols import ArrayLike
from raddle._arguments.views import Quantized, concat
from raddle._calls.attention import attention, merge
from raddle._calls.caches import append_kv, copy_kv, copy_slots, rope
from raddle._calls.experts import grouped_matmul, moe, moe_route
from raddle._calls.gradients import attention_grad
from raddle._calls.lists import top_keys
from raddle._calls.masks import build_mask
from raddle._calls.quantization import dequantize, quantize
from raddle._explaining.plans import OpPlan, Plan, SlowPath, explain, plan
from raddle._explaining.timing import Timing, benchmark
from raddle._native import Error
from raddle._raising.found import Finding, find_attention
from raddle._replay.jit import jit
from raddle._replay.work_lists import WorkList
from raddle._run.function import Function
from raddle._run.module import Module, Stats, compile, load, save, stats
from raddle._run.status import check
from raddle._tracing import table

__version__ = "0.1.0"
__all__ = [
    "ArrayLike",
    "Error",
    "Finding",
    "Function",
    "Module",
    "OpPlan",
    "Plan",
    "Quantized",
    "SlowPath",
    "Stats",
    "Timing",
    "WorkList",
    "append_kv",
    "attention",
    "attention_grad",
    "benchmark",
    "build_mask",
    "check",
    "compile",
    "concat",
    "copy_kv",
    "copy_slots",
    "dequantize",
    "explain",
    "find_attention",
    "grouped_matmul",
    "jit",
    "load",
    "mask",
    "math",
    "merge",
    "moe",
    "moe_route",
    "plan",
    "quantize",
    "rope",
    "save",
    "stats",
    "table",
    "top_keys",
]


def __getattr__(name: str) -> ModuleType:
    # Each of these needs a library of its own.
    if name in ("distributed", "hf", "onnx", "torch", "vllm"):
        return importlib.import_module(f"raddle.{name}")
    raise AttributeError(f"module 'raddle' has no attribute {name!r}")
