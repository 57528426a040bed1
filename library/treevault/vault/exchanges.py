"""The methods of a vault that import and export other tools' files."""

from typing import TYPE_CHECKING, Unpack

from treevault.exchange.options import ExportOptions, ImportOptions
from treevault_schemas.runs.checkpoints import (
    Checkpoint,
)

if TYPE_CHECKING:
    pass

from treevault.vault.handle import Handle, Location


class Exchanges(Handle):
    def import_file(self, file: Location, run: str, **options: Unpack[ImportOptions]) -> Checkpoint:
        """Save another tool's file or folder. For a folder of steps, return the last step."""
        from treevault.exchange.importing import import_file

        return import_file(self.store, file, self._run(run), self.compress, **options)

    def export(self, ref: str, file: Location, **options: Unpack[ExportOptions]) -> None:
        """Write the format that the name's suffix tells, or a model's folder if it has none."""
        from treevault.exchange.exporting import export

        export(self.store, self._ref(ref), file, **options)
