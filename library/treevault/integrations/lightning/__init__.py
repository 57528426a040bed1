"""Lightning's checkpoints in a vault, for the packages `lightning` and `pytorch_lightning`."""

from treevault.integrations.lightning.plugin import VaultCheckpointIO

__all__ = ["VaultCheckpointIO"]
