"""Keeps `torch.compile` out of Raddle's own Python, which reads addresses and traces functions.

A plain call in compiled code therefore breaks the graph, and runs as it would outside.
"""

import sys
from collections.abc import Callable
from typing import TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., object])


def is_tracing() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def untraced(function: _Function) -> _Function:
    """Dynamo skips a frame that holds no tensor, but not the frames below it. So a function that
    takes no tensor must use this whether or not it `is_tracing`."""
    if "torch._dynamo" not in sys.modules:
        return function
    return cast(_Function, sys.modules["torch"].compiler.disable(function))
