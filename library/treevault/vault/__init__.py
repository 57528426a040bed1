"""The public face: `open` and the `Vault` that it returns.

Each method checks its arguments and makes one call. Start with `opening.py`; the other files hold
the methods, grouped by job.
"""

from treevault.vault.handle import Location
from treevault.vault.opening import Vault, open, recover

__all__ = ["Location", "Vault", "open", "recover"]
