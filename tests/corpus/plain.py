"""Trees of the standard library's containers and values."""

import argparse
import datetime as dt
import io
import random
import re
import struct
import types
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from zoneinfo import ZoneInfo

from tests.corpus import classes as c


def nan(bits):
    return struct.unpack(">d", struct.pack(">Q", bits))[0]


def used_generator():
    generator = random.Random(5)
    generator.gauss()
    return generator


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def cycle():
    tree = {"a": []}
    tree["a"].append(tree)
    return tree


def read_halfway(data):
    buffer = io.BytesIO(data)
    buffer.seek(len(data) // 2)
    return buffer


EXACT = {
    "BytesIO": lambda: {"small": read_halfway(b"ab"), "large": read_halfway(b"ab" * 200_000)},
    "int keys": lambda: {2: "b", 0: "a", -1: "c"},
    "1 beside '1'": lambda: {1: "int", "1": "str"},
    "float keys": lambda: {0.5: 1, -0.0: 2, float("inf"): 3, 1.0: 4},
    "bool and None keys": lambda: {True: 1, False: 0, None: 2},
    "tuple keys": lambda: {("layer", 0): 1, (): 2, ((1,), None): 3},
    "bytes keys": lambda: {b"\x00\xff": 1, "a": 2},
    "enum keys": lambda: {c.Color.RED: 1, c.Level.HIGH: 2, c.Stage.TRAIN: 3},
    "namedtuple and frozenset keys": lambda: {
        c.Pair(1, "a"): 1,
        frozenset({1, 2}): 2,
        c.Frozen("x"): 3,
    },
    "dotted keys": lambda: {"a.b": 1, "a/b": 2, "a": {"b": 3}},
    "odd string keys": lambda: {
        "": 0,
        "$array": 1,
        "$type": 2,
        'it\'s "x"': 3,
        "\n": 4,
        "\udc80": 5,
        "__metadata__": 6,
    },
    "key order": lambda: {"z": 1, "a": 2, "m": {"y": 1, "b": 2}},
    "empty containers": lambda: {
        "d": {},
        "l": [],
        "t": (),
        "o": OrderedDict(),
        "q": deque(),
        "n": [[], {}],
    },
    "empty root": dict,
    "None as the root": lambda: None,
    "float as the root": lambda: 2.5,
    "list as the root": lambda: [1, (2, [3])],
    "tuples and lists": lambda: {"betas": (0.9, 0.999), "layers": [64, 64], "one": (1,)},
    "OrderedDict": lambda: {"o": OrderedDict([("b", 1), ((1, 2), 2)])},
    "defaultdict": lambda: {"l": defaultdict(list, a=[1]), "i": defaultdict(int, {(1,): 2})},
    "defaultdict without a factory": lambda: {"d": defaultdict(None, a=1)},
    "deque with maxlen": lambda: {"q": deque([1, 2], maxlen=5)},
    "Counter": lambda: {"c": Counter("abca")},
    "namedtuples": lambda: {"p": c.Pair(1, [2]), "m": c.Moments({"w": 1.0})},
    "dataclass": lambda: {"c": c.Config(8, layers=[c.Config(1)])},
    "frozen dataclass with slots": lambda: {"c": c.Frozen("a", (1, 2))},
    "dataclass with __post_init__": lambda: {"c": c.Derived(16)},
    "nested class": lambda: {"c": c.Outer.Inner(None)},
    "64 levels": lambda: nested(64),
    "bool, int and float": lambda: {"a": True, "b": 1, "c": 1.0, "d": None},
    "large integers": lambda: {"a": 2**63, "b": -(2**63) - 1, "c": 2**128 + 1, "d": 7**20000},
    "special floats": lambda: {"a": float("nan"), "b": -0.0, "c": float("-inf"), "d": 5e-324},
    "NaN payloads": lambda: {"a": nan(0x7FF8000000000123), "b": nan(0xFFF8000000000000)},
    "complex": lambda: {"a": 1 - 2j, "b": complex(-0.0, float("nan"))},
    "strings": lambda: {"a": "", "b": "naïve 🙂", "c": "nul\x00", "d": "NaN"},
    "lone surrogates": lambda: {"a": "\ud800", "b": "\ud83d" + "\ude00"},
    "bytes": lambda: {"a": b"", "b": bytes(range(256)), "c": bytearray(b"ab")},
    "long bytes": lambda: {"a": random.Random(0).randbytes(200_000)},
    "enums": lambda: {"a": c.Color.GREEN, "b": c.Level.LOW, "c": c.Stage.TRAIN},
    "flags": lambda: {"a": c.Access.READ | c.Access.WRITE, "b": c.Access(0)},
    "sets": lambda: {"a": {1, "a", (2, 3), c.Color.RED}, "b": frozenset(), "c": set()},
    "range and slice": lambda: {"a": range(1, 10, 3), "b": slice(None, 2), "c": ...},
    "paths": lambda: {
        "a": Path("/data/x"),
        "b": PurePosixPath("a/b"),
        "c": PureWindowsPath("C:/x"),
    },
    "dates and times": lambda: {
        "naive": dt.datetime(2026, 1, 2, 3, 4, 5, 6),
        "utc": dt.datetime(2026, 1, 2, tzinfo=dt.UTC),
        "named": dt.time(1, 2, tzinfo=dt.timezone(dt.timedelta(hours=2), "two")),
        "fold": dt.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
        "day": dt.date(2026, 1, 2),
        "span": dt.timedelta(-1, 2, 3),
    },
    "Decimal, Fraction, UUID and Pattern": lambda: {
        "a": Decimal("1.10"),
        "b": Fraction(1, 3),
        "c": uuid.UUID(int=7),
        "d": re.compile("a+", re.I),
    },
    "Namespace": lambda: {"args": argparse.Namespace(lr=0.1, out=Path("o"), **{"a-b": [1]})},
    "SimpleNamespace": lambda: {"a": types.SimpleNamespace(b=1, a=(2,))},
    "classes as values": lambda: {"a": int, "b": dict, "c": c.Config},
    "Python RNG state": lambda: {"rng": used_generator().getstate()},
    "Python generator": lambda: {"rng": used_generator()},
}

REFUSED = {
    "dict subclass": lambda: {"a": c.MyDict(x=1)},
    "list subclass": lambda: {"a": c.MyList([1])},
    "float subclass": lambda: {"a": c.MyFloat(1.5)},
    "plain object": lambda: {"a": c.Plain()},
    "function in a dict": lambda: {"a": nested},
    "two NaN keys": lambda: {"a": {float("nan"): 1, float("nan"): 2}},
    "cycle": cycle,
}
