"""Timing that is fair to all: interleaved rounds, medians with their spread, a known page cache."""

import gc
import os
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Figure:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: list[float]) -> "Figure":
        return cls(statistics.median(samples), min(samples), max(samples))

    def __str__(self) -> str:
        scale, unit = (1000, "ms") if self.median < 0.1 else (1, "s")
        return f"{self.median * scale:.3g} {unit} ({self.low * scale:.3g}-{self.high * scale:.3g})"


@dataclass
class Report:
    """Tables of figures, and each target with the ratio that it is judged by."""

    tables: dict[str, dict[str, dict[str, Figure | str]]] = field(default_factory=dict)
    targets: dict[str, tuple[str, str, bool]] = field(default_factory=dict)

    def add(self, table: str, column: str, figures: Mapping[str, Figure | str]) -> None:
        for row, figure in figures.items():
            self.tables.setdefault(table, {}).setdefault(row, {})[column] = figure

    def at_most(self, measure: str, value: float, limit: float, unit: str = "x") -> None:
        self.targets[measure] = (f"at most {limit:.4g}{unit}", f"{value:.3g}{unit}", value <= limit)

    def at_least(self, measure: str, value: float, limit: float, unit: str = "x") -> None:
        self.targets[measure] = (
            f"at least {limit:.4g}{unit}",
            f"{value:.3g}{unit}",
            value >= limit,
        )


def seconds(work: Callable[[], object], collect: bool = True) -> float:
    if collect:
        gc.collect()
    start = time.perf_counter()
    result = work()  # Kept, so that freeing it is not timed.
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def interleaved(trials: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Figure]:
    """Run the trials in turns, each returning its own time. Every round starts with another one,
    and a first round that pays for imports and caches is not counted."""
    samples: dict[str, list[float]] = {name: [] for name in trials}
    names = list(trials)
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            samples[name].append(trials[name]())
    return {name: Figure.of(times[1:]) for name, times in samples.items()}


def ratio(figures: Mapping[str, Figure], first: str, *others: str) -> float:
    """Divide the median of `first` by the lowest median among `others`."""
    return figures[first].median / min(figures[other].median for other in others)


def sync_tree(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        _with_descriptor(path, os.fsync)


def evict(folder: Path) -> None:
    """Drop the files' pages from this machine's cache."""
    for path in folder.rglob("*"):
        _with_descriptor(path, lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))


def fresh(folder: Path) -> Path:
    """Empty the folder, and wait until the disk is done with whatever was in it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.sync()
    return folder


def _with_descriptor(path: Path, use: Callable[[int], None]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        use(descriptor)
    finally:
        os.close(descriptor)
