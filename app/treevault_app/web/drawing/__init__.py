"""What charts and tables show, worked out from values alone, with no request and no markup.

Start with `charts.py`, which has the geometry. `sweeps.py` chooses the columns of a sweep.
"""
