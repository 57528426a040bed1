"""The processes that take part in a save or a load. A single process is a group of one."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, NamedTuple, Protocol, TypeVar

from treevault_schemas.tree.scalars import Json

T = TypeVar("T")
U = TypeVar("U")


class AsJson(NamedTuple, Generic[T]):
    """How a value travels to another process. Nothing is ever pickled."""

    encode: Callable[[T], Json]
    decode: Callable[[Json], T]


PLAIN: AsJson[Json] = AsJson(lambda value: value, lambda data: data)


class Group(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def queue(self) -> None:
        """Keep this save's place in the program's order, for another thread that will `meet`."""

    def meet(self, run: str, step: int | None) -> AbstractContextManager[str]:
        """Wait until every rank has come to this save, and give them all the same new id."""

    def exchange(
        self,
        mine: Callable[[], T],
        decide: Callable[[Iterator[T]], U],
        sent: AsJson[T],
        decided: AsJson[U],
    ) -> U:
        """Run `mine` on every rank, and return what rank 0 decides from the results, within `meet`.

        What fails on one rank is raised on all. A rank that stays away gives Unavailable.
        """

    def deal(
        self, mine: Callable[[], Json], decide: Callable[[Iterator[Json]], list[Json]]
    ) -> Json:
        """Do an exchange in which rank 0 decides something for each rank, which gets only that."""

    def notice(
        self, name: str, make: Callable[[], Json], use: Callable[[Json], T | None]
    ) -> T | None:
        """Have rank 0 `make` a notice, and return what `use` makes of it, after a brief wait."""

    def choose(self, run: str, load: str, mine: Json, source: str) -> Json:
        """Return the choice of the first rank that came to this load. Not all have to come.

        `source` names the repository in which this rank found its own.
        """


class Alone:
    rank, size = 0, 1

    def queue(self) -> None:
        pass

    def meet(self, run: str, step: int | None) -> AbstractContextManager[str]:
        return nullcontext(uuid.uuid4().hex)

    def exchange(
        self,
        mine: Callable[[], T],
        decide: Callable[[Iterator[T]], U],
        sent: AsJson[T],
        decided: AsJson[U],
    ) -> U:
        return decide(iter([mine()]))

    def deal(
        self, mine: Callable[[], Json], decide: Callable[[Iterator[Json]], list[Json]]
    ) -> Json:
        return decide(iter([mine()]))[0]

    def notice(
        self, name: str, make: Callable[[], Json], use: Callable[[Json], T | None]
    ) -> T | None:
        return use(make())

    def choose(self, run: str, load: str, mine: Json, source: str) -> Json:
        return mine


ALONE = Alone()
