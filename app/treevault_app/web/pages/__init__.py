"""The routes, one file for each page. Start with `runs.py`, the list of runs."""
