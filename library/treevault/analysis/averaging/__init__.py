"""The mean of several checkpoints, written as a new one.

Start at `averaged_tree.py`. `averaged_files.py` does the same for the files beside the tree,
`kinds.py` says which arrays are averaged, `settings.py` which values have to agree, and `mean.py`
has the arithmetic.
"""
