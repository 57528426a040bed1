"""`diff`, `stats`, `nonfinite` and `average`."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from treevault_app import display
from treevault_app.cli.options import (
    AsJson,
    Force,
    Location,
    Metrics,
    Overwrite,
    RefArgument,
    RunArgument,
    Step,
    Subtree,
    Tags,
    open_vault,
    parse_metrics,
)
from treevault_app.cli.output import Styled, print_json, print_table, report_saved, say, waiting
from treevault_app.cli.parameters import Argument, Option
from treevault_schemas.runs.refs import is_url

if TYPE_CHECKING:
    from treevault.analysis import Change, Layer, LeafStats

_COLOURS = {"added": "green", "removed": "red", "reshaped": "yellow", "retyped": "yellow"}
_BLOCKS = " ▁▂▃▄▅▆▇█"
_ON_SERVER = "The server is at work"


def diff(
    a: Annotated[str, Argument(metavar="A", help="The ref to compare from.")],
    b: Annotated[str, Argument(metavar="B", help="The ref to compare to.")],
    *,
    path: Subtree = "",
    path_b: Annotated[
        str | None, Option(metavar="PATH", help="The subtree of B, if it is not --path.")
    ] = None,
    layers: Annotated[
        bool, Option("--layers", help="Show how far each layer moved, largest first.")
    ] = False,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Show what differs between two checkpoints, and by how much."""
    from treevault.analysis import to_json

    with open_vault(vault) as opened, waiting(_ON_SERVER, is_url(vault)):
        found = opened.diff(a, b, path=path, path_b=path_b, layers=layers)
    if json:
        return print_json(to_json(found))
    if found.changes:
        _print_layers(found.layers) if layers else _print_changes(found.changes)
    for file in found.files:
        say(f"The file {file.path} was {file.kind}")
    kinds = Counter(change.kind for change in (*found.changes, *found.files))
    counts = [f"{count:,} {kind}" for kind, count in kinds.items()] or ["no differences"]
    say(f"{found.a} → {found.b}: {', '.join(counts)}, {found.unchanged:,} unchanged")


def stats(
    ref: RefArgument,
    *,
    path: Subtree = "",
    vault: Location,
    json: AsJson = False,
) -> None:
    """Show each leaf's range, mean, histogram, NaNs and Infs."""
    from treevault.analysis import to_json

    with open_vault(vault) as opened, waiting(_ON_SERVER, is_url(vault)):
        leaves = opened.stats(ref, path=path)
    print_json(to_json(leaves)) if json else _print_stats(leaves)


def nonfinite(
    run: RunArgument,
    *,
    strict: Annotated[
        bool, Option("--strict", help="Count masks and placeholders like best_loss=inf too.")
    ] = False,
    after: Annotated[
        int | None, Option(metavar="STEP", help="Search only the steps above this.")
    ] = None,
    path: Subtree = "",
    vault: Location,
    json: AsJson = False,
) -> None:
    """Find a run's first leaves and first metrics with a NaN or an Inf."""
    from treevault.analysis import to_json

    with open_vault(vault) as opened, waiting(_ON_SERVER, is_url(vault)):
        found = opened.first_nonfinite(run, strict=strict, after=after, path=path)
    if json:
        return print_json(to_json(found))
    if found is None:
        since = "" if after is None else f" after step {after}"
        return say(f"No NaN or Inf appears in the checkpoints of {run} or their metrics{since}")
    say(display.onset(found), "red")
    if found.first_metric:
        later = f" at step {found.first_metric.step}" * (found.first_metric.step > found.step)
        for name, value in found.metrics.items():
            say(f"The metric {name} is {display.number(value)}{later}")
    if found.first_leaf:
        say(f"The first leaves with a NaN or an Inf are in {found.first_leaf.ref}:")
        _print_stats(found.leaves)


def average(
    refs: Annotated[list[str], Argument(metavar="REF...", help="What to average.")],
    *,
    to: Annotated[str, Option(metavar="RUN", help="The run to save the mean in.")],
    path: Subtree = "",
    weight: Annotated[
        list[float] | None, Option(metavar="NUMBER", help="Give it once for each REF.")
    ] = None,
    exclude_file: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Leave these files out.")
    ] = None,
    step: Step = None,
    tag: Tags = None,
    metric: Metrics = None,
    overwrite: Overwrite = False,
    force: Force = False,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Save the mean of several checkpoints as a new one.

    Floating-point arrays are averaged. Counters and plain values come from the last REF.
    """
    metrics = parse_metrics(metric)
    with open_vault(vault) as opened, waiting(_ON_SERVER, is_url(vault)):
        saved = opened.average(
            refs,
            to,
            path=path,
            weights=weight or None,
            exclude_files=exclude_file or (),
            step=step,
            tags=tag or (),
            metrics=metrics,
            overwrite=overwrite,
            force=force,
        )
    report_saved(saved, json)


def _print_changes(changes: Sequence["Change"]) -> None:
    rows: list[list[str | Styled]] = [
        [
            Styled(change.kind, _COLOURS.get(change.kind, "")),
            change.path or ".",
            display.transition(change),
            display.number(change.max_abs),
            display.percent(change.relative),
        ]
        for change in changes
    ]
    print_table(["", "path", "leaf", ">largest", ">relative"], rows)


def _print_layers(layers: Sequence["Layer"]) -> None:
    rows: list[list[str | Styled]] = [
        [layer.name or ".", f"{layer.changed} of {layer.arrays}", display.percent(layer.relative)]
        for layer in sorted(
            layers, key=lambda at: (at.optimizer, display.largest_first(at.relative))
        )
    ]
    print_table(["layer", ">arrays changed", ">relative"], rows)


def _print_stats(leaves: Sequence["LeafStats"]) -> None:
    rows: list[list[str | Styled]] = [
        [
            leaf.path or ".",
            leaf.dtype + (str(list(leaf.shape)) if leaf.shape else ""),
            *map(display.number, (leaf.min, leaf.max, leaf.mean, leaf.std)),
            *(Styled(f"{count:,}" if count else "", "red") for count in (leaf.nan, leaf.inf)),
            Styled(_sparkline(leaf.histogram), "cyan"),
        ]
        for leaf in leaves
    ]
    headings = ["path", "leaf", ">min", ">max", ">mean", ">std", ">NaN", ">Inf", "histogram"]
    print_table(headings, rows)


def _sparkline(histogram: Sequence[int]) -> str:
    """Two bins to a character.

    >>> _sparkline([1, 0, 0, 0, 50, 50, 30, 20])
    '▁ █▄'
    """
    pairs = [left + right for left, right in zip(histogram[::2], histogram[1::2], strict=False)]
    tallest = max(pairs, default=0)
    return "".join(_BLOCKS[math.ceil(8 * count / tallest)] for count in pairs)
