"""The `treevault` command.

`commands.py` has the table of commands. Each is a function whose annotations `parameters.py` turns
into options. A command imports the library only when it runs, so that `--help` answers at once.
"""

from treevault_app.cli.commands import main

__all__ = ["main"]
