"""The search of the list of runs: words of a name, and conditions on settings and metrics."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treevault_app.web.drawing.sweeps import Setting, as_setting
from treevault_app.web.tables import folded, matching, natural
from treevault_schemas.errors import InvalidInput, did_you_mean

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_TERM = re.compile(
    r"""
    (?P<name>"[^"]*"|[^\s<>=!]++) \s* (?P<sign>[<>=!]++) \s*
    (?P<text>"[^"]*"|'[^']*'|\S*?)
    # A comma ends a value only at the end of a word, or before the next condition.
    (?: [,;&]*+(?:\s+(?:(?:and|&&?|,)\s)?|$) | [,;&]++(?=[^\s<>=!,;&]++\s*[<>=!]) )
    | \S+
    """,
    re.VERBOSE | re.IGNORECASE,
)


class Condition(NamedTuple):
    """A term of a search, such as `lr<1e-3` or `optimizer=adam`."""

    name: str
    sign: str
    text: str

    def holds(self, value: Setting | None) -> bool:
        """Test a run's value. A missing value, or a text against a number, meets only `!=`."""
        have, wanted = _comparable(value), _comparable(self.text)
        if value is None or isinstance(have, list) != isinstance(wanted, list):
            return self.sign == "!="
        return _OPERATORS[self.sign](have, wanted)

    def check(self, column: Sequence[Setting | None]) -> None:
        """Refuse a text where the column has numbers, unless a run has that very text."""
        is_text = isinstance(_comparable(self.text), list) and folded(self.text) != "nan"
        has_numbers = any(isinstance(value, int | float) for value in column)
        if is_text and has_numbers and not any(map(self._replace(sign="=").holds, column)):
            raise InvalidInput(f"{self.name} is compared with one number, not {self.text!r:.80}")


def parse_search(
    search: str, columns: Sequence[str], runs: Sequence[str]
) -> tuple[str, list[Condition]]:
    """Split a search into words for the names of `runs`, and conditions on `columns`.

    >>> parse_search('gpt LR < 1e-3, note="a = b" bs=8', ["lr", "note"], ["gpt-bs=8"])
    ('gpt bs=8', [Condition(name='lr', sign='<', text='1e-3'), \
Condition(name='note', sign='=', text='a = b')])
    """
    known = {folded(name): name for name in columns} | {name: name for name in columns}
    words, conditions = [], []
    for term in _TERM.finditer(search):
        name, sign, text = (term[part] or "" for part in ("name", "sign", "text"))
        name, word = name.strip('"'), name + sign + text or term[0]
        if sign and (column := known.get(name) or known.get(folded(name))):
            if sign not in _OPERATORS or not text:
                raise InvalidInput(f"{name} takes one of = != < <= > >=, and then a value")
            conditions.append(Condition(column, sign, _unquoted(text)))
        elif conditions and folded(word) in ("or", "|", "||"):
            raise InvalidInput(f"a run must meet every condition, so a search has no {word!r}")
        elif sign and not any(matching(runs, word, str)):
            raise InvalidInput(f"no setting or metric is named {name}{did_you_mean(name, columns)}")
        else:
            words.append(word)
    return " ".join(words), conditions


def narrowed(search: str, name: str, text: str) -> str:
    """Add the condition that a setting has this value.

    >>> narrowed("gpt", "betas", "[0.9, 0.99]")
    'gpt betas="[0.9, 0.99]"'
    """
    parts = name, _unquoted(text)
    term = "=".join(part if re.fullmatch(r"[^\s<>=!,;&]+", part) else f'"{part}"' for part in parts)
    return search if f" {term} " in f" {search} " else f"{search} {term}".strip()


def _comparable(value: Setting | None) -> float | list[str | int]:
    """Give a number, or a text's sort key. NaN counts as a text, so that it can be found."""
    text = _unquoted(str(value))
    if isinstance(value, int | float) and text != "nan":
        return value
    read = float(text) if text in ("inf", "-inf") else as_setting(text)
    return natural(read) if isinstance(read, str) else read


def _unquoted(text: str) -> str:
    return text.replace('"', "").strip("'")
