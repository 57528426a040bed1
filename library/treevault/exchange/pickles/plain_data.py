"""The plain data that a torch file may hold beside tensors, each kind allowed by its name."""

import argparse
import datetime
import decimal
import fractions
import os
import pathlib
import types
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from treevault.exchange.pickles import deepspeed
from treevault_schemas.errors import Unsupported

_CLASSES: list[type] = [
    *(bool, int, float, str, bytes, list, tuple, dict, frozenset, range, slice),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(argparse.Namespace, types.SimpleNamespace, decimal.Decimal, fractions.Fraction, uuid.UUID),
]
_PATHS = {
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
    "PosixPath": pathlib.Path if os.name == "posix" else pathlib.PurePosixPath,
    "WindowsPath": pathlib.Path if os.name == "nt" else pathlib.PureWindowsPath,
}
_UNSPELLABLE = "\n"
"""A pickle cannot spell a name with a newline, so it can fill such a class but not call it."""


class PlainData:
    """The allow-list for one `torch.load`. Give torch `allowed()`, and its result to `finish`.

    torch fills only exact dicts and lists, so those stand in for a defaultdict and a deque.
    """

    def __init__(self) -> None:
        self._stand_ins: dict[int, tuple[Any, Callable[[Any], Any]]] = {}
        self._finished: dict[int, Any] = {}

    def allowed(self) -> list[tuple[Any, str]]:
        by_name: dict[str, Any] = {f"{cls.__module__}.{cls.__name__}": cls for cls in _CLASSES}
        for module in ("pathlib", "pathlib._local"):
            by_name |= {f"{module}.{name}": cls for name, cls in _PATHS.items()}
        for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
            by_name |= {f"{module}._reconstruct": _empty_array, f"{module}.scalar": _scalar}
        # Called with a buffer, the real ndarray would take any bytes for pointers to objects.
        by_name |= {"numpy.ndarray": _empty_array, "numpy.dtype": _dtype}
        filled: list[type] = [np.ndarray, *(type(np.dtype(code)) for code in np.typecodes["All"])]
        by_name |= {_UNSPELLABLE + cls.__name__: cls for cls in filled}
        by_name |= {
            "collections.defaultdict": self._defaultdict,
            "collections.deque": self._deque,
            "torch.torch_version.TorchVersion": str,
        }
        by_name |= deepspeed.STAND_INS
        return [(value, name) for name, value in by_name.items()]

    def finish(self, tree: Any) -> Any:
        """Put the real containers in the places of their stand-ins."""
        if isinstance(tree, deepspeed.StandIn):
            return self.finish(tree.as_dict())
        if id(tree) in self._finished:
            return self._finished[id(tree)][1]
        result = tree
        if type(tree) is tuple:
            result = tuple(map(self.finish, tree))
        elif type(tree) is list:
            tree[:] = map(self.finish, tree)
        elif isinstance(tree, dict):
            for key, child in tree.items():
                tree[key] = self.finish(child)
        elif isinstance(tree, argparse.Namespace | types.SimpleNamespace):
            self.finish(vars(tree))
        if id(tree) in self._stand_ins:
            result = self._stand_ins[id(tree)][1](tree)
        self._finished[id(tree)] = tree, result
        return result

    def _defaultdict(self, factory: Any = None) -> dict[Any, Any]:
        stand_in: dict[Any, Any] = {}
        self._stand_ins[id(stand_in)] = stand_in, lambda items: defaultdict(factory, items)
        return stand_in

    def _deque(self, first: Iterable[Any] = (), maxlen: int | None = None) -> list[Any]:
        stand_in = list(first)
        self._stand_ins[id(stand_in)] = stand_in, lambda items: deque(items, maxlen)
        return stand_in


def _dtype(code: str, *_: object) -> np.dtype[Any]:
    dtype = np.dtype(str(code), copy=True)
    if dtype.hasobject:
        raise Unsupported("a NumPy array of Python objects, which a vault does not hold")
    return dtype


def _empty_array(*_: object) -> Any:
    return np.empty(0, np.int8)


def _scalar(dtype: np.dtype[Any], data: bytes | str = b"") -> Any:
    raw = data.encode("latin-1") if isinstance(data, str) else data
    return np.frombuffer(raw, dtype)[0] if raw else dtype.type()
