"""Diffs, statistics, NaN searches and averages, in bounded memory and without torch or JAX."""

from treevault.analysis.local import LocalAnalyses
from treevault.analysis.results import Change, Diff, Layer, LeafStats, Nonfinite, to_json

__all__ = ["Change", "Diff", "Layer", "LeafStats", "LocalAnalyses", "Nonfinite", "to_json"]
