"""The methods of a vault that wait for a run's new checkpoints."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Unpack

from treevault.loading.follow import Follower
from treevault.loading.options import LoadOptions, Options
from treevault.loading.watch import After, watch
from treevault_schemas.runs.checkpoints import (
    Checkpoint,
)

if TYPE_CHECKING:
    pass

from treevault.vault.handle import Handle


class Following(Handle):
    def watch(
        self, ref: str, *, after: After = None, timeout: float | None = None
    ) -> Iterator[Checkpoint]:
        """Yield each new checkpoint of a run in commit order, or each that a tag moves to.

        It begins now or `after` the one that was seen last, and ends at `timeout` seconds of quiet.
        """
        return watch(self.store, self._ref(ref), after, timeout)

    def follow(
        self,
        ref: str,
        *,
        path: str = "",
        like: Any = None,
        into: Any = None,
        after: After = None,
        timeout: float | None = None,
        **options: Unpack[LoadOptions],
    ) -> Follower:
        """Load `ref`, and again whenever it names another checkpoint, fetching only the changes."""
        loading = path, like, into, Options(**options)
        return Follower(self.store, self._ref(ref), *loading, after, timeout, self.rank_timeout)
