"""The job that this process belongs to, by whichever distributed runtime is up."""

import os

from treevault.objects import adapters
from treevault.ranks.group import ALONE, Group


def current_group(timeout: float) -> Group:
    """Return all the processes of the job, which wait `timeout` seconds for each other."""
    groups = (adapter.group(timeout) for adapter in adapters.in_use())
    return next(filter(None, groups), ALONE)


def is_guest() -> bool:
    """Whether this process is a rank other than rank 0, or was launched to become one."""
    return rank_and_size()[0] > 0 or os.environ.get("RANK", "0") not in ("0", "-1", "")


def rank_and_size() -> tuple[int, int]:
    group = current_group(0)
    return group.rank, group.size
