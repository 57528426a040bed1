"""What commands print. Users' text is never markup, and its control characters are escaped."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from treevault_app import display

if TYPE_CHECKING:
    from treevault_schemas.runs.checkpoints import Checkpoint

_ANSI = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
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

    rich's tables would cut or wrap a path, and are slow to import and to fill with many rows.
    """
    heading = [Styled(text.removeprefix(">"), "bold") for text in headings]
    table = [
        [_cell(cell) for cell in row]
        for row in ([heading, *rows] if any(h.text for h in heading) else rows)
    ]
    right = [text.startswith(">") for text in headings] or [False] * len(table[0])
    widths = [
        min(_WIDEST_COLUMN, max(_width(cell.text) for cell in column))
        for column in zip(*table, strict=True)
    ]
    codes = _ANSI if _wants_colour() else {}
    for row in table:
        line = ""
        for (text, style), width, flush_right in zip(row, widths, right, strict=True):
            padding = " " * (width - _width(text))
            text = f"\x1b[{codes[style]}m{text}\x1b[0m" if text and style in codes else text
            line += (padding + text if flush_right else text + padding) + "  " * bool(width)
        print(line.rstrip(" "))


def report_saved(checkpoint: "Checkpoint", as_json: bool) -> None:
    from treevault_schemas.json.dataclasses import encode

    if as_json:
        return print_json(encode(checkpoint))
    nbytes, new_bytes = display.size(checkpoint.nbytes), display.size(checkpoint.new_bytes)
    say(f"Saved {checkpoint.ref}: {nbytes}, of which {new_bytes} new")


@contextmanager
def waiting(label: str, shown: bool = True) -> Iterator[None]:
    """Show a moving bar on a terminal, for work whose progress is not known."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = progress.TextColumn(label), progress.BarColumn(), progress.TimeElapsedColumn()
    hidden = not (shown and console.file.isatty())
    with progress.Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        bar.add_task(label, total=None)
        yield


def _wants_colour() -> bool:
    is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    return not os.environ.get("NO_COLOR") and (is_terminal or bool(os.environ.get("FORCE_COLOR")))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _cell(cell: str | Styled) -> Styled:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return Styled(display.printable(text), style)
