"""Objects that stand in a user's tree or template for something else."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from treevault.objects.codecs import StateTemplate
from treevault_schemas.errors import InvalidInput
from treevault_schemas.nodes import Tree


@dataclass(frozen=True, eq=False)
class Tracked:
    """State that lives elsewhere. A checkpoint holds what `read` gives, with no trace of this."""

    read: Callable[[], Any]
    prepare: Callable[[Tree], StateTemplate]
    """Says how the saved subtree that it is given goes back into the object."""


@dataclass(frozen=True, eq=False)
class PerRank:
    """A subtree that differs between the processes of a job, saved as a list by rank.

    In a template it takes this process's item. On another number of processes, that is an error,
    or with `if_resized="keep"` leaves the subtree as it is.
    """

    tree: Any
    if_resized: Literal["error", "keep"] = "error"

    def __post_init__(self) -> None:
        if self.if_resized not in ("error", "keep"):
            raise InvalidInput("if_resized is 'error' or 'keep'")


@dataclass(frozen=True, eq=False)
class AsSaved:
    """In a template: whatever was saved here. An array is placed as `beside` is, if given."""

    beside: Any = None
    otherwise: Any = None
    """What is there now: `missing="keep"` leaves it, and it supplies functions."""
