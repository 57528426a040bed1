"""The vault and run that a trainer saves to."""

import os
from typing import Any

from treevault.vault import Location, Vault, open
from treevault_schemas.checkpoints import Checkpoint
from treevault_schemas.errors import NotFound
from treevault_schemas.refs import Ref, check_run


class Destination:
    """A run in a vault. A location is opened again after `close` and in a spawned process."""

    def __init__(self, vault: Vault | Location, run: str) -> None:
        self.run = check_run(run)
        self._vault = vault if isinstance(vault, Vault) else None
        self._location = "" if isinstance(vault, Vault) else _absolute(vault)
        self.find(Ref(run))  # A wrong address or token fails now, not at the first save.

    @property
    def vault(self) -> Vault:
        if self._vault is None:
            self._vault = open(self._location)
        return self._vault

    def find(self, ref: Ref) -> Checkpoint | None:
        try:
            return self.vault.store.checkpoint(ref)
        except NotFound:
            return None

    def close(self) -> None:
        """Close the vault, unless the user opened it."""
        if self._location and self._vault is not None:
            vault, self._vault = self._vault, None
            vault.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_vault": None if self._location else self._vault}


def _absolute(location: Location) -> str:
    """Spell a location so that it survives a change of the working directory."""
    text = os.fspath(location)
    return text if "://" in text else os.path.abspath(os.path.expanduser(text))
