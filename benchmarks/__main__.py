"""Run the benchmarks, print their tables and draw the chart."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import disk, memory, python, render, served, sharded, terabyte
from benchmarks.measure import Report

PARTS = {
    part.__name__: part
    for part in (
        disk.large,
        disk.stall,
        disk.changed,
        disk.part,
        disk.many,
        disk.small,
        disk.compression,
        memory.memory,
        served.http,
        served.rate,
        python.trees,
        python.imports,
        sharded.fsdp,
        terabyte.terabyte,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--disk", type=Path, help="a folder on the disk to measure, with 12 GB free"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("benchmarks/results"),
        help="for the figures and the chart; parts that are not run keep theirs",
    )
    options = parser.parse_args()

    options.out.mkdir(parents=True, exist_ok=True)
    figures = options.out / "figures.json"
    report = render.read(figures) if figures.exists() else Report()
    for name in options.parts or PARTS:
        print(f"Measuring: {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=options.disk or options.out) as folder:
            PARTS[name](report, Path(folder), options.rounds)
        render.dump(report, figures)
    print(render.markdown(report))
    if render.CHARTED in report.tables:
        render.chart(report, options.out / "performance.png")
