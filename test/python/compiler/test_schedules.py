"""The GPUs' schedules, run on the CPU: right ones give right values, and wrong ones do not."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import Batch
from experts import check_matmul, check_moe, matrices, offsets_of, random_layer
from support import (
    EXAMPLES,
    ROOT,
    Backend,
    assert_close,
    attention_program,
    exact_attention,
    tool,
    wide,
)
from variants import check_variant, masks

CPU = Backend(on_gpu=False)
TYPES = {"bf16": bfloat16, "f16": np.float16, "f32": np.float32, "f64": np.float64}


@pytest.fixture(params=["sm_90a", "sm_80"])
def target(request, monkeypatch):
    monkeypatch.setenv("RADDLE_PLAN_FOR", request.param)
    return request.param


def opt(tmp_path, text, *passes):
    (tmp_path / "f.mlir").write_text(text)
    return tool("raddle-opt", tmp_path / "f.mlir", *passes)


def schedule_of(tmp_path, text, target):
    """What the CPU runs of `text` with that target's plans, after any remarks."""
    return opt(tmp_path, text, f"-raddle-to-schedule=target=cpu plan-for={target}")


def inputs(lq, lk, dim=64, dtype="bf16"):
    rng = np.random.default_rng(0)
    return [CPU.normal(rng, (1, 2, n, dim), TYPES[dtype]) for n in (lq, lk, lk)]


# The widest head of each row in Routing/Table.cpp; 640 is past the last, and so composed. The
# targets share their tables for f32 and f64.
ROWS = [
    *(("sm_90a", "bf16", dim) for dim in (64, 128, 192, 256, 512, 576, 640)),
    *(("sm_80", "f16", dim) for dim in (64, 128, 192, 256, 576, 640)),
    ("sm_90a", "f32", 128),
    ("sm_80", "f32", 576),
    ("sm_80", "f64", 64),
    ("sm_90a", "f64", 576),
]


@pytest.mark.parametrize(("target", "dtype", "dim"), ROWS, indirect=["target"])
def test_each_row_of_the_attention_tables(tmp_path, target, dtype, dim):
    # With two partitions, each takes several steps.
    routes = {'route("tiled")': 200, "partitions(2)": 3} if dim <= 576 else {"": 70}
    for options, lq in routes.items():
        text = attention_program(dim, dtype, "causal", options=options)
        schedule = schedule_of(tmp_path, text, target)
        assert "rtile.release" in schedule and "remark" not in schedule
        attend = raddle.compile(text, "cpu").f
        # From no steps to more than any ring has stages.
        for lk in (0, 20, 140, 700):
            q, k, v = inputs(lq, lk, dim, dtype)
            (out, lse), (exact_out, exact_lse) = attend(q, k, v), exact_attention(q, k, v, 0)
            assert_close(out, exact_out)
            np.testing.assert_allclose(lse, exact_lse, rtol=2e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "page"), [("window", 16), ("document", None), ("blocks", 1), ("array", 24)]
)
def test_masks_block_maps_and_pages_on_both_routes(target, name, page):
    rng = np.random.default_rng(0)
    batch = Batch(CPU, rng, [900, 700, 0], [0, 130, 0], lq=[260, 2, 1], heads=(4, 2), page=page)
    check_variant(batch, masks(CPU, rng, 3, 4, 260, 930)[name])


@pytest.mark.parametrize("dtype", ["bf16", "f32", "f64"])
def test_each_plan_of_a_grouped_matmul(target, dtype):
    rng = np.random.default_rng(0)
    # One step, and more than any ring has stages.
    for depth in (24, 700) if dtype == "bf16" else (200,):
        w = matrices(CPU, rng, (3, depth, 136), TYPES[dtype])
        for sizes in ([1, 0, 2], [30, 0, 9], [140, 1, 60]):
            check_matmul(CPU.normal(rng, (sum(sizes), depth), TYPES[dtype]), w, offsets_of(sizes))


