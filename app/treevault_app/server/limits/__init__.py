"""How much one worker takes on at a time.

`concurrency.py` limits the number of requests, and `memory.py` their memory.
"""
