"""What can be checked of GPU code without a GPU, and what host objects link against."""

import importlib.metadata
import itertools
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from support import EXAMPLES, attention_program, run, tool

PROGRAMS = Path(__file__).parents[1] / "programs"
HAND_WRITTEN = [EXAMPLES / "matmul.mlir", *sorted(PROGRAMS.glob("*.mlir"))]
MASKS = ["", "causal", "window 100", "window 1100"]


def nvdisasm():
    """Some CUDA toolkits lack it, so it comes from NVIDIA's wheel."""
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    return next(file.locate() for file in files if file.name == "nvdisasm")


def ptxas_problems(source, tmp_path, target="sm_90a", chips=()):
    """The lines in which ptxas reports a spill or a C75xx note, such as a serialised wgmma.

    A copy whose cache hint is in an odd register counts too: that instruction is illegal.
    """
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    ptxas = os.environ.get("RADDLE_PTXAS") or shutil.which("ptxas") or f"{home}/bin/ptxas"
    ptx = tool("raddle-compile", source, f"--target={target}", "--emit=ptx")
    assert ".extern .func" not in ptx
    if other := os.environ.get("RADDLE_SAME_CODE_AS"):
        # For scripts/same-code. Code that has not changed needs no second report.
        same = ptx == run(other, source, f"--target={target}", "--emit=ptx")
        return [] if same else [f"the PTX is not that of {other}"]
    problems = []
    for kernel in re.split(r"(?m)^(?=\.version)", ptx)[1:]:
        (tmp_path / "k.ptx").write_text(kernel)
        report = "".join(
            run(ptxas, f"-arch={chip}", "-v", tmp_path / "k.ptx", "-o", tmp_path / "k.cubin")
            for chip in chips or [target]
        )
        assert "bytes spill stores" in report
        problems += re.findall(r".*(?:C75\d\d|[1-9]\d* bytes (?:spill|stack)).*", report)
        if "cp.async.cg.shared.global.L2::cache_hint" in kernel:
            code = run(nvdisasm(), "-c", tmp_path / "k.cubin")
            problems += re.findall(r"LDGSTS.*desc\[UR\d*[13579]\].*", code)
    return problems


def written(tmp_path, text):
    (tmp_path / "f.mlir").write_text(text)
    return tmp_path / "f.mlir"


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("dim", [64, 128, 192, 256])
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_attention_assembles_cleanly(tmp_path, dtype, dim, mask):
    assert not ptxas_problems(written(tmp_path, attention_program(dim, dtype, mask)), tmp_path)


@pytest.mark.parametrize("dim", [64, 128, 192, 256, 576, 700])
@pytest.mark.parametrize(
    ("target", "dtype"), [("sm_80", "bf16"), ("sm_80", "f32"), ("sm_90a", "f64")]
)
def test_kernels_without_a_producer_assemble_cleanly(tmp_path, target, dtype, dim):
    assert not ptxas_problems(
        written(tmp_path, attention_program(dim, dtype, "causal")), tmp_path, target
    )


