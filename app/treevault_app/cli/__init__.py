"""The `treevault` command.

Commands import the library when they run, not at the top of their modules, so that `--help` and
a mistyped option answer at once.
"""

from treevault_app.cli.commands import main

__all__ = ["main"]
