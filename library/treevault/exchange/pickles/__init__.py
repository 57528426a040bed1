"""The files of torch and its trainers, which are pickles.

They are read only on the user's side, and only classes from fixed lists are built. An export writes
new pickles, never stored ones. Start at `torch_file.py`.
"""
