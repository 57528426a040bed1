"""The standard library's plain values, as configurations hold them, and PartitionSpec."""

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter, index
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from treevault.objects.codecs import ValueCodec
from treevault.objects.partition import PartitionSpec
from treevault_schemas.errors import Unsupported


def _by_arguments(cls: type, name: str, *attributes: str) -> ValueCodec:
    return ValueCodec(cls, name, attrgetter(*attributes), lambda data: cls(*data))


def _clock(cls: Any, name: str) -> ValueCodec:
    return ValueCodec(
        cls,
        name,
        lambda clock: (clock.replace(tzinfo=None).isoformat(), clock.tzinfo, clock.fold),
        lambda data: cls.fromisoformat(data[0]).replace(tzinfo=data[1], fold=data[2]),
    )


def _zone_key(zone: ZoneInfo) -> str:
    if zone.key is None:
        raise Unsupported("a time zone that was read from a file has no name to save")
    return zone.key


def _timezone_arguments(zone: timezone) -> tuple[Any, ...]:
    offset, name = zone.utcoffset(None), zone.tzname(None)
    return (offset,) if name == timezone(offset).tzname(None) else (offset, name)


def partition_spec_codec(
    cls: type,
    name: str,
    to_ours: Callable[[Any], PartitionSpec],
    from_ours: Callable[[PartitionSpec], Any],
) -> ValueCodec:
    def to_data(value: Any) -> Any:
        spec = to_ours(value)
        entries = tuple(... if p is PartitionSpec.UNCONSTRAINED else p for p in spec.partitions)
        return entries, spec.unreduced, spec.reduced

    def from_data(data: Any) -> Any:
        entries = [PartitionSpec.UNCONSTRAINED if entry is ... else entry for entry in data[0]]
        return from_ours(PartitionSpec(*entries, unreduced=data[1], reduced=data[2]))

    return ValueCodec(cls, name, to_data, from_data)


CODECS = [
    ValueCodec(set, "builtins.set", tuple, set),
    ValueCodec(frozenset, "builtins.frozenset", tuple, frozenset),
    ValueCodec(bytearray, "builtins.bytearray", bytes, lambda data: bytearray(memoryview(data))),
    ValueCodec(type(...), "builtins.ellipsis", lambda _: None, lambda _: ...),
    _by_arguments(range, "builtins.range", "start", "stop", "step"),
    _by_arguments(slice, "builtins.slice", "start", "stop", "step"),
    ValueCodec(date, "datetime.date", date.isoformat, date.fromisoformat),
    _clock(datetime, "datetime.datetime"),
    _clock(time, "datetime.time"),
    _by_arguments(timedelta, "datetime.timedelta", "days", "seconds", "microseconds"),
    ValueCodec(timezone, "datetime.timezone", _timezone_arguments, lambda data: timezone(*data)),
    ValueCodec(ZoneInfo, "zoneinfo.ZoneInfo", _zone_key, ZoneInfo),
    ValueCodec(Decimal, "decimal.Decimal", str, Decimal),
    # With one argument, Fraction would work out a stored "1e999999999".
    ValueCodec(
        Fraction,
        "fractions.Fraction",
        Fraction.as_integer_ratio,
        lambda data: Fraction(data[0], index(data[1])),
    ),
    ValueCodec(type(Path()), "pathlib.Path", Path.as_posix, Path),
    ValueCodec(PurePosixPath, "pathlib.PurePosixPath", str, PurePosixPath),
    ValueCodec(PureWindowsPath, "pathlib.PureWindowsPath", str, PureWindowsPath),
    ValueCodec(
        re.Pattern, "re.Pattern", attrgetter("pattern", "flags"), lambda data: re.compile(*data)
    ),
    ValueCodec(UUID, "uuid.UUID", str, UUID),
    partition_spec_codec(
        PartitionSpec, "treevault.PartitionSpec", lambda spec: spec, lambda spec: spec
    ),
]
