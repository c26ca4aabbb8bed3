"""The pipeline in the docs is the one that runs."""

import re

import pytest

from support import EXAMPLES, ROOT, tool


def documented_passes(target):
    page = (ROOT / "docs/architecture.md").read_text()
    listing = re.search(r"(?s)## The pipeline\n.*?```sh\n(.*?)```", page)[1]
    if target == "sm_80":
        listing = listing.replace("sm_90a", target).replace("=wide-only", "")
    return [line for line in listing.splitlines() if not line.startswith("#")]


def ptx_in(text):
    """MLIR prints a backslash doubled, and any other special byte as two hex digits."""
    escaped = "".join(re.findall(r'assembly = "([^"]*)"', text))
    return re.sub(r"\\(\\|..)", lambda m: m[1] if m[1] == "\\" else chr(int(m[1], 16)), escaped)


@pytest.mark.parametrize(
    ("example", "target"), [("decoder", "sm_90a"), ("linalg", "sm_90a"), ("attention", "sm_80")]
)
def test_the_passes_one_by_one_give_the_pipelines_ptx(tmp_path, example, target):
    source = program = EXAMPLES / f"{example}.mlir"
    for number, flag in enumerate(documented_passes(target)):
        program, before = tmp_path / f"{number}.mlir", program
        tool("raddle-opt", before, flag, "-o", program)
    expected = tool("raddle-compile", source, f"--target={target}", "--emit=ptx")
    assert ".entry" in expected
    assert ptx_in(program.read_text()).split("\n") == expected.split("\n")


def test_the_docs_list_every_pass_of_the_pipeline():
    whole = tool(
        "raddle-opt",
        EXAMPLES / "attention.mlir",
        "-raddle-to-target=target=sm_90a",
        "--dump-pass-pipeline",
        "-o",
        "/dev/null",
    )
    ours = r"(?:raddle|rtile|convert)-[a-z-]+"
    *listed, _, _ = re.findall(ours, " ".join(documented_passes("sm_90a")))
    assert listed == re.findall(ours, re.sub(r"\{.*?\}", "", whole))
