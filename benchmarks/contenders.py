"""Each way to checkpoint, used as its own docs advise.

Every save ends with its files and their folder fsynced. Every load ends with all bytes in the
process's own memory. What a job sets up once, such as a vault or a checkpointer, is not timed.
"""

import warnings
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import treevault
from benchmarks.measure import sync_tree
from benchmarks.workloads import State

warnings.filterwarnings("ignore", "torch.distributed is")


class Contender:
    def __init__(self, folder: Path, state: State) -> None:
        self.folder, self.state, self.file = folder, state, folder / "checkpoint"

    def close(self) -> None:
        pass

    def empty(self) -> State:
        return {name: torch.empty_like(value) for name, value in self.state.items()}


class Treevault(Contender):
    def __init__(self, folder: Path, state: State, location: str | None = None) -> None:
        super().__init__(folder, state)
        self.vault = treevault.open(location or folder)
        self.vault.set_retention("other", keep_last=1)  # Making the vault is not timed.

    def save(self) -> treevault.Checkpoint:
        return self.vault.save("run", self.state)

    def load(self) -> State:
        return self.vault.load("run")

    def close(self) -> None:
        self.vault.close()


class Raw(Contender):
    """The bytes in one file, with no names and no hash."""

    def save(self) -> None:
        with self.file.open("wb") as file:
            for value in self.state.values():
                file.write(value.numpy().data)
        sync_tree(self.folder)

    def load(self) -> State:
        state = self.empty()
        with self.file.open("rb") as file:
            for value in state.values():
                file.readinto(value.numpy().data)
        return state


class TorchSave(Contender):
    def save(self) -> None:
        torch.save(self.state, self.file)
        sync_tree(self.folder)

    def load(self) -> State:
        return torch.load(self.file, weights_only=True)


class Safetensors(Contender):
    def save(self) -> None:
        safetensors.torch.save_file(self.state, self.file)
        sync_tree(self.folder)

    def load(self) -> State:
        # Its tensors are views of a mapped file, of which nothing has been read yet.
        return {
            name: value.clone() for name, value in safetensors.torch.load_file(self.file).items()
        }


class Dcp(Contender):
    def save(self) -> None:
        dcp.save(self.state, checkpoint_id=self.file)
        sync_tree(self.folder)

    def load(self) -> State:
        state = self.empty()
        dcp.load(state, checkpoint_id=self.file)
        return state


class Orbax(Contender):
    def __init__(self, folder: Path, state: State) -> None:
        import orbax.checkpoint

        super().__init__(folder, state)
        self.checkpointer = orbax.checkpoint.StandardCheckpointer()
        self.arrays = {name: value.numpy() for name, value in state.items()}

    def save(self) -> None:
        self.checkpointer.save(self.file.absolute(), self.arrays)
        self.checkpointer.wait_until_finished()
        sync_tree(self.folder)

    def load(self) -> State:
        return self.checkpointer.restore(self.file.absolute(), self.arrays)

    def close(self) -> None:
        self.checkpointer.close()


class Moonclip(Contender):
    def __init__(self, folder: Path, state: State) -> None:
        import moonclip

        super().__init__(folder, state)
        self.manager, self.steps = moonclip.CheckpointManager(str(folder)), count()

    def save(self) -> None:
        self.manager.save(next(self.steps), model=SimpleNamespace(state_dict=lambda: self.state))
        self.manager.flush()
        sync_tree(self.folder)

    def load(self) -> State:
        return self.manager.load_latest()[1]["model"]


CONTENDERS = {
    "treevault": Treevault,
    "raw file": Raw,
    "torch.save": TorchSave,
    "safetensors": Safetensors,
    "DCP": Dcp,
    "Orbax": Orbax,
    "moonclip": Moonclip,
}
PEERS = ("torch.save", "safetensors", "DCP", "Orbax", "moonclip")
