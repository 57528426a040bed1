"""`Vault`, and the function that opens one."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from treevault_schemas.runs.refs import (
    is_url,
)
from treevault_schemas.store import Store

if TYPE_CHECKING:
    from treevault_storage.recover import Recovered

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
    token: str | Callable[[], str] | None = None,
    *,
    compress: bool = False,
    create: bool = True,
    timeout: float = 120,
    rank_timeout: float = 600,
) -> Vault:
    """Open a vault. Nothing is written until the first change.

    Args:
        location: A directory, a bucket (`s3://bucket/prefix`, `gs://`, `az://`) or a server's URL.
        token: A server's token, or a function that returns it for each request. By default it
            comes from TREEVAULT_TOKEN or TREEVAULT_TOKEN_FILE.
        compress: Whether saves compress their arrays.
        create: Whether the first change may make a vault where there is none.
        timeout: How many seconds a server or a bucket may stay silent or away.
        rank_timeout: How many seconds the ranks of a job wait for each other.

    Returns:
        The vault. Close it, or use it in `with`.

    Raises:
        RepositoryError: The location has a newer format or a broken log or, without `create`,
            holds no vault.

    >>> with treevault.open("checkpoints") as opened:
    ...     opened.save("demo", {"lr": 0.1}).ref
    'demo@0'
    """
    store: Store
    analyses = None
    if is_url(os.fspath(location)):
        from treevault.analysis.remote import RemoteAnalyses
        from treevault.client import Client

        store = Client(os.fspath(location), token, timeout=timeout)
        analyses = RemoteAnalyses(store)
    else:
        from treevault_storage.repository import Repository

        store = Repository(location, create=create, timeout=timeout)
    return Vault(store, analyses, compress=compress, rank_timeout=rank_timeout)


def recover(location: Location) -> "Recovered":
    """Make a vault usable again after its log has lost files. Stop its writers first.

    The vault goes on from the last state that its files prove, and no pack is removed. A server's
    projects are recovered with it.

    Args:
        location: A directory or a bucket.

    Returns:
        The counts of what the vault holds now, and of the files that could not be used.

    Raises:
        RepositoryError: There is no vault, or both copies of a piece of its snapshot are lost.

    >>> vault.close()
    >>> treevault.recover("example").checkpoints
    4
    """
    from treevault_storage.recover import recover

    return recover(location)
