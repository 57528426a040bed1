"""What commands print. Users' text is never markup, and its control characters are escaped."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from treevault_app import display

if TYPE_CHECKING:
    from treevault_schemas.runs.checkpoints import Checkpoint

_WIDEST_COLUMN = 100
"""A cell wider than this pushes its own row out, not the whole column."""


class Styled(NamedTuple):
    text: str
    style: str


def print_json(data: Any) -> None:
    print(json.dumps(data, allow_nan=False))


def say(text: str, style: str = "") -> None:
    print_table([], [[Styled(text, style)]])


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str | Styled]]) -> None:
    """Print aligned columns. Those whose heading starts with `>` are flush right.

    Unlike rich's tables, this never cuts or wraps a path, and takes 100,000 rows in its stride.
    """
    from rich.cells import cell_len
    from rich.console import Console
    from rich.segment import Segment, Segments
    from rich.style import Style

    heading = [Styled(text.removeprefix(">"), "bold") for text in headings]
    table = [
        [_cell(cell) for cell in row]
        for row in ([heading, *rows] if any(h.text for h in heading) else rows)
    ]
    right = [text.startswith(">") for text in headings] or [False] * len(table[0])
    widths = [
        min(_WIDEST_COLUMN, max(cell_len(cell.text) for cell in column))
        for column in zip(*table, strict=True)
    ]
    console = Console(soft_wrap=True)
    segments = []
    for row in table:
        pending = ""  # Padding is written only if text follows it.
        for (text, style), width, flush_right in zip(row, widths, right, strict=True):
            padding = " " * (width - cell_len(text))
            pending += padding * flush_right
            if text:
                segments.append(Segment(pending + text, Style.parse(style) if style else None))
                pending = ""
            pending += padding * (not flush_right) + "  " * bool(width)
        segments.append(Segment.line())
    console.print(Segments(segments))


def report_saved(checkpoint: "Checkpoint", as_json: bool) -> None:
    from treevault_schemas.json.dataclasses import encode

    if as_json:
        return print_json(encode(checkpoint))
    nbytes, new_bytes = display.size(checkpoint.nbytes), display.size(checkpoint.new_bytes)
    say(f"Saved {checkpoint.ref}: {nbytes}, of which {new_bytes} new")


@contextmanager
def waiting(label: str, shown: bool = True) -> Iterator[None]:
    """Show a moving bar on a terminal, for work that does not tell how far it is."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = progress.TextColumn(label), progress.BarColumn(), progress.TimeElapsedColumn()
    hidden = not (shown and console.file.isatty())
    with progress.Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        bar.add_task(label, total=None)
        yield


def _cell(cell: str | Styled) -> Styled:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return Styled(display.printable(text), style)
