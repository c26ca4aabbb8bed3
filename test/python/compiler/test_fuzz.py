"""Damaged programs are refused or compiled, and never crash. FUZZ_SEED varies them."""

import json
import os
import random
import re
import subprocess
import sys

import pytest

import raddle
from support import BIN, EXAMPLES, ROOT, tool

SEED = int(os.environ.get("FUZZ_SEED", 0))
PROGRAMS = sorted([*EXAMPLES.glob("*.mlir"), *(ROOT / "test/python/programs").glob("*.mlir")])
NUMBERS = ["0", "1", "3", "-1", "65", "2147483648", "9223372036854775807", "1" + "0" * 30, "?"]
ELEMENTS = ["f16", "bf16", "f32", "f64", "i1", "i32", "i64", "index", "f8E5M2"]
BYTES = ["i8", "ui8", "f8E4M3FN", "f8E5M2", "f8E8M0FNU", "f16", "i1"]
FORMATS = ["e4m3", "e5m2", "int8", "e2m1", "uint4"]
TOKEN = r"(?s)%\w+|\d+|f8E\w+|b?f\d+|u?i\d+|x|[\w.]+|\s+|."


def mutated(rng, text):
    """Most changes put a token in the place of one of its kind, so that many parse."""
    tokens = re.findall(TOKEN, re.sub("//.*", "", text))
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.choice([i for i, token in enumerate(tokens) if token.strip()])
        old = tokens[at]
        kin = [token for token in tokens if token[:1] == old[0] or token.isalpha() & old.isalpha()]
        kind = next((kind for kind in (ELEMENTS, BYTES, FORMATS) if old in kind), kin)
        new = rng.choice(NUMBERS if old.isdigit() else kind)
        if (way := rng.random()) < 0.3:
            tokens = [new if token == old else token for token in tokens]
        else:
            tokens[at] = new if way < 0.8 else rng.choice(["", old + old, rng.choice(tokens)])
    return "".join(tokens)


PLAN_EACH = """
import json, sys, raddle
for text in json.load(sys.stdin):
    try:
        raddle._native.plan(text, "sm_90a", None)
        print("valid", flush=True)
    except raddle.Error:
        print("refused", flush=True)
"""


def feed(text, *command):
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=300)


SEPARATOR = "// -----\n"
TO_PTX = "gpu.module(convert-scalars-to-llvm),raddle-assemble-kernels{cubin=false}"
# The time to reach PTX follows the length of a schedule's text: this much takes a second or two.
SCHEDULE_BYTES = 150_000


def survive(texts, passes=""):
    """Fails on a crash. Returns each distinct result of `passes`, with a text that gives it."""

    def opt(some):
        flags = ["--split-input-file", f"--pass-pipeline=builtin.module({passes})"]
        return feed(f"\n{SEPARATOR}".join(some), BIN / "raddle-opt", *flags)

    done = opt(texts)
    if done.returncode not in (0, 1):
        pytest.fail(next(text for text in texts if opt([text]).returncode not in (0, 1)))
    results = (result.strip() for result in done.stdout.split(SEPARATOR))
    return {result: text for result, text in zip(results, texts, strict=True) if result}


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_programs(path):
    rng = random.Random(f"{SEED} {path.name}")
    texts = [mutated(rng, path.read_text()) for _ in range(300)]
    verdicts = feed(json.dumps(texts), sys.executable, "-c", PLAN_EACH).stdout.split()
    if len(verdicts) < len(texts):
        pytest.fail(texts[len(verdicts)])
    valid = [text for text, verdict in zip(texts, verdicts, strict=True) if verdict == "valid"]
    assert 10 < len(valid) < 290

    # Most changes that parse only rename something. The undamaged program, last, stands for those.
    (undamaged,) = survive([path.read_text()])
    damaged = [text for printed, text in survive(valid).items() if printed != undamaged]
    compiled = []
    for target in ("sm_90a", "sm_80"):
        schedules = survive([*damaged, path.read_text()], f"raddle-to-schedule{{target={target}}}")
        count = max(SCHEDULE_BYTES // max(map(len, schedules)), 1)
        chosen = list(schedules.values())[:count]
        compiled += survive(chosen, f"raddle-to-target{{target={target}}},{TO_PTX}")
    assert any(".target sm_" in module for module in compiled)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dimensions = [2]", "dimensions = 2]", r":\d+: error: expected `dimensions = \[...\]`"),
        ("[0, 2, 1]", "[0, 2, 1,]", "expected `permutation = "),
        ("[0, 2, 1]", f"[0, 2, {10**30}]", "expected `permutation = "),
        ("return %out", "return %later#2147483648", "no op has as many results"),
        ("[[0, 1], [2], [3]]", "[[], [2], [3]]", "a reshape has a group without axes"),
    ],
)
def test_what_mlirs_own_parser_cannot_survive(tmp_path, old, new, message):
    assert_refused(tmp_path, (EXAMPLES / "linalg.mlir").read_text().replace(old, new), message)


