"""A shortcut for ordinary dense arrays, of which a model with experts has tens of thousands.

Such arrays have few distinct forms, so a framework works each form out once and then recognises it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from treevault_schemas.tree.arrays import Form


class Dense(NamedTuple):
    """What arrays share that lie in C order, with no gaps, in the memory of one device."""

    form: Form
    nbytes: int
    address_of: Callable[[Any], int]
    on_host: bool


class DenseArrays(Protocol):
    """A `Framework` that offers the shortcut."""

    dense_classes: tuple[type, ...]

    def dense(self, value: Any) -> Dense | None:
        """Describe an array of those classes. Returns None if it is in any way unusual."""
