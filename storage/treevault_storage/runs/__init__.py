"""Runs and their checkpoints: saving, labelling, deleting, restoring and finding them.

`calls.py` lists what a store can do, and `state.py` describes a run's records. Each change is a
function of the records, made through a `Change`. Only `purge.py` removes a checkpoint for good.
"""
