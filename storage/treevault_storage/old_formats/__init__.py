"""Converting what earlier releases stored. No other code knows their formats.

Start with `upgrade.py`. `format1.py` reads format 1 into the records of format 2, and `format2.py`
turns those into today's.
"""
