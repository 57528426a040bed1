"""A vault as the storage of `torch.distributed.checkpoint`.

    dcp.save(state, storage_writer=VaultWriter(vault, "gpt2", step=100))
    dcp.load(state, storage_reader=VaultReader(vault, "gpt2"))

The checkpoint is an ordinary tree. Values other than tensors, which DCP would pickle, are taken
from its planner and stored like those of any other save.
"""

from treevault.integrations.dcp.reader import VaultReader
from treevault.integrations.dcp.writer import VaultWriter

__all__ = ["VaultReader", "VaultWriter"]
