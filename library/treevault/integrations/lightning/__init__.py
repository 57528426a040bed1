"""Lightning's checkpoints in a vault, for the packages `lightning` and `pytorch_lightning`.

Start with `plugin.py`. `side_runs.py` and `pointers.py` map Lightning's paths to checkpoints, and
`strategies.py` adds the sharded strategies.
"""

from treevault.integrations.lightning.plugin import VaultCheckpointIO

__all__ = ["VaultCheckpointIO"]
