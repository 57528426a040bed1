"""The routes of the API, one file for each subject.

`trees.py` has curl's save and load, and `uploads.py` and `packs.py` have the Python client's.
"""
