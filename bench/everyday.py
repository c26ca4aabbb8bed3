"""Calls as models make them, through the SDPA drop-in, against PyTorch's back ends."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import raddle.torch
from bench.measure import Cell, compare, relative_error


class Shape(NamedTuple):
    model: str
    batch: int
    heads: int
    queries: int
    keys: int
    dim: int
    mask: str = ""
    dtype: torch.dtype = torch.bfloat16
    shortest: int = 0
    """With padding, lengths are uniformly random from this up to `keys`."""
    kv_heads: int | None = None
    value_dim: int | None = None


SHAPES = [
    Shape("ViT-B", 64, 12, 197, 197, 64),
    Shape("SigLIP", 16, 16, 729, 729, 72),
    Shape("Qwen-VL tower", 2, 16, 4096, 4096, 80),
    Shape("Phi-3", 4, 32, 2048, 2048, 96, "causal"),
    Shape("MiniLM", 256, 12, 128, 128, 32, "padding", torch.float16, shortest=16),
    Shape("BERT", 32, 12, 512, 512, 64, "padding", shortest=128),
    Shape("Whisper encoder", 8, 20, 1500, 1500, 64, dtype=torch.float16),
    Shape("Whisper cross", 32, 20, 1, 1500, 64, dtype=torch.float16),
    Shape("Swin windows", 2048, 6, 49, 49, 32, "bias"),
    Shape("T5", 16, 16, 512, 512, 64, "bias"),
    Shape("pair bias", 384, 4, 384, 384, 32, "bias"),
    Shape("Llama", 4, 32, 2048, 2048, 128, "booleans", shortest=1024),
    Shape("Llama", 4, 32, 2048, 2048, 128, "additive"),
    Shape("Llama", 1, 32, 256, 256, 128, "causal", kv_heads=8),
    Shape("SD1.5", 2, 8, 4096, 4096, 40, dtype=torch.float16),
    Shape("SD1.5", 2, 8, 256, 256, 160, dtype=torch.float16),
    Shape("SDXL cross", 2, 10, 4096, 77, 64, dtype=torch.float16),
    Shape("VAE", 1, 1, 4096, 4096, 512),
    Shape("Flux", 1, 24, 4608, 4608, 128),
    Shape("Wan", 1, 12, 32760, 32760, 128),
    Shape("DeepSeek", 1, 32, 4096, 4096, 192, "causal", value_dim=128),
    Shape("f32", 8, 12, 1024, 1024, 64, dtype=torch.float32),
]
PEERS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# So many rows, evenly spaced, are checked against f64.
CHECKED_ROWS = 256


def _mask(shape: Shape) -> Tensor | None:
    if shape.mask == "bias":
        sizes = 1, shape.heads, shape.queries, shape.keys
        return torch.randn(sizes, device="cuda", dtype=shape.dtype)
    if shape.mask in ("", "causal"):
        return None
    keys = torch.arange(shape.keys, device="cuda")
    causal = keys <= torch.arange(shape.queries, device="cuda")[:, None]
    if shape.mask == "additive":
        return torch.where(causal, 0, -3e38).to(shape.dtype)[None, None]
    lengths = torch.randint(shape.shortest, shape.keys + 1, (shape.batch, 1, 1, 1), device="cuda")
    return keys < lengths if shape.mask == "padding" else (keys < lengths) & causal


def _checked_rows(shape: Shape) -> slice:
    return slice(None, None, -(-shape.queries // CHECKED_ROWS))


def _exact(shape: Shape, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, at: int) -> Tensor:
    """The checked rows of head `at` of sequence `at`, in f64."""
    rows = _checked_rows(shape)
    scores = q[at, at, rows].double() @ k[at, at].double().T / math.sqrt(shape.dim)
    if shape.mask == "causal":
        mask = torch.ones(1, 1, shape.queries, shape.keys, device="cuda", dtype=torch.bool).tril()
    if mask is not None:
        own = mask[at, at].expand(shape.queries, -1)[rows]
        scores = scores.masked_fill(~own, -math.inf) if own.dtype == torch.bool else scores + own
    return scores.softmax(-1) @ v[at, at].double()


def cell(shape: Shape, rounds: int) -> Cell:
    def stored(length: int, heads: int, dim: int) -> Tensor:
        sizes = shape.batch, length, heads, dim
        return torch.randn(sizes, device="cuda", dtype=shape.dtype).transpose(1, 2)

    kv_heads, value_dim = shape.kv_heads or shape.heads, shape.value_dim or shape.dim
    q, k = stored(shape.queries, shape.heads, shape.dim), stored(shape.keys, kv_heads, shape.dim)
    v, mask = stored(shape.keys, kv_heads, value_dim), _mask(shape)
    causal, grouped = shape.mask == "causal", kv_heads != shape.heads

    def peer(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=causal, enable_gqa=grouped
            )

    contenders: dict[str, Callable[[], Tensor]] = {
        "raddle": lambda: raddle.torch.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, enable_gqa=grouped
        )
    }
    for name, backend in PEERS.items():
        # A back end warns of its reasons, and then raises, if it does not take the call.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                whole = peer(backend)
            except RuntimeError:
                continue
        contenders[name] = functools.partial(peer, backend)

    # The first and last heads are checked against f64, and all of them against a peer.
    exact = {at: _exact(shape, q, k, v, mask, at) for at in (0, -1)}
    checked = _checked_rows(shape)

    def error_of(result: Tensor) -> float:
        parts = [relative_error(result[at, at, checked], rows) for at, rows in exact.items()]
        return max(relative_error(result, whole.double()), *parts)

    heads = f"{shape.heads}/{kv_heads}" if grouped else shape.heads
    dim = f"{shape.dim}/{value_dim}" if shape.value_dim else shape.dim
    return compare(
        {
            "as in": shape.model,
            "B, H, Lq, Lk, D": f"{shape.batch}, {heads}, {shape.queries}, {shape.keys}, {dim}",
            "type": str(shape.dtype).removeprefix("torch."),
            "mask": shape.mask,
        },
        2 * (shape.dim + value_dim) * shape.batch * shape.heads * shape.queries * shape.keys,
        contenders,
        error_of,
        rounds,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for shape in SHAPES:
        yield cell(shape, rounds)
