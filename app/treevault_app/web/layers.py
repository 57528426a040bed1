"""The changes of a diff, gathered by layer for a chart."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from treevault.analysis import Change
from treevault.analysis.batches import grouped
from treevault.analysis.distances import ratio

_SEPARATORS = re.compile(r"""[\[\]'"./]+""")
_SECTION = re.compile(r"(\['[^'./]+'\]|\.\w+)[.\[]")
"""A first key that is one word, unlike those of a flat state dict."""
_CHARTS, _BARS = 4, 100


class Layer(NamedTuple):
    name: str
    relative: float
    """Of its changed arrays, taken together as one vector."""
    length: float
    """Of its bar, from 0 to 100."""


class LayerChart(NamedTuple):
    name: str
    layers: list[Layer]
    total: int
    """The number of changed layers. Where there are too many, those that moved most are shown."""


def layer_of(path: str) -> tuple[str, ...]:
    """The words of a path up to its first number, or else up to the leaf's own name.

    >>> layer_of("['model']['h.3.attn.weight']"), layer_of("['params']['Dense_0']['kernel']")
    (('model', 'h', '3'), ('params', 'Dense_0'))
    """
    words = tuple(word for word in _SEPARATORS.split(path) if word)
    numbered = [place for place, word in enumerate(words) if word.isdigit()]
    return words[: numbered[0] + 1] if numbered else words[:-1] or words


def layer_charts(changes: Sequence[Change]) -> list[LayerChart]:
    """One chart for each top-level key that has layers, such as a model's and an optimizer's."""
    # Step counters (no axes) and the states of generators (integers) would outweigh the weights.
    weights = [change for change in changes if change.shape and type(change.max_abs) is float]
    layers = grouped(weights, lambda change: layer_of(change.path))

    def section_of(words: tuple[str, ...]) -> str:
        return words[0] if words[1:] and _SECTION.match(layers[words][0].path) else ""

    sections = grouped(list(layers), section_of)
    if len(sections) > _CHARTS:
        sections = {"": list(layers)}
    return [
        _chart(name, {".".join(words[bool(name) :]): layers[words] for words in members})
        for name, members in sections.items()
    ]


def _chart(name: str, layers: dict[str, list[Change]]) -> LayerChart:
    moved = {layer: _relative(changes) for layer, changes in layers.items()}
    most = set(sorted(moved, key=lambda layer: rank(moved[layer]))[:_BARS])
    full = max((value for value in moved.values() if math.isfinite(value)), default=0) or 1
    shown = [
        Layer(layer or "the root", value, round(value / full * 100, 1) if value <= full else 100)
        for layer, value in moved.items()
        if layer in most
    ]
    return LayerChart(name, shown, len(moved))


def rank(relative: float | None) -> tuple[bool, float]:
    """A sort key: NaN first, then the largest."""
    if relative is None:
        return True, math.inf
    return (False, 0) if math.isnan(relative) else (True, -relative)


def _relative(changes: list[Change]) -> float:
    if len(changes) == 1:
        return changes[0].relative or 0.0
    distance = math.hypot(*(change.distance or 0 for change in changes))
    norm = math.hypot(*(change.norm or 0 for change in changes))
    return ratio(distance, norm)
