"""Damaged programs and models are refused or compiled, and never crash. FUZZ_SEED varies them."""

import json
import os
import random
import re
import subprocess
import sys

import pytest

import raddle
from support import BIN, EXAMPLES, ROOT

SEED = int(os.environ.get("FUZZ_SEED", 0))
PROGRAMS = sorted([*EXAMPLES.glob("*.mlir"), *(ROOT / "test/python/programs").glob("*.mlir")])
NUMBERS = ["0", "1", "3", "-1", "65", "2147483648", "9223372036854775807", "1" + "0" * 30, "?"]
ELEMENTS = ["f16", "bf16", "f32", "f64", "i1", "i32", "i64", "index", "f8E5M2"]


def mutated(rng, text):
    """Most changes put a token in the place of one of its kind, so that many parse."""
    tokens = re.findall(r"(?s)%\w+|\d+|b?f\d+|i\d+|x|[\w.]+|\s+|.", re.sub("//.*", "", text))
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.choice([i for i, token in enumerate(tokens) if token.strip()])
        old = tokens[at]
        kin = [token for token in tokens if token[:1] == old[0] or token.isalpha() & old.isalpha()]
        new = rng.choice(NUMBERS if old.isdigit() else ELEMENTS if old in ELEMENTS else kin)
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


def lower(texts):
    flags = ["--split-input-file", "-raddle-to-schedule=target=sm_90a"]
    return feed("\n// -----\n".join(texts), BIN / "raddle-opt", *flags)


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_programs(path):
    rng = random.Random(f"{SEED} {path.name}")
    texts = [mutated(rng, path.read_text()) for _ in range(300)]
    verdicts = feed(json.dumps(texts), sys.executable, "-c", PLAN_EACH).stdout.split()
    if len(verdicts) < len(texts):
        pytest.fail(texts[len(verdicts)])
    valid = [text for text, verdict in zip(texts, verdicts, strict=True) if verdict == "valid"]
    assert 10 < len(valid) < 290
    if lower(valid).returncode not in (0, 1):
        pytest.fail(next(text for text in valid if lower([text]).returncode not in (0, 1)))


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
def test_what_mlirs_own_parser_cannot_survive(old, new, message):
    with pytest.raises(raddle.Error, match=message):
        raddle.compile((EXAMPLES / "linalg.mlir").read_text().replace(old, new), "cpu")


def test_onnx_models():
    import onnx

    from test_onnx import node_cases

    rng, cases, refused = random.Random(SEED), list(node_cases().values()), 0
    for _ in range(1500):
        data = bytearray(rng.choice(cases).model.SerializeToString())
        for _ in range(rng.choice([1, 2, 4])):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 3, 7, rng.randrange(256)])
        try:
            model = onnx.load_from_string(bytes(data))
        except Exception:
            continue
        try:
            text = raddle.onnx.import_graph(model.graph, {}).text
            raddle._native.plan(text, "sm_90a", None)
        except raddle.Error:
            refused += 1
    assert 100 < refused < 1400
