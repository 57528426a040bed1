"""Packs: the files that hold chunks, and the records that say which of their bytes are needed.

A save goes through `encoder.py`, which asks `deduplicate.py` and then `writer.py`, and ends with
`commit_checks.py`. A load goes through `manifests.py` and `reader.py`. `holds.py` keeps gc away
from both.
"""
