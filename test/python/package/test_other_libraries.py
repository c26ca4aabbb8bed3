"""Arrays of JAX and CuPy: what may be written, in what order, and for how long they must live."""

import os
import warnings
import weakref

import numpy as np
import pytest

import raddle
from support import assert_close, exact_attention, python

# Otherwise JAX takes most of the GPU's memory, which other tests share.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

SLEEP = 400_000_000


def normal(count):
    return np.random.default_rng(0).standard_normal((count, 1, 2, 300, 64)).astype(np.float16)


def test_writing_an_array_of_jaxs_warns():
    # In a process of its own, since one that has started JAX's threads must not fork.
    printed = python(
        """
import jax.numpy as jnp, pytest, raddle, warnings
x = jnp.ones((1, 1, 2, 8))
with pytest.warns(UserWarning, match="k_cache is a JAX array and is written in place"):
    raddle.append_kv(jnp.zeros((1, 1, 4, 8)), None, x, None, 0)
for call in (raddle.attention, raddle.jit(raddle.attention)):
    with pytest.warns(UserWarning, match="out is a JAX array"):
        call(x, x, x, out=jnp.zeros_like(x))
warnings.simplefilter("error")
out = raddle.attention(x, x, x)
print(type(out) is type(x), round(float(out.mean()), 3))
""",
        JAX_PLATFORMS="cpu",
    )
    assert "True 1.0" in printed


@pytest.mark.parametrize("dtype", ["uint32", "uint64", "int16", "uint8"])
def test_lengths_of_any_integer_type(backend, dtype):
    q, k, v = normal(3)
    out = raddle.attention(
        *map(backend.put, (q, k, v)), kv_lengths=backend.put(np.array([200], dtype))
    )
    assert_close(out, exact_attention(q, k[:, :, :200], v[:, :, :200])[0])


@pytest.mark.gpu
@pytest.mark.parametrize("on_side", [False, True])
def test_jax_needs_no_out_and_its_arrays_live_until_the_kernel_has_run(on_side):
    import jax.numpy as jnp
    import torch

    given, side = normal(3), torch.cuda.Stream()
    expected, options = exact_attention(*given)[0], {"stream": side} if on_side else {}
    # A kernel's first launch, ours or JAX's, waits for the GPU.
    raddle.attention(*(jnp.asarray(x) for x in given), **options)
    jnp.full_like(given[0], np.nan).block_until_ready()
    arrays = [jnp.asarray(x) for x in given]
    alive = weakref.ref(arrays[2])
    with torch.cuda.stream(side if on_side else None):
        torch.cuda._sleep(SLEEP)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        out = raddle.attention(*arrays, **options)
    del arrays
    assert alive() is not None
    scribbles = [jnp.full_like(given[0], np.nan) for _ in range(8)]
    assert type(out) is type(scribbles[0])
    assert_close(np.asarray(out + 0), expected)
    raddle.check()
    assert alive() is None


@pytest.mark.gpu
def test_cupys_keys_are_ordered_on_the_stream_of_pytorchs_queries():
    import cupy
    import torch

    q, k, v = normal(3)
    queries, keys, values = torch.tensor(q).cuda(), cupy.asarray(k), cupy.asarray(v)
    theirs, ours = cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()
    for _ in range(2):
        late = cupy.zeros_like(values)
        cupy.copyto(cupy.empty_like(values), values)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(theirs.ptr)):
            torch.cuda._sleep(SLEEP)
        with theirs, torch.cuda.stream(ours):
            cupy.copyto(late, values)
            out = raddle.attention(queries, keys, late)
        ours.synchronize()
        assert_close(out, exact_attention(q, k, v)[0])


@pytest.mark.gpu
def test_cupy_needs_no_stream_and_no_out(scratch_taken):
    import cupy

    for step, stream in enumerate([cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)] * 2):
        given = normal(3) * (step + 1) / 4
        with stream:
            # The forced route takes scratch even for so small a call.
            out = raddle.attention(*cupy.asarray(given), mask=raddle.mask.causal(), route="tiled")
            assert_close(out.get(), exact_attention(*given, 0)[0])
    assert min(scratch_taken) > 0


@pytest.mark.gpu
def test_pytorchs_tensors_outlive_a_call_on_another_stream():
    import torch

    given, side = normal(3), torch.cuda.Stream()
    for _ in range(2):
        arrays = [torch.tensor(x).cuda() for x in given]
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(SLEEP)
        out = raddle.attention(*arrays, stream=side)
        del arrays
        scribbles = [torch.full_like(out, np.nan) for _ in range(8)]
        torch.cuda.synchronize()
        assert_close(out, exact_attention(*given)[0])
        del scribbles


@pytest.mark.gpu
def test_the_legacy_stream():
    import torch

    given = normal(3)
    for _ in range(2):
        out = raddle.attention(*torch.tensor(given).cuda(), mask=raddle.mask.causal(), stream=1)
        assert_close(out, exact_attention(*given, 0)[0])
