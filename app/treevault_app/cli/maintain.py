"""`verify`, `gc` and `recover`."""

import os
from contextlib import nullcontext
from dataclasses import asdict
from typing import Annotated

import click

from treevault_app import display
from treevault_app.cli.options import AsJson, Location, open_vault
from treevault_app.cli.output import print_json, say, waiting
from treevault_app.cli.parameters import Option
from treevault_schemas.errors import Damaged, InvalidInput, RepositoryError
from treevault_schemas.runs.refs import is_url

_PATHS_SHOWN = 20


def verify(
    *,
    quick: Annotated[bool, Option("--quick", help="Read only files that changed.")] = False,
    repair_from: Annotated[
        str | None, Option(metavar="LOCATION", help="Mend the damage from this copy.")
    ] = None,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Check every hash, and name what is damaged.

    A copy on a server with another token takes TREEVAULT_SOURCE_TOKEN.
    """
    token = os.environ.get("TREEVAULT_SOURCE_TOKEN")
    with (
        open_vault(vault) as opened,
        nullcontext() if repair_from is None else open_vault(repair_from, token=token) as backup,
        waiting("Verifying", shown=backup is None),
    ):
        found = opened.verify(full=not quick, repair_from=backup)
    if json:
        print_json({"ok": found.ok, **asdict(found)})
    else:
        for ref in found.repaired:
            say(f"Repaired {ref}", "green")
        for damage in found.damage:
            say(f"{damage.ref}: {damage.cause}", "red")
            for path in damage.paths[:_PATHS_SHOWN]:
                say(f"  {path or 'the root'}")
            if more := damage.paths[_PATHS_SHOWN:]:
                say(f"  and {len(more):,} more")
        for problem in found.problems:
            say(problem, "red")
        checked = (
            display.counted(found.checkpoints, "checkpoint"),
            display.counted(found.blobs, "pack"),
        )
        outcome = (
            "no damage"
            if found.ok
            else display.counted(len(found.damage) + len(found.problems), "fault")
        )
        say(f"Checked {' and '.join(checked)}: {outcome}")
    if not found.ok:
        raise click.exceptions.Exit((Damaged if found.damage else RepositoryError).exit_code)


def gc(*, vault: Location, json: AsJson = False) -> None:
    """Empty the trash, and free now the space that no checkpoint needs."""
    with open_vault(vault) as opened, waiting("Collecting"):
        freed = opened.gc()
    if json:
        return print_json(asdict(freed))
    say(f"Freed {display.size(freed.nbytes)} in {display.counted(freed.blobs, 'pack')}")


def recover(*, vault: Location, json: AsJson = False) -> None:
    """Make a vault and its projects usable again after their logs have lost files.

    Stop whatever writes to the repository first.
    """
    import treevault

    if is_url(vault):
        raise InvalidInput(
            "recover works on the files: stop the server, and give its --data as --vault"
        )
    with waiting("Recovering"):
        found = treevault.recover(vault)
    if json:
        return print_json(asdict(found))
    counts = (found.checkpoints, "checkpoint"), (found.runs, "run"), (found.tags, "tag")
    say("Recovered " + ", ".join(display.counted(*count) for count in counts))
    if found.damaged:
        say(f"Could not use {display.counted(found.damaged, 'change')} in the log", "red")
    if found.unexplained:
        kept = display.counted(found.unexplained, "pack")
        say(f"Kept {kept} that no entry explains; `treevault verify` names them", "red")
