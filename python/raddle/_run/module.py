"""Compiled modules."""

import os
import re
import warnings
from typing import NamedTuple

from raddle import _native
from raddle._native import Error
from raddle._run.compiling import Source, compile_source
from raddle._run.function import Function
from raddle._run.targets import check_target, chosen_multiprocessors, chosen_plans, chosen_target

_READ = "for a file, pass Path(...).read_text()"


class Module:
    """Compiled functions: `module.name(...)`, or `module["any name"](...)`.

    Keep it for as long as its work runs on a GPU, or a captured graph may replay that work.
    """

    def __init__(self, info: "_native.ModuleInfo", source: Source | None = None) -> None:
        self._source = source
        owner, self._target, functions = info
        self._functions = {function[1]: Function(owner, function) for function in functions}

    def __getitem__(self, name: str) -> Function:
        if name not in self._functions:
            raise Error(f"the module has no function {name!r}; it has {', '.join(self._functions)}")
        return self._functions[name]

    def __getattr__(self, name: str) -> Function:
        if name == "_functions":
            raise AttributeError(name)
        try:
            return self[name]
        except Error as error:
            raise AttributeError(str(error)) from None

    def __dir__(self) -> list[str]:
        return list(self._functions)

    def __repr__(self) -> str:
        return f"<raddle module for {self._target}: {', '.join(self._functions)}>"


def _default_target() -> tuple[str, int | None]:
    """With its GPU, if it has one."""
    try:
        device = _native.gpu_in_use()
        return "cpu" if device is None else _native.gpu_target(device), device
    except Error as error:
        message = f"compiling for the CPU, because {error}. Pass target='cpu' to choose it."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return "cpu", None


def compile(
    mlir_text: str | bytes,
    target: str | None = None,
    *,
    plan_for: str | None = None,
    multiprocessors: int | None = None,
) -> Module:
    """Compiles a program for `target`: by default RADDLE_TARGET, else the GPU that is in use.

    Without a GPU the default is the CPU; with one that cannot be used, it is so with a warning.
    With the CPU as the target, `plan_for` names another target whose plans to run. A GPU's plans
    fill `multiprocessors`: by default RADDLE_MULTIPROCESSORS, else those of the GPU that gave the
    target, else 132.
    """
    if not isinstance(mlir_text, str | bytes):
        raise Error(f"mlir_text must be a program's text, got {type(mlir_text).__name__}; {_READ}")
    if isinstance(mlir_text, str):
        mlir_text = mlir_text.encode(errors="replace")
    if re.fullmatch(rb"[^\n{]*\.mlir", mlir_text):
        raise Error(f"mlir_text looks like a path; {_READ}")
    check_target("target", target)
    check_target("plan_for", plan_for)
    named = target or chosen_target() or (plan_for and "cpu")
    target, gpu = (named, None) if named else _default_target()
    plan_for = plan_for or chosen_plans(target)
    count = chosen_multiprocessors(plan_for or target, gpu, multiprocessors)
    source = Source(mlir_text, "<text>", target, plan_for, count)
    return Module(compile_source(source, gpu), source)


def _encoded(path: str | bytes | os.PathLike[str]) -> bytes:
    if not isinstance(path, str | bytes | os.PathLike) or b"\0" in os.fsencode(path):
        raise Error(f"path must be a file's path, got {path!r}")
    return os.fsencode(path)


def save(module: Module, path: str | bytes | os.PathLike[str]) -> None:
    """Writes a module from `compile` as a shared object, for `load`, `raddle-run` or C.

    It needs a system linker. The file is replaced whole, or left as it was.
    """
    if not isinstance(module, Module):
        raise Error(f"module must come from raddle.compile, got {type(module).__name__}")
    if module._source is None:
        raise Error("this module was loaded from a file; copy that file instead")
    _native.compile_to_file(_encoded(path), *module._source)


def load(path: str | bytes | os.PathLike[str]) -> Module:
    """Loads a shared object from `save` or `raddle-compile`. Load only code that you trust."""
    return Module(_native.load(_encoded(path)))


class Stats(NamedTuple):
    """Counts since the process started."""

    compiles: int
    """Programs compiled."""
    cache_hits: int
    """Programs found in the disk cache instead."""
    launches: int
    """Kernels launched."""


def stats() -> Stats:
    """A snapshot of this process's counts."""
    return Stats(*_native.counts())
