"""The values that every layer shares, and pure functions on them. Nothing here does I/O.

Start with `store.py`, the interface under a vault. `tree/` describes a tree, `chunks/` its bytes,
`manifest/` the two together, and `runs/` the checkpoints that hold them.
"""
