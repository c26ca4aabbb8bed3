"""Modules as files: damage, loading many times, and linking several into a program."""

import os
import re
import shutil

import numpy as np
import pytest

import raddle
from support import BIN, EXAMPLES, ROOT, run, tool

STORED = ROOT / "test/python/stored"
X = np.float32([1, 2, 3])


def program(name, op):
    return f"""func.func @{name}(%x: tensor<?xf32>) -> tensor<?xf32> {{
      %y = arith.{op} %x, %x : tensor<?xf32>
      return %y : tensor<?xf32>
    }}"""


def built(path, text, *flags):
    path.with_suffix(".mlir").write_text(text)
    emit = "--emit=shared" if path.suffix == ".so" else "--emit=object"
    tool("raddle-compile", path.with_suffix(".mlir"), emit, *flags, "-o", path)
    return path


@pytest.fixture
def square(tmp_path):
    return built(tmp_path / "square.so", program("f", "mulf"))


def test_a_flipped_bit_is_refused_wherever_it_is(square):
    whole = square.read_bytes()
    # Every bit of the headers, and one of every other byte.
    bits = [*range(8 * 600), *(8 * at + at % 8 for at in range(600, len(whole)))]
    with open(square, "r+b", buffering=0) as file:
        for at, bit in (divmod(bit, 8) for bit in bits):
            os.pwrite(file.fileno(), bytes([whole[at] ^ 1 << bit]), at)
            with pytest.raises(raddle.Error, match=r"damaged|cut short|not a shared object"):
                raddle.load(square)
            os.pwrite(file.fileno(), whole[at : at + 1], at)
    assert raddle.load(square).f(X).tolist() == [1, 4, 9]


def test_a_zeroed_or_shortened_module_is_refused(square):
    for whole in (square.read_bytes(), (STORED / "format-3.so").read_bytes()):
        square.write_bytes(whole[:8192].ljust(len(whole), b"\0"))
        with pytest.raises(raddle.Error, match="is damaged"):
            raddle.load(square)
        assert "is damaged" in tool("raddle-run", square, "--random", fails=True)
        for size in (64, 8192, len(whole) - 1):
            square.write_bytes(whole[:size])
            with pytest.raises(raddle.Error, match="is cut short"):
                raddle.load(square)


def test_a_stripped_module_opens_and_keeps_its_digest(square):
    before = square.stat().st_size
    run("strip", square)
    assert square.stat().st_size < before
    assert raddle.load(square).f(X).tolist() == [1, 4, 9]
    square.write_bytes(square.read_bytes().replace(b"argument 0", b"argument 1"))
    with pytest.raises(raddle.Error, match="does not match its digest"):
        raddle.load(square)


def test_a_module_that_its_user_linked_opens(tmp_path):
    run("cc", "-shared", built(tmp_path / "m.o", program("f", "mulf")), "-o", tmp_path / "m.so")
    assert raddle.load(tmp_path / "m.so").f(X).tolist() == [1, 4, 9]


def test_a_file_may_be_overwritten_while_its_module_is_in_use(square, tmp_path):
    first = raddle.load(square)
    shutil.copyfile(built(tmp_path / "double.so", program("f", "addf")), square)
    second = raddle.load(square)
    square.write_bytes(b"")
    assert (first.f(X).tolist(), second.f(X).tolist()) == ([1, 4, 9], [2, 4, 6])


def test_loads_keep_no_descriptor_and_freed_ones_no_memory(square):
    def held():
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("raddle module")

    descriptors, _ = held()
    kept = [raddle.load(square) for _ in range(3)]
    before = held()
    for _ in range(2000):
        raddle.load(square)
    assert held()[0] == descriptors
    assert 0 < held()[1] <= before[1]
    assert kept[0].f(X).tolist() == [1, 4, 9]


