"""Graphs of many layers and formulas of many ops: their results, and the cost of compiling them."""

import functools
import re
import resource

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import Batch
from experts import erf, exact_moe, random_layer
from support import Backend, angles, assert_close, check_with_the_reference, tool, wide
from variants import Variant, check_variant, clamped, predicate

CPU = Backend(on_gpu=False)


def step(q, layers, cos, sin, lengths):
    for k, v, k_cache, v_cache in layers:
        q, k = (raddle.rope(x, cos, sin, lengths[:, None]) for x in (q, k))
        raddle.append_kv(k_cache, v_cache, k, v, lengths)
        q = raddle.attention(q, k_cache, v_cache, kv_lengths=lengths + 1)
    return q


def step_arguments(backend, count, capacity=16):
    rng = np.random.default_rng(0)
    layers = [
        [backend.normal(rng, (2, 2, rows, 64), bfloat16) for rows in (1, 1, capacity, capacity)]
        for _ in range(count)
    ]
    rest = *angles(capacity, 32), np.int32([capacity - 1, 3])
    return backend.normal(rng, (2, 4, 1, 64), bfloat16), layers, *map(backend.put, rest)


def experts(x, layers):
    for logits, w_in, w_out in layers:
        x = raddle.moe(x, w_in, w_out, *raddle.moe_route(logits, 2), activation=lambda g, u: g - u)
    return x


def experts_arguments(backend, count, tokens=3):
    rng = np.random.default_rng(0)
    layers = [
        [
            backend.normal(rng, (tokens, 4), np.float16),
            *random_layer(backend, rng, (4, 64, 8), np.float16)[0],
        ]
        for _ in range(count)
    ]
    return backend.normal(rng, (tokens, 64), np.float16), layers


STACKS = {"attention": (step, step_arguments), "experts": (experts, experts_arguments)}


@pytest.mark.parametrize("name", STACKS)
def test_many_layers_give_the_bits_of_their_calls(backend, name):
    function, arguments = STACKS[name]
    for size in (5, 1500):
        out = wide(raddle.jit(function)(*arguments(backend, 12, size)))
        assert np.abs(out).max() > 0
        assert (out == wide(function(*arguments(backend, 12, size)))).all()


def test_the_workspace_does_not_grow_with_the_layers(scratch_taken):
    for count in (3, 40):
        raddle.jit(step)(*step_arguments(CPU, count))
    assert scratch_taken[0] == scratch_taken[1] > 0


def test_a_refusal_in_the_last_layer_writes_nothing():
    arguments = step_arguments(CPU, 12)
    layers = arguments[1]
    before = layers[0][2].copy()
    layers[-1][2:] = [cache[:1] for cache in layers[-1][2:]]
    with pytest.raises(raddle.Error, match="k_cache has 1 sequences, but k has 2"):
        raddle.jit(step)(*arguments)
    assert (layers[0][2] == before).all()


@pytest.mark.parametrize("seed", range(3))
def test_results_that_live_long_keep_their_places(backend, tmp_path, seed):
    """Each op reads three earlier results, so arrays of two sizes end in no order."""
    rng = np.random.default_rng(seed)
    types = [f"tensor<1x2x{rows}x64xf32>" for rows in (5, 37)]
    made, lines = [["%a"], ["%b"]], []
    for i in range(40):
        own, other = rng.integers(0, 2, 2)
        q, k, v = made[own][-1], *rng.choice(made[other], 2)
        lines.append(
            f"%x{i} = raddle.attention {q}, {k}, {v} "
            f": {types[own]}, {types[other]}, {types[other]} -> {types[own]}"
        )
        made[own].append(f"%x{i}")
    text = f"""func.func @f(%a: {types[0]}, %b: {types[1]}) -> ({", ".join(types)}) {{
      {chr(10).join(lines)}
      return {made[0][-1]}, {made[1][-1]} : {", ".join(types)}
    }}"""
    assert check_with_the_reference(backend, tmp_path, text, [], "--random").count("passed") == 2


def compile_seconds(tmp_path, text, target):
    """The processor's time, which other work on the machine hardly changes."""
    (tmp_path / "f.mlir").write_text(text)
    flags = f"--target={target}", "--emit=object", "-o", tmp_path / "f.o"
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    tool("raddle-compile", tmp_path / "f.mlir", *flags)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
@pytest.mark.parametrize("name", STACKS)
def test_equal_layers_share_their_host_code(tmp_path, name, target):
    function, arguments = STACKS[name]

    def lines_of_code(count):
        (tmp_path / "f.mlir").write_text(raddle.jit(function).mlir(*arguments(CPU, count)))
        passes = f"-raddle-to-llvm=target={target}"
        printed = tool("raddle-opt", tmp_path / "f.mlir", passes, RADDLE_PTXAS="")
        return "".join(re.findall(r"(?ms)^  llvm\.func.*?^  }", printed)).count("\n")

    assert 0 < lines_of_code(30) == lines_of_code(10)


