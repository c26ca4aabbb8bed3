"""The words in which GPU kernels report bad data."""

import os

from raddle import _native
from raddle._native import Error
from raddle._run import streams

_words: dict[int, int] = {}


def word_for(device: int) -> int:
    if device not in _words:
        _words.setdefault(device, _native.gpu_new_status(device))
    return _words[device]


def is_switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value not in ("", "0", "1"):
        raise Error(f"{variable} is {value!r}, expected 0 or 1")
    return value == "1"


def checks_every_call() -> bool:
    return is_switched_on("RADDLE_CHECK")


def check_stream(device: int, stream: int) -> None:
    """Waits for a stream and raises its GPU's fault, unless a graph is capturing that stream."""
    _native.gpu_check_stream(device, word_for(device), stream)


def check() -> None:
    """Waits for the GPUs, then raises the first fault in their calls' data, and clears it."""
    for device, word in list(_words.items()):
        _native.gpu_check(device, word)
    streams.release()
