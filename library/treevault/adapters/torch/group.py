"""The ranks of torch.distributed, which talk through its store."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from treevault.adapters.torch.private import default_store
from treevault.ranks.board import Job
from treevault.ranks.meeting import Ranks
from treevault_schemas.errors import Unavailable

_jobs: WeakKeyDictionary[Any, Job] = WeakKeyDictionary()


def current_group(timeout: float) -> Ranks | None:
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    if dist.group.WORLD not in _jobs:
        job = Job(StoreBoard(default_store()), dist.get_rank(), dist.get_world_size())
        _jobs.setdefault(dist.group.WORLD, job)
    return Ranks(_jobs[dist.group.WORLD], timeout)


class StoreBoard:
    """A Board that keeps torch's store alive, so a save outlasts `destroy_process_group`."""

    def __init__(self, store: Any) -> None:
        self._store: Any = dist.PrefixStore("treevault", store)  # type: ignore[attr-defined]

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
