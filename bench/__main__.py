"""The command line: runs the tables, and prints them as Markdown and as JSON."""

import argparse
import dataclasses
import gc
import importlib
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bench.measure import Cell

TABLES = (
    "prefill",
    "everyday",
    "serving",
    "variants",
    "gym",
    "backward",
    "training",
    "decode",
    "paged-decode",
    "mixed",
    "balance",
    "windows",
    "masks",
    "matmul",
    "grouped",
    "experts",
    "skew",
    "drawn",
    "fp8-decode",
    "fp8-prefill",
    "fp8-grouped",
    "fp8-moe",
    "four-bit",
    "mla",
    "sparse",
    "listed-blocks",
    "indexer",
    "ampere",
    "shared",
    "misaligned",
    "linear",
    "routes",
    "tiles",
    "host",
    "calls",
    "models",
    "spelled-out",
    "compiled-models",
    "engine",
    "cpu",
    "compile",
)
RATES = ("prefill", "serving", "variants", "gym", "backward", "training", "matmul", "fp8-prefill")
IN_SECONDS = ("engine", "compile")
TIMES_AND_RATES = ("mla", "sparse", "indexer")


def _unit(title: str) -> str:
    if title in RATES:
        return "TFLOP/s"
    if title in TIMES_AND_RATES:
        return "microseconds (TFLOP/s)"
    return "seconds" if title in IN_SECONDS else "microseconds"


def _figure(title: str, cell: "Cell", name: str) -> str:
    if name not in cell.seconds:
        # The peer does not take this cell's call.
        return ""
    if title in RATES:
        return f"{cell.tflops[name]:.0f}"
    if title in IN_SECONDS:
        return f"{cell.seconds[name]:.2f}"
    time = f"{cell.seconds[name] * 1e6:.1f}"
    return f"{time} ({cell.tflops[name]:.0f})" if title in TIMES_AND_RATES else time


def print_table(title: str, cells: "list[Cell]") -> None:
    contenders = list(dict.fromkeys(name for cell in cells for name in cell.seconds))
    speedups = [cell.speedup for cell in cells if cell.speedup]
    header = [*cells[0].problem, *contenders, *(["raddle's GB/s"] if cells[0].bandwidth else [])]
    header += ["against the best peer"] if speedups else []
    rows: list[Sequence[object]] = [header, ["---"] * len(header)]
    for cell in cells:
        figures = [_figure(title, cell, name) for name in contenders]
        ratio = [f"{cell.speedup:.2f}x"] if cell.speedup else []
        bandwidth = [round(cell.bandwidth)] if cell.bandwidth else []
        rows.append([*cell.problem.values(), *figures, *bandwidth, *ratio])
    print(f"\n{title}, in {_unit(title)}\n")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|")
    if speedups:
        mean = statistics.geometric_mean(speedups)
        print(f"\ngeometric mean {mean:.3f}x, least {min(speedups):.3f}x")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--table", action="append", choices=TABLES, help="run only this table")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 10), metavar="1-9")
    parser.add_argument("--json", type=Path, help="write the JSON here, not to standard output")
    arguments = parser.parse_args()
    try:
        import torch
    except ImportError:
        raise SystemExit("the benchmarks need PyTorch, for the peers") from None
    tables, gpu = arguments.table or TABLES, torch.cuda.is_available()
    if not gpu and not set(tables) <= {"cpu", "compile"}:
        raise SystemExit("all tables but cpu and compile need a GPU, and PyTorch sees none")

    torch.manual_seed(0)
    report: dict[str, object] = {
        "gpu": torch.cuda.get_device_name() if gpu else None,
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "cuda": torch.version.cuda,
    }
    print(", ".join(f"{key} {value}" for key, value in report.items()))
    # Each capture of a graph collects garbage, which would otherwise look at all of PyTorch.
    gc.freeze()
    for table in tables:
        module = importlib.import_module("bench." + table.replace("-", "_"))
        cells = list(module.cells(arguments.rounds))
        if cells:
            print_table(table, cells)
        report[table] = [dataclasses.asdict(cell) for cell in cells]
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    if not arguments.json:
        print("\n" + json.dumps(report))


if __name__ == "__main__":
    main()
