"""DCP's storage reader. It reads any checkpoint that is a dict, however it was saved."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from treevault.adapters.torch.memory import DTYPES
from treevault.adapters.torch.private import set_in_state_dict
from treevault.loading.agreement import open_pinned
from treevault.loading.load import load_subtrees
from treevault.loading.pending import target
from treevault.objects.adapters import framework_named
from treevault.transfer.boxes import box
from treevault.transfer.plan import Target
from treevault.transfer.reader import Reader
from treevault.vault import Vault
from treevault_schemas.errors import Conflict, InvalidInput, Unsupported
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import LIST, Node, Tree
from treevault_schemas.tree.types import Types, describe

_Path = tuple[str | int, ...]


class VaultReader(StorageReader):
    """The `storage_reader` with which `dcp.load` reads the checkpoint at `ref`.

    All ranks of the `process_group` that `dcp.load` is given load the checkpoint that the first
    rank of that group found, even if a save lands while they open `ref`.

    Args:
        vault: The vault to read from.
        ref: The checkpoint, such as "llama" or "llama@400".

    Raises:
        NotFound: `ref` names nothing. This is raised at once, since `dcp.load` would wrap it.
    """

    def __init__(self, vault: Vault, ref: str | Checkpoint) -> None:
        self._store = vault.store
        manifest = vault.store.manifest(vault._ref(ref))
        self.checkpoint, self._entries = manifest.checkpoint, _by_name(manifest.content)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            raise InvalidInput("leave out checkpoint_id; give VaultReader a ref")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return Metadata(
            {name: _metadata(tree) for name, (_, tree) in self._entries.items()},
            planner_data={name: path for name, (path, _) in self._entries.items()},
        )

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return replace(plan, storage_data=self.checkpoint.pinned)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return [replace(plan, storage_data=plans[0].storage_data) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        tensors = [item for item in plan.items if item.type is LoadItemType.TENSOR]
        others = [item for item in plan.items if item.type is not LoadItemType.TENSOR]
        with open_pinned(self._store, plan.storage_data) as reader:
            self._switch_to(reader)
            values = load_subtrees(
                reader, [(item.dest_index.fqn, self._stored(item)) for item in others]
            )
            goals = [planner.resolve_tensor(item) for item in tensors]
            reader.fill(
                part
                for item, goal in zip(tensors, goals, strict=True)
                for part in self._targets(item, goal)
            )
        for item, goal in zip(tensors, goals, strict=True):
            planner.commit_tensor(item, goal)
        for item, value in zip(others, values, strict=True):
            _deliver(planner, item.dest_index.fqn, value)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _switch_to(self, reader: Reader) -> None:
        """Read from the group's checkpoint, for which the plan made from this rank's must hold."""
        planned, self._entries = self.read_metadata(), _by_name(reader.content)
        if self.read_metadata() != planned:
            raise Conflict(
                f"the ranks opened {self.checkpoint.ref} and {reader.checkpoint.ref}, which hold "
                "different trees; name the step in the ref"
            )
        self.checkpoint = reader.checkpoint

    def _stored(self, item: ReadItem) -> Tree:
        return self._entries[item.storage_index.fqn][1]

    def _targets(self, item: ReadItem, goal: torch.Tensor) -> Iterator[Target]:
        tensors = framework_named("torch")
        dtype, room = tensors.form(goal, attributes=False).dtype, tensors.overwrite(goal)
        selection = box(tuple(item.storage_offsets), tuple(item.lengths))
        for out, _ in room.parts:  # A dtype that differs is cast, as DCP's own readers do.
            yield target(self._stored(item), dtype, out, selection)
        room.finish()


def _deliver(planner: Any, name: str, value: Any) -> None:
    """Do what the planner's `load_bytes` does after it has unpickled."""
    if planner.flatten_state_dict:
        set_in_state_dict(planner.original_state_dict, planner.mappings[name], value)
    else:
        planner.state_dict[name] = value


def _by_name(content: Content) -> dict[str, tuple[_Path, Tree]]:
    named: dict[str, tuple[_Path, Tree]] = {}
    for path, tree in _entries(content.tree, content.types, ()):
        name = ".".join(map(str, path))
        if named.setdefault(name, (path, tree))[0] is not path:
            raise Unsupported(f"DCP would give two places of the checkpoint the one name {name!r}")
    return named


def _entries(tree: Tree, types: Types, path: _Path) -> Iterator[tuple[_Path, Tree]]:
    """Yield the places at which DCP's own flattening of this tree would stop."""
    if not _opens(tree, types):
        yield path, tree
        return
    for index, child in enumerate(tree.children):
        yield from _entries(
            child, types, (*path, index if tree.keys is None else str(tree.keys[index]))
        )


def _opens(tree: Tree, types: Types) -> bool:
    if type(tree) is not Node:
        return False
    if tree.type == LIST:
        return any(_is_tensor(child) or _opens(child, types) for child in tree.children)
    return describe(tree.type, types).kind == "mapping"


def _is_tensor(tree: Tree) -> bool:
    return (
        type(tree) is Array
        and tree.form.framework in ("torch", "jax")
        and tree.form.dtype in DTYPES
    )


def _metadata(tree: Tree) -> STORAGE_TYPES:
    if not _is_tensor(tree):
        return BytesStorageMetadata()
    # One chunk, whatever the shards were: each rank then asks for just its own box.
    size = torch.Size(tree.form.shape)
    chunk = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(DTYPES[tree.form.dtype]), size, [chunk])
