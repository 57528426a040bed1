"""The methods of a vault that verify it, free its space and copy it."""

from collections.abc import Iterable

from treevault.transfer.copy import Copy
from treevault.transfer.mirror import Mirror
from treevault.transfer.repair import repair
from treevault.vault.handle import Handle
from treevault.vault.runs import digest
from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.reports import Collected, Verified
from treevault_schemas.runs.trash import Deletion
from treevault_schemas.store import Store


class Maintenance(Handle):
    def verify(self, *, full: bool = True, repair_from: Handle | None = None) -> Verified:
        """Look for damage before a load meets it. A server's root covers its projects too.

        Args:
            full: Check every hash. With False, read only the files that show a change.
            repair_from: A vault with a copy of this one, from which to mend the damage.

        Returns:
            A report with each damaged checkpoint and its leaves, and those that were repaired.

        >>> vault.verify().ok
        True
        """
        from treevault.projects.whole_service import verify_service

        def verify_one(store: Store, backup: Store | None) -> Verified:
            return repair(store, backup, full, self.compress) if backup else store.verify(full)

        return verify_service(self.store, repair_from.store if repair_from else None, verify_one)

    def gc(self, *, expect: Iterable[Deletion] | None = None) -> Collected:
        """Empty the trash for good, and free all the space that no checkpoint needs.

        Args:
            expect: Go ahead only if the trash holds exactly this, as `trash()` listed it.

        Returns:
            The number of packs and bytes that were freed.

        Raises:
            Conflict: The trash holds something else than `expect` lists.

        >>> _ = vault.delete("gpt2@100")
        >>> vault.gc(expect=vault.trash()).nbytes > 0
        True
        """
        return self.store.gc(expect=digest(expect))

    def copy(
        self,
        destination: Handle,
        refs: str | Checkpoint | Iterable[str | Checkpoint] | None = None,
        *,
        mirror: bool = False,
        projects: bool = True,
    ) -> list[Checkpoint]:
        """Copy checkpoints to another vault, sending only the chunks that it lacks.

        Args:
            destination: The open vault to copy to.
            refs: The checkpoints to copy. Left out, all are copied.
            mirror: Make the destination's runs equal to this vault's. What that removes or
                replaces goes to the destination's trash.
            projects: When all of a server's root is copied, copy its projects too.

        Returns:
            The checkpoints as the destination has them.

        Raises:
            Conflict: The destination has another checkpoint at a step, which it did not get from
                this vault. The copy goes on past such a failure, and the error names them all.
            Forbidden: The root was copied, but the token may not read the projects.

        >>> with treevault.open("backup") as backup:
        ...     len(vault.copy(backup))
        4
        """
        from treevault.projects.whole_service import copy_service

        if not isinstance(destination, Handle):
            raise InvalidInput("the destination is an open vault: pass treevault.open(location)")
        self._background.wait()
        chosen = None if refs is None else self._refs(refs)

        def copy_one(source: Store, target: Store) -> list[Checkpoint]:
            return (Mirror if mirror else Copy)(source, target, destination.compress).carry_out(
                chosen
            )

        if chosen is None and projects:
            return copy_service(self.store, destination.store, copy_one)
        return copy_one(self.store, destination.store)
