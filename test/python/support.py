"""Arrays on each backend, an oracle that shares nothing with Raddle, and the tools."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import raddle

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
BIN = Path(raddle.__file__).parents[2] / "bin"
LIMITS = {"bfloat16": 6e-3, "float16": 1e-3, "float32": 2e-5, "float64": 1e-12}
HALVES = [bfloat16, np.float16]


@functools.cache
def gpu_problem():
    """Why GPU tests cannot run, or None."""
    try:
        raddle._native.gpu_target(0)
        import torch
    except (raddle.Error, ImportError) as error:
        return f"needs an H100 and PyTorch: {error}"
    return None if torch.cuda.is_available() else "PyTorch sees no GPU"


def to_torch(array):
    import torch

    array = np.array(array, order="C")
    if array.dtype == bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def wide(array):
    """Any backend's array, as NumPy's f64."""
    return (
        array.astype(np.float64) if isinstance(array, np.ndarray) else array.double().cpu().numpy()
    )


@dataclass
class Backend:
    on_gpu: bool
    as_gpu: bool = False
    plans: str = "sm_90a"
    """The GPU that it is, or whose plans it runs."""

    def put(self, array):
        return to_torch(array).cuda() if self.on_gpu else array

    def normal(self, rng, shape, dtype, scale=1):
        return self.put((rng.standard_normal(shape, np.float32) * scale).astype(dtype))

    def nans(self, shape, dtype):
        return self.put(np.full(shape, np.nan, dtype))

    def broadcast(self, array, shape):
        return array.expand(shape) if self.on_gpu else np.broadcast_to(array, shape)

    def compile(self, text):
        return raddle.compile(text, self.plans if self.on_gpu else "cpu")


def dtype_name(array):
    return str(array.dtype).removeprefix("torch.")


def nans_like(array, shape, dtype=None):
    if isinstance(array, np.ndarray):
        return np.full(shape, np.nan, dtype or array.dtype)
    return array.new_full(shape, np.nan, dtype=dtype and getattr(sys.modules["torch"], dtype))


def mask_of(window):
    """None is no mask, 0 is causal, and more is a window."""
    if window is None:
        return None
    return raddle.mask.window(window) if window else raddle.mask.causal()


def exact_attention(q, k, v, window=None, scale=None, q_start=None):
    q, k, v = wide(q), wide(k), wide(v)
    (batch, heads, lq, dim), lk = q.shape, k.shape[2]
    k, v = (np.repeat(x, heads // max(x.shape[1], 1), axis=1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * (dim**-0.5 if scale is None else scale)
    if window is not None:
        start = lk - lq if q_start is None else q_start
        starts = start.tolist() if hasattr(start, "tolist") else [start] * batch
        ahead = np.arange(lk) - np.arange(lq)[:, None]
        for b, first in enumerate(starts):
            seen = (ahead <= first) & (ahead > first - window if window else True)
            scores[b] = np.where(seen, scores[b], -np.inf)
    top = scores.max(axis=3, keepdims=True, initial=-1e300)
    weights = np.exp(scores - top)
    total = weights.sum(axis=3, keepdims=True)
    with np.errstate(divide="ignore"):
        return weights @ v / np.where(total == 0, 1, total), (top + np.log(total))[..., 0]


def angles(positions, pairs):
    """The tables `cos` and `sin` of a rope."""
    turns = np.outer(np.arange(positions), 10000.0 ** -np.linspace(0, 1, pairs))
    return np.cos(turns).astype(np.float32), np.sin(turns).astype(np.float32)


def exact_rope(x, cos, sin, positions, interleaved=False):
    """Each pair is a complex number, and is multiplied by one of size 1."""
    x, pairs = wide(x), cos.shape[1]
    turn = (wide(cos) + 1j * wide(sin))[wide(positions).astype(int)]
    turn = turn[:, None] if x.ndim == 3 else turn[..., None, :, :]
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    product = (x[..., real] + 1j * x[..., imaginary]) * turn
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


def assert_close(actual, expected, limit=None):
    """The whole is within the type's limit of relative error, and each row within twice that."""
    limit = limit or LIMITS[dtype_name(actual)]
    assert tuple(actual.shape) == expected.shape
    difference = wide(actual) - expected
    assert np.linalg.norm(difference) <= limit * np.linalg.norm(expected)
    rows, sizes = (np.linalg.norm(x, axis=-1) for x in (difference, expected))
    # Below 2^-14, rounding to f16 is off by up to 2^-25 however small the value.
    rounding = 2.0**-25 * expected.shape[-1] ** 0.5 if dtype_name(actual) == "float16" else 0
    # A few channels may all be near 0 by chance, which makes their relative error meaningless.
    assert expected.shape[-1] < 32 or np.all(rows <= 2 * limit * sizes + rounding * (sizes > 0))


def check_attention(q, k, v, window=None, out=None, **options):
    """Runs into NaN-filled outputs, compares both with the oracle, and returns them."""
    rows = tuple(q.shape[:3])
    out = nans_like(q, (*rows, v.shape[3])) if out is None else out
    lse = nans_like(q, rows, "float64" if dtype_name(q) == "float64" else "float32")
    raddle.attention(q, k, v, mask=mask_of(window), return_lse=True, out=(out, lse), **options)
    meaning = {name: options[name] for name in ("scale", "q_start") if name in options}
    exact_out, exact_lse = exact_attention(q, k, v, window, **meaning)
    assert_close(out, exact_out)
    np.testing.assert_allclose(wide(lse), exact_lse, rtol=2e-5, atol=1e-4)
    return out, lse


def launches_of(function, *arguments):
    before = raddle.stats().launches
    return function(*arguments), raddle.stats().launches - before


def run(*command, fails=False, **environment):
    """Runs a command and returns all that it printed. A crash is never an accepted failure."""
    done = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        errors="replace",
        timeout=500,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
    )
    assert done.returncode == int(fails), done.stdout + done.stderr
    return done.stdout + done.stderr


def tool(name, *arguments, **options):
    return run(BIN / name, *arguments, **options)


def check_with_the_reference(backend, tmp_path, text, inputs, *more):
    (tmp_path / "f.mlir").write_text(text)
    flags = [f"--target={backend.plans if backend.on_gpu else 'cpu'}"]
    for i, given in enumerate(inputs):
        if isinstance(given, np.ndarray):
            np.save(tmp_path / f"{i}.npy", given)
        flags.append(
            f"--input={tmp_path}/{i}.npy" if isinstance(given, np.ndarray) else f"--input={given}"
        )
    plans = [f"--plan-for={backend.plans}"] if backend.as_gpu else []
    return tool("raddle-run", tmp_path / "f.mlir", "--check", *flags, *plans, *more)


def python(code, **environment):
    return run(sys.executable, "-c", code, **environment)


def attention_program(dim, dtype="bf16", mask="", plan="", options=""):
    """A graph with two heads; `mask` is the rest of a mask op, such as "window 5"."""
    t, lse = f"tensor<?x2x?x{dim}x{dtype}>", f"tensor<?x2x?x{'f64' if dtype == 'f64' else 'f32'}>"
    return f"""func.func @f(%q: {t}, %k: {t}, %v: {t}) -> ({t}, {lse}) {{
      {mask and f"%m = raddle.mask.{mask}"}
      %out, %lse = raddle.attention %q, %k, %v {mask and "mask(%m)"} {options}
          {plan and f"plan(#raddle.plan<{plan}>)"} : {t}, {t}, {t} -> {t}, {lse}
      return %out, %lse : {t}, {lse}
    }}"""