def test_the_time_to_compile_is_linear_in_the_layers(tmp_path):
    few, many = (
        compile_seconds(tmp_path, raddle.jit(step).mlir(*step_arguments(CPU, count)), "sm_90a")
        for count in (10, 160)
    )
    # The kernels take most of the time of 10 layers, so 160 take about twice as long.
    assert many < 8 * few


def chain(function, count, x):
    return functools.reduce(lambda y, _: function(y), range(count), x)


def long_program(name):
    x, table = np.zeros((1, 1, 2, 64), np.float32), raddle.table(np.zeros(9, np.int32))
    math, where = raddle.math, raddle.mask.where
    if name == "activation":
        w, ids = np.zeros((2, 64, 64), np.float16), np.zeros((64, 1), np.int32)
        activation = functools.partial(chain, math.log, 1000)
        return raddle.jit(raddle.moe).mlir(
            w[0], w, w, w[0, :, :1], ids, gate=None, activation=lambda y: activation(y)
        )
    options = {
        "tanh": {"score": lambda s, *_: chain(math.tanh, 1000, s)},
        "few erfs": {"score": lambda s, *_: chain(math.erf, 100, s)},
        "lookups": {"score": lambda s, b, h, p, j: s + chain(lambda i: table[i], 1000, p - j)},
        "divisions": {"mask": where(lambda b, h, p, j: chain(lambda i: (i + j) // 3, 500, p) > 3)},
    }
    return raddle.jit(raddle.attention).mlir(x, x, x, **options[name])


@pytest.mark.parametrize("target", ["cpu", "sm_90a", "sm_80"])
@pytest.mark.parametrize("name", ["tanh", "few erfs", "lookups", "divisions", "activation"])
def test_a_long_formula_compiles_in_seconds(tmp_path, name, target):
    # Each takes a few seconds. Written out for each element, or op by op, it takes minutes.
    assert compile_seconds(tmp_path, long_program(name), target) < 25


def waves(function, count, x):
    """Every term counts, so a wrong one shows."""
    return sum(function(x * (0.1 + n / count) - n % 3) for n in range(count)) / count


@pytest.mark.parametrize(("dtype", "count"), [(np.float16, 12), (bfloat16, 60), (np.float64, 60)])
def test_scores_of_many_costly_ops(backend, dtype, count):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(50).astype(dtype)
    table = raddle.table(backend.put(values))

    def ours(s, b, h, p, j):
        return waves(raddle.math.erf, count, s) * 3 + table[j % 50] - table[h]

    def theirs(s, at):
        return waves(erf, count, s) * 3 + wide(values)[at.j % 50] - wide(values)[at.h]

    for lq in (70, 1):
        batch = Batch(backend, rng, [150], lq=lq, heads=(2, 1), dtype=dtype)
        check_variant(batch, score=Variant(ours, theirs))


def test_masks_of_many_costly_ops(backend):
    rng = np.random.default_rng(0)
    order = rng.permutation(301).astype(np.int32)
    table = raddle.table(backend.put(order))
    divisions = predicate(lambda m, b, h, p, j: sum((p - j) // n for n in range(2, 200)) % 3 > 0)
    lookups = Variant(
        raddle.mask.where(lambda b, h, p, j: chain(lambda i: table[i], 200, p - j) > 99),
        lambda at: chain(functools.partial(clamped, order), 200, at.p - at.j) > 99,
    )
    for seen in (divisions, lookups):
        for lq in (150, 1):
            check_variant(Batch(backend, rng, [300], lq=lq), seen)


def test_an_activation_of_many_costly_ops(backend):
    rng = np.random.default_rng(0)
    pair, _ = random_layer(backend, rng, (2, 64, 24), bfloat16)
    for tokens in (1, 70):
        x, weights = (backend.normal(rng, (tokens, n), bfloat16) for n in (64, 2))
        given = x, *pair, weights, backend.put(rng.integers(0, 2, (tokens, 2)))
        out = raddle.moe(*given, activation=lambda g, u: waves(raddle.math.erf, 60, g) * u)
        assert_close(out, exact_moe(*given, activation=lambda g, u: waves(erf, 60, g) * u))
