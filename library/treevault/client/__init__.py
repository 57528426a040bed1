"""A Store on the other side of HTTP."""

from treevault.client.client import Client

__all__ = ["Client"]
