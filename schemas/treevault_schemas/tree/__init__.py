"""A tree without its classes: nodes, array records, scalars, paths and the treespec.

Start with `nodes.py`.
"""
