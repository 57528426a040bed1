"""The paths that only the template or only the checkpoint has, and what to tell the user."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import combinations, islice, takewhile

from treevault.loading.match_leaf import TRANSFORM_ADVICE
from treevault.loading.rebuild import Rebuilder
from treevault.objects.state_dicts import WRAPPERS
from treevault_schemas.errors import TreeMismatch
from treevault_schemas.tree.arrays import Shape
from treevault_schemas.tree.nodes import Tree, form_of
from treevault_schemas.tree.paths import walk

_log = logging.getLogger("treevault")
_WORD = re.compile(r"[^\W\d_]+|\d+")
_LAST_KEY = re.compile(r"(.*)\['([^'\\]*)'\]")
_ARRAYS_COMPARED = 2000
_WORDS_COMPARED = 24

Arrays = list[tuple[str, Shape | None]]
"""Paths, each with the shape of its array if that is known."""


@dataclass(eq=False)
class _Place:
    """The root of a subtree that only the template or only the checkpoint has."""

    path: str
    in_template: bool
    arrays: Arrays
    advice: str
    fault: int | None = None
    """The index among the load's faults, or None if an option lets the place pass."""


@dataclass
class _Tally:
    """The counts of one subtree: its arrays, those that were saved, and other saved leaves."""

    arrays: int = 0
    paired_arrays: int = 0
    paired: int = 0
    places: list[_Place] = field(default_factory=list)


class Unpaired:
    """Hears of each leaf that the walk pairs or cannot pair, and turns the latter into faults."""

    def __init__(self, rebuilder: Rebuilder) -> None:
        self._faults, self._options = rebuilder.faults, rebuilder.options
        self._tally = _Tally()
        self._unsaved: Arrays = []
        self._supplied = self._unsaved_numbers = 0
        self.statics: list[str] = []
        """The static values in which the template differs from the checkpoint, for the log."""
        self._resized: list[str] = []
        self.for_others: list[str] | None = None
        """In a collective load, the saved paths that this rank leaves for the other ranks."""

    def note_leaf(self, is_saved: bool, is_state: bool = False) -> None:
        self._tally.paired += is_saved
        self._unsaved_numbers += is_state and not is_saved

    def note_array(self, path: str, shape: Shape | None, is_saved: bool) -> None:
        self._tally.arrays += 1
        self._tally.paired_arrays += is_saved
        if not is_saved:
            self._unsaved.append((path, shape))

    def note_resized(self, path: str, saved_by: int, loaded_by: int) -> None:
        self._resized.append(f"{path} (saved by {saved_by} ranks, loaded by {loaded_by})")

    def note_supplied(self) -> None:
        """Count a part of the template that loads from another path, or from `transform=`."""
        self._supplied += 1

    @contextmanager
    def only_in_template(self, path: str) -> Iterator[None]:
        """Wraps the walk over a part of the template that the checkpoint lacks."""
        first, supplied, numbers = len(self._unsaved), self._supplied, self._unsaved_numbers
        yield
        lacks_some = len(self._unsaved) > first or self._unsaved_numbers > numbers
        if lacks_some or self._supplied == supplied:
            advice = 'pass missing="keep" to leave it as it is'
            self._add(_Place(path, True, self._unsaved[first:], advice), self._options.missing)

    def only_in_checkpoint(self, path: str, saved: Tree, template_is_empty: bool = False) -> None:
        if self.for_others is not None:
            return self.for_others.append(path)
        arrays: Arrays = [
            (at, form.shape) for at, item in walk(saved, path) if (form := form_of(item))
        ]
        advice = 'pass extra="ignore" to leave it out'
        if template_is_empty and arrays:
            advice = "the template is empty there; if it is a new optimizer's, load into track(it)"
        self._add(_Place(path, False, arrays, advice), self._options.extra)

    def on_no_rank(self, paths: list[str]) -> None:
        """Add the leaves that are in the template of no rank of a collective load."""
        advice = """no rank's template has it; pass extra="ignore" to leave it out"""
        known = {place.path for place in self._tally.places}
        for path in (path for path in paths if path not in known):
            self._add(_Place(path, False, [], advice), self._options.extra)

    def found_late(self, path: str, in_template: bool) -> None:
        """Add a key that a tracked object could report only once it had loaded."""
        if self.for_others is not None and not in_template:
            return self.for_others.append(path)
        advice = (
            'pass missing="keep" to leave it as it is'
            if in_template
            else 'pass extra="ignore" to leave it out'
        )
        option = self._options.missing if in_template else self._options.extra
        self._add(_Place(path, in_template, [(path, None)], advice), option)

    @contextmanager
    def something_must_match(
        self, path: str, what: str, even_without_arrays: bool = False
    ) -> Iterator[None]:
        """Wraps the walk over a subtree. Loading nothing into that subtree is then a fault."""
        outer, inner = self._tally, _Tally()
        self._tally, first_fault = inner, len(self._faults)
        try:
            yield
        finally:
            self._tally = outer
            outer.arrays += inner.arrays
            outer.paired_arrays += inner.paired_arrays
            outer.paired += inner.paired
            outer.places += inner.places
        lacks_all = even_without_arrays and not inner.paired and inner.places
        if not inner.paired_arrays and (inner.arrays or lacks_all):
            self._refuse(path, what, inner.places, said=len(self._faults) > first_fault)

    def none_loaded(self, path: str, what: str) -> None:
        places = [place for place in self._tally.places if place.path.startswith(path)]
        self._refuse(path, what, places, said=False)

    def explain(self) -> None:
        """Write the text of each fault, with advice that needs both sides to be known."""
        places = self._tally.places
        hints = _hints(places) if self._faults else {}
        # Arrays that are left over on both sides may be the same weights in another arrangement.
        sides = {place.in_template for place in places if place.arrays and place not in hints}
        rearranged = len(sides) == 2 and not self._options.transform
        for place in places:
            if place.fault is not None:
                side = "only in the template" if place.in_template else "only in the checkpoint"
                advice = [hints.get(place, place.advice)]
                if rearranged and place.in_template and place.arrays and place not in hints:
                    advice.insert(0, TRANSFORM_ADVICE)
                cause = "; ".join(filter(None, [side, *advice]))
                self._faults[place.fault] = place.path, TreeMismatch(cause)

    def log(self, ref: str) -> None:
        """Say in one line what the options let the load skip."""
        verb = "zeroed" if self._options.missing == "zeros" else "kept"
        clauses = []
        places = self._tally.places
        for what, paths in (
            (f"{verb} what only the template has", [p.path for p in places if p.in_template]),
            (
                "left out what only the checkpoint has",
                [p.path for p in places if not p.in_template],
            ),
            ("kept the template's static values", self.statics),
            ("kept the per-rank state of a resized job", self._resized),
        ):
            if paths:
                more = f" and {len(paths) - 3} more" * (len(paths) > 3)
                clauses.append(f"{what}: {', '.join(paths[:3])}{more}")
        if clauses:
            _log.warning("loading %s %s", ref, "; ".join(clauses))

    def _add(self, place: _Place, option: str) -> None:
        self._tally.places.append(place)
        if option == "error":
            self._report(place)

    def _report(self, place: _Place) -> None:
        if place.fault is None:
            place.fault = len(self._faults)
            self._faults.append((place.path, TreeMismatch(place.advice)))

    def _refuse(self, path: str, what: str, places: list[_Place], said: bool) -> None:
        if not said:
            cause = f"nothing in {what} matches what was saved, whatever missing= and extra= say"
            self._faults.append((path, TreeMismatch(cause)))
        for place in places:
            place.advice = "" if place.advice.startswith("pass") else place.advice
            self._report(place)


