"""The checkpoints of the Hugging Face Trainer in a vault.

Start with `callback.py`. `trainer_run.py` decides which folders go into the run and out of it, and
`shares.py` moves one folder with all the processes of the job.
"""

from treevault.integrations.transformers.callback import VaultCallback

__all__ = ["VaultCallback"]
