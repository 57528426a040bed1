"""Awkward but real trees. Every entrance and exit is tested on them, and so are the peers.

Each case is a function, so that another process can make the same tree to compare with.
"""

from tests.corpus import arrays, classes, frameworks, plain

EXACT = plain.EXACT | arrays.EXACT | frameworks.EXACT
"""These come back exactly, with no template."""
WITH_FUNCTIONS = frameworks.WITH_FUNCTIONS
"""These come back exactly through `like=`."""
REFUSED = plain.REFUSED | arrays.REFUSED

__all__ = ["EXACT", "REFUSED", "WITH_FUNCTIONS", "classes"]
