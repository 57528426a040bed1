"""`import`, `export` and `copy`."""

import os
from pathlib import Path
from typing import Annotated, Any, cast

from treevault_app import display
from treevault_app.cli.options import (
    AsJson,
    Force,
    Location,
    Metrics,
    Overwrite,
    RefArgument,
    RunArgument,
    Step,
    Subtree,
    Tags,
    open_vault,
    parse_metrics,
)
from treevault_app.cli.output import print_json, say
from treevault_app.cli.parameters import Argument, Option
from treevault_schemas.errors import InvalidInput
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.runs.refs import check_run, parse_ref


def import_file(
    file: Annotated[
        str,
        Argument(
            metavar="FILE",
            help="A path, or an s3:// or gs:// URL: safetensors, npz, .pt or flax msgpack; "
            "a model's folder; a checkpoint of a trainer, DCP or Orbax, or their folder of steps.",
        ),
    ],
    run: RunArgument,
    *,
    step: Step = None,
    tag: Tags = None,
    metric: Metrics = None,
    overwrite: Overwrite = False,
    force: Force = False,
    no_steps: Annotated[
        bool, Option("--no-steps", help="Take the model at the top of an output_dir.")
    ] = False,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Save another tool's checkpoint in a run. Of a folder of steps, save those that are new."""
    if "://" not in file and not Path(file).expanduser().exists():
        raise InvalidInput(f"{file} does not exist")
    run, metrics = check_run(run), parse_metrics(metric)
    with open_vault(vault, create=True) as opened:
        before = {checkpoint.id for checkpoint in opened.checkpoints(run)}
        last = opened.import_file(
            file,
            run,
            step=step,
            tags=tag or (),
            metrics=metrics,
            overwrite=overwrite,
            force=force,
            steps=not no_steps,
        )
        new = [checkpoint for checkpoint in opened.checkpoints(run) if checkpoint.id not in before]
        files = [sum(opened.files(checkpoint.ref).sizes.values()) for checkpoint in new]
    if json:
        return print_json(encode(last))
    for checkpoint, beside in zip(new, files, strict=True):
        size = display.size(checkpoint.nbytes) + f" and {display.size(beside)} of files" * (
            beside > 0
        )
        say(f"Saved {checkpoint.ref}: {size}, of which {display.size(checkpoint.new_bytes)} new")
    if not new:
        say(f"Nothing is new: {last.ref} is there already")


def export(
    ref: RefArgument,
    file: Annotated[
        str,
        Argument(
            metavar="FILE",
            help=".safetensors, .npz, .pt, .msgpack or .json; with no suffix, a model's folder.",
        ),
    ],
    *,
    path: Subtree = "",
    format: Annotated[
        str | None, Option(metavar="NAME", help="dcp or orbax, or instead of FILE's suffix.")
    ] = None,
    dtype: Annotated[
        str | None, Option(metavar="NAME", help="Cast floating arrays, as to bfloat16.")
    ] = None,
    exclude_file: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Leave these files out of a folder.")
    ] = None,
    optimizer: Annotated[
        bool, Option("--optimizer", help="Give a trainer's folder what a resume needs.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace FILE.")] = False,
    vault: Location,
    json: AsJson = False,
) -> None:
    """Write a checkpoint to a file, or to a folder that from_pretrained loads."""
    with open_vault(vault) as opened:
        found = opened.store.checkpoint(parse_ref(ref)).ref
        opened.export(
            found,
            file,
            path=path,
            format=cast(Any, format),
            dtype=dtype,
            optimizer=optimizer,
            exclude_files=exclude_file or (),
            overwrite=overwrite,
        )
    written = Path(file).expanduser()
    nbytes = sum(part.stat().st_size for part in [written, *written.rglob("*")] if part.is_file())
    if json:
        return print_json({"ref": found, "file": file, "nbytes": nbytes})
    say(f"Wrote {found} to {file}: {display.size(nbytes)}")


def copy(
    source: Annotated[str, Argument(metavar="SRC", help="The vault to copy from.")],
    destination: Annotated[str, Argument(metavar="DST", help="The vault to copy to.")],
    refs: Annotated[
        list[str] | None, Argument(metavar="[REF]...", help="Left out: everything.")
    ] = None,
    *,
    mirror: Annotated[
        bool, Option("--mirror", help="Make DST's runs equal to SRC's, through its trash.")
    ] = False,
    no_projects: Annotated[
        bool, Option("--no-projects", help="Copy a server's root without its projects.")
    ] = False,
    json: AsJson = False,
) -> None:
    """Copy checkpoints between vaults, sending only the chunks that are missing.

    Servers with different tokens take TREEVAULT_SOURCE_TOKEN and TREEVAULT_DESTINATION_TOKEN.
    """
    tokens = [os.environ.get(f"TREEVAULT_{side}_TOKEN") for side in ("SOURCE", "DESTINATION")]
    with (
        open_vault(source, token=tokens[0]) as origin,
        open_vault(destination, token=tokens[1], create=True) as target,
    ):
        copied = origin.copy(target, refs or None, mirror=mirror, projects=not no_projects)
    if json:
        return print_json(list(map(encode, copied)))
    say(f"{destination} now has {display.counted(len(copied), 'checkpoint')} from {source}")
