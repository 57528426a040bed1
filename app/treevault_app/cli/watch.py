"""`watch`."""

import sys
from typing import Annotated

import typer

from treevault_app import display
from treevault_app.cli.options import AsJson, Catalog, Location, open_vault
from treevault_app.cli.output import print_json, say


def watch(
    ref: Annotated[str, typer.Argument(metavar="RUN", help="A run, or run@tag for its moves.")],
    *,
    after: Annotated[
        int | None, typer.Option(metavar="STEP", help="Begin after this step.  [default: now]")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="End after so much quiet.")
    ] = None,
    vault: Location,
    catalog: Catalog = None,
    json: AsJson = False,
) -> None:
    """Print a line for each new checkpoint."""
    from treevault_schemas.json.dataclasses import encode

    with open_vault(vault, catalog) as opened:
        for checkpoint in opened.watch(ref, after=after, timeout=timeout):
            if json:
                print_json(encode(checkpoint))
            else:
                metrics = [f"{k}={display.number(v)}" for k, v in checkpoint.metrics.items()]
                created = display.moment(checkpoint.created)
                say("  ".join([checkpoint.ref, created, *metrics, *checkpoint.tags]))
            sys.stdout.flush()
