"""What can be checked of GPU code without a GPU, and what host objects link against."""

import itertools
import os
import re
import shutil
from pathlib import Path

import pytest

import raddle
from support import EXAMPLES, attention_program, run, tool

PROGRAMS = Path(__file__).parent / "programs"
HAND_WRITTEN = [EXAMPLES / "matmul.mlir", *sorted(PROGRAMS.glob("*.mlir"))]
MASKS = ["", "causal", "window 100"]


def ptxas_problems(source, tmp_path):
    """The lines in which ptxas reports a spill or a C75xx note, such as a serialised wgmma."""
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    ptxas = os.environ.get("RADDLE_PTXAS") or shutil.which("ptxas") or f"{home}/bin/ptxas"
    ptx = tool("raddle-compile", source, "--target=sm_90a", "--emit=ptx")
    assert ".extern .func" not in ptx
    problems = []
    for kernel in re.split(r"(?m)^(?=\.version)", ptx)[1:]:
        (tmp_path / "k.ptx").write_text(kernel)
        report = run(ptxas, "-arch=sm_90a", "-v", tmp_path / "k.ptx", "-o", tmp_path / "k.cubin")
        assert "bytes spill stores" in report
        problems += re.findall(r".*(?:C75\d\d|[1-9]\d* bytes (?:spill|stack)).*", report)
    return problems


def written(tmp_path, text):
    (tmp_path / "f.mlir").write_text(text)
    return tmp_path / "f.mlir"


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("dim", [64, 128, 192, 256])
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_attention_assembles_cleanly(tmp_path, dtype, dim, mask):
    assert not ptxas_problems(written(tmp_path, attention_program(dim, dtype, mask)), tmp_path)


@pytest.mark.parametrize("dim", [64, 80, 128, 256])
@pytest.mark.parametrize("start", [None, "i64", raddle._attention._Tensor(("?",), "i64")], ids=str)
def test_the_python_packages_variants_assemble_cleanly(tmp_path, dim, start):
    q, k = (raddle._attention._Tensor(("?", heads, "?", dim), "bf16") for heads in (28, 4))
    operands = (("q_start", start),) if start else ()
    variant = raddle._attention._Variant(q, k, k, raddle.mask.window(999), False, operands)
    assert not ptxas_problems(written(tmp_path, variant.program()), tmp_path)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("page", ["?", 1, 16])
@pytest.mark.parametrize("mask", [None, raddle.mask.window(999)], ids=str)
def test_cache_kernels_assemble_cleanly(tmp_path, dim, page, mask):
    tensor = raddle._attention._Tensor
    q, k = tensor(("?", 28, "?", dim), "bf16"), tensor(("?", 4, page, dim), "bf16")
    operands = [
        (name, tensor(("?",), "i32")) for name in ["kv_lengths", "kv_starts"][: 2 if mask else 1]
    ]
    operands += [] if page == "?" else [("page_table", tensor(("?", "?"), "i32"))]
    variant = raddle._attention._Variant(q, k, k, mask, True, tuple(operands))
    assert not ptxas_problems(written(tmp_path, variant.program()), tmp_path)


@pytest.mark.parametrize("source", HAND_WRITTEN, ids=lambda path: path.name)
def test_other_kernels_assemble_cleanly(tmp_path, source):
    assert not ptxas_problems(source, tmp_path)


def test_a_spill_is_noticed(tmp_path):
    greedy = attention_program(128, plan="rows=128, keys=256, stages=1, overlap=true")
    assert ptxas_problems(written(tmp_path, greedy), tmp_path)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    ("dim", "plan"),
    [(dim, "") for dim in (64, 128, 192, 256)]
    + [
        (64, f"rows=192, keys=64, stages={stages}, overlap={overlap}, turns={turns}")
        for stages, overlap, turns in itertools.product((1, 3), *[("true", "false")] * 2)
    ],
)
def test_schedules_neither_deadlock_nor_reuse_a_stage_early(tmp_path, dim, plan, mask):
    source = written(
        tmp_path, attention_program(dim, mask=mask, plan=plan, options='route("tiled")')
    )
    rows = int(
        re.search(r"(\d+) rows", tool("raddle-compile", source, "--target=sm_90a", "--emit=plan"))[
            1
        ]
    )
    passes = []
    for lq, lk in [(1, 0), (1, 1), (700, 130), (130, 700), (1000, 1000)]:
        blocks = -(-lq // rows)
        # The sizes of q, k, v, out and lse; three factors of the scale; the capacity,
        # `blocks` and `group`.
        arguments = ",".join(map(str, [1, lq, 1, lk, 1, lk, 1, lq, 1, lq, 1, 1, 1, lk, blocks, 2]))
        passes.append(f"-rtile-step-schedule=items={2 * blocks} arguments={arguments}")
    assert "rtile.release" in tool(
        "raddle-opt", source, "-raddle-to-schedule=target=sm_90a", *passes
    )


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_split_routes_schedule(tmp_path, dim):
    source = written(tmp_path, attention_program(dim, mask="causal", options='route("split")'))
    # As above, with `parts` in the place of `group`.
    passes = [
        f"-rtile-step-schedule=items={2 * parts} "
        f"arguments=1,3,1,{lk},1,{lk},1,3,1,3,1,1,1,{lk},1,{parts}"
        for lk, parts in [(0, 1), (100, 4), (3000, 1), (3000, 7)]
    ]
    assert "rtile.release" in tool(
        "raddle-opt", source, "-raddle-to-schedule=target=sm_90a", *passes
    )


def test_the_stepper_finds_the_stalled_program():
    assert "deadlock" in tool(
        "raddle-opt", PROGRAMS / "stall.mlir", "-rtile-step-schedule", fails=True
    )


@pytest.mark.parametrize(
    "flags", [["--cpu-level=3"], ["--cpu-level=4"], ["--target=sm_90a"]], ids=str
)
@pytest.mark.parametrize(
    "source",
    [EXAMPLES / "attention.mlir", PROGRAMS / "grouped.mlir", PROGRAMS / "fibonacci.mlir"],
    ids=lambda path: path.name,
)
def test_objects_need_almost_nothing_of_libc(tmp_path, source, flags):
    tool("raddle-compile", source, *flags, "--emit=object", "-o", tmp_path / "m.o")
    symbols = [
        line.split()[-2:] for line in run("nm", "--extern-only", tmp_path / "m.o").splitlines()
    ]
    assert [name for kind, name in symbols if kind != "U"] == ["raddle_module"]
    assert {name for kind, name in symbols if kind == "U"} <= {"memcpy", "memmove", "memset"}