def results_of(tmp_path, objects, symbols):
    """Links a program that calls the first function of each symbol's module on a 3."""
    (tmp_path / "main.c").write_text(f"""
      #include <raddle-c/runtime.h>
      #include <stdio.h>
      extern const RaddleModuleTable {", ".join(symbols)};
      static void show(const RaddleModuleTable *table) {{
        RaddleModule *module;
        float x = 3, y = 0;
        int64_t size = 1;
        DLTensor in = {{&x, {{kDLCPU, 0}}, 1, {{kDLFloat, 32, 1}}, &size}}, out = in;
        out.data = &y;
        raddle_module_adopt(table, NULL, NULL, &module);
        raddle_call(raddle_module_function(module, 0), &in, 1, &out, 1, NULL, 0, NULL);
        printf("%g ", y);
      }}
      int main(void) {{ {"".join(f"show(&{symbol});" for symbol in symbols)} }}""")
    dlpack = re.search("RADDLE_DLPACK_DIR:PATH=(.*)", (BIN.parent / "CMakeCache.txt").read_text())
    flags = [f"-I{ROOT}/include", "-idirafter", dlpack[1], BIN.parent / "lib/libraddle_runtime.so"]
    flags += [f"-Wl,-rpath,{BIN.parent}/lib", "-o", tmp_path / "main"]
    run("cc", tmp_path / "main.c", *objects, *flags)
    return run(tmp_path / "main").split()


def test_objects_link_into_one_program(tmp_path):
    square = built(tmp_path / "a.o", program("square", "mulf"))
    double = built(tmp_path / "b.o", program("load", "addf"))
    namesake = built(tmp_path / "c.o", program("square", "divf"), "--symbol=ones")
    assert results_of(tmp_path, [double], ["raddle_module"]) == ["6"]
    symbols = ["raddle_module_of_square", "raddle_module_of_load", "ones"]
    assert results_of(tmp_path, [namesake, square, double], symbols) == ["9", "6", "1"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--emit=shared", "--symbol=x"], "--symbol needs a name, and --emit=object"),
        (["--emit=object", "--symbol="], "--symbol needs a name"),
        (["--emit=object", "--symbol=a-b"], "not an identifier of C"),
    ],
)
def test_a_wrong_symbol(flags, message):
    assert message in tool("raddle-compile", EXAMPLES / "attention.mlir", *flags, fails=True)


def test_a_module_is_saved_from_python(tmp_path, monkeypatch):
    """A function may be called `save` too."""
    monkeypatch.chdir(tmp_path)
    module = raddle.compile(program("save", "mulf"), "cpu")
    for path in (tmp_path / "a b.so", "-"):
        raddle.save(module, path)
        assert raddle.load(tmp_path / path).save(X).tolist() == [1, 4, 9]
    assert "save on cpu" in tool("raddle-run", "a b.so", "--random")
    raddle.save(raddle.compile(program("f", "addf"), "sm_80"), "gpu.so")
    assert "for sm_80" in repr(raddle.load("gpu.so"))


def test_what_cannot_be_saved_leaves_the_file(square, tmp_path, monkeypatch):
    module, before = raddle.compile(program("f", "addf"), "cpu"), square.read_bytes()
    with pytest.raises(raddle.Error, match="cannot write"):
        raddle.save(module, tmp_path / "gone" / "f.so")
    monkeypatch.setenv("PATH", str(tmp_path))
    for given, words in ((module, "linker"), (raddle.load(square), "copy that"), (X, "compile")):
        with pytest.raises(raddle.Error, match=words):
            raddle.save(given, square)
    assert square.read_bytes() == before


@pytest.mark.parametrize("scales", [0.02, np.ones((8, 2, 16, 1), np.float32)], ids=["one", "many"])
def test_a_saved_call_on_a_quantised_cache_runs_on_random_inputs(tmp_path, scales):
    @raddle.jit
    def attend(q, cache, lengths, table):
        return raddle.attention(q, cache, cache, kv_lengths=lengths, page_table=table)

    cache = raddle.Quantized(np.zeros((8, 2, 16, 64), np.uint8), scales, format="e4m3")
    q, table = np.zeros((3, 4, 1, 64), np.float32), np.zeros((3, 2), np.int32)
    text = attend.mlir(q, cache, np.ones(3, np.int32), table)
    raddle.save(raddle.compile(text, "cpu"), tmp_path / "f.so")
    tool("raddle-run", tmp_path / "f.so", "--random", "--output", tmp_path / "out.npy")
    assert np.isfinite(np.load(tmp_path / "out.npy")).all()
