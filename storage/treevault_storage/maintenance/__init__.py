"""Keeping a repository small and sound: gc, snapshots of the log, verify and recover.

Start with `housekeeping.py`, which decides when the others run by themselves.
"""
