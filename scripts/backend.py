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


def _metadata(needs: str) -> str:
    return f"""Metadata-Version: 2.1
Name: raddle
Version: {VERSION}
Summary: An attention compiler for NVIDIA GPUs and the CPU
License: Apache-2.0 WITH LLVM-exception
Requires-Python: >=3.10
Requires-Dist: numpy
Requires-External: {needs}
Requires-External: NVIDIA driver (>=525), for GPUs
Description-Content-Type: text/markdown

{(ROOT / "README.md").read_text()}"""


def _build_package() -> Path:
    # pip's own import path is not for the tools that build. And pip must never ask for root.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment.setdefault("RADDLE_TOOLCHAIN", "installed")
    script = "source scripts/environment.sh; build release --target raddle-python-standalone"
    subprocess.run(["bash", "-c", script], cwd=ROOT, env=environment, check=True)
    return ROOT / "build-release/standalone/python/raddle"


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    package = _build_package()
    glibc = max(
        map(int, re.findall(rb"GLIBC_2\.(\d+)", (package / "_native.abi3.so").read_bytes()))
    )
    tag = f"cp310-abi3-manylinux_2_{glibc}_x86_64"
    with tempfile.TemporaryDirectory() as stage:
        shutil.copytree(
            package,
            Path(stage, "raddle"),
            ignore=shutil.ignore_patterns("__pycache__"),
            ignore_dangling_symlinks=True,
        )
        info = Path(stage, f"raddle-{VERSION}.dist-info")
        info.mkdir()
        shutil.copy(ROOT / "LICENSE", info)
        (info / "METADATA").write_text(_metadata(f"glibc (>=2.{glibc})"))
        shutil.copy(ROOT / "python/entry_points.txt", info)
        (info / "WHEEL").write_text(
            f"Wheel-Version: 1.0\nGenerator: raddle\nRoot-Is-Purelib: false\nTag: {tag}\n"
        )
        subprocess.run(
            [sys.executable, "-m", "wheel", "pack", stage, "--dest-dir", wheel_directory],
            check=True,
        )
    return f"raddle-{VERSION}-{tag}.whl"


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    name = f"raddle-{VERSION}"

    def left_out(folder: str, names: list[str]) -> set[str]:
        return shutil.ignore_patterns(*(_NOT_SOURCE if Path(folder) == ROOT else _NOT_SOURCE[-1:]))(
            folder, names
        )

    with tempfile.TemporaryDirectory() as stage:
        shutil.copytree(ROOT, Path(stage, name), ignore=left_out)
        Path(stage, name, "PKG-INFO").write_text(_metadata("glibc"))
        return Path(
            shutil.make_archive(str(Path(sdist_directory, name)), "gztar", stage, name)
        ).name


if __name__ == "__main__":
    build_wheel(sys.argv[1])
