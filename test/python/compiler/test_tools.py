"""raddle-compile and raddle-run, and modules compiled ahead of time."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from codes import E4M3, E5M2, E8M0, assert_same, decode, encode
from support import (
    BIN,
    EXAMPLES,
    angles,
    assert_close,
    attention_program,
    exact_attention,
    exact_rope,
    run,
    tool,
)

EXAMPLE = EXAMPLES / "attention.mlir"
STORED = Path(__file__).parents[1] / "stored"
RNG = np.random.default_rng(0)
Q, K = (RNG.standard_normal((1, heads, 70, 128)).astype(bfloat16) for heads in (8, 2))


def run_on_cpu(*arguments, **options):
    return tool("raddle-run", "--target=cpu", *arguments, **options)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("modules") / "-an odd $name; ü.so"
    tool("raddle-compile", EXAMPLE, "--emit=shared", "-o", path)
    return path


@pytest.mark.parametrize(
    ("emit", "mark"),
    [
        ("plan", "prefill: attention on sm_90a"),
        ("tile", "%scores = rtile.dot %queries, %keys transposed"),
        ("schedule", "rtile.consumers 2"),
        ("gpu", "gpu.launch_func"),
        ("ptx", "wgmma.mma_async"),
    ],
)
def test_each_level(emit, mark):
    assert mark in tool("raddle-compile", EXAMPLE, "--target=sm_90a", f"--emit={emit}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--emit=ptx"], "needs a GPU target"),
        (["--emit=tile", "--target=sm_75"], "target 'sm_75' is not supported"),
        (["--emit=tile", "--target=sm_90a", "--plan-for=cpu"], "only the cpu target"),
        (["--emit=object", "--cpu-level=2"], "must be 3 or 4"),
        (["--emit=tile", "-o", EXAMPLE], "-o names the input"),
        (["--emit=tile", "-o", EXAMPLE / "x"], "cannot write"),
    ],
)
def test_wrong_flags(flags, message):
    assert message in tool("raddle-compile", EXAMPLE, *flags, fails=True)


def test_an_output_keeps_its_mode_and_its_link(tmp_path):
    longest, link = tmp_path / ("n" * 255), tmp_path / "link"
    link.symlink_to(longest.name)
    tool("raddle-compile", EXAMPLE, "--emit=tile", "-o", link)
    longest.chmod(0o600)
    tool("raddle-compile", EXAMPLE, "--emit=plan", "-o", link)
    assert "route:" in longest.read_text()
    assert (link.is_symlink(), longest.stat().st_mode & 0o777) == (True, 0o600)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_failure_keeps_the_old_output(tmp_path):
    source, output = tmp_path / "bad.mlir", tmp_path / "kept"
    source.write_text(attention_program(64, "i32"))
    output.write_text("old")
    flags = ["--target=sm_90a", "--emit=object", "-o", output]
    assert "bad.mlir:3:" in tool("raddle-compile", source, *flags, fails=True)
    assert output.read_text() == "old"


@pytest.mark.parametrize("flags", [[], ["--plan-for=sm_90a"], ["--benchmark"]])
def test_check_against_the_reference(flags):
    printed = run_on_cpu(EXAMPLE, "--random", "--check", *flags)
    assert printed.count("passed") == 2
    assert ("us a call" in printed) == ("--benchmark" in flags)


@pytest.mark.parametrize(
    ("form", "code", "scale"),
    [("e4m3", "f8E4M3FN", "f32"), ("e5m2", "ui8", "f8E8M0FNU"), ("int8", "i8", "f8E4M3FN")],
)
def test_random_codes_and_scales_stand_for_ordinary_values(tmp_path, form, code, scale):
    source, out = tmp_path / "f.mlir", tmp_path / "out.npy"
    source.write_text(f"""
    !q = tensor<1x2x?x64xf16>
    !codes = tensor<1x2x?x64x{code}>
    !scales = tensor<1x2x?x1x{scale}>
    func.func @f(%x: !q, %codes: !codes, %scales: !scales) -> !q {{
      %k = raddle.quantized {form} %codes scales(%scales : !scales) : !codes -> !q
      %out = raddle.attention %x, %k, %k : !q, !q, !q -> !q
      return %out : !q
    }}""")
    shapes = "--shape=1x2x30x64", "--shape=1x2x5x64"
    assert "passed" in run_on_cpu(source, "--random", *shapes, "--check", "--output", out)
    assert 0.3 < np.load(out).astype(np.float32).std() < 3


def test_check_can_fail(tmp_path):
    # The scores overflow f32, but not the reference's f64.
    source, data = tmp_path / "f.mlir", tmp_path / "x.npy"
    source.write_text(attention_program(8, "f32"))
    np.save(data, np.full((1, 2, 3, 8), 1e30, np.float32))
    assert "FAILED" in run_on_cpu(source, *["--input", data] * 3, "--check", fails=True)


def test_npy_files_as_numpy_saves_them(tmp_path):
    source = tmp_path / "f.mlir"
    source.write_bytes(
        b"\xef\xbb\xbf" + attention_program(40, "f32").replace("\n", "\r\n").encode()
    )
    q, k, v = (RNG.standard_normal((3, 2, n, 40)).astype(np.float32) for n in (5, 9, 9))
    np.save(tmp_path / "q.npy", np.asfortranarray(q))
    np.save(tmp_path / "k.npy", k.astype(">f4"))
    with open(tmp_path / "v.npy", "wb") as file:
        np.lib.format.write_array(file, v, version=(2, 0))
    inputs = [f"--input={tmp_path / name}.npy" for name in "qkv"]
    run_on_cpu(source, *inputs, "--output", tmp_path / "out.npy")
    assert_close(np.load(tmp_path / "out.npy"), exact_attention(q, k, v)[0])


def test_a_compiled_module_on_bf16_files(compiled, tmp_path):
    np.save(tmp_path / "q.npy", Q)
    np.save(tmp_path / "k.npy", K)
    inputs = [f"--input={tmp_path / name}.npy" for name in "qkk"]
    run_on_cpu(compiled, "--function=prefill", *inputs, "--output", tmp_path / "out.npy")
    assert_close(np.load(tmp_path / "out.npy").view(bfloat16), exact_attention(Q, K, K, 0)[0])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a .npy file"),
        (lambda data: data[:-1], "do not fit its shape"),
        (lambda data: data[:40], "header is damaged"),
        (lambda data: data.replace(b"<f4", b"<c8"), "it holds '<c8'"),
        (lambda data: data, "q holds f32, expected bf16"),
    ],
)
def test_wrong_npy_files(compiled, tmp_path, damage, message):
    path = tmp_path / "q.npy"
    np.save(path, Q.astype(np.float32))
    path.write_bytes(damage(path.read_bytes()))
    assert message in run_on_cpu(compiled, "--input", path, "--random", fails=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "prefill takes 3 inputs, got 0"),
        (["--random", "--function=decode"], "no function 'decode'; it has prefill"),
        (["--random", "--check"], "need a .mlir file"),
        (["--random", "--shape=3x8x5x128", "--shape=2x2x5x128"], "k has batch size 2, but q has 3"),
        (["--random", "--shape=99999999x8x99999999x128"], "does not fit in memory"),
    ],
)
def test_wrong_runs(compiled, flags, message):
    assert message in run_on_cpu(compiled, *flags, fails=True)


def test_load_refuses_what_is_no_module(compiled, tmp_path):
    short = tmp_path / "short.so"
    short.write_bytes(compiled.read_bytes()[:5000])
    for path, message in [
        (tmp_path / "missing.so", "No such file"),
        (EXAMPLE, "is not a shared object"),
        (short, "is cut short"),
        (BIN.parent / "lib/libraddle_runtime.so", "is not a Raddle module"),
    ]:
        with pytest.raises(raddle.Error, match=message):
            raddle.load(path)


def test_load_sees_a_replaced_file(tmp_path):
    path = tmp_path / "module.so"
    tool("raddle-compile", EXAMPLES / "matmul.mlir", "--emit=shared", "-o", path)
    first, twin = raddle.load(path), raddle.load(path)
    del twin
    tool("raddle-compile", EXAMPLE, "--emit=shared", "--cpu-level=3", "-o", path)
    second = raddle.load(path)
    assert (dir(first), dir(second)) == (["matmul"], ["prefill"])
    assert_close(second.prefill(Q, K, K)[0], exact_attention(Q, K, K, 0)[0])


def test_the_c_example_needs_no_llvm(compiled):
    assert run(BIN / "call-example", compiled) == "lse: 0.0000 0.6931 1.0986 1.3863\n"
    assert not re.search("LLVM|MLIR|libcuda", run("ldd", BIN / "call-example"))


@pytest.mark.parametrize("name", ["format-1.mlir", "format-1.so", "schedule-sm_80.mlir"])
def test_what_earlier_releases_stored_still_runs(name):
    path = STORED / name
    module = raddle.load(path) if path.suffix == ".so" else raddle.compile(path.read_text(), "cpu")
    q, k = Q[..., :64].astype(np.float16), K[..., :64].astype(np.float16)
    out, lse = module.windowed(q, k, k, 0.25, 3)
    exact_out, exact_lse = exact_attention(q, k, k, 20, 0.25, 3)
    assert_close(out, exact_out)
    np.testing.assert_allclose(lse, exact_lse, atol=1e-4)


@pytest.mark.parametrize("name", ["format-2.mlir", "format-2.so"])
def test_a_stored_program_that_writes_a_cache_still_runs(name):
    path = STORED / name
    module = raddle.load(path) if path.suffix == ".so" else raddle.compile(path.read_text(), "cpu")
    x = np.random.default_rng(0).standard_normal((5, 2, 16), np.float32)
    cache, (cos, sin) = np.full((1, 9, 2, 16), np.nan, np.float32).swapaxes(1, 2), angles(5, 8)
    rotated = exact_rope(x, cos, sin, np.arange(5))[None].swapaxes(1, 2)
    out = module.step(cache, x, cos, sin, np.arange(5), np.int64([0, 5]), np.int64([5]))
    assert_close(cache[:, :, :5], rotated)
    assert_close(out[None].swapaxes(1, 2), exact_attention(rotated, rotated, rotated)[0])


@pytest.mark.parametrize("name", ["format-3.mlir", "format-3.so"])
def test_a_stored_program_on_strided_f64_still_runs(name):
    path = STORED / name
    module = raddle.load(path) if path.suffix == ".so" else raddle.compile(path.read_text(), "cpu")
    x = np.random.default_rng(0).standard_normal((1, 2, 8, 30)).swapaxes(2, 3)
    assert_close(module.doubled(x, 1 / 3), 2 * exact_attention(x, x, x, scale=1 / 3)[0])


@pytest.mark.parametrize("name", ["format-4.mlir", "format-4.so"])
def test_a_stored_program_on_every_type_of_byte_still_runs(name):
    path = STORED / name
    module = raddle.load(path) if path.suffix == ".so" else raddle.compile(path.read_text(), "cpu")
    every = np.arange(256, dtype=np.uint8).reshape(8, 32)
    scales = np.arange(120, 136, dtype=np.uint8).reshape(8, 2).view(E8M0)
    arguments = [every.view(E4M3), every.view(np.int8), every[:, 16:], scales, 0.25]
    values, codes = module.recoded(*arguments)
    nibbles = decode(every[:, 16:], "e2m1") * scales.astype(np.float32).repeat(16, 1)
    exact = np.hstack([decode(every, "e4m3") / 4, decode(every, "int8") / 4, nibbles])
    assert_same(values, exact)
    assert_same(codes, encode(exact * 4, "e5m2").view(E5M2))
    with pytest.raises(raddle.Error, match="holds f8E5M2, expected f8E4M3FN"):
        module.recoded(every.view(E5M2), *arguments[1:])


@pytest.mark.parametrize(("target", "dot"), [("sm_90a", "wgmma.mma_async"), ("sm_80", "mma.sync")])
def test_a_stored_schedule_still_compiles(target, dot):
    path = STORED / f"schedule-{target}.mlir"
    assert dot in tool("raddle-compile", path, f"--target={target}", "--emit=ptx")


def test_check_of_a_paged_cache(tmp_path):
    arrays = {
        "q": Q[:, :, :3],
        "k": K.reshape(-1, 2, 2, 128)[:32].reshape(4, 2, 16, 128),
        "lengths": np.int32([41]),
        "table": np.int32([[3, 0, 2, -1]]),
    }
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    inputs = [f"--input={tmp_path / name}.npy" for name in ("q", "k", "k", "lengths", "table")]
    assert "passed" in run_on_cpu(EXAMPLES / "paged.mlir", *inputs, "--check")
    np.save(tmp_path / "lengths", np.int32([49]))
    assert "names a page that" in run_on_cpu(
        EXAMPLES / "paged.mlir", *inputs, "--check", fails=True
    )


@pytest.mark.parametrize(
    ("name", "shape", "result"),
    [
        ("attention", "3x8x5x128", "3x8x5x128xbf16"),
        ("decode", None, "200x8x128xbf16"),
        ("decode", "7x8x128", "7x8x128xbf16"),
        ("decoder", None, "200x256xbf16"),
        ("decoder", "9x256", "9x256xbf16"),
        ("linalg", "1x8x9x64", "1x8x9x64xf32"),
        ("moe", None, "200x256xbf16"),
        ("moe", "9x256", "9x256xbf16"),
        ("paged", None, "2x8x200x128xbf16"),
        ("paged", "5x8x1x128", "5x8x1x128xbf16"),
    ],
)
def test_each_example_on_random_inputs(name, shape, result):
    flags = [f"--shape={shape}"] if shape else []
    printed = run_on_cpu(EXAMPLES / f"{name}.mlir", "--random", "--check", *flags)
    assert f"is {result}" in printed
    assert "passed" in printed
    # Random indices that hid every key would pass too, with no error at all.
    assert "error 0.0e+00" not in printed.splitlines()[printed.count(" is ")]


@pytest.mark.parametrize("name", ["decode", "decoder", "matmul", "paged"])
def test_a_compiled_example_on_random_inputs(name, tmp_path):
    tool("raddle-compile", EXAMPLES / f"{name}.mlir", "--emit=shared", "-o", tmp_path / "m.so")
    assert "200x" in run_on_cpu(tmp_path / "m.so", "--random")


def test_a_boolean_result_is_saved_and_read_again(tmp_path):
    source, first, second = tmp_path / "f.mlir", tmp_path / "a.npy", tmp_path / "b.npy"
    source.write_text("""func.func @f(%x: tensor<?xi1>) -> tensor<?xi1> {
      %y = arith.andi %x, %x : tensor<?xi1>
      return %y : tensor<?xi1>
    }""")
    run_on_cpu(source, "--random", "--shape=50", "--check", "--output", first)
    run_on_cpu(source, "--input", first, "--output", second)
    assert np.load(second).dtype == bool
    assert 0 < np.load(second).sum() < 50
    assert np.array_equal(np.load(first), np.load(second))


@pytest.mark.parametrize("way", ["itself", "symlink", "hard link", "stdin"])
@pytest.mark.parametrize(
    "command",
    [
        ["raddle-run", "--target=cpu", "--random", "--output"],
        ["raddle-compile", "--emit=tile", "-o"],
        ["raddle-opt", "-o"],
    ],
    ids=lambda command: command[0],
)
def test_no_tool_overwrites_its_program(tmp_path, command, way):
    source = output = Path(shutil.copy(EXAMPLE, tmp_path))
    if "link" in way:
        (os.symlink if way == "symlink" else os.link)(source, output := tmp_path / "link")
    with open(source) as stdin:
        words = [BIN / command[0], *command[1:], output, "-" if way == "stdin" else source]
        done = subprocess.run(words, stdin=stdin, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search("names the (input|program)", done.stderr)
    assert source.read_text() == EXAMPLE.read_text()


def test_an_output_is_no_input_and_no_other_output(compiled, tmp_path):
    np.save(q := tmp_path / "q.npy", Q)
    for flags, message in [
        (["--output", compiled], "names the program"),
        (["--input", q, "--output", q], "names an input"),
        (["--output", tmp_path / "new", "--output", f"{tmp_path}/./new"], "twice"),
    ]:
        assert message in run_on_cpu(compiled, "--random", *flags, fails=True)
    assert "lse is" in run_on_cpu(compiled, "--random", *["--output=/dev/null"] * 2)


def test_a_run_that_cannot_write_one_output_replaces_none(compiled, tmp_path):
    (kept := tmp_path / "out.npy").write_text("old")
    flags = ["--output", kept, "--output", tmp_path / "missing" / "lse.npy"]
    assert "cannot write" in run_on_cpu(compiled, "--random", *flags, fails=True)
    assert ([*tmp_path.iterdir()], kept.read_text()) == ([kept], "old")


def test_a_cache_may_go_back_to_its_own_file(tmp_path):
    np.save(cache := tmp_path / "cache.npy", np.zeros((1, 2, 300, 16), np.float32))
    flags = ["--input", cache, "--random", "--output=/dev/null", "--output", cache]
    run_on_cpu(STORED / "format-2.mlir", *flags)
    assert np.load(cache).any()


def test_an_array_on_standard_output_stands_alone(compiled):
    words = [BIN / "raddle-run", compiled, "--random", "--output=-"]
    assert subprocess.run(words, capture_output=True).stdout.startswith(b"\x93NUMPY")


def test_raddle_opt_replaces_its_output_only_after_a_success(tmp_path):
    source, output = tmp_path / "bad.mlir", tmp_path / "kept"
    source.write_text(attention_program(64, "i32"))
    tool("raddle-opt", EXAMPLE, "-o", output)
    assert "bad.mlir:3:" in tool("raddle-opt", source, "-o", output, fails=True)
    assert "raddle.attention" in output.read_text()