def assert_refused(tmp_path, text, message):
    """By each entry that reads a program."""
    for entry in (raddle._native.plan, lambda text, target, _: raddle.compile(text, target)):
        with pytest.raises(raddle.Error, match=message):
            entry(text, "cpu", None)
    (tmp_path / "f.mlir").write_text(text)
    for command in (["raddle-opt"], ["raddle-compile", "--emit=tile"], ["raddle-run", "--random"]):
        assert re.search(message, tool(*command, tmp_path / "f.mlir", fails=True))


def using(attribute, aliases=""):
    return f"{aliases}\nfunc.func @f() attributes {{a = {attribute}}} {{ return }}"


def chain(sign, first, step, count):
    """Aliases, each of which is `step` with the one before it in place of `@`."""
    lines = (f"{sign}a-{i + 1} = " + step.replace("@", f"{sign}a-{i}") for i in range(count))
    return using(f"{sign}a-{count}", "\n".join([f"{sign}a-0 = {first}", *lines]))


def mapping(expression, dimensions="d0, d1"):
    return using(f"affine_map<({dimensions}) -> ({expression})>")


TERMS, NESTING = "over 1024 terms", "nests brackets over 128 deep"
UNBOUNDED = {
    "minus signs": (mapping("-" * 10_000 + "d0"), TERMS),
    "terms": (mapping("d0" + " + d1 + d0" * 30_000), TERMS),
    "divisions": (mapping("d0 " + "floordiv 3mod 7" * 30_000), TERMS),
    "dimensions": (mapping("d0", ", ".join(f"d{i}" for i in range(500_000))), TERMS),
    "a set": (using("affine_set<(d0) : (" + "-" * 50_000 + "d0 >= 0)>"), TERMS),
    "an affine op": (
        "func.func @f(%m: memref<4xf32>, %0: index) { %e = tensor.empty() : tensor<f32>\n"
        + "%x = affine.load %m[%0"
        + "-%0" * 60_000
        + "] : memref<4xf32> return }",
        TERMS,
    ),
    "attribute aliases": (chain("#", "1", "[@]", 100_000), NESTING),
    "type aliases": (chain("!", "f32", "tuple<@>", 100_000), NESTING),
    "element aliases": (chain("!", "f32", "memref<1x@>", 100_000), NESTING),
    "function aliases": (chain("!", "f32", "() -> (@)", 100_000), NESTING),
    "location aliases": (chain("#", "loc(unknown)", 'loc("x"(@))', 100_000), NESTING),
    "doubling aliases": (chain("#", "1", "[@, @]", 60), "once the aliases in it are written out"),
    "comparisons": (using("[affine_set<(d0) : (d0 > = 0)>, " * 50_000), NESTING),
    "digits": (using("9" * 5_000_000), "a number or a shape has over"),
    "axes": (using("tensor<" + "1x" * 2_000_000 + "f32>"), "a number or a shape has over"),
    "axes after a free one": (
        using("tensor<?x" + "1x" * 2_000_000 + "f32>"),
        "or a shape has over",
    ),
    "a comment": (using("[#arith.fastmath<none //>," + "[" * 100_000 + "\n>]"), "cannot hold <"),
    "bare aliases": (chain("!", "f32", "() -> @", 100_000), NESTING),
}


@pytest.mark.parametrize("name", UNBOUNDED)
def test_what_mlir_would_recurse_on_or_take_too_long_over(tmp_path, name):
    assert_refused(tmp_path, *UNBOUNDED[name])


def test_text_just_within_the_limits():
    sets = ", ".join(["affine_set<(d0) : (d0 <= 0)>"] * 300)
    interleaved = "".join(
        f"!t{i + 1} = f32\nfunc.func @g{i}(%x: !t{i + 1}, %y: !t{max(i, 1)}) {{ return }}\n"
        for i in range(300)
    )
    for text in (
        mapping("-" * 1000 + "d0"),
        mapping("d0" + " floordiv 3 mod 7 + d1" * 330),
        chain("#", "1", "[@]", 120),
        chain("#", "1", "@", 10_000),
        using(f"[{sets}]"),
        using(f"dense<[{', '.join(['-1.0e-3'] * 5000)}]> : tensor<5000xf32>"),
        using("#arith.fastmath<none // (a -> b)\n> // <\n"),
        interleaved,
    ):
        assert raddle._native.plan(text, "cpu", None) == "[]"
