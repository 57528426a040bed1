"""torchtitan's checkpointer, with a vault in place of its folders."""

import pickle
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torchtitan.components.checkpointer import (  # type: ignore[import-untyped]
    AsyncMode,
    CheckpointManager,
)

from treevault.integrations.dcp import VaultReader, VaultWriter
from treevault.integrations.destination import DestinationRun
from treevault.objects.job import rank_and_size
from treevault.tree import tree_any, tree_map
from treevault_schemas.errors import Forbidden, NotFound, Unsupported

__all__ = ["VaultCheckpointer"]

_WAS_PICKLED = "treevault: was pickled"


class VaultCheckpointer(CheckpointManager):  # type: ignore[misc]
    """Saves and loads torchtitan's states in a run of a vault.

    Set `config.checkpointer = VaultCheckpointer.Config(vault="s3://bucket/vault", run="llama")`.
    The other options are those of torchtitan's `CheckpointManager.Config`.

    Raises:
        Unsupported: `async_mode` is "async_with_pinned_mem", which saves from another process.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):  # type: ignore[misc]
        vault: str
        """The directory or URL of the vault."""
        run: str
        """The name of the run."""

    def __init__(self, config: Config, **states: Any) -> None:
        if config.async_mode == AsyncMode.ASYNC_WITH_PINNED_MEM:
            raise Unsupported('a vault saves from a thread of the job; use async_mode="async"')
        self._run = DestinationRun(config.vault, config.run, False, own_tags=r"exempt-\d+")
        self._is_first = rank_and_size()[0] == 0
        super().__init__(config, **states)
        if "dataloader" in self.states:
            self.states["dataloader"] = _WithoutPickles(self.states["dataloader"])
        vault = self._run.vault
        sets_policy = self._is_first and self.keep_latest_k and not self.load_only
        if sets_policy and not vault.retention(config.run).has_rules:
            with suppress(Forbidden):  # A token that may only save cannot set a policy.
                vault.set_retention(config.run, keep_last=self.keep_latest_k)

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        """Load a step, or with -1 the latest. Returns False if the job has nothing to load.

        What the run lacks comes from torchtitan's own folder, or from `initial_load_path`.
        """
        run = self._run.run
        try:
            reader = VaultReader(self._run.vault, run if step == -1 else f"{run}@{step}")
        except NotFound:
            reader = None
        if step != -1 and not self.load_only:
            self._run.resume(step, None, self._is_first)
        if reader is None:
            return bool(super().load(step))
        # As in torchtitan, step 0 is a seed checkpoint, which has only the weights.
        states = self._states_to_load(model_only=reader.checkpoint.step == 0)
        state_dict = self._flattened_model_states_sd(states)
        if "dataloader" in states:
            states["dataloader"].is_from_vault = True
        dcp.load(state_dict, storage_reader=reader)  # type: ignore[attr-defined]
        states["model"].load_state_dict(state_dict)
        if "ema" in self.states and "ema" not in states:
            self.states["ema"].load_state_dict({})
        return True

    def dcp_save(
        self,
        state_dict: dict[str, Any],
        checkpoint_id: str,
        async_mode: Any,
        enable_garbage_collection: bool = False,
        to_hf: bool = False,
    ) -> Any:
        """Save to the run. Only an export for Hugging Face still goes to torchtitan's folder."""
        if to_hf:
            return super().dcp_save(state_dict, checkpoint_id, async_mode, to_hf=True)
        step = self._parse_step(checkpoint_id.rpartition("/")[2])
        if self._is_first:
            self._run.roll_back()
        tags = [f"exempt-{step}"] if self._is_purge_exempt(step) else []
        writer = VaultWriter(self._run.vault, self._run.run, step=step, tags=tags)
        if async_mode == AsyncMode.ASYNC:
            return dcp.async_save(state_dict, storage_writer=writer, process_group=self.pg)  # type: ignore[attr-defined]
        return dcp.save(state_dict, storage_writer=writer)  # type: ignore[attr-defined]

    def _should_purge(self) -> bool:
        return False  # The run's retention policy does this, and older folders are the user's.

    def _close(self) -> None:
        super()._close()
        self._run.close()


class _WithoutPickles:
    """A data loader whose state has plain data where torchtitan's has pickles.

    torchtitan pickles the position of a streaming dataset, and unpickles whatever a load gives it.
    So only bytes that this process has made are unpickled, on the way in and on the way out.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self.is_from_vault = loader, False

    def state_dict(self) -> Any:
        return tree_map(_unpickled, self._loader.state_dict())

    def load_state_dict(self, state: Any) -> None:
        self._loader.load_state_dict(tree_map(self._pickled, state, is_leaf=_was_pickled))

    def _has_pickles(self) -> bool:
        return tree_any(_is_pickle, self._loader.state_dict())

    def _pickled(self, leaf: Any) -> Any:
        # A pickle of an old protocol has no mark, so refuse all bytes where a pickle belongs.
        if self.is_from_vault and isinstance(leaf, bytes) and self._has_pickles():
            raise Unsupported(
                "the saved state of the data loader holds a pickle, which torchtitan would run; "
                "resume once from its own folder with initial_load_path, or start the data anew "
                'with exclude_from_loading=["dataloader"]'
            )
        return pickle.dumps(leaf[1]) if _was_pickled(leaf) else leaf


def _is_pickle(leaf: Any) -> bool:
    return isinstance(leaf, bytes) and leaf.startswith(pickle.PROTO)


def _was_pickled(leaf: Any) -> bool:
    return type(leaf) is tuple and len(leaf) == 2 and leaf[0] == _WAS_PICKLED


def _unpickled(leaf: Any) -> Any:
    # DCP takes a tuple for one value, as it does the bytes, whatever keys the data inside has.
    return (_WAS_PICKLED, pickle.loads(leaf)) if _is_pickle(leaf) else leaf
