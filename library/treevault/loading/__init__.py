"""From a stored tree to Python objects: all is checked, then read, then built."""
