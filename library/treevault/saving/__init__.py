"""From a Python tree to a checkpoint, now or in the background.

Start with `prepare.py`, which runs in the caller's thread, and `save.py`, which stores and commits.
For a group of ranks, start with `collective.py`.
"""
