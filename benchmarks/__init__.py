"""Benchmarks of treevault beside its peers. `python -m benchmarks --help` lists the parts.

Start with `__main__.py`, which runs the parts. `contenders.py` has the libraries that are compared,
`workloads.py` the trees, and `measure.py` the timing.
"""
