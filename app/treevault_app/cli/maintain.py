"""`serve`, `verify`, `gc` and `recover`."""

from dataclasses import asdict
from typing import Annotated

import typer

from treevault_app import display
from treevault_app.cli.options import AsJson, Catalog, Location, open_vault
from treevault_app.cli.output import print_json, say, waiting
from treevault_schemas.errors import Damaged, InvalidInput, RepositoryError
from treevault_schemas.refs import is_url

_PATHS_SHOWN = 20


def serve(
    context: typer.Context,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="LOCATION", help="A directory, or s3://bucket/prefix.  [default: checkpoints]"
        ),
    ] = None,
    catalog: Catalog = None,
    host: Annotated[
        str | None, typer.Option(help="Any other address needs a token.  [default: 127.0.0.1]")
    ] = None,
    port: Annotated[int | None, typer.Option(help="[default: 8700]")] = None,
    workers: Annotated[int | None, typer.Option(help="Processes.  [default: 1]")] = None,
    allowed_hosts: Annotated[
        str | None, typer.Option(metavar="NAMES", help="A proxy's host names, with commas.")
    ] = None,
    ssl_certfile: Annotated[
        str | None, typer.Option(metavar="FILE", help="Serve HTTPS with this certificate.")
    ] = None,
    ssl_keyfile: Annotated[
        str | None, typer.Option(metavar="FILE", help="The certificate's private key.")
    ] = None,
) -> None:
    """Run the server: the HTTP API and the web pages.

    Each option is also a variable, such as TREEVAULT_PORT.
    """
    source = context.find_root().get_parameter_source("vault")
    if source is not None and source.name == "COMMANDLINE":
        raise InvalidInput("serve takes its location from --data, not --vault")

    from treevault_app.server import serve as server

    server.serve(**context.params)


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
