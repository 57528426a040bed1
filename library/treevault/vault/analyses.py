"""The methods of a vault that compare, measure and average checkpoints."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Unpack

from treevault.analysis import Diff, LeafStats, Nonfinite
from treevault.saving.labels import Labels, commit_for
from treevault_schemas.runs.checkpoints import (
    Checkpoint,
)

if TYPE_CHECKING:
    pass

from treevault.vault.handle import Handle


class Analyses(Handle):
    def diff(self, a: str, b: str, *, path: str = "", layers: bool = False) -> Diff:
        """Find what differs from `a` to `b` and, with `layers`, how far each layer moved."""
        return self._analyses.diff(self._ref(a), self._ref(b), path, layers)

    def stats(self, ref: str, *, path: str = "") -> list[LeafStats]:
        return self._analyses.stats(self._ref(ref), path)

    def first_nonfinite(self, run: str, *, strict: bool = False) -> Nonfinite | None:
        """Find the first step with a NaN or an Inf, and the leaves and metrics that hold them."""
        return self._analyses.first_nonfinite(self._run(run), strict)

    def average(self, refs: Iterable[str], run: str, **labels: Unpack[Labels]) -> Checkpoint:
        """Save the mean of these checkpoints as a new one."""
        commit = commit_for(self._run(run), **labels)
        return self._analyses.average(self._refs(refs), commit, self.compress)
