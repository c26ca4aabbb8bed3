from collections.abc import Callable, Hashable, Mapping
from typing import TypeAlias

_Pair: TypeAlias = tuple[int, int]
_Shape: TypeAlias = tuple[int, ...]
# Its address, its device, its DLPack type, its shape, its strides and its owner.
Array: TypeAlias = tuple[int, _Pair, _Pair, _Shape, _Shape, object]
_Inputs: TypeAlias = tuple[Array | int | float, ...]
# Its name, its DLPack type, its rank and whether it is written.
Parameter: TypeAlias = tuple[str, _Pair, int, int]
# Its address, its name, its number of inputs and its parameters.
FunctionInfo: TypeAlias = tuple[int, str, int, tuple[Parameter, ...]]
# Its owner, its target and its functions.
ModuleInfo: TypeAlias = tuple[object, str, tuple[FunctionInfo, ...]]

class Error(ValueError):
    code: str

def compile(
    text: str | bytes,
    name: str | None,
    target: str,
    plan_for: str | None,
    multiprocessors: int = 0,
    /,
) -> ModuleInfo: ...
def compile_to_file(
    path: bytes,
    text: str | bytes,
    name: str | None,
    target: str,
    plan_for: str | None,
    multiprocessors: int,
    /,
) -> None: ...
def remarks() -> str: ...
def prefer_ptxas(path: bytes, /) -> None: ...
def has_ptxas() -> bool: ...
def run_tool(*words: bytes) -> int: ...
def load(path: bytes, /) -> ModuleInfo: ...
def plan(
    text: str | bytes, target: str, plan_for: str | None, multiprocessors: int = 0, /
) -> str: ...
def find_attention(text: str | bytes, as_written: bool, /) -> str: ...
def prepare(function: int, inputs: _Inputs, /) -> tuple[int, tuple[_Shape, ...]]: ...
def call(
    function: int,
    inputs: _Inputs,
    outputs: tuple[Array, ...],
    workspace: int,
    workspace_bytes: int,
    stream: int,
    status: int,
    /,
) -> None: ...
def summarize(
    head: Hashable,
    arguments: tuple[object, ...],
    keywords: dict[str, object],
    arrays: list[object],
    places: dict[int, int] | None,
    facts_of: Mapping[type, Callable[..., Hashable] | None],
    other: Callable[[object], tuple[Hashable, tuple[object, ...]]],
    /,
) -> Hashable:
    """A key for `head` and the values of a call.

    None, numbers, text and tuples stand for themselves. A value whose type has a function in
    `facts_of` is an array. It stands for its place in `arrays`, and if it is new there, for what
    that function gives. For many arrays, `places` finds each by its id. Any other value stands for
    a part and a tuple of further values. If `facts_of` has None for its type, its `_summary` holds
    those two, and otherwise `other` gives them.
    """

def first_equal_addresses(arrays: list[object], /) -> bytes:
    """Has, for each array, the place of the first with its address."""

def remember(
    function: int, inputs: _Inputs, outputs: tuple[Array, ...], order: tuple[int, ...], /
) -> object: ...
def repeat(
    remembered: object,
    arrays: list[object],
    stream: int,
    workspace: object,
    workspace_bytes: int,
    status: int,
    /,
) -> None: ...
def settings() -> bytes: ...
def read_dlpack(capsule: object, /) -> tuple[int, _Pair, _Pair, _Shape, _Shape | None, bool]: ...
def gpu_in_use() -> int | None: ...
def gpu_target(device: int, /) -> str: ...
def gpu_multiprocessors(device: int, /) -> int: ...
def gpu_info(device: int, /) -> tuple[int, int, int, int]: ...
def gpu_allocate(device: int, size: int, stream: int, /) -> int: ...
def gpu_free(device: int, address: int, stream: int, /) -> None: ...
def gpu_new_status(device: int, /) -> int: ...
def gpu_check(device: int, status: int, /) -> None: ...
def gpu_check_stream(device: int, status: int, stream: int, /) -> None: ...
def gpu_mark(device: int, stream: int, /) -> object | None: ...
def gpu_has_passed(mark: object, /) -> bool: ...
def gpu_wait(mark: object, stream: int, /) -> None: ...
def counts() -> tuple[int, int, int]: ...
