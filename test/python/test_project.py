"""The documentation and the examples keep up with the code."""

import ast
import graphlib
import re
import sys

import pytest

import raddle
from support import BIN, EXAMPLES, ROOT, run, tool


def test_the_reference_pages_are_current():
    def pages(folder):
        return {path.name: path.read_text() for path in folder.glob("*.md")}

    generated = pages(BIN.parent / "include/raddle/docs")
    assert generated
    assert pages(ROOT / "docs/reference") == generated, "run scripts/docs"


def test_every_numbered_constraint_has_a_negative_test():
    tests = "".join(path.read_text() for path in (ROOT / "test/Dialect").rglob("*.mlir"))
    constraints = set()
    for path in (ROOT / "include").rglob("*Ops.td"):
        dialect = "rtile" if path.parent.parent.name == "Tile" else "raddle"
        records = re.findall(r'(?ms)^def \w+ : (\w+Op)<"([\w.]+)"(.*?)^}', path.read_text())
        for kind, name, body in records:
            op = f"{dialect}.mask.{name}" if kind.endswith("MaskOp") else f"{dialect}.{name}"
            constraints |= {f"'{op}' op {n}" for n in re.findall(r"- (\(C\d+\))", body)}

    assert "'raddle.attention' op (C14)" in constraints
    assert {constraint for constraint in constraints if constraint not in tests} == set()


def test_the_variants_example():
    assert run(sys.executable, EXAMPLES / "variants.py").count("passed") == 5


def test_the_package_and_the_tools_have_one_version():
    assert tool("raddle-run", "--version").split() == ["raddle-run", raddle.__version__]


def package_imports():
    """For each module of the package, the others that it imports, in functions too."""
    paths = {
        ".".join(path.relative_to(ROOT / "python").with_suffix("").parts): path
        for path in (ROOT / "python/raddle").rglob("*.py*")
        if path.suffix in (".py", ".pyi")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    imports = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imports[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{name} has a relative import"
                members = [f"{node.module}.{alias.name}" for alias in node.names]
                imports[name] |= {x if x in paths else node.module for x in members}
    return {name: found & paths.keys() for name, found in imports.items()}


def test_the_packages_imports_follow_the_order_of_its_layers():
    page = (ROOT / "docs/architecture.md").read_text()
    table = page.partition("| layer |")[2].partition("\n\n")[0]
    rows = [re.findall(r"`(\w+)", row.split("|")[1]) for row in table.splitlines()[2:]]
    heights = {layer: height for height, row in enumerate(rows) for layer in row}
    imports = package_imports()
    layers = {name: f"{name}.__init__".split(".")[1] for name in imports}
    assert set(layers.values()) == set(heights)

    upward = [
        f"{name} imports {other}"
        for name, others in imports.items()
        for other in others
        if layers[other] != layers[name] and heights[layers[other]] >= heights[layers[name]]
    ]
    assert upward == []
    # This raises an error that lists the modules of a cycle, if there is one within a layer.
    graphlib.TopologicalSorter(imports).prepare()


def test_a_real_model():
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    printed = run(sys.executable, EXAMPLES / "smollm2.py")
    assert "30 layers, 30 launches" in printed
    assert printed.count("64 tokens from a paged cache, the same as PyTorch's") == 2
    assert "next word: ' people'" in printed
