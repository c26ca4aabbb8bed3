"""Draws each cell's speed against its best peer, from the benchmarks' JSON."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.ticker import NullLocator

ROWS = {
    "prefill": "Prefill\ncuDNN, FlashAttention-2 to -4, FlashInfer",
    "variants": "Masks and scores\nFlashAttention-3 and -4, FlashInfer, FlexAttention",
    "paged-decode": "Paged decode\nFlashAttention-3, FlashInfer",
    "mixed": "Mixed batches\nFlashAttention-3, FlashInfer",
    "experts": "Expert layer\nvLLM's Triton, SonicMoE, PyTorch",
    "grouped": "Grouped matmul\nDeepGEMM, torch._grouped_mm",
    "drawn": "Shapes drawn at random\nthe same peers",
}
WON, LOST = "#1f77b4", "#d62728"


def speedup(seconds: dict[str, float]) -> float:
    """Of Raddle over its best peer."""
    return (
        min(t for name, t in seconds.items() if not name.startswith("raddle")) / seconds["raddle"]
    )


def draw(report: dict[str, Any], path: Path) -> None:
    tables = [table for table in ROWS if table in report]
    if not tables:
        raise SystemExit(f"the report has none of the tables {', '.join(ROWS)}")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "raddle", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 0.5 * len(tables) + 1), layout="constrained")
    for row, table in enumerate(tables):
        ratios = [speedup(cell["seconds"]) for cell in report[table]]
        heights = [row + (i % 5 - 2) / 12 for i in range(len(ratios))]
        axes.scatter(ratios, heights, s=16, c=[WON if x >= 1 else LOST for x in ratios], zorder=2)
        mean = statistics.geometric_mean(ratios)
        axes.vlines(mean, row - 0.33, row + 0.33, color="black")
        axes.text(1.01, row, f"{mean:.2f}x", transform=axes.get_yaxis_transform(), va="center")
    axes.set_xscale("log")
    ticks = [
        x
        for x in (0.5, 0.8, 0.9, 1, 1.1, 1.2, 1.3, 1.5, 2, 3, 5, 10, 20)
        if axes.get_xlim()[0] <= x <= axes.get_xlim()[1]
    ]
    axes.set_xticks(ticks, [f"{x:g}x" for x in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(tables)), [ROWS[table] for table in tables])
    axes.invert_yaxis()
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_title(f"Raddle's speed against the best peer, on an {report['gpu']}")
    axes.set_xlabel("A dot is one cell, and red where Raddle loses. A bar is the geometric mean.")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("json", type=Path, help="from python -m bench --json")
    parser.add_argument("svg", type=Path, help="the file to write")
    arguments = parser.parse_args()
    draw(json.loads(arguments.json.read_text()), arguments.svg)


if __name__ == "__main__":
    main()
