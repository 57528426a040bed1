"""`fork`, `rename` and `retention`."""

from dataclasses import asdict
from enum import StrEnum
from typing import Annotated, Any, cast

from treevault_app import display
from treevault_app.cli.options import (
    AsJson,
    Location,
    RefArgument,
    RunArgument,
    Subtree,
    open_vault,
)
from treevault_app.cli.output import print_json, say
from treevault_app.cli.parameters import Argument, Option
from treevault_schemas.errors import InvalidInput
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.runs.retention import Retention, Rules

NewRun = Annotated[str, Argument(metavar="NAME", help="A name that no run has.")]


class Mode(StrEnum):
    min = "min"
    max = "max"


def fork(
    ref: RefArgument,
    name: NewRun,
    *,
    path: Subtree = "",
    vault: Location,
    json: AsJson = False,
) -> None:
    """Start a new run from a checkpoint. No array is copied."""
    with open_vault(vault) as opened:
        forked = opened.fork(ref, name, path=path)
    print_json(encode(forked)) if json else say(f"Forked {forked.ref} from {forked.parent}")


def rename(
    run: RunArgument,
    name: NewRun,
    *,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Give a run another name."""
    with open_vault(vault) as opened:
        opened.rename(run, name)
    print_json({"run": name, "from": run}) if json else say(f"Renamed {run} to {name}")


def retention(
    run: RunArgument,
    *,
    keep_last: Annotated[int | None, Option(help="Keep the newest N.", metavar="N")] = None,
    keep_every: Annotated[
        int | None, Option(help="Keep the steps that are multiples of N.", metavar="N")
    ] = None,
    keep_best: Annotated[
        int | None, Option(help="Keep the best N by --metric.", metavar="N")
    ] = None,
    metric: Annotated[str | None, Option(help="The metric to rank by.")] = None,
    mode: Annotated[Mode | None, Option(help="Which end of the metric is best.")] = None,
    thin: Annotated[
        list[str] | None,
        Option(metavar="PATH=N", help="Keep this subtree in the newest N. May be repeated."),
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Drop the rules not given.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Show or change which checkpoints a run keeps.

    What a change removes goes to the trash. Rules that are not given stay as they are.
    """
    rules: dict[str, Any] = {
        "keep_last": keep_last,
        "keep_every": keep_every,
        "keep_best": keep_best,
        "metric": metric,
        "mode": mode and mode.value,
        "thin": dict(map(_path_and_count, thin)) if thin else None,
    }
    rules = {name: value for name, value in rules.items() if value is not None}
    if clear:
        rules = dict.fromkeys(asdict(Retention())) | rules
    with open_vault(vault) as opened:
        removed = opened.set_retention(run, **rules, dry_run=dry_run) if rules or dry_run else []
        policy = opened.retention(run)
    if dry_run:
        policy = policy.changed(cast(Rules, rules))
    if json:
        gone = list(map(encode, removed))
        return print_json({"retention": asdict(policy), "removed": gone, "dry_run": dry_run})
    say(f"{run} {'would keep' if dry_run else 'keeps'} {display.rules(policy)}")
    for checkpoint in removed:
        if checkpoint.warnings:
            say(f"{checkpoint.ref} {'would be' if dry_run else 'was'} {checkpoint.warnings[0]}")
        else:
            say(f"{'Would delete' if dry_run else 'Deleted'} {checkpoint.ref}")
    if removed and not dry_run:
        say("They are in the trash for seven days; `treevault undelete` brings them back", "dim")


def _path_and_count(text: str) -> tuple[str, int]:
    path, _, count = text.rpartition("=")
    if not (path and count.isdecimal()):
        raise InvalidInput(f"{text!r} is no rule for --thin; write it as opt=2")
    return path, int(count)
