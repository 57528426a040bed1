"""The table of commands, and how their errors end the process."""

import io
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import typer

from treevault_app.cli import (
    analyse,
    browse,
    labels,
    maintain,
    move,
    organise,
    projects,
    remove,
    search,
    serve,
    tokens,
    watch,
)
from treevault_app.cli.options import JSON_HELP, VAULT_HELP
from treevault_app.display import printable
from treevault_schemas.errors import InvalidInput, TreevaultError

_new_app = partial(
    typer.Typer,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

_COMMANDS: dict[str, Callable[..., None]] = {
    "serve": serve.serve,
    "ls": browse.ls,
    "show": browse.show,
    "find": search.find,
    "history": search.history,
    "watch": watch.watch,
    "follow": watch.follow,
    "diff": analyse.diff,
    "stats": analyse.stats,
    "nonfinite": analyse.nonfinite,
    "average": analyse.average,
    "import": move.import_file,
    "export": move.export,
    "copy": move.copy,
    "tag": labels.tag,
    "untag": labels.untag,
    "label": labels.label,
    "add-files": labels.add_files,
    "fork": organise.fork,
    "rename": organise.rename,
    "rm": remove.rm,
    "rollback": remove.rollback,
    "delete-run": remove.delete_run,
    "trash": remove.trash,
    "undelete": remove.undelete,
    "retention": organise.retention,
    "verify": maintain.verify,
    "gc": maintain.gc,
    "recover": maintain.recover,
    "project create": projects.create,
    "project ls": projects.ls,
    "project set": projects.set_quota,
    "project rm": projects.rm,
    "token create": tokens.create,
    "token ls": tokens.ls,
    "token rotate": tokens.rotate,
    "token revoke": tokens.revoke,
}
_GROUPS = {
    "project": _new_app(help="Create, list, change and erase a server's projects."),
    "token": _new_app(help="Create, list, rotate and revoke a server's tokens."),
}
app = _new_app()
for _name, _command in _COMMANDS.items():
    _group, _, _verb = _name.rpartition(" ")
    _GROUPS.get(_group, app).command(_verb)(_command)
for _name, _commands in _GROUPS.items():
    app.add_typer(_commands, name=_name)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    vault: Annotated[
        str, typer.Option(envvar="TREEVAULT_URL", metavar="LOCATION", help=VAULT_HELP)
    ] = "checkpoints",
    json: Annotated[bool, typer.Option("--json", help=JSON_HELP)] = False,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Serve, look into and look after checkpoints.

    A REF is run@step, run@tag, run@best, or run for its latest checkpoint. A server's token comes
    from TREEVAULT_TOKEN or TREEVAULT_TOKEN_FILE.
    """
    if version:
        from importlib import metadata

        print("treevault", metadata.version("treevault"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(_run(sys.argv[1:] if arguments is None else arguments) or 0)
    except typer.TyperException as error:
        return _fail(" ".join(error.format_message().splitlines()), InvalidInput.exit_code)
    except TreevaultError as error:
        return _fail(str(error), error.exit_code)
    except OSError as error:
        return _fail(str(error), TreevaultError.exit_code)


def _run(arguments: Sequence[str]) -> Any:
    # Help goes past the root: to convert its options, typer would import pydantic.
    match arguments:
        case [*words, "-h" | "--help"] if (name := " ".join(words)) in _COMMANDS:
            alone = _new_app()
            alone.command(name)(_COMMANDS[name])
            return alone(["--help"], prog_name=f"treevault {name}", standalone_mode=False)
        case [name] | [name, "-h" | "--help"] if name in _GROUPS:
            return _GROUPS[name](["--help"], prog_name=f"treevault {name}", standalone_mode=False)
    return app(arguments, prog_name="treevault", standalone_mode=False)


def _fail(message: str, exit_code: int) -> int:
    """Print one line, and one more for each place if the error names several."""
    print("treevault:", "\n  ".join(map(printable, message.split("\n  "))), file=sys.stderr)
    return exit_code
