"""The job that this process belongs to, by whichever distributed runtime is up."""

from treevault.objects import adapters
from treevault.ranks.group import ALONE, Group


def current_group(timeout: float) -> Group:
    """All the processes of the job, which wait `timeout` seconds for each other."""
    groups = (adapter.group(timeout) for adapter in adapters.in_use())
    return next(filter(None, groups), ALONE)


def rank_and_size() -> tuple[int, int]:
    group = current_group(0)
    return group.rank, group.size
