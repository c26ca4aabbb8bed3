"""The count of multiprocessors that a GPU's plans fill. test_driver.py has the device's count."""

import numpy as np
import pytest

import raddle
from experts import check_matmul, offsets_of
from support import EXAMPLES, attention_program, check_attention, tool

COUNTS = (16, 80, 112, 132)
TEXT = attention_program(64)


def decode(kv_heads, keys):
    q = np.broadcast_to(np.float16(0), (1, 4 * kv_heads, 1, 128))
    k = np.broadcast_to(np.float16(0), (1, kv_heads, keys, 128))
    return q, k, k


@pytest.mark.parametrize(("target", "blocks_each"), [("sm_90a", 1), ("sm_80", 2)])
def test_partitions_fill_the_count(target, blocks_each):
    arrays = decode(8, 1 << 17)
    for count in COUNTS:
        plan = raddle.plan(*arrays, target=target, multiprocessors=count)
        assert plan.partitions == count * blocks_each // 8
        assert (f"with {count} multiprocessors" in str(plan)) == (count != 132)
    assert raddle.plan(*arrays, target=target) == plan


@pytest.mark.parametrize("plans", ["sm_90a", "sm_80"])
def test_only_invariant_bits_are_the_same_for_any_count(monkeypatch, plans):
    # With 4 KV heads the merge's step would differ among these counts, and 18 invariant partitions
    # are more than the shorter step.
    rng = np.random.default_rng(0)
    q = rng.standard_normal((1, 8, 1, 32), np.float32)
    k, v = rng.standard_normal((2, 1, 4, 20000, 32), np.float32)
    monkeypatch.setenv("RADDLE_PLAN_FOR", plans)
    bits = {True: set(), False: set()}
    for count in COUNTS:
        monkeypatch.setenv("RADDLE_MULTIPROCESSORS", str(count))
        for invariant, seen in bits.items():
            out, lse = check_attention(q, k, v, invariant=invariant)
            seen.add(out.tobytes() + lse.tobytes())
    assert len(bits[True]) == 1
    assert len(bits[False]) == len(COUNTS)


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_invariant_kernels_are_the_same_for_any_count(tmp_path, target, dtype):
    (tmp_path / "f.mlir").write_text(attention_program(64, dtype, options="invariant"))
    command = "raddle-compile", tmp_path / "f.mlir", f"--target={target}", "--emit=tile"
    assert len({tool(*command, f"--multiprocessors={count}") for count in COUNTS}) == 1


def test_a_shortcut_is_not_taken_for_another_count(monkeypatch):
    q, k = np.random.default_rng(0).standard_normal((2, 1, 1, 4096, 32), np.float32)
    q = q[:, :, :1]
    monkeypatch.setenv("RADDLE_PLAN_FOR", "sm_90a")
    results = []
    for count in ("3", "3", "3", "20", "3"):
        monkeypatch.setenv("RADDLE_MULTIPROCESSORS", count)
        results.append(raddle.attention(q, k, k).tobytes())
    assert [each == results[0] for each in results] == [True, True, True, False, True]


@pytest.mark.parametrize("count", [1, 1024])
def test_the_ends_of_the_range(monkeypatch, count):
    monkeypatch.setenv("RADDLE_PLAN_FOR", "sm_90a")
    monkeypatch.setenv("RADDLE_MULTIPROCESSORS", str(count))
    rng = np.random.default_rng(0)
    w = rng.standard_normal((1, 64, 72)).astype(np.float16)
    for rows in (3, 40, 300):
        check_matmul(rng.standard_normal((rows, 64)).astype(np.float16), w, offsets_of([rows]))
    k = rng.standard_normal((1, 1, 700, 128)).astype(np.float16)
    check_attention(k[:, :, :1], k, k)


@pytest.mark.parametrize("count", [0, -1, 1025, 1 << 70, 80.0, "80", True])
def test_bad_counts(count):
    with pytest.raises(raddle.Error, match="multiprocessors must be a count from 1 to 1024, got"):
        raddle.compile(TEXT, "sm_90a", multiprocessors=count)
    with pytest.raises(raddle.Error, match="multiprocessors must be a count from 1 to 1024, got"):
        raddle.plan(*decode(1, 64), target="sm_90a", multiprocessors=count)


@pytest.mark.parametrize("text", ["0", "-4", "1025", "8.5", "all", "9" * 30])
def test_bad_counts_in_the_environment(monkeypatch, text):
    monkeypatch.setenv("RADDLE_MULTIPROCESSORS", text)
    message = f"RADDLE_MULTIPROCESSORS is '{text}', expected a count from 1 to 1024"
    with pytest.raises(raddle.Error, match=message):
        raddle.compile(TEXT, "sm_80")
    command = "raddle-run", EXAMPLES / "attention.mlir", "--random", "--plan-for=sm_80"
    assert message in tool(*command, fails=True)


@pytest.mark.parametrize("command", [("raddle-compile", "--emit=plan"), ("raddle-run", "--random")])
def test_bad_counts_in_the_tools(command):
    for flags, message in [
        (["--target=sm_90a", "--multiprocessors=0"], "must be from 1 to 1024, got 0"),
        (["--target=sm_80", "--multiprocessors=1025"], "must be from 1 to 1024, got 1025"),
        (["--target=cpu", "--multiprocessors=80"], "needs a GPU's plans, but these are for cpu"),
    ]:
        assert message in tool(*command, EXAMPLES / "attention.mlir", *flags, fails=True)


def test_a_compiled_module_takes_no_count(tmp_path):
    tool("raddle-compile", EXAMPLES / "matmul.mlir", "--emit=shared", "-o", tmp_path / "f.so")
    printed = tool("raddle-run", tmp_path / "f.so", "--multiprocessors=80", fails=True)
    assert "--multiprocessors needs a .mlir file" in printed


def test_the_cpus_own_plans_have_no_count(monkeypatch):
    with pytest.raises(raddle.Error, match="needs a GPU's plans"):
        raddle.compile(TEXT, "cpu", multiprocessors=80)
    plan = raddle.plan(*decode(1, 1 << 17))
    monkeypatch.setenv("RADDLE_MULTIPROCESSORS", "4")
    assert raddle.plan(*decode(1, 1 << 17)) == plan
