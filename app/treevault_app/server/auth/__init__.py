"""Who sent a request, and what that caller may do.

Start with `authenticate.py`, which finds the caller from a token, a session or an OIDC provider's
JWT. `authorize.py` then checks the role that the route needs.
"""
