"""The commands that look into a vault: `ls` and `show`."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any

from treevault_app import display
from treevault_app.cli.options import AsJson, Location, RefArgument, Subtree, open_store, open_vault
from treevault_app.cli.output import Styled, print_json, print_table, say
from treevault_app.cli.parameters import Argument, Option
from treevault_schemas.json.dataclasses import encode

if TYPE_CHECKING:
    from treevault.analysis.outline import Row
    from treevault_schemas.runs.checkpoints import Checkpoint
    from treevault_schemas.runs.listing import Run
    from treevault_schemas.store import Store

_METRIC_COLUMNS = 6


def ls(
    run: Annotated[str | None, Argument(metavar="[RUN]", help="Left out: all runs.")] = None,
    *,
    vault: Location,
    json: AsJson = False,
) -> None:
    """List the runs, or the checkpoints of one."""
    from treevault_schemas.runs.refs import Ref, check_run
    from treevault_schemas.store import every_item

    with open_store(vault) as store:
        if run is None:
            runs = every_item(store.runs)
            return print_json(list(map(encode, runs))) if json else _print_runs(runs)
        latest = store.checkpoint(Ref(check_run(run)))
        checkpoints = every_item(partial(store.checkpoints, run))
    if json:
        return print_json(list(map(encode, checkpoints)))
    _print_checkpoints(checkpoints, latest)


def show(
    ref: RefArgument,
    *,
    path: Subtree = "",
    depth: Annotated[int | None, Option(min=1, help="Show this many levels.")] = None,
    index: Annotated[
        str | None,
        Option("--slice", metavar="INDEX", help="Print these values of the array at --path."),
    ] = None,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Show a checkpoint's labels, descent, tree and files."""
    from treevault.analysis.outline import Outline
    from treevault_schemas.tree.paths import locate

    with open_vault(vault) as opened:
        if index is not None:
            return _print_slice(opened.store, ref, path, index, json)
        inspection = opened.inspect(ref)
    checkpoint = inspection.checkpoint
    place, tree = locate(inspection.content.tree, path)
    shown = list(Outline(tree, place).rows(depth))
    files = (
        {} if place else {name: file.form.nbytes for name, file in inspection.content.files.items()}
    )
    if json:
        return print_json(
            encode(checkpoint) | {"tree": list(map(_encode_row, shown)), "files": files}
        )
    parents = checkpoint.parents
    facts = [
        ("created", display.moment(checkpoint.created)),
        ("size", f"{display.size(checkpoint.nbytes)}, {display.size(checkpoint.new_bytes)} new"),
        *([("tags", ", ".join(checkpoint.tags))] if checkpoint.tags else []),
        *([("thinned of", ", ".join(checkpoint.thinned))] if checkpoint.thinned else []),
        *([("descent", " ← ".join(checkpoint.descent))] if checkpoint.descent else []),
        *(
            [("parents", ", ".join(parents))]
            if parents and parents != checkpoint.descent[:1]
            else []
        ),
        *((name, display.number(value)) for name, value in checkpoint.metrics.items()),
        *((display.plain(key), display.plain(value)) for key, value in checkpoint.meta.items()),
    ]
    say(checkpoint.ref, "bold")
    print_table([], [[Styled(name, "dim"), text] for name, text in facts])
    say("")
    print_table(["", "", ">", ""], _tree_lines(shown))
    if files:
        say("")
        print_table(["file", ">size"], [[name, display.size(size)] for name, size in files.items()])


def _print_slice(store: "Store", ref: str, path: str, index: str, as_json: bool) -> None:
    import numpy as np

    from treevault.formats import FORMATS
    from treevault.formats.view import View
    from treevault.transfer.reader import Reader
    from treevault_schemas.runs.refs import parse_ref
    from treevault_schemas.tree.dtypes import numpy_dtype

    with Reader(store, parse_ref(ref)) as reader:
        if as_json:
            sys.stdout.buffer.writelines(FORMATS["json"].write(reader, path, index))
            return print()
        view = View(reader, path, index)
        form, data = view.tree.form, b"".join(next(view.contents([view.tree])))
    say(str(form), "cyan")
    print(np.ndarray(form.shape, numpy_dtype(form.dtype), data))


def _print_runs(runs: Sequence["Run"]) -> None:
    if not runs:
        return say("No runs yet. Save from Python, or try: treevault import model.safetensors demo")
    rows = [
        [
            run.name,
            str(run.checkpoints),
            str(run.latest_step),
            display.size(run.nbytes),
            display.size(run.stored_bytes),
            display.moment(run.updated),
        ]
        for run in runs
    ]
    print_table(["run", ">checkpoints", ">latest", ">size", ">stored", "updated"], rows)


def _print_checkpoints(checkpoints: Sequence["Checkpoint"], latest: "Checkpoint") -> None:
    names = list({name: None for each in [latest, *checkpoints] for name in each.metrics})
    names = names[:_METRIC_COLUMNS]
    rows: list[list[str | Styled]] = [
        [
            each.ref,
            *(display.number(each.metrics.get(name)) for name in names),
            display.size(each.nbytes),
            display.size(each.new_bytes),
            display.moment(each.created),
            Styled(", ".join(each.tags + ("latest",) * (each.id == latest.id)), "green"),
        ]
        for each in checkpoints
    ]
    print_table(["ref", *(f">{name}" for name in names), ">size", ">new", "created", "tags"], rows)


def _tree_lines(shown: list["Row"]) -> Iterator[list[str | Styled]]:
    from treevault.analysis.places import is_container, label

    above: list[Row] = []
    for row in shown:
        above[row.depth :] = [row]
        last = [child.end == parent.end for parent, child in pairwise(above)]
        guides = "".join("   " if done else "│  " for done in last[:-1])
        name = f"{guides}{'└─' if last[-1] else '├─'} {row.entry}" if last else row.path or "."
        what = Styled(label(row.item), "cyan")
        if is_container(row.item):
            what = Styled(f"{what.text}, {display.counted(row.leaves, 'leaf', 'leaves')}", "dim")
        tie = Styled(f"tied to {row.tied_to.path}" if row.tied_to else "", "dim")
        yield [name, what, display.size(row.nbytes) if row.nbytes else "", tie]


def _encode_row(row: "Row") -> dict[str, Any]:
    from treevault.analysis.places import is_container, type_of
    from treevault_schemas.tree.nodes import form_of
    from treevault_schemas.tree.scalars import encode_scalar

    data: dict[str, Any] = {"path": row.path}
    if is_container(row.item):
        return data | {"type": row.item.type, "leaves": row.leaves, "nbytes": row.nbytes}
    if form := form_of(row.item):
        data |= {"dtype": form.dtype, "shape": list(form.shape), "nbytes": row.nbytes}
        data |= {"tied_to": row.tied_to.path} if row.tied_to else {}
        return data | ({} if row.leaves else {"type": row.item.type})
    return data | {"type": type_of(row.item), "value": encode_scalar(row.item)}
