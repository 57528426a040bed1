"""JSON at the edges of treevault.

`strict.py` parses JSON from outside, and `dataclasses.py` converts values to and from JSON.
"""
