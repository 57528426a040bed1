"""Finding the checkpoint that a ref means, or saying why there is none."""

from collections import deque

from treevault_schemas.errors import InvalidInput, NotFound, TreevaultError, did_you_mean
from treevault_schemas.runs.refs import BEST, LATEST, Ref
from treevault_storage.runs.state import Entry, RunState

_HINTS = 2000
"""How many names a "did you mean" looks through."""


def resolve(run: RunState, at: int | str) -> Entry:
    ref, id = Ref(run.name, at).unpinned()
    step = _step(run, ref.at)
    entry = None if step is None else run.get(step)
    if entry is None:
        raise _why_not(run, ref.at)
    if not entry["id"].startswith(id):
        raise NotFound(f"{ref} is another checkpoint by now; the one with the id {id} is gone")
    return entry


def check_exists(run: RunState) -> None:
    if not run.count:
        raise _why_not(run, LATEST)


def _step(run: RunState, at: int | str) -> int | None:
    if isinstance(at, int):
        return at
    if at == LATEST:
        return run.latest["step"] if run.latest else None
    if at in run.tags:
        return run.tags[at]
    mode, metric = _ranking(run, at)
    return run.best[metric][mode][2] if metric in run.best else None


def _ranking(run: RunState, at: str) -> tuple[str, str]:
    """Give the mode and metric that `best` or `min:loss` ranks by, or else empty strings."""
    if at == BEST:
        return run.policy.mode, run.policy.metric or ""
    mode, _, metric = at.partition(":")
    return (mode, metric) if mode in ("min", "max") else ("", "")


def _why_not(run: RunState, at: int | str) -> TreevaultError:
    name = run.name
    if not run.count:
        names = [key for key, found in run.records.scan("run/", limit=_HINTS) if found["count"]]
        hint = "; `undelete` brings back its last deletion" if run.deletions else ""
        return NotFound(f"the run {name!r} has no checkpoints{hint or did_you_mean(name, names)}")
    if isinstance(at, int):
        steps = deque((int(key) for key in run.records.keys(f"step/{run.id}/")), 5)
        shown = "…, " * (run.count > 5) + ", ".join(map(str, steps))
        return NotFound(f"the run {name!r} has no step {at}; it has {shown}")
    if metric := _ranking(run, at)[1]:
        hint = did_you_mean(metric, run.best)
        return NotFound(f"no checkpoint of {name!r} has a number for the metric {metric!r}{hint}")
    if at == BEST:
        return InvalidInput(
            f"{Ref(name, at)} needs a metric to rank by: set one in the run's retention, "
            f"or name it, as in {name}@min:loss or {name}@max:accuracy"
        )
    hint = did_you_mean(at, [*list(run.tags)[:_HINTS], LATEST, BEST])
    return NotFound(f"the run {name!r} has no tag {at!r}{hint}")