@pytest.mark.parametrize("target", ["sm_90a"], indirect=True)
def test_each_plan_for_one_group(target):
    rng = np.random.default_rng(0)
    w = matrices(CPU, rng, (1, 1300, 2050), bfloat16)
    # Both streamed plans, and the five tiled ones.
    for rows in (9, 100, 130, 520, 900, 1030, 1350):
        check_matmul(CPU.normal(rng, (rows, 1300), bfloat16), w, offsets_of([rows]))


@pytest.mark.parametrize("gate", ["first", "interleaved"])
def test_gathered_and_gated_matmuls(target, gate):
    rng = np.random.default_rng(0)
    pair, _ = random_layer(CPU, rng, (4, 648, 72), bfloat16)
    for tokens in (1, 20, 150):
        weights, ids = rng.random((tokens, 2), np.float32), rng.integers(0, 4, (tokens, 2))
        check_moe(CPU.normal(rng, (tokens, 648), bfloat16), *pair, weights, ids, gate=gate)


def test_no_example_stays_unscheduled(tmp_path, target):
    for path in EXAMPLES.glob("*.mlir"):
        schedule = schedule_of(tmp_path, path.read_text(), target)
        assert "rtile.release" in schedule and "remark" not in schedule, path.name


def test_the_back_ends_that_stand_for_gpus_run_their_passes(tmp_path, router):
    # Without its releases, a kernel is right only if the pass that places them runs.
    text = (EXAMPLES / "matmul.mlir").read_text().replace("stages = 4", "stages = 2")
    a = router.put(np.ones((8, 8), bfloat16))
    out = wide(router.compile(opt(tmp_path, text, "-rtile-build-rings")).matmul(a, a))
    np.testing.assert_array_equal(out, 8 if router.on_gpu or router.as_gpu else np.nan)


def attend_by(lines):
    q, k, v = inputs(64, 150)
    out, _ = raddle.compile("\n".join(lines), "cpu").f(q, k, v)
    return out, exact_attention(q, k, v)[0]


def lines_of_a_schedule(tmp_path, target, stages):
    plan = f"rows = 64, keys = 32, stages = {stages}, overlap = true, turns = true"
    return schedule_of(tmp_path, attention_program(64, plan=plan), target).splitlines()


def places_of(lines, pattern):
    return [at for at, line in enumerate(lines) if re.search(pattern, line)]


def test_a_release_before_the_wait_spoils_the_result(tmp_path):
    lines = lines_of_a_schedule(tmp_path, "sm_90a", 2)
    assert_close(*attend_by(lines))
    # Of each dot's second operand: in the first step, twice in the rotated loop, and after it.
    starts = places_of(lines, "rtile.start_dot")
    assert len(starts) == 4
    for start in starts:
        stage = re.search(r"start_dot \S+, (%\w+)", lines[start])[1]
        release = next(at for at in places_of(lines, f"rtile.release {stage} ") if at > start)
        early = lines.copy()
        early.insert(start + 1, early.pop(release))
        assert np.isnan(wide(attend_by(early)[0])).all(), lines[start]


def test_a_release_before_a_dot_of_the_consumers_own_loads_spoils_the_result(tmp_path):
    lines = lines_of_a_schedule(tmp_path, "sm_80", 3)
    assert_close(*attend_by(lines))
    dot = places_of(lines, "rtile.dot")[-1]
    assert "rtile.release" in lines[dot + 1]
    lines[dot : dot + 2] = lines[dot + 1], lines[dot]
    assert np.isnan(wide(attend_by(lines)[0])).all()


def kernel_on_matrices(body, rings=""):
    """A function `f` from the matrix `%x` to `%y`, by one work item."""
    return f"""
      !view = !rtile.view<?x?xf32>
      !tile = !rtile.tile<64x64xf32>
      !ring = !rtile.ring<2 of <64x64xf32>>
      !stage = !rtile.stage<64x64xf32>
      rtile.kernel @kernel(%x: !view, %y: !view) {{
        {rings}
        rtile.for_work %i {{ {body} }}
      }}
      func.func @f(%x: !view, %y: !view {{rtile.out = [[0, 0], [0, 1]]}}) {{
        %one = arith.constant 1 : i64
        rtile.launch @kernel(%x, %y) items %one : !view, !view
        return
      }}"""


