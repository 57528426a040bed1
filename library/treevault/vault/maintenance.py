"""The methods of a vault that verify, collect and copy a vault."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from treevault.transfer.copy import Copy
from treevault.transfer.mirror import Mirror
from treevault.transfer.repair import repair
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.reports import Collected, Verified

if TYPE_CHECKING:
    pass

from treevault.vault.handle import Handle


class Maintenance(Handle):
    def verify(self, *, full: bool = True, repair_from: Handle | None = None) -> Verified:
        """Check every hash or, if not `full`, only the files that show a change.

        With `repair_from`, mend the damage from that copy, and report what is left.
        """
        if repair_from is not None:
            return repair(self.store, repair_from.store, full, self.compress)
        return self.store.verify(full)

    def gc(self) -> Collected:
        """Empty the trash, and free now what would be freed within a minute."""
        return self.store.gc()

    def copy(
        self, destination: Handle, refs: Iterable[str] | None = None, *, mirror: bool = False
    ) -> list[Checkpoint]:
        """Copy these checkpoints, or all, with their labels. Only missing chunks are sent.

        `mirror` makes the destination's runs equal to this vault's, through its trash.
        """
        self._background.wait()
        copy = (Mirror if mirror else Copy)(self.store, destination.store, destination.compress)
        return copy.carry_out(None if refs is None else self._refs(refs))
