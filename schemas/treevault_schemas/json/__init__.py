"""JSON in and out.

`strict.py` parses JSON that comes from outside, and `dataclasses.py` converts our own records.
"""
