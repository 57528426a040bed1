"""`watch` and `follow`, which wait for a run's new checkpoints."""

import sys
from pathlib import Path
from typing import Annotated

from treevault_app import display
from treevault_app.cli.options import AsJson, Location, open_vault
from treevault_app.cli.output import print_json, say
from treevault_app.cli.parameters import Argument, Option

Timeout = Annotated[float | None, Option(metavar="SECONDS", help="End after so much quiet.")]


def watch(
    ref: Annotated[str, Argument(metavar="RUN", help="A run, or run@tag for its moves.")],
    *,
    after: Annotated[
        int | None, Option(metavar="STEP", help="Begin after this step.  [default: now]")
    ] = None,
    timeout: Timeout = None,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Print a line for each new checkpoint."""
    from treevault_schemas.json.dataclasses import encode

    with open_vault(vault) as opened:
        for checkpoint in opened.watch(ref, after=after, timeout=timeout):
            if json:
                print_json(encode(checkpoint))
            else:
                metrics = [f"{k}={display.number(v)}" for k, v in checkpoint.metrics.items()]
                created = display.moment(checkpoint.created)
                say("  ".join([checkpoint.ref, created, *metrics, *checkpoint.tags]))
            sys.stdout.flush()


def follow(
    ref: Annotated[str, Argument(metavar="REF", help="A run, or run@tag.")],
    folder: Annotated[Path, Argument(metavar="FOLDER", help="A new name, which becomes a link.")],
    *,
    path: Annotated[str, Option(help="Where the weights are in the tree.")] = "",
    timeout: Timeout = None,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Keep a folder for from_pretrained at a run's newest step, or at a tag."""
    from treevault_schemas.json.dataclasses import encode

    with open_vault(vault) as opened:
        for checkpoint, own in opened.follow_folder(ref, folder, path=path, timeout=timeout):
            if json:
                print_json(encode(checkpoint) | {"folder": str(own)})
            else:
                say(f"{checkpoint.ref}  {own}")
            sys.stdout.flush()