STEPS = {
    "push": "rtile.push %x[%i, %i] to %ring : !view -> !ring",
    "acquire": "%{0} = rtile.acquire %ring : !ring",
    "release": "rtile.release %{0} : !stage",
    "square": """%square = rtile.dot %{0}, %{0} : !stage, !stage -> !tile
                 rtile.store %square, %y[%i, %i] : !tile -> !view""",
}
# The stage that is squared always holds the right tile, but only the first order keeps the rules.
ORDERS = {
    "right": "push, push, acquire a, release a, push, acquire b, acquire c, square c, "
    "release c, release b",
    "push to a held stage": "push, acquire a, push, push, acquire b, acquire c, square c, "
    "release b, release c",
    "push to a full stage": "push, push, push, acquire a, acquire b, square b, release a, "
    "release b",
    "acquire before its push": "push, acquire a, square a, release a, acquire b, push, release b",
    "no push": "push, acquire a, square a, release a, acquire b, release b",
    "no acquire": "push, acquire a, square a, release a, push",
    "no release": "push, acquire a, square a",
    "two releases": "push, acquire a, square a, release a, release a",
}
X = np.random.default_rng(0).standard_normal((64, 64), np.float32)


@pytest.mark.parametrize("name", ORDERS)
def test_a_misused_ring_gives_nan(name):
    steps = (step.split() for step in ORDERS[name].split(", "))
    body = "\n".join(STEPS[op].format(*stage) for op, *stage in steps)
    out = raddle.compile(kernel_on_matrices(body, "%ring = rtile.ring : !ring"), "cpu").f(X)
    if name == "right":
        assert_close(out, wide(X) @ wide(X))
    else:
        assert np.isnan(out).all()


REFUSED_BY_GPUS = {
    "a computed second operand of another height": """
        %a = rtile.load %x[%i, %i] : !view -> !rtile.tile<64x128xf32>
        %tall = rtile.load %x[%i, %i] : !view -> !rtile.tile<128x64xf32>
        %b = rtile.map (%e = %tall) : (!rtile.tile<128x64xf32>) -> !rtile.tile<128x64xf32> {
          rtile.yield %e : f32
        }
        %c = rtile.dot %a, %b : !rtile.tile<64x128xf32>, !rtile.tile<128x64xf32> -> !tile
        rtile.store %c, %y[%i, %i] : !tile -> !view""",
    "a height of 72": """
        %a = rtile.load %x[%i, %i] : !view -> !rtile.tile<72x64xf32>
        %b = rtile.load %x[%i, %i] : !view -> !tile
        %c = rtile.dot %a, %b : !rtile.tile<72x64xf32>, !tile -> !rtile.tile<72x64xf32>
        rtile.store %c, %y[%i, %i] : !rtile.tile<72x64xf32> -> !view""",
    # A push that ran ahead of the store would read what `%y` held before.
    "a load of what was stored": """
        %steps = arith.constant 1 : i32
        rtile.stream %step to %steps {
          %a = rtile.load %x[%i, %i] : !view -> !tile
          rtile.store %a, %y[%i, %i] : !tile -> !view
          %b = rtile.load %y[%i, %i] : !view -> !tile
          %c = rtile.dot %b, %b : !tile, !tile -> !tile
          rtile.store %c, %y[%i, %i] : !tile -> !view
        }""",
}


@pytest.mark.parametrize("name", REFUSED_BY_GPUS)
def test_a_kernel_that_a_gpu_refuses_still_runs(target, name):
    text = kernel_on_matrices(REFUSED_BY_GPUS[name])
    with pytest.raises(raddle.Error, match="on a GPU"):
        raddle.compile(text, target)
    out = raddle.compile(text, "cpu").f(X, out=np.zeros_like(X))
    assert_close(out, wide(X) @ wide(X))


@pytest.mark.parametrize("plans", [None, "sm_90a"])
def test_a_producer_that_works_is_refused(plans):
    text = (ROOT / "test/python/stored/schedule-sm_90a.mlir").read_text()
    with pytest.raises(raddle.Error, match="runs beside its consumers, which needs a GPU"):
        raddle.compile(text, "cpu", plan_for=plans)
