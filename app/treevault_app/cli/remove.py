"""`rm`, `rollback` and `delete-run`, and the way back: `trash` and `undelete`."""

import os
import shlex
from collections.abc import Sequence
from typing import Annotated

import click

from treevault_app import display
from treevault_app.cli.options import (
    AsJson,
    Force,
    Location,
    RefArgument,
    RunArgument,
    open_vault,
)
from treevault_app.cli.output import print_json, print_table, say
from treevault_app.cli.parameters import Argument, Option
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref, parse_ref


def rm(
    context: click.Context,
    refs: Annotated[list[str], Argument(metavar="REF...", help="run@step or run@tag.")],
    *,
    force: Force = False,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Put checkpoints in the trash."""
    with open_vault(vault) as opened:
        removed = opened.delete(refs, force=force)
    _report(context, removed, json)


def rollback(
    context: click.Context,
    ref: RefArgument,
    *,
    force: Force = False,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Make a checkpoint its run's latest, and put the later steps in the trash."""
    with open_vault(vault) as opened:
        removed = opened.rollback(ref, force=force)
        latest = opened.store.checkpoint(Ref(parse_ref(ref).run))
    if not json:
        say(f"The latest of {latest.run} is {latest.ref}")
    _report(context, removed, json)


def delete_run(
    context: click.Context,
    run: RunArgument,
    *,
    force: Force = False,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Put a whole run in the trash, with its tags and its policy."""
    with open_vault(vault) as opened:
        removed = opened.delete_run(run, force=force)
    _report(context, removed, json)


def trash(
    run: Annotated[str | None, Argument(metavar="[RUN]", help="Left out: all runs.")] = None,
    *,
    vault: Location,
    json: AsJson = False,
) -> None:
    """List what can be brought back, and until when."""
    with open_vault(vault) as opened:
        deletions = opened.trash(run)
    if json:
        return print_json(list(map(encode, deletions)))
    if not deletions:
        return say(f"The trash has nothing{f' of {run}' if run else ''}")
    has_actors = any(deletion.actor for deletion in deletions)
    rows = [
        [
            deletion.run,
            display.steps(checkpoint.step for checkpoint in deletion.checkpoints),
            deletion.cause,
            *[deletion.actor or ""] * has_actors,
            display.size(sum(checkpoint.nbytes for checkpoint in deletion.checkpoints)),
            display.moment(deletion.deleted),
            display.moment(deletion.expires),
        ]
        for deletion in deletions
    ]
    print_table(
        ["run", "steps", "by", *["actor"] * has_actors, ">size", "deleted", "kept until"], rows
    )


def undelete(
    ref: Annotated[str, Argument(metavar="REF", help="run@step, or run for its last deletion.")],
    *,
    force: Annotated[bool, Option("--force", help="Even if the step was saved again.")] = False,
    name: Annotated[
        str | None, Option(metavar="RUN", help="Restore it as a run of this name.")
    ] = None,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Bring checkpoints back from the trash, with their labels and tags."""
    with open_vault(vault) as opened:
        restored = opened.undelete(ref, force=force, name=name)
    if json:
        return print_json(list(map(encode, restored)))
    for checkpoint in restored:
        say(f"Restored {checkpoint.ref}")


def _report(context: click.Context, removed: Sequence[Checkpoint], as_json: bool) -> None:
    if as_json:
        return print_json(list(map(encode, removed)))
    for checkpoint in removed:
        say(f"Deleted {checkpoint.ref}")
    if removed:
        meant = [removed[0].ref] if len(removed) == 1 else sorted({each.run for each in removed})
        place = _same_vault(context)
        undo = "; ".join(f"treevault undelete {shlex.quote(name)}{place}" for name in meant)
        say(f"To undo it: {undo}", "dim")
        say(f"To empty the trash and free the space now: treevault gc{place}", "dim")


def _same_vault(context: click.Context) -> str:
    """Return the options without which a suggested command would act on another vault."""
    vault = context.params["vault"]
    options = ""
    if vault != (os.environ.get("TREEVAULT_URL") or "checkpoints"):
        options += f" --vault {shlex.quote(vault)}"
    return options
