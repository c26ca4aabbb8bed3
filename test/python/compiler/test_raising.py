"""Attention that is spelled in upstream ops. The reference interpreter runs it as it is written."""

import pytest

import raddle
from structured import Graph
from support import EXAMPLES, Backend, check_with_the_reference, tool

SIZES = {"b": 2, "h": 6, "k": 2, "g": 3, "n": 12, "i": 20, "j": 37, "d": 24, "e": 16}
HIDDEN = "%hidden = arith.constant 0xFF800000 : f32"


def scaled(g, s, op="mulf"):
    return g.generic([s], s[1:], f"%c = arith.constant 0.75 : f32\n%r = arith.{op} %x0, %c : f32")


def compared(g, s, test, offset=0, hides=False):
    """Selects by `j test i + offset`."""
    i, j = (s.axes.index(axis) for axis in "ij")
    order = "%hidden, %x0" if hides else "%x0, %hidden"
    body = f"""{HIDDEN}
      %i = linalg.index {i} : index
      %j = linalg.index {j} : index
      %offset = arith.constant {offset} : index
      %p = arith.addi %i, %offset : index
      %holds = arith.cmpi {test}, %j, %p : index
      %r = arith.select %holds, {order} : f32"""
    return g.generic([s], s[1:], body)


def selected(g, s, axes, hidden=HIDDEN):
    return g.generic(
        [s, g.argument(axes, "i1")], s[1:], f"{hidden}\n%r = arith.select %x1, %x0, %hidden : f32"
    )


def spelled_softmax(g, s, power="math.exp", kept=""):
    rows = s.axes.replace("j", kept)
    top = g.reduce("arith.maximumf", s, g.fill(rows, "f32", "0xFF800000"))
    weights = g.apply(power, g.apply("arith.subf", s, top))
    return g.apply("arith.divf", weights, g.reduce("arith.addf", weights, g.fill(rows, "f32", 0.0)))


def repeated(g, x, axes="bkg"):
    copies = g.generic([x], (axes + x.axes[2:], x.element), "", result="%x0")
    return g.reshape(copies, "bh" + x.axes[2:], [[0], [1, 2], [3], [4]])


def attention(
    axes=("bhid", "bhjd", "bhje"),
    heads="bh",
    change=scaled,
    softmax=lambda g, s: g.softmax(s, "j"),
    prepare=lambda g, x: x,
    element="f32",
    start=0.0,
    dynamic="bij",
    also=False,
):
    g = Graph(SIZES, dynamic)
    q, k, v = (g.argument(each, element) for each in axes)
    weights = softmax(g, change(g, g.contract(q, prepare(g, k), heads + "ij", start=start)))
    weights = weights if element == "f32" else g.cast(weights, element)
    out = g.contract(weights, prepare(g, v), heads + "ie")
    return g, g.text(out, *[weights] * also)