def _hints(places: list[_Place]) -> dict[_Place, str]:
    """Find the places whose arrays the other side has under nearly the same path."""
    wanted, saved = (
        list(islice(_spelled(places, in_template), _ARRAYS_COMPARED))
        for in_template in (True, False)
    )
    hints: dict[_Place, str] = {}
    for longer, shorter in ((saved, wanted), (wanted, saved)):
        index = {(words, shape): (place, path) for place, path, words, shape in shorter}
        for place, path, words, shape in longer:
            twins = (index.get((rest, shape)) for rest in _shortened(words))
            if twin := next(filter(None, twins), None):
                new, old = sorted([(place, path), twin], key=lambda side: not side[0].in_template)
                advice = _how_to_rename(old[1], new[1])
                hints.setdefault(new[0], f"the checkpoint has {old[1]}: {advice}")
                hints.setdefault(old[0], f"the template has {new[1]}: {advice}")
    return _under_other_keys(places) | hints


def _under_other_keys(places: list[_Place]) -> dict[_Place, str]:
    """Find the subtrees that have the same arrays on both sides, under different keys."""

    def contents(place: _Place) -> frozenset[tuple[str, Shape | None]]:
        return frozenset((path.removeprefix(place.path), shape) for path, shape in place.arrays)

    subtrees = [place for place in places if place.arrays and place.arrays[0][0] != place.path]
    saved = {contents(place): place for place in subtrees if not place.in_template}
    advice, hints = "give it that key in the template, or pass rename=", {}
    for place in subtrees:
        if place.in_template and (twin := saved.get(contents(place))):
            hints[place] = f"the checkpoint has the same arrays at {twin.path}: {advice}"
            hints[twin] = f"the template has the same arrays at {place.path}"
    return hints


def _spelled(
    places: list[_Place], in_template: bool
) -> Iterator[tuple[_Place, str, tuple[str, ...], Shape | None]]:
    for place in places:
        for path, shape in place.arrays if place.in_template == in_template else ():
            yield place, path, tuple(_WORD.findall(path.lower())[-_WORDS_COMPARED:]), shape


def _shortened(words: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the words, and then the words with each possible stretch left out but the last word."""
    yield words
    for start, end in combinations(range(len(words)), 2):
        yield words[:start] + words[end:]


def _how_to_rename(saved: str, wanted: str) -> str:
    if saved.endswith(wanted):
        return f'pass path="{saved.removesuffix(wanted)}"'
    if wanted.endswith(saved):
        return f"load into the template's {wanted.removesuffix(saved)}"
    old, new = _LAST_KEY.fullmatch(saved), _LAST_KEY.fullmatch(wanted)
    if not (old and new and old[1] == new[1]):
        return "pass a function as rename="
    for wrapper in WRAPPERS:
        if old[2].replace(wrapper, "") == new[2]:
            return f"pass rename={ {wrapper: ''}!r}"
    ends = zip(old[2].split(".")[::-1], new[2].split(".")[::-1], strict=False)
    suffix = ".".join([end for end, _ in takewhile(lambda pair: pair[0] == pair[1], ends)][::-1])
    return f"pass rename={ {old[2].removesuffix(suffix): new[2].removesuffix(suffix)}!r}"
