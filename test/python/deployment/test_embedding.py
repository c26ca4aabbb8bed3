"""The installed package, as another project and as mlir-opt see it."""

import re

import pytest

from support import BIN, EXAMPLES, run


def configured(name):
    return re.search(rf"(?m)^{name}:\w+=(.*)$", (BIN.parent / "CMakeCache.txt").read_text())[1]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    if configured("RADDLE_SHARED_MLIR") == "OFF":
        pytest.skip("the component `compiler` needs the shared MLIR")
    folder = tmp_path_factory.mktemp("embedder")
    run("cmake", "--install", BIN.parent, "--prefix", folder / "installed")
    # An installed package can be moved.
    prefix = (folder / "installed").rename(folder / "moved here")
    same = [
        f"-D{name}={configured(name)}"
        for name in ("CMAKE_C_COMPILER", "CMAKE_CXX_COMPILER", "MLIR_DIR")
    ]
    run(
        "cmake",
        "-GNinja",
        "-S",
        EXAMPLES / "embedder",
        "-B",
        folder,
        f"-DCMAKE_PREFIX_PATH={prefix}",
        *same,
    )
    run("cmake", "--build", folder)
    return folder


def test_an_outside_project_uses_the_passes_the_c_api_and_the_plugin(project):
    printed = run(project / "lower", EXAMPLES / "linalg.mlir")
    assert printed.startswith("raised tensor<1x2x?x64xf32>\n")
    assert "gpu.launch_func" in printed

    text = """func.func @square(%x: tensor<?xf32>) -> tensor<?xf32> {
      %y = arith.mulf %x, %x : tensor<?xf32>
      return %y : tensor<?xf32>
    }"""
    assert run(project / "compile", text) == "1 4 9\n"
    assert "given:2:" in run(project / "compile", text.replace("mulf", "muli"), fails=True)

    plugin = (project / "plugin.txt").read_text()
    stock = configured("RADDLE_TBLGEN").replace("mlir-tblgen", "mlir-opt")
    for passes, mark in [
        ("raddle-raise-attention,cse", "raddle.attention"),
        ("raddle-to-tile", "rtile.kernel"),
        ("raddle-to-llvm{target=sm_80}", "raddle_module"),
    ]:
        flags = [f"--load-{kind}-plugin={plugin}" for kind in ("dialect", "pass")]
        assert mark in run(
            stock, *flags, EXAMPLES / "linalg.mlir", f"--pass-pipeline=builtin.module({passes})"
        )
