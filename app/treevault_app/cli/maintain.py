"""`verify`, `gc` and `recover`."""

from dataclasses import asdict
from typing import Annotated

import typer

from treevault_app import display
from treevault_app.cli.options import AsJson, Catalog, Location, open_vault
from treevault_app.cli.output import print_json, say, waiting
from treevault_schemas.errors import Damaged, InvalidInput, RepositoryError
from treevault_schemas.refs import is_url

_PATHS_SHOWN = 20


def verify(
    *,
    quick: Annotated[bool, typer.Option("--quick", help="Check only presence and size.")] = False,
    vault: Location,
    catalog: Catalog = None,
    json: AsJson = False,
) -> None:
    """Check every hash, and name what is damaged."""
    with open_vault(vault, catalog) as opened, waiting("Verifying"):
        found = opened.verify(full=not quick)
    if json:
        print_json({"ok": found.ok, **asdict(found)})
    else:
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
            display.counted(found.blobs, "blob"),
        )
        outcome = (
            "no damage"
            if found.ok
            else display.counted(len(found.damage) + len(found.problems), "fault")
        )
        say(f"Checked {' and '.join(checked)}: {outcome}")
    if not found.ok:
        raise typer.Exit((Damaged if found.damage else RepositoryError).exit_code)


def gc(*, vault: Location, catalog: Catalog = None, json: AsJson = False) -> None:
    """Free now the space that no checkpoint needs."""
    with open_vault(vault, catalog) as opened, waiting("Collecting"):
        freed = opened.gc()
    if json:
        return print_json(asdict(freed))
    say(f"Freed {display.size(freed.nbytes)} in {display.counted(freed.blobs, 'blob')}")


def recover(*, vault: Location, catalog: Catalog = None, json: AsJson = False) -> None:
    """Rebuild a lost or stale catalog from the repository's files.

    Stop whatever writes to the repository first.
    """
    import treevault

    if is_url(vault):
        raise InvalidInput(
            "recover works on the files: stop the server, and give its --data as --vault"
        )
    with waiting("Recovering"):
        found = treevault.recover(vault, catalog=catalog)
    if json:
        return print_json(asdict(found))
    counts = (found.checkpoints, "checkpoint"), (found.runs, "run"), (found.tags, "tag")
    say("Recovered " + ", ".join(display.counted(*count) for count in counts))
    if found.damaged:
        say(
            f"Moved {display.counted(found.damaged, 'damaged file')} to the folder 'damaged'", "red"
        )
