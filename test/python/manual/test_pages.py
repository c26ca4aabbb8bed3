"""The README and the docs: their snippets run and print what they show, and their links lead on."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from support import BIN, EXAMPLES, ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "lib/Routing/README.md"]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("```(python|console)", page.read_text())],
    ids=lambda page: page.stem,
)
def test_a_pages_snippets(page, tmp_path, monkeypatch):
    if page.stem == "exported":
        try:
            pytest.importorskip("huggingface_hub").hf_hub_download(
                "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
            )
        except OSError as error:
            pytest.skip(f"the model cannot be downloaded: {error}")
    # The entry points of an installed package.
    (info := tmp_path / "plugins-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 0\n")
    shutil.copy(ROOT / "python/entry_points.txt", info)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    for name, folders in (
        ("PATH", [BIN, Path(sys.executable).parent]),
        ("PYTHONPATH", [tmp_path, BIN.parent / "python"]),
    ):
        monkeypatch.setenv(name, os.pathsep.join(map(str, folders)), prepend=os.pathsep)
    script = Path(__file__).with_name("pages.py")
    run(sys.executable, script, page, RADDLE_CACHE_DIR=tmp_path / "cache", CUDA_VISIBLE_DEVICES="")


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)$", page.read_text())
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    dead = []
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                dead.append(f"{page.name}: {path}#{anchor}")
    assert dead == []
