"""torch.distributed as a Group. Messages are byte tensors: its object collectives unpickle."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from treevault.adapters.torch.memory import raw_view
from treevault.ranks.group import Group, absent_rank

_groups: WeakKeyDictionary[Any, dict[float, Any]] = WeakKeyDictionary()


def current_group(timeout: float) -> Group | None:
    running = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return TorchGroup(timeout) if running else None


class TorchGroup:
    def __init__(self, timeout: float) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._timeout = timeout
        self._made = _groups.setdefault(dist.group.WORLD, {})

    def join(self) -> None:
        # A group of our own keeps a background save out of the order of the job's collectives.
        if self._timeout not in self._made:
            with self._reporting():
                self._made[self._timeout] = dist.new_group(
                    backend="gloo", timeout=timedelta(seconds=self._timeout)
                )

    def gather(self, message: bytes) -> list[bytes]:
        with self._reporting():
            group = self._made[self._timeout]
            sizes = [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in range(self.size)]
            dist.all_gather(sizes, torch.tensor([len(message)], device="cpu"), group)
            longest = max(map(int, sizes))
            parts = [_tensor(b"", longest) for _ in sizes] if self.rank == 0 else []
            dist.gather(_tensor(message, longest), parts or None, 0, group)
        return [
            raw_view(part)[: int(size)].tobytes() for part, size in zip(parts, sizes, strict=False)
        ]

    def broadcast(self, message: bytes) -> bytes:
        with self._reporting():
            group = self._made[self._timeout]
            size = torch.tensor([len(message)], device="cpu")
            dist.broadcast(size, 0, group)
            data = _tensor(message if self.rank == 0 else b"", int(size))
            dist.broadcast(data, 0, group)
        return raw_view(data).tobytes()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise absent_rank(self._timeout, error) from error


def _tensor(message: bytes, size: int) -> torch.Tensor:
    tensor = torch.zeros(size, dtype=torch.uint8, device="cpu")
    raw_view(tensor)[: len(message)] = memoryview(message)
    return tensor
