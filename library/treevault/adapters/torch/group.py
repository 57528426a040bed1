"""The ranks of torch.distributed, which talk through its store."""

import os
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from treevault.adapters.torch.private import default_store
from treevault.ranks.board import Job
from treevault_schemas.chunks.chunk import hash_of
from treevault_schemas.errors import InvalidInput, Unavailable

_jobs: WeakKeyDictionary[Any, Job] = WeakKeyDictionary()
_inherited: Any = None


def current_job(process_group: Any) -> Job | None:
    """Return this process's place in the group, or in the world if that has several processes."""
    world = dist.group.WORLD if dist.is_available() else None
    if process_group is None:
        if world is None or world is _inherited or world.size() == 1:
            return None
        process_group = world
    if not isinstance(process_group, dist.ProcessGroup):
        return None
    if process_group not in _jobs:
        try:
            members = dist.get_process_group_ranks(process_group)
        except (KeyError, ValueError):
            raise InvalidInput("process_group has been destroyed") from None
        # Groups that torch splits from one parent may have the same name.
        name = hash_of(repr((process_group.group_name, members)).encode())[:16]
        board = StoreBoard(default_store(), f"treevault/{name}")
        _jobs.setdefault(process_group, Job(board, members.index(dist.get_rank()), len(members)))
    return _jobs[process_group]


def _leave_the_job() -> None:
    global _inherited
    _inherited = dist.group.WORLD if dist.is_available() else None


# A forked child, such as a data loader's worker, is no rank, and shares its parent's connection.
os.register_at_fork(after_in_child=_leave_the_job)


class StoreBoard:
    """A Board that keeps torch's store alive, so a save outlasts `destroy_process_group`."""

    def __init__(self, store: Any, prefix: str = "treevault") -> None:
        self._store: Any = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]

    def put(self, key: str, value: bytes) -> None:
        _call(self._store.set, key, value)

    def put_new(self, key: str, value: bytes) -> bytes:
        return bytes(_call(self._store.compare_set, key, "", value))

    def get(self, key: str) -> bytes:
        return bytes(_call(self._store.get, key)) if _call(self._store.check, [key]) else b""

    def delete(self, key: str) -> None:
        _call(self._store.delete_key, key)


def _call(method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise Unavailable(
            f"the store of torch.distributed, in rank 0 or its launcher, is gone: {cause:.300}"
        ) from error
