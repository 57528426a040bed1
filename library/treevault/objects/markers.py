"""Objects that stand in a user's tree or template for something else."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from treevault.objects.codecs import LoadRules, StateTemplate
from treevault_schemas.errors import InvalidInput
from treevault_schemas.tree.nodes import Tree


@dataclass(frozen=True, eq=False)
class Tracked:
    """State that lives elsewhere. A checkpoint holds what `read` gives, with no trace of this."""

    read: Callable[[], Any]
    prepare: Callable[[Tree, LoadRules], StateTemplate]
    """Says how the saved subtree that it is given goes back into the object."""
    live_arrays: Callable[[], Any] | None = None
    """Gives a tree of the arrays that say where the state lives, where `read` may not: a new
    optimizer has no state yet, but its parameters may be sharded."""
    obj: Any = None
    """The object, if this stands for its `state_dict()`."""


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


@dataclass(frozen=True, eq=False)
class Deferred:
    """In a tracked object's template: an array that is read only when the object asks for it."""

    wrap: Callable[[Callable[[Any], object]], Any]
    """Makes the value for this place, given a function that fills an array with the saved one."""
