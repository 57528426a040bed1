"""Finding the checkpoint that a ref means, or saying why there is none."""

from treevault_schemas.errors import Conflict, InvalidInput, NotFound, TreevaultError, did_you_mean
from treevault_schemas.runs.refs import BEST, LATEST, Ref
from treevault_storage.runs.state import Entry, RunState

_HINTS = 2000
"""How many names a "did you mean" looks through."""


def resolve(run: RunState, at: int | str, if_other: type[TreevaultError] = NotFound) -> Entry:
    """Find a checkpoint. `if_other` is raised if `at` is pinned and another one is in its place."""
    ref, id = Ref(run.name, at).unpinned()
    step = _step(run, ref.at)
    entry = None if step is None else run.get(step)
    if entry is None:
        raise _why_not(run, ref.at)
    if not entry["id"].startswith(id):
        raise if_other(f"{ref} is another checkpoint by now than the one with the id {id}")
    return entry


def check_exists(run: RunState) -> None:
    if not run.count:
        raise _why_not(run, LATEST)


def check_id(run: RunState, id: str | None) -> None:
    if id is not None and id not in run.ids:
        raise Conflict(f"{run.name!r} is another run by now than the one with the id {id:.40}")


def renamed_run(run: RunState) -> RunState | None:
    """For a name that no run has, find the run that had it before a rename."""
    id = None if run.count else run.records.get(f"renamed/{run.name}")
    found = RunState.load(run.records, run.records.get(f"name/{id}")) if id else None
    return found if found and found.count and id in found.ids else None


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
    """Return the mode and metric that `best` or `min:loss` ranks by, or two empty strings."""
    if at == BEST:
        return run.policy.mode, run.policy.metric or ""
    mode, _, metric = at.partition(":")
    return (mode, metric) if mode in ("min", "max") else ("", "")


def _why_not(run: RunState, at: int | str) -> TreevaultError:
    name = run.name
    if not run.count:
        if renamed := renamed_run(run):
            hint = f"; it was renamed to {renamed.name!r}"
        elif any(run.records.scan_text(f"trash/{name}/", limit=1)):
            hint = "; `undelete` brings back its last deletion"
        else:
            runs = run.records.scan("run/", limit=_HINTS)
            hint = did_you_mean(name, [other for other, found in runs if found["count"]])
        return NotFound(f"the run {name!r} has no checkpoints{hint}")
    if isinstance(at, int):
        last = run.records.scan_text(f"step/{run.id}/", limit=5, reverse=True)
        steps = sorted(int(key) for key, _ in last)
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
