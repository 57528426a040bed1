"""The repository: checkpoints as files in a directory or a bucket. It knows bytes, not arrays.

Start with `repository.py`. Below it, `runs/` decides what each call changes, `packs/` holds the
bytes, `log/` records the changes in order, and `backends/` reads and writes files.
"""
