"""The group of processes that a call works in: its `process_group=`, or else the whole job."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from treevault.objects import adapters
from treevault.ranks.board import Job
from treevault_schemas.errors import InvalidInput

_given: ContextVar[Any] = ContextVar("process_group", default=None)


@contextmanager
def within(process_group: Any) -> Iterator[Job | None]:
    """Make `process_group` the current call's group, and give this process's place in it."""
    token = _given.set(process_group)
    try:
        job = current_job()
        if job is None and process_group is not None:
            raise InvalidInput(
                "process_group is a torch.distributed.ProcessGroup that includes this rank, such "
                f"as dist.group.WORLD or mesh.get_group(name), and not {process_group!r:.80}"
            )
        yield job if job and job.size > 1 else None
    finally:
        _given.reset(token)


def given_group() -> Any:
    """Return the current call's `process_group=`, or None."""
    return _given.get()


def current_job() -> Job | None:
    """Return this process's place in the current group, or None outside any distributed job."""
    return next(filter(None, (adapter.job(_given.get()) for adapter in adapters.in_use())), None)


def rank_and_size() -> tuple[int, int]:
    job = current_job()
    return (job.rank, job.size) if job else (0, 1)
