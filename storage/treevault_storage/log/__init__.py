"""The log: the only record of what a repository holds.

The repository's state is a sorted map of records. Each entry of the log changes some of them, and a
commit creates the next entry's file if nobody else has. Start with `commit.py`, which has the
protocol; `reading.py` finds the newest state, and `records.py` is what a change works on.
"""
