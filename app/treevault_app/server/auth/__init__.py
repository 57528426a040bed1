"""Who sent a request, and what that caller may do.

`authenticate.py` finds the caller, and `authorize.py` checks the role that a route needs.
"""