RAISED = {
    "plain": {},
    "static": {"dynamic": ""},
    "no factor": {"change": lambda g, s: s},
    "a divisor": {"change": lambda g, s: scaled(g, scaled(g, s), "divf")},
    "one head": {"axes": ("id", "jd", "je"), "heads": ""},
    "flat heads": {"axes": ("nid", "njd", "nje"), "heads": "n", "dynamic": "nij"},
    "token-major": {"axes": ("bihd", "bjhd", "bjhe")},
    "transposed keys": {"axes": ("bhid", "bhdj", "bhje")},
    "one KV head": {"axes": ("bhid", "bjd", "bje")},
    "grouped axes": {"axes": ("bkgid", "bkjd", "bkje"), "heads": "bkg"},
    "repeated heads": {"axes": ("bhid", "bkjd", "bkje"), "prepare": repeated},
    "tiled heads": {
        "axes": ("bhid", "bkjd", "bkje"),
        "prepare": lambda g, x: repeated(g, x, "bgk"),
    },
    "halves": {"element": "bf16"},
    "spelled softmax": {"softmax": spelled_softmax},
    "kept axes": {"softmax": lambda g, s: spelled_softmax(g, s, kept="1")},
    "causal": {"change": lambda g, s: compared(g, scaled(g, s), "sle")},
    "hides the future": {"change": lambda g, s: compared(g, s, "sgt", 17, hides=True)},
    "band": {"change": lambda g, s: compared(g, compared(g, s, "slt", 3), "sgt", -4)},
    "bias": {"change": lambda g, s: g.apply("arith.addf", scaled(g, s), g.argument("hij"))},
    "padding": {"change": lambda g, s: selected(g, s, "bj")},
    "mask, then bias": {
        "change": lambda g, s: g.apply("arith.addf", selected(g, s, "b1ij"), g.argument("ij"))
    },
    "a bias for grouped axes": {
        "axes": ("bkgid", "bkjd", "bkje"),
        "heads": "bkg",
        "change": lambda g, s: g.apply("arith.addf", s, g.argument("bij")),
    },
}
# These need a score function or a predicate, or may hide whole rows.
ARITHMETIC = {
    "a sum that starts at 1": {"start": 1.0},
    "a step between": {"change": lambda g, s: g.apply("math.tanh", s)},
    "a factor after the bias": {
        "change": lambda g, s: scaled(g, g.apply("arith.addf", s, g.argument("ij")))
    },
    "a factor for each key": {"change": lambda g, s: g.apply("arith.mulf", s, g.argument("j"))},
    "a finite fill": {
        "change": lambda g, s: selected(g, s, "ij", "%hidden = arith.constant -3.0 : f32")
    },
    "rows of finite fills": {
        "axes": ("bhid", "bkjd", "bkje"),
        "prepare": repeated,
        "change": lambda g, s: selected(g, s, "bi", "%hidden = arith.constant -1.0e9 : f32"),
    },
    "rows of -inf": {"change": lambda g, s: compared(g, s, "sle", -3)},
    "the diagonal alone": {"change": lambda g, s: compared(g, s, "eq")},
}
NEAR_MISSES = {
    "softmax over the queries": {"softmax": lambda g, s: g.softmax(s, "i")},
    "no softmax": {"softmax": lambda g, s: s},
    "another power": {"softmax": lambda g, s: spelled_softmax(g, s, "math.exp2")},
    "a step that no score function has": {"change": lambda g, s: g.apply("math.ceil", s)},
    "weights that are returned": {"also": True},
    "keys with more heads than the values": {"axes": ("bhid", "bhjd", "bje")},
    "dynamic heads": {"dynamic": "bhij"},
}


@pytest.mark.parametrize("name", [*RAISED, *NEAR_MISSES])
def test_attention_is_raised_and_near_misses_are_not(tmp_path, name):
    g, text = attention(**(RAISED | NEAR_MISSES)[name])
    check_with_the_reference(Backend(on_gpu=False), tmp_path, text, g.inputs())
    after = tool("raddle-opt", tmp_path / "f.mlir", "-raddle-raise-attention")
    if name in RAISED:
        assert after.count("raddle.attention") == 1
        assert '"reduction"' not in after
    else:
        assert "raddle.attention" not in after
        has_softmax = name not in ("no softmax", "another power")
        assert [bool(x.reason) for x in raddle.find_attention(text)] == [True] * has_softmax


@pytest.mark.parametrize("name", ARITHMETIC)
def test_other_arithmetic_keeps_its_result(backend, tmp_path, name):
    g, text = attention(**ARITHMETIC[name])
    assert [finding.reason for finding in raddle.find_attention(text)] == [None]
    assert "passed" in check_with_the_reference(backend, tmp_path, text, g.inputs())


def test_an_array_that_is_looked_up_must_cover_the_keys():
    g, text = attention(**ARITHMETIC["a factor for each key"])
    *arrays, factors = g.inputs()
    with pytest.raises(raddle.Error, match="has another size than they"):
        raddle.compile(text, "cpu").f(*arrays, factors[:-1])


def test_keys_that_are_the_first_part_of_an_array(tmp_path):
    g = Graph(SIZES | {"m": 74})
    q, *both = map(g.argument, ("id", "md", "me"))
    halves = (g.reshape(x, "bj" + x.axes[1], [[0, 1], [2]]) for x in both)
    k, v = (g.first(x) for x in halves)
    out = g.contract(g.softmax(g.contract(q, k, "ij"), "j"), v, "ie")
    assert "passed" in check_with_the_reference(
        Backend(on_gpu=False), tmp_path, g.text(out), g.inputs()
    )


def test_repeated_heads_are_read_in_place(tmp_path):
    (tmp_path / "f.mlir").write_text(attention(**RAISED["repeated heads"])[1])
    assert "linalg" not in tool("raddle-opt", tmp_path / "f.mlir", "-raddle-raise-attention")


def test_the_example(backend, tmp_path):
    text = (EXAMPLES / "linalg.mlir").read_text()
    assert "passed" in check_with_the_reference(
        backend,
        tmp_path,
        text,
        [],
        "--random",
        "--shape=1x8x90x64",
        "--shape=1x2x70x64",
        "--shape=1x2x70x64",
    )
