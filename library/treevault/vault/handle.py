"""The state that all methods of a vault share, and the checks of their arguments."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from treevault.analysis import LocalAnalyses
from treevault.saving.background import Background
from treevault_schemas.runs.checkpoints import Checkpoint, as_ref
from treevault_schemas.runs.refs import Ref, check_run
from treevault_schemas.store import Store

if TYPE_CHECKING:
    from treevault.analysis.remote import RemoteAnalyses

Location = str | os.PathLike[str]


class Handle:
    def __init__(
        self,
        store: Store,
        analyses: "RemoteAnalyses | None" = None,
        *,
        compress: bool = False,
        rank_timeout: float = 600,
    ) -> None:
        self.store, self._analyses = store, analyses or LocalAnalyses(store)
        self.compress, self.rank_timeout = compress, rank_timeout
        self._background = Background()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Finish an asynchronous save, raising its failure if nobody has seen it."""
        try:
            self._background.close()
        finally:
            self.store.close()

    def _run(self, run: str) -> str:
        """Check the name, and wait for a save to that run, so that a program sees its own saves."""
        self._background.wait(check_run(run))
        return run

    def _optional(self, run: str | None) -> str | None:
        self._background.wait(run if run is None else check_run(run))
        return run

    def _ref(self, ref: str | Checkpoint) -> Ref:
        parsed = as_ref(ref)
        self._run(parsed.run)
        return parsed

    def _refs(self, refs: str | Checkpoint | Iterable[str | Checkpoint]) -> list[Ref]:
        return [self._ref(ref) for ref in ([refs] if isinstance(refs, str | Checkpoint) else refs)]
