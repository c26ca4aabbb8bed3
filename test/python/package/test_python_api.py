"""Arguments, errors, plans and counts of the Python package."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from support import (
    assert_close,
    attention_program,
    exact_attention,
    gpu_problem,
    mask_of,
    python,
    to_torch,
)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


Q, K = normal(2, 4, 5, 32), normal(2, 2, 7, 32)


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q.tolist()}, "q must be a NumPy array, .* got list"),
        ({"k": K[0]}, r"k has shape \[2, 7, 32\], expected 4 axes"),
        ({"k": K[:1]}, "k has batch size 1, but q has 2"),
        ({"v": K[:, :, :6]}, "v has length 6, but k has 7"),
        ({"v": K[:, :1]}, "v has 1 heads, but k has 2"),
        ({"q": Q[:, :3]}, r"^\(C8\) q has 3 heads, which is no multiple of k's 2"),
        ({"k": K[..., :16]}, "k has head dim 16, but q has 32"),
        ({"q": Q[..., :0]}, "q must have a head dim of at least 1"),
        ({"k": K.astype(np.float16)}, "k holds 'f16', but q holds 'f32'"),
        ({"q": Q.astype(np.float64)}, "k holds 'f32', but q holds 'f64'"),
        ({"q": Q.astype(np.int8)}, "q holds int8"),
        ({"q": Q.astype(">f4")}, "q is big-endian"),
        ({"out": np.empty((2, 4, 6, 32), np.float32)}, r"out has shape \[2, 4, 6, 32\], expected"),
        ({"out": Q.astype(np.float16)}, "out holds f16, expected f32"),
        ({"out": read_only(Q.copy())}, "out is read-only"),
        ({"out": Q}, "out is written, so it must not overlap q"),
        ({"out": (Q.copy(), Q.copy())}, "out has 2 arrays, but attention has 1 results"),
        (
            {"out": np.lib.stride_tricks.as_strided(Q.copy(), strides=(0, 640, 128, 4))},
            "out is written, so its elements must not overlap",
        ),
        ({"mask": np.ones((5, 7), bool)}, "mask must come from raddle.mask"),
        ({"scale": "1"}, "scale must be a number"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"scale": 1e39}, "scale must be finite"),
        ({"q_start": 1.5}, "q_start must be an integer"),
        ({"q_start": np.zeros(3, np.int32)}, "q_start has 3 entries, but q has batch size 2"),
        ({"q_start": np.zeros(2, np.float32)}, "q_start must be an i64, or hold"),
        ({"route": "fastest"}, "route is 'fastest', expected 'tiled', 'split' or 'composed'"),
        ({"route": "tiled", "partitions": 2}, "the tiled route has one partition"),
        ({"partitions": 0}, "partitions must be from 1 to 1024"),
        ({"kv_lengths": np.int32([1])}, "kv_lengths has 1 entries, but q has batch size 2"),
        ({"kv_starts": np.float32([1, 1])}, "kv_starts must hold an i32 or i64"),
        ({"page_table": np.int32([[0], [1]])}, "page_table needs kv_lengths"),
        ({"page_table": np.int32([[0]]), "kv_lengths": np.int32([1, 1])}, "page_table has 1 rows"),
        ({"max_scratch_bytes": 0}, "max_scratch_bytes must be at least 1, got 0"),
        ({"stream": "main"}, "stream must be an integer"),
    ],
)
def test_a_wrong_call_names_its_fault(changes, message):
    before = raddle.stats().launches
    with pytest.raises(raddle.Error, match=message):
        raddle.attention(**{"q": Q, "k": K, "v": K, **changes})
    assert raddle.stats().launches == before


@pytest.mark.parametrize("size", [0, -1, 2.0, True, "3"])
def test_a_wrong_window(size):
    with pytest.raises(ValueError, match="the window's size must be"):
        raddle.mask.window(size)


def test_sizes_past_the_limits_are_refused():
    long = np.broadcast_to(K[:, :, :1], (2, 2, 2**29 + 1, 32))
    with pytest.raises(raddle.Error, match="k has an axis of 536870913 elements"):
        raddle.attention(Q, long, long)
    q, k = (np.broadcast_to(x[:1], (2**29, *x.shape[1:])) for x in (Q, K))
    with pytest.raises(raddle.Error, match="2147483648 blocks of work"):
        raddle.attention(q, k, k, route="tiled")


def test_results_come_from_the_first_arguments_library():
    q, k = Q.astype(bfloat16), K.astype(bfloat16)
    out, lse = raddle.attention(read_only(q), to_torch(k), k, return_lse=True)
    assert (out.dtype, lse.dtype, lse.shape) == (bfloat16, np.float32, (2, 4, 5))
    assert_close(out, exact_attention(q, k, k)[0])
    assert raddle.attention(to_torch(q), k, k).equal(to_torch(out))


def test_out_is_returned():
    out = np.empty_like(Q)
    assert raddle.attention(Q, K, K, out=out) is out
    assert raddle.attention(Q, K, K, out=out, return_lse=True)[0] is out


def test_any_array_with_dlpack():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    out = raddle.attention(Foreign(read_only(Q)), Foreign(K[:, :, 1:]), Foreign(K[:, :, :-1]))
    assert_close(out, exact_attention(Q, K[:, :, 1:], K[:, :, :-1])[0])


def test_a_gradient_is_not_silently_lost():
    with pytest.raises(raddle.Error, match="q needs a gradient"):
        raddle.attention(to_torch(Q).requires_grad_(), K, K)


def test_autograd_notices_a_write_to_out():
    weight, saved = to_torch(Q).requires_grad_(), to_torch(Q)
    loss = (weight * saved).sum()
    raddle.attention(Q, K, K, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_repeated_call_reads_its_own_tensors(backend):
    import torch

    rng, device = np.random.default_rng(0), "cuda" if backend.on_gpu else "cpu"
    for step in range(24):
        # The same shapes and strides each time, but other addresses, alignments and repeats.
        flat = torch.tensor(rng.standard_normal((3, 2 * 9 * 32 + 8))).to(device, torch.float16)
        three = [x[step % 3 :][: 2 * 9 * 32].view(1, 2, 9, 32) for x in flat]
        q, k, v = (three[i] for i in rng.integers(0, 3, 3))
        scale, window = [0.2, 0.3][step % 2], [None, 0, 4][step // 8]
        out = raddle.attention(q, k, v, mask=mask_of(window), scale=scale)
        assert_close(out, exact_attention(q, k, v, window, scale)[0])
    with pytest.raises(raddle.Error, match="gradient"):
        raddle.attention(q.requires_grad_(), k, v, mask=mask_of(window), scale=scale)


def test_a_tensor_that_stands_for_a_number_is_read_at_each_call():
    import torch

    q, k = to_torch(Q), to_torch(K)
    for n in (0, 1, 2):
        numbers = {"q_start": torch.tensor(n), "scale": torch.tensor(n / 4)}
        out = raddle.attention(q, k, k, mask=mask_of(0), **numbers)
        assert_close(out, exact_attention(q, k, k, 0, n / 4, n)[0])


def test_a_broadcast_start():
    out = raddle.attention(Q, K, K, mask=raddle.mask.causal(), q_start=np.broadcast_to(1, 2))
    assert_close(out, exact_attention(Q, K, K, 0, q_start=1)[0])


def test_only_a_new_variant_compiles():
    def call(batch, lq, lk, window=11, **options):
        q, k = normal(batch, lq, 3, 40).swapaxes(1, 2), normal(batch, 1, lk, 40)
        raddle.attention(q, k, k, mask=raddle.mask.window(window), **options)

    start = raddle.stats()
    for batch, lq, lk in [(1, 1, 1), (3, 40, 40), (2, 1, 700), (5, 300, 2)]:
        call(batch, lq, lk, scale=1 / lq, q_start=lk)
    assert raddle.stats() == (start.compiles + 1, start.cache_hits, start.launches + 4)
    call(1, 1, 1, window=12, q_start=0)
    assert raddle.stats().compiles == start.compiles + 2


def test_a_plan_needs_only_shapes():
    q = to_torch(Q).half().to("meta").new_empty(8, 32, 4096, 128)
    before = raddle.stats()
    plan = raddle.plan(q, q[:, :8], q[:, :8], mask=raddle.mask.causal(), target="sm_90a")
    assert (plan.route, plan.partitions, plan.scratch_bytes) == ("tiled", 1, 16)
    assert (plan.max_intermediate, plan.capped) == (0, False)
    assert "128 rows by 128 keys" in str(plan)
    assert "attention on cpu" in str(raddle.plan(Q, K, K))
    assert raddle.stats() == before
    with pytest.raises(raddle.Error, match="v has length 6, but k has 7"):
        raddle.plan(Q, K, K[:, :, :6])
    with pytest.raises(raddle.Error, match="target 'sm_70' is not supported"):
        raddle.plan(Q, K, K, target="sm_70")


def test_the_environment_overrides_the_target(monkeypatch):
    monkeypatch.setenv("RADDLE_TARGET", "sm_90a")
    q, k = Q.astype(np.float16), K.astype(np.float16)
    assert "attention on sm_90a" in str(raddle.plan(q, k, k))
    with pytest.raises(raddle.Error, match="CUDA driver" if gpu_problem() else "q is on the CPU"):
        raddle.attention(q, k, k)


def test_a_modules_functions():
    name = "a \\22quoted\\22 name; $(x) %s"
    text = "\ufeff" + attention_program(32, "f32").replace("@f", f'@"{name}"').replace("\n", "\r\n")
    module = raddle.compile(text, "cpu")
    function = module[name.replace("\\22", '"')]
    assert_close(function(K, K, K)[0], exact_attention(K, K, K)[0])
    assert not hasattr(module, "f")
    with pytest.raises(raddle.Error, match="takes 3 inputs, got 2"):
        function(K, K)
    with pytest.raises(raddle.Error, match=r"argument 0 has shape \[2, 4, 5, 32\], expected"):
        function(Q, K, K)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no func.func"),
        ("func.func @f(\n%x tensor", "<text>:2:"),
        ("module {" * 129, "nests brackets over 128 deep"),
        (" " * (2**25 + 1), "over the limit of 32 MiB"),
        ("func.func @f() { return }".encode("utf-16"), "neither MLIR text in UTF-8 nor"),
        ("llvm.func @f()", "cannot be at the top of a program"),
        (None, "mlir_text must be a program's text"),
    ],
    ids=range(7),
)
def test_a_wrong_program(text, message):
    with pytest.raises(raddle.Error, match=message):
        raddle.compile(text, "cpu")


def test_numpy_is_all_that_is_imported():
    code = "import sys, numpy, raddle; raddle.attention(*numpy.ones((3, 1, 1, 9, 8)))\n"
    assert python(code + "print({'torch', 'ml_dtypes'} & set(sys.modules))").strip() == "set()"


def test_the_extension_uses_the_stable_abi_and_exports_one_symbol():
    import ctypes

    assert raddle._native.__file__.endswith(".abi3.so")
    library = ctypes.CDLL(raddle._native.__file__)
    assert hasattr(library, "PyInit__native")
    assert not hasattr(library, "raddle_compile")


def test_an_error_has_a_code_for_programs():
    def code_of(*arrays, **options):
        with pytest.raises(raddle.Error) as refusal:
            raddle.attention(*arrays, **options)
        return refusal.value.code

    q, k, v = np.zeros((3, 1, 2, 6, 32), np.float32)
    assert code_of(q, k, v, out=k) == "overlap"
    assert code_of(q, k, v[:, :, :5]) == "C9"
    assert code_of(q, k, v, scale=np.inf) == code_of(q, k, v, route="fastest") == ""


def test_errors_name_their_remedies(tmp_path):
    q, pool = np.zeros((1, 8, 1, 16), np.float32), np.zeros((4, 16, 2, 16), np.float32)
    paged = {"page_table": np.int32([[0]]), "kv_lengths": np.int32([3])}
    with pytest.raises(raddle.Error, match=r"\[pages,page_size,Hkv,D\] with axes 1 and 2") as error:
        raddle.attention(q, pool, pool, **paged)
    assert error.value.code == "C8"
    for mask, remedy in ((lambda b, h, p, j: j <= p, "where"), (np.ones((1, 1), bool), "array")):
        with pytest.raises(raddle.Error, match=rf"pass raddle\.mask\.{remedy}\(mask\)"):
            raddle.attention(q, q, q, mask=mask)
    for words, call in {
        "call it": lambda: raddle.attention(q, q, q, mask=raddle.mask.causal),
        "give q_offsets": lambda: raddle.attention(q[0], pool, pool, **paged),
        r"scales\[\.\.\., None\]": lambda: raddle.Quantized(pool.astype("i1"), pool[..., 0]),
    }.items():
        with pytest.raises(raddle.Error, match=words):
            call()
    for path in (tmp_path / "f.mlir", "f.mlir"):
        with pytest.raises(raddle.Error, match="read_text"):
            raddle.compile(path)
