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
    "decode",
    "balance",
    "windows",
    "masks",
    "matmul",
    "grouped",
    "experts",
    "skew",
    "fp8-decode",
    "fp8-prefill",
    "fp8-grouped",
    "fp8-moe",
    "four-bit",
    "ampere",
    "shared",
    "misaligned",
    "linear",
    "routes",
    "tiles",
    "host",
    "calls",
    "models",
    "cpu",
    "compile",
)
RATES = ("prefill", "serving", "variants", "gym", "matmul", "fp8-prefill")


def print_table(title: str, cells: "list[Cell]") -> None:
    contenders = list(dict.fromkeys(name for cell in cells for name in cell.seconds))
    speedups = [cell.speedup for cell in cells if cell.speedup]
    header = [*cells[0].problem, *contenders, *(["raddle's GB/s"] if cells[0].bandwidth else [])]
    header += ["against the best peer"] if speedups else []
    rows: list[Sequence[object]] = [header, ["---"] * len(header)]
    timed = title not in RATES
    unit, factor = ("seconds", 1) if title == "compile" else ("microseconds", 1e6)
    for cell in cells:
        shown = {
            name: f"{t * factor:.1f}" if timed else round(cell.tflops[name])
            for name, t in cell.seconds.items()
        }
        # A peer that does not take a cell's call has no figure there.
        figures = [shown.get(name, "") for name in contenders]
        ratio = [f"{cell.speedup:.2f}x"] if cell.speedup else []
        bandwidth = [round(cell.bandwidth)] if cell.bandwidth else []
        rows.append([*cell.problem.values(), *figures, *bandwidth, *ratio])
    print(f"\n{title}, in {unit if timed else 'TFLOP/s'}\n")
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
        print_table(table, cells)
        report[table] = [dataclasses.asdict(cell) for cell in cells]
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    if not arguments.json:
        print("\n" + json.dumps(report))


if __name__ == "__main__":
    main()
