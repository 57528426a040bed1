"""The settings of a sweep's runs: flattening them, choosing columns, and filtering by them."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from treevault_app.display import plain
from treevault_app.web.tables import folded, natural

Setting = int | float | str
"""A value of meta as the table has it: a finite number, or else its text."""

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_SIGN = "|".join(_OPERATORS)
_LONGEST_DEFAULT = 40
"""A setting with a longer value, such as a command line, is a column only if it is chosen."""


class Condition(NamedTuple):
    """A term of a search, such as `lr<1e-3` or `optimizer=adam`."""

    name: str
    sign: str
    text: str

    def holds(self, value: Setting | None) -> bool:
        """Test a run's value. A run that lacks the setting meets only `!=`."""
        compare = _OPERATORS[self.sign]
        if isinstance(value, str):
            return compare(natural(value), natural(self.text))
        try:
            wanted = int(self.text) if self.text.lstrip("-").isdecimal() else float(self.text)
            return compare(value, wanted) if value is not None else self.sign == "!="
        except ValueError:
            return self.sign == "!="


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
            settings[name] = value if is_number else plain(value)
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


def parse_search(search: str, names: Sequence[str]) -> tuple[str, list[Condition]]:
    """Split a search into the words for a run's name, and conditions on these columns.

    >>> parse_search('gpt LR < 1e-3 note="two words" bs=8', ["lr", "note"])
    ('gpt bs=8', [Condition(name='lr', sign='<', text='1e-3'), \
Condition(name='note', sign='=', text='two words')])
    """
    known = {folded(name): name for name in names} | {name: name for name in names}
    words, conditions = [], []
    for term in re.findall(r'(?:"[^"]*"|\S)+', re.sub(rf"\s*+({_SIGN})\s*", r"\1", search)):
        name, *rest = re.split(f"({_SIGN})", term.replace('"', ""), maxsplit=1)
        if rest and (column := known.get(name) or known.get(folded(name))):
            conditions.append(Condition(column, *rest))
        else:
            words.append(term)
    return " ".join(words), conditions


def narrowed(search: str, name: str, text: str) -> str:
    """Add the condition that a setting has this value.

    >>> narrowed("gpt", "betas", "[0.9, 0.99]")
    'gpt betas="[0.9, 0.99]"'
    """
    term = "=".join(f'"{part}"' if " " in part else part for part in (name, text))
    return search if term in search.split() else f"{search} {term}".strip()
