"""Who is asking, as far as a repository has to know."""

from dataclasses import dataclass

from treevault_schemas.errors import Forbidden


@dataclass(frozen=True)
class Caller:
    actor: str | None = None
    """The name that events carry."""
    key: str | None = None
    """An idempotency key: a change that is repeated with it happens once."""
    may_remove: bool = True
    sees_projects: bool = True
    """False hides the history's events about projects, which name them."""
    quota: int | None = None
    """The most bytes that the repository may store, with its running uploads."""

    def check_may_remove(self, what: str) -> None:
        if not self.may_remove:
            raise Forbidden(f"this token may only add; {what} needs the role 'write'")
