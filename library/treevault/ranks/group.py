"""The little that a save needs of a distributed runtime."""

from typing import Protocol

from treevault_schemas.errors import Unavailable


class Group(Protocol):
    """The processes of one job. The methods are collective, and raise Unavailable if a process has
    died or does not join in time. They may run beside the job's own collectives."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def join(self) -> None:
        """Called before the others, from the program's own thread."""

    def gather(self, message: bytes) -> list[bytes]:
        """On rank 0, every rank's message in order. On the others, nothing."""

    def broadcast(self, message: bytes) -> bytes:
        """Rank 0's message."""


def absent_rank(timeout: float, cause: Exception) -> Unavailable:
    return Unavailable(
        f"a rank died or did not join the save within {timeout:g} s; every rank has to save a tree "
        f"that has sharded or per-rank leaves ({str(cause).strip().partition(chr(10))[0]:.300})"
    )
