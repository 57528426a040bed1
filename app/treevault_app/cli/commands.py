"""The table of commands, and how their errors end the process."""

import io
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated

import click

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
from treevault_app.cli.parameters import Option, command_of
from treevault_app.display import printable
from treevault_schemas.errors import InvalidInput, TreevaultError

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
    "project": "Create, list, change and erase a server's projects.",
    "token": "Create, list, rotate and revoke a server's tokens.",
}


def _root(
    context: click.Context,
    vault: Annotated[
        str, Option(envvar="TREEVAULT_URL", metavar="LOCATION", help=VAULT_HELP)
    ] = "checkpoints",
    json: Annotated[bool, Option(help=JSON_HELP)] = False,
    version: Annotated[bool, Option(help="Print the version.")] = False,
) -> None:
    """Serve, inspect and manage checkpoints.

    A REF is run@step, run@tag, run@best, or run for its latest checkpoint. A server's token comes
    from TREEVAULT_TOKEN or TREEVAULT_TOKEN_FILE.
    """
    if version:
        from importlib import metadata

        print("treevault", metadata.version("treevault"))
        context.exit()
    _help_without_a_command(context)


def _help_without_a_command(context: click.Context) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help())


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # In the table's order, where click would sort them.


def application() -> click.Group:
    """Build the `treevault` command from the table."""
    root = command_of("treevault", _root)
    app = _Group(
        root.name,
        invoke_without_command=True,
        params=root.params,
        callback=root.callback,
        help=root.help,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    explain = click.pass_context(_help_without_a_command)
    groups = {
        name: _Group(name, invoke_without_command=True, callback=explain, help=text)
        for name, text in _GROUPS.items()
    }
    for words, function in _COMMANDS.items():
        group, _, name = words.rpartition(" ")
        groups.get(group, app).add_command(command_of(name, function))
    app.commands.update(groups)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"treevault: {printable(str(message))}\n"
    try:
        return int(application().main(arguments, "treevault", standalone_mode=False) or 0)
    except click.ClickException as error:
        return _fail(" ".join(error.format_message().splitlines()), InvalidInput.exit_code)
    except click.Abort:
        return 128 + signal.SIGINT
    except TreevaultError as error:
        return _fail(str(error), error.exit_code)
    except OSError as error:
        return _fail(str(error), TreevaultError.exit_code)


def _fail(message: str, exit_code: int) -> int:
    """Print one line, and one more for each place if the error names several."""
    print("treevault:", "\n  ".join(map(printable, message.split("\n  "))), file=sys.stderr)
    return exit_code
