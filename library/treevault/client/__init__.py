"""A Store on the other side of HTTP.

Start with `client.py`, which turns each call into a request. `session.py` sends and retries the
requests, and `wire.py` defines the messages that the server shares.
"""

from treevault.client.client import Client

__all__ = ["Client"]
