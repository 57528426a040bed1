"""Diffs, statistics, NaN searches and averages, in bounded memory and without torch or JAX.

Start at `local.py`, which has one method for each analysis; `remote.py` asks a server for the same.
`results.py` has what they return, and `batches.py` how they read arrays.
"""

from treevault.analysis.local import LocalAnalyses
from treevault.analysis.results import Change, Diff, Layer, LeafStats, Nonfinite, Onset, to_json

__all__ = ["Change", "Diff", "Layer", "LeafStats", "LocalAnalyses", "Nonfinite", "Onset", "to_json"]
