"""The routes of the web pages, one file for each page.

Start with `runs.py`, the list of runs. `actions.py` has the forms, such as tag and fork.
"""