@pytest.mark.parametrize("chip", ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"])
def test_later_gpus_take_the_code_for_sm_80(tmp_path, chip):
    # The layer has every kind of kernel. A spill would only be slow.
    for source in (EXAMPLES / "decoder.mlir", written(tmp_path, attention_program(72, "f64"))):
        assert not [
            line for line in ptxas_problems(source, tmp_path, "sm_80", [chip]) if "C75" in line
        ]


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


def traced_problems(tmp_path, function, *arguments, **keywords):
    return ptxas_problems(
        written(tmp_path, raddle.jit(function).mlir(*arguments, **keywords)), tmp_path
    )


@pytest.mark.parametrize("dim", [32, 64, 80, 128, 256])
@pytest.mark.parametrize("start", [None, 0, zeros(2, dtype=np.int64)], ids=str)
def test_the_python_packages_variants_assemble_cleanly(tmp_path, dim, start):
    q, k, v = (zeros(2, heads, 2, dim) for heads in (28, 4, 4))
    assert not traced_problems(
        tmp_path, raddle.attention, q, k, v, mask=raddle.mask.window(999), q_start=start
    )


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("keys", ["whole", "ragged", 1, 16])
@pytest.mark.parametrize("form", ["plain", "ragged", "padded window", "invariant"])
def test_cache_kernels_assemble_cleanly(tmp_path, dim, keys, form):
    def indices(*shape):
        return zeros(*shape, dtype=np.int32)

    q = zeros(2, 28, dim) if form == "ragged" else zeros(2, 28, 2, dim)
    k, v = (
        zeros(2, 2, 4, dim)
        if keys == "ragged"
        else zeros(2, 2, 4, 2 if keys == "whole" else keys, dim)
    )
    options = {
        "kv_offsets": indices(3) if keys == "ragged" else None,
        "kv_lengths": None if keys == "ragged" else indices(2),
        "kv_starts": indices(2) if form == "padded window" and keys != "ragged" else None,
        "page_table": indices(2, 2) if isinstance(keys, int) else None,
        "q_offsets": indices(3) if form == "ragged" else None,
        "mask": {"plain": None, "padded window": raddle.mask.window(999)}.get(
            form, raddle.mask.causal()
        ),
    }
    assert not traced_problems(
        tmp_path,
        raddle.attention,
        q,
        k,
        v,
        return_lse=True,
        invariant=form == "invariant",
        **options,
    )


SLOPES = raddle.table(zeros(28, dtype=np.float32))
VARIANTS = {
    "documents": {"mask": raddle.mask.causal() & raddle.mask.document(zeros(2, 2, dtype=np.int32))},
    "chunks": {"mask": raddle.mask.chunked(100), "sinks": zeros(28)},
    "softcap": {"mask": raddle.mask.window(100), "softcap": 50},
    "alibi": {"mask": raddle.mask.causal(), "score": lambda s, b, h, p, j: s + SLOPES[h] * (j - p)},
    "bias": {"bias": zeros(2, 2)},
    "array": {"mask": raddle.mask.array(zeros(2, 1, 2, 2, dtype=bool))},
}


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("name", VARIANTS)
def test_masks_and_scores_assemble_cleanly(tmp_path, name, dim):
    q, k, v = (zeros(2, heads, 2, dim) for heads in (28, 4, 4))
    assert not traced_problems(tmp_path, raddle.attention, q, k, v, **VARIANTS[name])


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_small_kernels_assemble_cleanly(tmp_path, interleaved):
    def graph(x, caches, cos, indices, lses):
        q, k = (raddle.rope(y, cos, cos, indices, interleaved=interleaved) for y in x[:2])
        raddle.append_kv(caches[0], caches[1], k, x[2], indices, q_offsets=indices)
        raddle.copy_kv(caches[0], caches[1], indices)
        return raddle.merge([q] * 9, [lses] * 9)

    x, caches = list(zeros(3, 2, 8, 192)), zeros(2, 2, 8, 2, 192)
    assert not traced_problems(
        tmp_path,
        graph,
        x,
        caches,
        zeros(2, 64),
        zeros(2, dtype=np.int64),
        zeros(2, 8, dtype=np.float32),
    )


@pytest.mark.parametrize(
    ("experts", "transposed", "options"),
    [
        (256, True, {}),
        (32, False, {"gate": "interleaved", "b_in": zeros(32, 512)}),
        (8, False, {"activation": "geglu", "weigh": "input", "b_out": zeros(8, 512)}),
    ],
)
def test_experts_assemble_cleanly(tmp_path, experts, transposed, options):
    def layer(x, logits, w_in, w_out):
        chosen = raddle.moe_route(logits, 4, groups=(4, 2))
        return raddle.moe(x, w_in.mT if transposed else w_in, w_out, *chosen, **options)

    shapes = [(1, 512), (1, experts), (experts, 512, 512), (experts, 256, 512)]
    assert not traced_problems(tmp_path, layer, *(zeros(*shape) for shape in shapes))


def coded(*shape, scales, format="e4m3", block=(), dtype=np.float32, **options):
    """`shape` is that of the bytes."""
    arrays = zeros(*shape, dtype=np.uint8), zeros(*scales, dtype=dtype)
    return raddle.Quantized(*arrays, format=format, block=block, **options)


def coded_attention(scales, block=(), coded_q=False, dim=128, **options):
    q = coded(2, 8, 3, dim, scales=(1,)) if coded_q else zeros(2, 8, 3, dim, dtype=bfloat16)
    k, v = (coded(2, 2, 16, dim, scales=scales, block=block) for _ in range(2))
    return raddle.jit(raddle.attention).mlir(q, k, v, **options)


def coded_experts(format, block, sizes=(512, 256), layer=None, **options):
    def weights(n, k):
        shape = 4, n, k if format == "e4m3" else k // 2
        scales = 4, n // block[0], k // block[1]
        return coded(*shape, scales=scales, format=format, block=block, **options).mT

    hidden, inner = sizes
    x, chosen = (
        zeros(3, hidden, dtype=bfloat16),
        [zeros(3, 2, dtype=t) for t in (np.float32, np.int32)],
    )
    return raddle.jit(raddle.moe).mlir(
        x, weights(2 * inner, hidden), weights(hidden, inner), *chosen, **(layer or {})
    )


CODED = {
    "widened keys": lambda **options: coded_attention((2, 1, 1), **options),
    "a scale for each key": lambda **options: coded_attention((2, 2, 16, 1), **options),
    "blocks in a head": lambda **options: coded_attention((2, 2, 16, 4), (32,), **options),
    "attention in FP8": lambda **options: coded_attention((2, 1, 1), coded_q=True, **options),
    "experts in FP8": lambda **options: coded_experts(
        "e4m3", (128, 128), layer={"quantize": "e4m3"}, **options
    ),
    "experts in MXFP4": lambda **options: coded_experts("e2m1", (1, 32), dtype=np.uint8, **options),
}
PAGES = {"kv_lengths": zeros(2, dtype=np.int32), "page_table": zeros(2, 3, dtype=np.int32)}


@pytest.mark.parametrize(
    ("name", "options", "target"),
    [
        ("widened keys", {"mask": raddle.mask.causal()}, "sm_90a"),
        ("widened keys", {"mask": raddle.mask.window(999), "softcap": 50}, "sm_90a"),
        ("widened keys", {"dim": 256, **PAGES}, "sm_90a"),
        # Without pairs of codes, such heads have the wideners.
        ("widened keys", {"dim": 256, "invariant": True, **PAGES}, "sm_90a"),
        ("widened keys", {}, "sm_80"),
        ("a scale for each key", PAGES, "sm_90a"),
        ("attention in FP8", {"mask": raddle.mask.causal()}, "sm_90a"),
        ("experts in MXFP4", {}, "sm_90a"),
        ("experts in MXFP4", {"sizes": (4096, 1536)}, "sm_90a"),
    ],
)
def test_quantised_kernels_assemble_cleanly(tmp_path, name, options, target):
    assert not ptxas_problems(written(tmp_path, CODED[name](**options)), tmp_path, target)


def test_a_matmul_that_acquires_early_assembles_cleanly(tmp_path):
    x = coded(3, 512, scales=(3, 4), block=(1, 128))
    w = coded(4, 512, 512, scales=(4, 4, 4), block=(128, 128)).mT
    text = raddle.jit(raddle.grouped_matmul).mlir(x, w, zeros(5, dtype=np.int32))
    assert not ptxas_problems(written(tmp_path, text), tmp_path)


def test_the_dots_of_a_matmul_in_fp8_share_their_registers(tmp_path):
    """A second set would make ptxas spill hundreds of bytes. A producer may spill a few."""
    problems = ptxas_problems(written(tmp_path, CODED["experts in FP8"]()), tmp_path)
    assert all(re.match(r"\s*(8|16) bytes stack frame", line) for line in problems)


def latent_attention(form, **options):
    q, pool = (zeros(2, heads, rows, 576, dtype=bfloat16) for heads, rows in ((128, 2), (1, 64)))
    codes = coded(2, 1, 64, 512, scales=(2, 1, 64, 4), block=(128,))
    k = {
        "one pool": pool,
        "two pools": raddle.concat([pool[..., :512].copy(), pool[..., 512:].copy()]),
        "656 bytes": raddle.concat([codes, pool[..., 512:]]),
        "own values": pool,
    }[form]
    v = k[..., :512].copy() if form == "own values" else k[..., :512]
    return raddle.jit(raddle.attention).mlir(q, k, v, **PAGES, **options)


LISTS = zeros(2, 1, 2, 9, dtype=np.int32)


@pytest.mark.parametrize(
    ("form", "mask"),
    [(form, raddle.mask.causal()) for form in ("one pool", "two pools", "656 bytes", "own values")]
    + [(form, raddle.mask.select(LISTS)) for form in ("one pool", "656 bytes")],
    ids=str,
)
def test_latent_kernels_assemble_cleanly(tmp_path, form, mask):
    assert not ptxas_problems(written(tmp_path, latent_attention(form, mask=mask)), tmp_path)


@pytest.mark.parametrize(("dim", "channels"), [(576, 512), (128, 128), (256, 256)])
def test_pages_of_one_slot_assemble_cleanly(tmp_path, dim, channels):
    q, k = zeros(2, 8, 1, dim, dtype=bfloat16), zeros(9, 1, 1, dim, dtype=bfloat16)
    v = k[..., :channels]
    assert not traced_problems(tmp_path, raddle.attention, q, k, v, route="split", **PAGES)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_an_indexer_and_listed_blocks_assemble_cleanly(tmp_path, target):
    def layer(index_q, index_k, weights, q, k, v):
        blocks = raddle.top_keys(index_q, index_k, weights, 16, mask=raddle.mask.causal(), **PAGES)
        return raddle.attention(q, k, v, mask=raddle.mask.select(blocks, block=64), **PAGES)

    indexer = [coded(2, h, n, 128, scales=(2, h, n, 1)) for h, n in ((64, 2), (1, 64))]
    heads = [zeros(2, h, n, 128) for h, n in ((32, 2), (8, 64), (8, 64))]
    text = raddle.jit(layer).mlir(*indexer, zeros(2, 64, 2, dtype=np.float32), *heads)
    assert not ptxas_problems(written(tmp_path, text), tmp_path, target)


def gradient_program(dim, **options):
    q, k = (zeros(2, heads, 3, dim, dtype=bfloat16) for heads in (8, 2))
    arrays = q, k, k.copy(), q.copy(), zeros(2, 8, 3, dtype=np.float32), q.copy()
    return raddle.jit(raddle.attention_grad).mlir(*arrays, mask=raddle.mask.causal(), **options)


@pytest.mark.parametrize(("dim", "ordered"), [(64, True), (128, True), (128, False), (256, True)])
def test_gradient_kernels_assemble_cleanly(tmp_path, dim, ordered):
    problems = ptxas_problems(
        written(tmp_path, gradient_program(dim, deterministic=ordered)), tmp_path
    )
    # At D = 64 ptxas adds one fence before a dot.
    assert not [x for x in problems if not (dim == 64 and "C7519" in x)]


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


@pytest.mark.parametrize("rows", [40, 900])
def test_the_grouped_matmuls_schedules(tmp_path, rows):
    text = f"""func.func @f(%x: tensor<9x640xf16>, %t: tensor<{rows}xi32>,
        %w: tensor<2x640x512xf16>, %offsets: tensor<3xi32>) -> tensor<{rows}x256xf16> {{
      %f = raddle.activation {{
      ^bb0(%gate: f32, %up: f32):
        %y = arith.mulf %gate, %up : f32
        raddle.yield %y : f32
      }}
      %y = raddle.grouped_matmul %x, %w, %offsets gather(%t : tensor<{rows}xi32>) activation(%f)
          gate first : tensor<9x640xf16>, tensor<2x640x512xf16>, tensor<3xi32>
          -> tensor<{rows}x256xf16>
      return %y : tensor<{rows}x256xf16>
    }}"""
    scheduled = tool("raddle-opt", written(tmp_path, text), "-raddle-to-schedule=target=sm_90a")
    step = "-rtile-step-schedule=items=30 spacing=17"
    assert "rtile.scan" in tool("raddle-opt", written(tmp_path, scheduled), step)
    # The stepper gets as far as the dots, since it misses their releases.
    broken = written(tmp_path, re.sub(r".*rtile.release.*", "", scheduled))
    assert "never released" in tool("raddle-opt", broken, step, fails=True)


@pytest.mark.parametrize(
    "plan",
    [
        "rows = 128, keys = 64, stages = 1",
        "rows = 128, keys = 32, stages = 3",
        "rows = 64, keys = 32, depth = 64",
    ],
)
def test_consumers_that_push_neither_deadlock_nor_lose_a_tile(tmp_path, plan):
    source = written(tmp_path, attention_program(128, mask="causal", plan=plan))
    scheduled = tool("raddle-opt", source, "-raddle-to-schedule=target=sm_80")
    steps = [
        f"-rtile-step-schedule=items=2 arguments=1,9,1,{lk},1,{lk},1,9,1,9,1,1,1,{lk},1,2"
        for lk in (0, 1, 64, 65, 700)
    ]
    assert "rtile.push" in tool("raddle-opt", written(tmp_path, scheduled), *steps)
    broken = written(tmp_path, re.sub(r".*rtile.push.*", "", scheduled, count=2))
    assert "deadlock" in tool("raddle-opt", broken, steps[-1], fails=True)


def step_through(kernel, length):
    """The pass for one sequence of that length, in one block of queries and two partitions."""
    arguments = []
    for name, kind in re.findall(r"%(\w+): (?:!rtile.view<)?([\w?]+)", kernel.splitlines()[0]):
        if "x" not in kind:
            arguments.append({"capacity": length, "parts": 2, "group": 2}.get(name, 1))
        elif "?" in kind:
            arguments += [1] * (kind.count("?") - 1) + [length]
    return f"-rtile-step-schedule=items=4 spacing=17 arguments={','.join(map(str, arguments))}"


@pytest.mark.parametrize(
    ("name", "target", "filler"),
    [
        ("widened keys", "sm_90a", "relay"),
        ("widened keys", "sm_80", "stash"),
        ("blocks in a head", "sm_90a", "stash"),
        ("attention in FP8", "sm_90a", "relay"),
        ("experts in FP8", "sm_90a", "push"),
        ("experts in MXFP4", "sm_90a", "push"),
        ("experts in MXFP4", "sm_80", "push"),
    ],
)
def test_the_schedules_of_quantised_kernels(tmp_path, name, target, filler):
    source = written(tmp_path, CODED[name]())
    scheduled = tool("raddle-opt", source, f"-raddle-to-schedule=target={target}")
    kernels = [x for x in re.findall(r"(?ms)^  rtile.kernel.*?^  }", scheduled) if "dot " in x]
    assert len(kernels) >= 2
    for kernel in kernels:
        steps = [step_through(kernel, length) for length in (0, 1, 130, 1500)]
        tool("raddle-opt", written(tmp_path, kernel), *steps)
        broken = written(tmp_path, re.sub(rf".*rtile\.{filler} .*", "", kernel))
        assert "deadlock" in tool("raddle-opt", broken, steps[-1], fails=True)


def test_the_stepper_finds_the_stalled_program():
    assert "deadlock" in tool(
        "raddle-opt", PROGRAMS / "stall.mlir", "-rtile-step-schedule", fails=True
    )


@pytest.mark.parametrize(
    "flags", [["--cpu-level=3"], ["--cpu-level=4"], ["--target=sm_90a"]], ids=str
)
@pytest.mark.parametrize(
    "source",
    [
        EXAMPLES / "attention.mlir",
        EXAMPLES / "moe.mlir",
        PROGRAMS / "grouped.mlir",
        PROGRAMS / "fibonacci.mlir",
    ],
    ids=lambda path: path.name,
)
def test_objects_need_almost_nothing_of_libc(tmp_path, source, flags):
    tool("raddle-compile", source, *flags, "--emit=object", "-o", tmp_path / "m.o")
    symbols = [
        line.split()[-2:] for line in run("nm", "--extern-only", tmp_path / "m.o").splitlines()
    ]
    assert {name.split("_of_")[0] for kind, name in symbols if kind != "U"} == {"raddle_module"}
    assert {name for kind, name in symbols if kind == "U"} <= {"memcpy", "memmove", "memset"}


def reached_before_a_wait(kernel):
    """The lines of PTX on every path from the entry, up to where it waits for the launch before."""
    lines = [line.strip() for line in kernel.splitlines()]
    seen, starts = set(), [0]
    while starts:
        for at in range(starts.pop(), len(lines)):
            if at in seen or "griddepcontrol.wait" in lines[at]:
                break
            seen.add(at)
            if jump := re.match(r"(@\S+\s+)?bra\S*\s+(\S+);", lines[at]):
                starts.append(lines.index(f"{jump[2]}:"))
                if not jump[1]:
                    break
    return "\n".join(lines[at] for at in seen)


def assert_waits_in_time(kernel):
    early = reached_before_a_wait(kernel)
    assert not re.search(r"(ld|st|atom|cp\.async)\S*\.global|\bret;", early)


def kernels_by_name(source):
    ptx = tool("raddle-compile", source, "--target=sm_90a", "--emit=ptx")
    return {re.match(r"\s*raddle_(\w+)", text)[1]: text for text in ptx.split(".entry")[1:]}


@pytest.mark.parametrize("example", ["decoder", "decode", "linalg"])
def test_no_kernel_touches_memory_or_ends_before_the_one_before_it(example):
    kernels = kernels_by_name(EXAMPLES / f"{example}.mlir")
    assert kernels
    schedule = tool(
        "raddle-compile", EXAMPLES / f"{example}.mlir", "--target=sm_90a", "--emit=schedule"
    )
    leaders, followers = (
        re.findall(rf"rtile\.kernel @(\w+)\((?:(?!rtile\.kernel)[\s\S])*rtile\.{role}", schedule)
        for role in ("leads", "follows")
    )
    assert bool(leaders) == bool(followers) == (example != "linalg")
    for name, kernel in kernels.items():
        # A follower's accesses are safe because its leader waits before it lets it start.
        if name in leaders:
            assert "launch_dependents" not in reached_before_a_wait(kernel)
        if name in followers:
            assert "griddepcontrol.wait" in kernel
        else:
            assert_waits_in_time(kernel)


def test_a_small_decode_starts_what_it_can_early(tmp_path):
    q, pool = np.zeros((1, 32, 1, 128), np.float16), np.zeros((64, 8, 16, 128), np.float16)
    lengths, table = np.array([1000], np.int32), np.arange(64, dtype=np.int32)[None]
    call = raddle.jit(
        lambda q, k, v, lengths, table: raddle.attention(
            q, k, v, kv_lengths=lengths, page_table=table
        )
    )
    (tmp_path / "f.mlir").write_text(call.mlir(q, pool, pool, lengths, table))
    kernels = kernels_by_name(tmp_path / "f.mlir")
    split, merge = kernels["split_kernel"], kernels["merge_kernel"]
    assert split.index("ld.global") < split.index("mbarrier.init")
    # This one finds the item's sequence.
    assert "div.u32" in reached_before_a_wait(merge)
    for kernel in (split, merge):
        assert_waits_in_time(kernel)
