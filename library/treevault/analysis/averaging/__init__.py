"""The mean of several checkpoints, written as a new one.

Start at `averaged_tree.py`. `averaged_files.py` does the same for the files beside the tree,
`kinds.py` says which arrays are averaged, and `mean.py` has the arithmetic.
"""
