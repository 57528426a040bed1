"""Questions about checkpoints, answered in bounded memory and without torch or JAX.

With a server as the store, the server does the work, and only the answer travels.
"""

from treevault.analysis.questions import average, diff, first_nonfinite, stats
from treevault.analysis.results import Change, Diff, LeafStats, Nonfinite, to_json

__all__ = [
    "Change",
    "Diff",
    "LeafStats",
    "Nonfinite",
    "average",
    "diff",
    "first_nonfinite",
    "stats",
    "to_json",
]
