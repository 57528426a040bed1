"""Keeping a repository small and sound: gc, snapshots of the log, and checks of the log's files.

Start with `housekeeping.py`, which decides when `gc.py` and `compaction.py` run by themselves.
"""
