"""A report as Markdown, as JSON and as a chart."""

import json
import re
from pathlib import Path

from benchmarks.measure import Figure, Report

CHARTED = "GPT-2 with AdamW, 1.49 GB"


def markdown_table(header: list[str], rows: list[list[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def markdown(report: Report) -> str:
    verdicts = [
        [measure, goal, value, "yes" if met else "**no**"]
        for measure, (goal, value, met) in report.targets.items()
    ]
    parts = ["Times are medians, with the best and the worst round in brackets."]
    parts += ["### Targets", markdown_table(["measure", "target", "measured", "met"], verdicts)]
    return "\n\n".join([*parts, *(_section(report, title) for title in report.tables)])


def publish(report: Report, page: Path) -> None:
    """Replace each table of the page that the report has under the same heading."""

    def measured(old: re.Match[str]) -> str:
        return _section(report, old[1]) if old[1] in report.tables else old[0]

    page.write_text(re.sub(r"^### (.*)(?:\n(?:\n\|.*)+)?", measured, page.read_text(), flags=re.M))


def _section(report: Report, title: str) -> str:
    rows = report.tables[title]
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    body = [[name, *(row.get(column, "") for column in columns)] for name, row in rows.items()]
    return f"### {title}\n\n{markdown_table(['', *columns], body)}"


def dump(report: Report, file: Path) -> None:
    file.write_text(json.dumps(report, default=vars, indent=1))


def read(file: Path) -> Report:
    data = json.loads(file.read_text(), object_hook=lambda o: Figure(**o) if "median" in o else o)
    return Report(**data)


def chart(report: Report, file: Path) -> None:
    from matplotlib.figure import Figure as Canvas

    rows = report.tables[CHARTED]
    canvas = Canvas(figsize=(10, 2.9), layout="constrained")
    canvas.suptitle(f"{CHARTED}: seconds in the best round, with a line to the median", fontsize=11)
    for axes, column in zip(canvas.subplots(1, 3, sharey=True), rows["treevault"], strict=True):
        figures = [row[column] for row in rows.values()]
        best = [figure.low for figure in figures]
        spread = [[0] * len(figures), [figure.median - figure.low for figure in figures]]
        colors = ["#1f7a5c" if name == "treevault" else "#aab2b8" for name in rows]
        bars = axes.barh(list(rows), best, xerr=spread, color=colors, error_kw={"lw": 0.8})
        axes.bar_label(bars, fmt="%.2f", padding=4, fontsize=9)
        axes.set_title(column, fontsize=10)
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    canvas.savefig(file, dpi=110)
