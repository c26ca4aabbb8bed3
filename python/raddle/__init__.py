"""Raddle compiles attention for the CPU and for NVIDIA's H100, and runs it on your arrays."""

from raddle import mask
from raddle._attention import Plan, attention, plan
from raddle._module import Function, Module, Stats, compile, load, stats
from raddle._native import Error
from raddle._status import check

__version__ = "0.1.0"
__all__ = [
    "Error",
    "Function",
    "Module",
    "Plan",
    "Stats",
    "attention",
    "check",
    "compile",
    "load",
    "mask",
    "plan",
    "stats",
]
