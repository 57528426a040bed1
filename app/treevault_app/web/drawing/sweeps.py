"""The settings of a sweep's runs: flattening them, ordering them and choosing columns."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from treevault_app.display import plain
from treevault_app.web.tables import natural

Setting = int | float | str
"""A value of meta as the table has it: a finite number, or else its text."""

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_LONGEST_DEFAULT = 40
"""A setting with a longer value, such as a command line, is a column only if it is chosen."""


class _Spelled(float):
    """A number that prints as it was written, since "1.10" may be a version and "12e3" a hash."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def as_setting(text: str) -> Setting:
    """Read a number from its text. Command lines give numbers as text, and so does YAML's 2e-4.

    >>> as_setting("2e-4") == 0.0002, str(as_setting("2e-4")), as_setting("8"), as_setting("v8")
    (True, '2e-4', 8, 'v8')
    """
    if len(text) > _LONGEST_DEFAULT or not _NUMBER.fullmatch(text) or abs(float(text)) > 2**128:
        return text
    return int(text) if re.fullmatch("0|-?[1-9][0-9]*", text) else _Spelled(text)


def settings_of(meta: Mapping[Any, Any], prefix: str = "") -> dict[str, Setting]:
    """Flatten nested dicts, so that each value of a config is a column of its own.

    >>> settings_of({"opt": {"lr": 0.1, "betas": [0.9, 0.99]}, "amp": True})
    {'opt.lr': 0.1, 'opt.betas': '[0.9, 0.99]', 'amp': 'True'}
    """
    settings: dict[str, Setting] = {}
    for key, value in meta.items():
        name = prefix + plain(key)
        if type(value) is dict and value:
            settings |= settings_of(value, f"{name}.")
        else:
            is_number = type(value) in (int, float) and abs(value) < 2**128
            settings[name] = value if is_number else as_setting(plain(value))
    return settings


def setting_order(value: Setting) -> tuple[bool, Any]:
    """Sort numbers before texts."""
    return (True, natural(value)) if isinstance(value, str) else (False, value)


def by_variety(runs: Sequence[Mapping[str, Setting]]) -> tuple[list[str], int]:
    """List the runs' settings, first those that tell the runs apart, and count those.

    Texts that are different in every run, such as ids and paths, come after the swept values.

    >>> by_variety([{"id": n, "data": "c4", "lr": lr} for n, lr in zip("abc", (1, 2, 3))])
    (['lr', 'id', 'data'], 2)
    """
    seen: dict[str, Counter[Setting]] = {}
    for settings in runs:
        for name, value in settings.items():
            seen.setdefault(name, Counter())[value] += 1

    def rank(name: str) -> tuple[bool, bool, bool, int]:
        values, total = seen[name], seen[name].total()
        texts = [value for value in values if isinstance(value, str)]
        is_same = len(values) == 1 and total == len(runs)
        is_hidden = is_same or any(len(text) > _LONGEST_DEFAULT for text in texts)
        return is_hidden, len(values) == 1, len(texts) == total > 2, -total

    ranks = {name: rank(name) for name in seen}
    return sorted(ranks, key=ranks.__getitem__), sum(not each[0] for each in ranks.values())
