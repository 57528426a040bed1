"""The checkpoints of the Hugging Face Trainer in a vault."""

from treevault.integrations.transformers.callback import VaultCallback

__all__ = ["VaultCallback"]
