"""The build backend that pip calls. Run as a script, it writes a wheel into the folder given."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VERSION = re.findall(r"Raddle VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[0]
_NOT_SOURCE = ("build*", "dist", ".*", "__pycache__")
_LEAST_GLIBC = 28
_EXTRAS = {
    "bf16": ["ml_dtypes>=0.5"],
    "hf": ["torch>=2.6", "transformers>=5.7,<6"],
    "onnx": ["onnx>=1.23", "onnxruntime>=1.26", "sympy>=1.13"],
    # Any driver for CUDA 12 runs what it assembles. That of CUDA 13 needs a later driver.
    "ptxas": ["nvidia-cuda-nvcc-cu12>=12.4"],
    "torch": ["torch>=2.6"],
    "vllm": ["vllm>=0.26"],
}


def _metadata() -> str:
    extras = "".join(
        f"Provides-Extra: {extra}\n"
        + "".join(f'Requires-Dist: {package}; extra == "{extra}"\n' for package in packages)
        for extra, packages in _EXTRAS.items()
    )
    return f"""Metadata-Version: 2.4
Name: raddle
Version: {VERSION}
Summary: An attention compiler for NVIDIA GPUs and the CPU
License-Expression: Apache-2.0 WITH LLVM-exception
License-File: LICENSE
License-File: NOTICE
Requires-Python: >=3.10
Requires-Dist: numpy
{extras}Requires-External: NVIDIA driver (>=525), for GPUs
Description-Content-Type: text/markdown

{(ROOT / "README.md").read_text()}"""


def _build_package() -> Path:
    # pip's own import path is not for the tools that build. And pip must never ask for root.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment.setdefault("RADDLE_TOOLCHAIN", "installed")
    script = "source scripts/environment.sh; build wheel --target raddle-python-standalone"
    subprocess.run(["bash", "-c", script], cwd=ROOT, env=environment, check=True)
    package = ROOT / "build-wheel/standalone/python/raddle"
    # conda-forge's compiler has every library look in its own folder first.
    subprocess.run(["patchelf", "--remove-rpath", package / "_native.abi3.so"], check=True)
    return package


def _write_wheel(folder: str, *, editable: bool) -> str:
    package = _build_package()
    needed = re.findall(rb"GLIBC_2\.(\d+)", (package / "_native.abi3.so").read_bytes())
    tag = f"cp310-abi3-manylinux_2_{max(_LEAST_GLIBC, *map(int, needed))}_x86_64"
    with tempfile.TemporaryDirectory() as stage:
        if editable:
            # The built package's Python files are links to the source.
            Path(stage, "raddle.pth").write_text(f"{package.parent}\n")
        else:
            shutil.copytree(
                package,
                Path(stage, "raddle"),
                ignore=shutil.ignore_patterns("__pycache__"),
                ignore_dangling_symlinks=True,
            )
        info = Path(stage, f"raddle-{VERSION}.dist-info")
        (info / "licenses").mkdir(parents=True)
        for name in ("LICENSE", "NOTICE"):
            shutil.copy(ROOT / name, info / "licenses")
        (info / "METADATA").write_text(_metadata())
        shutil.copy(ROOT / "python/entry_points.txt", info)
        (info / "WHEEL").write_text(
            f"Wheel-Version: 1.0\nGenerator: raddle\nRoot-Is-Purelib: false\nTag: {tag}\n"
        )
        subprocess.run(
            [sys.executable, "-m", "wheel", "pack", stage, "--dest-dir", folder], check=True
        )
    return f"raddle-{VERSION}-{tag}.whl"


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    return _write_wheel(wheel_directory, editable=False)


def build_editable(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    return _write_wheel(wheel_directory, editable=True)


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    name = f"raddle-{VERSION}"

    def left_out(folder: str, names: list[str]) -> set[str]:
        return shutil.ignore_patterns(*(_NOT_SOURCE if Path(folder) == ROOT else _NOT_SOURCE[-1:]))(
            folder, names
        )

    with tempfile.TemporaryDirectory() as stage:
        shutil.copytree(ROOT, Path(stage, name), ignore=left_out)
        Path(stage, name, "PKG-INFO").write_text(_metadata())
        return Path(
            shutil.make_archive(str(Path(sdist_directory, name)), "gztar", stage, name)
        ).name


if __name__ == "__main__":
    build_wheel(sys.argv[1])
