"""The words in which GPU kernels report bad data."""

import os

from raddle import _native

_words: dict[int, int] = {}


def word_for(device: int) -> int:
    if device not in _words:
        _words.setdefault(device, _native.gpu_new_status(device))
    return _words[device]


def checks_every_call() -> bool:
    return os.environ.get("RADDLE_CHECK") == "1"


def check() -> None:
    """Waits for the GPUs, then raises the first fault in their calls' data, and clears it."""
    for device, word in list(_words.items()):
        _native.gpu_check(device, word)
