"""A user's own classes."""

import enum
from collections import namedtuple
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Pair = namedtuple("Pair", "first second")


class Moments(NamedTuple):
    mu: Any
    nu: Any = None


class Color(enum.Enum):
    RED = 1
    GREEN = "g"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Stage(enum.StrEnum):
    TRAIN = "train"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclass
class Config:
    width: int
    lr: float = 0.1
    layers: list = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Frozen:
    name: str
    size: Any = None


@dataclass
class Derived:
    """Running `__init__` again would double the width."""

    width: int

    def __post_init__(self):
        self.width *= 2
        self.heads = self.width // 8


class Outer:
    @dataclass
    class Inner:
        value: Any


class MyDict(dict):
    pass


class MyList(list):
    pass


class MyFloat(float):
    pass


class Plain:
    def __repr__(self):
        return "Plain()"
