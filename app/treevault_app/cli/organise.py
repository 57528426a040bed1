"""`tag`, `untag`, `rm` and `retention`."""

from dataclasses import asdict
from enum import StrEnum
from typing import Annotated, Any

import typer

from treevault_app import display
from treevault_app.cli.options import (
    AsJson,
    Catalog,
    Force,
    Location,
    RefArgument,
    RunArgument,
    open_vault,
)
from treevault_app.cli.output import print_json, say
from treevault_schemas.checkpoints import Retention

TagArgument = Annotated[str, typer.Argument(metavar="TAG", help="A name such as prod.")]


class Mode(StrEnum):
    min = "min"
    max = "max"


def tag(
    ref: RefArgument,
    name: TagArgument,
    *,
    vault: Location,
    catalog: Catalog = None,
    json: AsJson = False,
) -> None:
    """Tag a checkpoint. A tag that the run has already moves."""
    from treevault_schemas.checkpoints import encode_checkpoint

    with open_vault(vault, catalog) as opened:
        tagged = opened.tag(ref, name)
    if json:
        return print_json(encode_checkpoint(tagged))
    say(f"{tagged.run}@{name} is {tagged.ref}")


def untag(
    run: RunArgument,
    name: TagArgument,
    *,
    vault: Location,
    catalog: Catalog = None,
    json: AsJson = False,
) -> None:
    """Remove a tag, but not its checkpoint."""
    with open_vault(vault, catalog) as opened:
        opened.untag(run, name)
    print_json({"run": run, "tag": name}) if json else say(f"Removed the tag {name} from {run}")


def rm(
    refs: Annotated[list[str], typer.Argument(metavar="REF...", help="run@step or run@tag.")],
    *,
    force: Force = False,
    vault: Location,
    catalog: Catalog = None,
    json: AsJson = False,
) -> None:
    """Delete checkpoints."""
    from treevault_schemas.checkpoints import encode_checkpoint

    with open_vault(vault, catalog) as opened:
        removed = opened.delete(refs, force=force)
    for checkpoint in [] if json else removed:
        say(f"Deleted {checkpoint.ref}")
    if json:
        print_json(list(map(encode_checkpoint, removed)))


def retention(
    run: RunArgument,
    *,
    keep_last: Annotated[int | None, typer.Option(help="Keep the newest N.", metavar="N")] = None,
    keep_every: Annotated[
        int | None, typer.Option(help="Keep the steps that are multiples of N.", metavar="N")
    ] = None,
    keep_best: Annotated[
        int | None, typer.Option(help="Keep the best N by --metric.", metavar="N")
    ] = None,
    metric: Annotated[str | None, typer.Option(help="The metric to rank by.")] = None,
    mode: Annotated[Mode | None, typer.Option(help="Which end of the metric is best.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Drop the rules not given.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    vault: Location,
    catalog: Catalog = None,
    json: AsJson = False,
) -> None:
    """Show or change which checkpoints a run keeps.

    A change applies at once. Rules that are not given stay as they are.
    """
    from treevault_schemas.checkpoints import encode_checkpoint

    rules: dict[str, Any] = {
        "keep_last": keep_last,
        "keep_every": keep_every,
        "keep_best": keep_best,
        "metric": metric,
        "mode": mode and mode.value,
    }
    rules = {name: value for name, value in rules.items() if value is not None}
    with open_vault(vault, catalog) as opened:
        policy = Retention(**({} if clear else asdict(opened.retention(run))) | rules)
        changing = rules or clear or dry_run
        removed = opened.set_retention(run, **asdict(policy), dry_run=dry_run) if changing else []
    if json:
        gone = list(map(encode_checkpoint, removed))
        return print_json({"retention": asdict(policy), "removed": gone, "dry_run": dry_run})
    say(f"{run} {'would keep' if dry_run else 'keeps'} {display.rules(policy)}")
    for checkpoint in removed:
        say(f"{'Would delete' if dry_run else 'Deleted'} {checkpoint.ref}")
