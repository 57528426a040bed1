"""`Vault`, and the function that opens one."""

import os
from typing import TYPE_CHECKING

from treevault.objects.job import is_guest
from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.refs import (
    is_url,
)
from treevault_schemas.store import Store

if TYPE_CHECKING:
    from treevault_storage.upkeep.recover import Recovered

from treevault.vault.analyses import Analyses
from treevault.vault.exchanges import Exchanges
from treevault.vault.following import Following
from treevault.vault.handle import Location
from treevault.vault.loads import Loads
from treevault.vault.maintenance import Maintenance
from treevault.vault.runs import Runs
from treevault.vault.saves import Saves


class Vault(Saves, Loads, Following, Runs, Analyses, Exchanges, Maintenance):
    """A handle on a store, safe to share between threads. Close it, or use it in `with`."""


def open(
    location: Location,
    token: str | None = None,
    *,
    catalog: str | None = None,
    compress: bool = False,
    create: bool = True,
    timeout: float = 120,
    rank_timeout: float = 600,
) -> Vault:
    """Open a directory, a server's URL, or a bucket (`s3://`, `gs://`, `az://`) with a `catalog`.

    `timeout` is how many seconds a server may stay silent or away, and `rank_timeout` how long the
    ranks of a job wait for each other in a save.
    """
    store: Store
    analyses = None
    if is_url(os.fspath(location)):
        from treevault.analysis.remote import RemoteAnalyses
        from treevault.client import Client

        if catalog is not None:
            raise InvalidInput("a server has its own catalog; leave out catalog=")
        store = Client(os.fspath(location), token, timeout=timeout)
        analyses = RemoteAnalyses(store)
    else:
        from treevault_storage.repository import Repository

        store = Repository(location, catalog, create=create, timeout=timeout, guest=is_guest())
    return Vault(store, analyses, compress=compress, rank_timeout=rank_timeout)


def recover(location: Location, catalog: str | None = None) -> "Recovered":
    """Rebuild a lost or stale catalog from the repository's files."""
    from treevault_storage.upkeep.recover import recover

    return recover(location, catalog)
