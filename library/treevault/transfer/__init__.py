"""The one pipeline between array bytes and a store, for every entrance and exit.

Start with `writer.py` for a save, and with `reader.py` and `plan.py` for a load. `copy.py`,
`mirror.py` and `repair.py` move checkpoints from one store to another.
"""
