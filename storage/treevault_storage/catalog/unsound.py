"""The error for a catalog that has to be rebuilt."""

from typing import Self

from treevault_schemas.errors import RepositoryError


class UnsoundCatalog(RepositoryError):
    """The catalog is lost, damaged or stale. The files are not harmed."""

    @classmethod
    def because(cls, name: str, fault: str) -> Self:
        return cls(f"the catalog {name} {fault}; rebuild it with `treevault recover`")
