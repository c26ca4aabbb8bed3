"""The build backend's wheels, around the package that is already built, and their commands."""

import runpy
import sys
import tarfile
import zipfile

import numpy as np
import pytest
from packaging.metadata import Metadata

from support import BIN, EXAMPLES, ROOT, run


@pytest.fixture(scope="module")
def backend():
    names = runpy.run_path(str(ROOT / "scripts/backend.py"))["build_wheel"].__globals__
    names["_build_package"] = lambda: BIN.parent / "python/raddle"
    return names


def installed(wheel, folder):
    """Runs a command of a fresh environment, which has the wheel, and sees NumPy."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
    run(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel)
    return lambda name, *words, **options: run(
        folder / "bin" / name, *words, PYTHONPATH=np.__path__[0] + "/..", **options
    )


def test_the_commands_compile_save_and_run(backend, tmp_path):
    command = installed(tmp_path / backend["build_wheel"](str(tmp_path)), tmp_path / "env")
    source, module = EXAMPLES / "attention.mlir", tmp_path / "é \udcff.so"
    command("raddle-compile", source, "--emit=shared", "-o", module)
    assert "out is 2x8x200x128xbf16" in command("raddle-run", module, "--random")
    assert "rtile.kernel" in command("raddle-opt", source, "-raddle-to-tile=target=sm_90a")
    assert "cannot read" in command("raddle-run", tmp_path / "missing", fails=True)
    assert "--emit" in (usage := command("raddle-compile", "--help"))
    assert "--random" not in usage
    assert str(tmp_path) in command("python", "-c", "import raddle; print(raddle.__file__)")


def test_an_editable_install_reads_the_source(backend, tmp_path):
    command = installed(tmp_path / backend["build_editable"](str(tmp_path)), tmp_path / "env")
    code = "import os, raddle; print(os.path.realpath(raddle.__file__))"
    assert command("python", "-c", code).strip() == str(ROOT / "python/raddle/__init__.py")


def test_the_metadata_is_valid_and_the_notices_travel(backend, tmp_path):
    with zipfile.ZipFile(tmp_path / backend["build_wheel"](str(tmp_path))) as wheel:
        files = {name.partition(".dist-info/")[2]: wheel.read(name) for name in wheel.namelist()}
    metadata = Metadata.from_email(files["METADATA"])
    assert {"hf", "onnx", "ptxas", "torch", "vllm"} <= set(metadata.provides_extra)
    assert b"Zstandard" in files["licenses/NOTICE"]
    with tarfile.open(tmp_path / backend["build_sdist"](str(tmp_path))) as source:
        assert source.extractfile(f"raddle-{metadata.version}/PKG-INFO").read() == files["METADATA"]
