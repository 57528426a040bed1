"""Checkpoints of pytrees: exactly the tree that was saved.

`open` returns a `Vault`, whose methods save, load and look after checkpoints. To read the source,
start in `vault/`; the packages below it are listed in docs/architecture.md.

>>> import tempfile, treevault
>>> with tempfile.TemporaryDirectory() as folder, treevault.open(folder) as vault:
...     vault.save("demo", {"lr": 0.1, "betas": (0.9, 0.99)}, step=7).ref
...     vault.load("demo")
'demo@7'
{'lr': 0.1, 'betas': (0.9, 0.99)}
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from treevault.adapters.lazy import LazyArray
from treevault.loading.lazy import at
from treevault.objects.markers import PerRank
from treevault.objects.opaque import Opaque
from treevault.objects.partition import PartitionSpec
from treevault.objects.registry import register, register_module
from treevault.objects.zero import Zero
from treevault.vault import Vault, open, recover
from treevault_schemas.errors import (
    Conflict,
    Damaged,
    Forbidden,
    InvalidInput,
    NotFound,
    PathNotFound,
    RepositoryError,
    StorageFull,
    TooLarge,
    TreeMismatch,
    TreevaultError,
    Unauthorized,
    Unavailable,
    UnknownType,
    Unreadable,
    Unsupported,
)
from treevault_schemas.runs.checkpoints import Checkpoint

if TYPE_CHECKING:
    from treevault import attrs, tree

__all__ = [
    "Checkpoint",
    "Conflict",
    "Damaged",
    "Forbidden",
    "InvalidInput",
    "LazyArray",
    "NotFound",
    "Opaque",
    "PartitionSpec",
    "PathNotFound",
    "PerRank",
    "RepositoryError",
    "StorageFull",
    "TooLarge",
    "TreeMismatch",
    "TreevaultError",
    "Unauthorized",
    "Unavailable",
    "UnknownType",
    "Unreadable",
    "Unsupported",
    "Vault",
    "Zero",
    "at",
    "attrs",
    "open",
    "recover",
    "register",
    "register_module",
    "tree",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("attrs", "tree"):
        return import_module(f"treevault.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
