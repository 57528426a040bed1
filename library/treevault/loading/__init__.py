"""From a stored tree to Python objects. Start with `load.py`.

A load has three phases. It plans the whole tree and collects every misfit (`rebuild.py` without a
template, the `match` files with one), reads the arrays (`pending.py`), and builds the result.
`lazy.py` leaves the reading for later, and `follow.py` repeats a load for each new checkpoint.
"""
