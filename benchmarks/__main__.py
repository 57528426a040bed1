"""Run the benchmarks, print their tables and draw the chart."""

import argparse
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks import render
from benchmarks.measure import Report

DOCS = Path(__file__).parents[1] / "docs"
PARTS = {
    **dict.fromkeys(["large", "stall", "changed", "part", "many", "small", "compression"], "disk"),
    "storage": "storage",
    "scale": "scale",
    "memory": "memory",
    **dict.fromkeys(["http", "rate"], "served"),
    **dict.fromkeys(["trees", "imports"], "python"),
    **dict.fromkeys(["training", "experts", "gpu"], "training"),
    "fsdp": "sharded",
    "layouts": "layouts",
    **dict.fromkeys(["follow", "watchers"], "follow"),
    **dict.fromkeys(["bucket", "direct", "commits"], "bucket"),
    **dict.fromkeys(["lazy", "wide"], "lazy"),
    "long_runs": "long_runs",
    "sweep": "sweep",
    "terabyte": "terabyte",
    **dict.fromkeys(["pages", "ls"], "interfaces"),
    **dict.fromkeys(["analyses", "streaming"], "exchange"),
}
"""Each part is a function of that name, in this module."""

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of: {', '.join(PARTS)}; by default all but gpu"
    )
    parser.add_argument("--rounds", type=int, help="7 for `storage`, and 5 for the others")
    parser.add_argument("--against", metavar="REV", help="also run `storage` on this git revision")
    parser.add_argument(
        "--share", type=float, default=1, help="run `storage` on this part of its bytes, to try it"
    )
    parser.add_argument(
        "--disk", type=Path, help="a folder on the disk to measure, with 12 GB free"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("benchmarks/results"),
        help="for the figures and the chart; parts that are not run keep theirs",
    )
    parser.add_argument("--publish", action="store_true", help="put the figures in the docs")
    options = parser.parse_args()

    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    options.out.mkdir(parents=True, exist_ok=True)
    figures = options.out / "figures.json"
    report = render.read(figures) if figures.exists() else Report()
    for name in options.parts or [name for name in PARTS if name != "gpu"]:
        print(f"Measuring: {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=options.disk or options.out) as folder:
            part = getattr(import_module(f"benchmarks.{PARTS[name]}"), name)
            if name == "storage":
                part(report, Path(folder), options.rounds or 7, options.against, options.share)
            elif name == "terabyte":
                part(report, Path(folder))
            else:
                part(report, Path(folder), options.rounds or 5)
        render.dump(report, figures)
    print(render.markdown(report))
    if options.publish:
        for page in ("performance.md", "scaling.md"):
            render.publish(report, DOCS / page)
    if render.CHARTED in report.tables:
        folder = DOCS / "images" if options.publish else options.out
        render.chart(report, folder / "performance.png")
