"""`tag`, `untag`, `label` and `add-files`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from treevault_app import display
from treevault_app.cli.options import (
    AsJson,
    Force,
    Location,
    Metrics,
    RefArgument,
    RunArgument,
    open_vault,
    parse_metrics,
)
from treevault_app.cli.output import print_json, say
from treevault_app.cli.parameters import Argument, Option
from treevault_schemas.errors import InvalidInput
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.json.strict import parse_json

TagArgument = Annotated[str, Argument(metavar="TAG", help="A name such as prod.")]
Meta = Annotated[
    list[str] | None,
    Option("--meta", metavar="KEY=VALUE", help="JSON, or else text. May be repeated."),
]


def tag(
    ref: RefArgument,
    name: TagArgument,
    *,
    expect: Annotated[
        str | None,
        Option(metavar="STEP", help="Move it only from this step; none: only if it is new."),
    ] = None,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Tag a checkpoint. A tag that the run has already moves."""
    condition: dict[str, int | None] = {}
    if expect is not None:
        if not (expect.isdecimal() or expect.lower() == "none"):
            raise InvalidInput(f"--expect is a step or none, not {expect!r}")
        condition["expect"] = int(expect) if expect.isdecimal() else None
    with open_vault(vault) as opened:
        tagged = opened.tag(ref, name, **condition)
    print_json(encode(tagged)) if json else say(f"{tagged.run}@{name} is {tagged.ref}")


def untag(
    run: RunArgument,
    name: TagArgument,
    *,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Remove a tag, but not its checkpoint."""
    with open_vault(vault) as opened:
        opened.untag(run, name)
    print_json({"run": run, "tag": name}) if json else say(f"Removed the tag {name} from {run}")


def label(
    ref: RefArgument,
    *,
    metric: Metrics = None,
    meta: Meta = None,
    drop_metric: Annotated[
        list[str] | None, Option(metavar="NAME", help="Remove this metric.")
    ] = None,
    drop_meta: Annotated[
        list[str] | None, Option(metavar="KEY", help="Remove this key of meta.")
    ] = None,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Add metrics and meta to a checkpoint, or remove some."""
    metrics = {**dict.fromkeys(drop_metric or ()), **parse_metrics(metric)}
    notes = {**dict.fromkeys(drop_meta or ()), **parse_meta(meta)}
    if not (metrics or notes):
        raise InvalidInput("give a label, such as --metric mmlu=0.31 or --meta note=baseline")
    with open_vault(vault) as opened:
        labelled = opened.label(ref, metrics=metrics, meta=notes)
    if json:
        return print_json(encode(labelled))
    facts = [f"{name}={display.number(value)}" for name, value in labelled.metrics.items()]
    facts += [f"{key}={display.plain(labelled.meta[key])}" for key in notes if key in labelled.meta]
    say(f"Labelled {labelled.ref}{': ' * bool(facts)}{', '.join(facts)}")


def add_files(
    ref: RefArgument,
    paths: Annotated[
        list[Path],
        Argument(metavar="FILE...", exists=True, help="Files, or folders whose files to add."),
    ],
    *,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files it has.")] = False,
    force: Force = False,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Put more files beside a checkpoint's tree."""
    from treevault.transfer.files import files_under

    files: dict[str, Path] = {}
    for path in paths:
        found = files_under(path, hidden=False) if path.is_dir() else {path.name: path}
        for name, file in found.items():
            if files.setdefault(name, file) != file:
                raise InvalidInput(f"{files[name]} and {file} would both be called {name!r}")
    with open_vault(vault) as opened:
        added = opened.add_files(ref, files, overwrite=overwrite, force=force)
    if json:
        return print_json(encode(added))
    say(f"Added {display.counted(len(files), 'file')} to {added.ref}")


def parse_meta(given: list[str] | None) -> dict[str, Any]:
    """Read each value as JSON, or else as text.

    >>> parse_meta(["lr=1e-3", "note=a=b", 'git="1234"'])
    {'lr': 0.001, 'note': 'a=b', 'git': '1234'}
    """
    meta: dict[str, Any] = {}
    for text in given or ():
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise InvalidInput(f"{text!r} is no meta; write it as note=baseline")
        if key in meta:
            raise InvalidInput(f"the key {key!r} is given twice")
        meta[key] = value
        with suppress(InvalidInput):
            meta[key] = parse_json(value, key)
    return meta
