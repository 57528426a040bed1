"""DCP's storage writer. Each rank stores what the plan gives it, and the coordinator commits."""

import os
import uuid
from dataclasses import replace
from itertools import chain
from typing import Any, Unpack

import torch
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from treevault.adapters.torch import dtensor, memory
from treevault.adapters.torch.group import current_group
from treevault.objects.adapters import framework_named
from treevault.saving.capture import write_tree
from treevault.saving.labels import Labels, commit_for
from treevault.saving.merge import merge
from treevault.saving.save import PART
from treevault.transfer.writer import Writer
from treevault.vault import Vault
from treevault_schemas.arrays import Form, Sharded
from treevault_schemas.checkpoints import Checkpoint
from treevault_schemas.content import Content
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.nodes import DICT, LIST, Node, Tree


class VaultWriter(StorageWriter):
    """Takes the arguments of `Vault.save`. On the coordinator, `checkpoint` is what it saved."""

    def __init__(self, vault: Vault, run: str, **labels: Unpack[Labels]) -> None:
        self._vault, self._commit = vault, commit_for(run, **labels)
        self._upload, self._is_coordinator = "", False
        self.checkpoint: Checkpoint | None = None

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            raise InvalidInput("leave out checkpoint_id; give VaultWriter a run and a step")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise Unsupported("a checkpoint is committed whole, which needs use_collectives=True")
        self._is_coordinator = is_coordinator

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        self._upload = uuid.uuid4().hex
        if not all(plan.usable for plan in plans) and (ranks := current_group(0)):
            # For a plan that has not changed, a rank takes its cached one and drops what we send.
            ranks.job.board.put(f"dcp/{self._commit.run}", self._upload.encode())
        return [replace(plan, storage_data=[self._upload]) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        upload = self._upload_for(plan)
        with Writer(
            self._vault.store, upload, run=self._commit.run, compress=self._vault.compress
        ) as writer:
            parts = [_write_item(writer, item, planner) for item in plan.items]
            writer.hand_over()
        done: Future[list[WriteResult]] = Future()
        done.set_result(
            [
                WriteResult(item.index, item.tensor_storage_size() or 0, PART.encode(part))
                for item, part in zip(plan.items, parts, strict=True)
            ]
        )
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        parts = (
            _under(result.index.fqn, PART.decode(result.storage_data))
            for result in chain.from_iterable(results)
        )
        merged = merge(chain([Content(Node(DICT, [], []))], parts), union=True)
        by_name = dict(zip(merged.tree.keys, merged.tree.children, strict=True))
        paths = metadata.planner_data or {name: (name,) for name in metadata.state_dict_metadata}
        root: dict[Any, Any] = {}
        for name, path in paths.items():
            level = root
            for key in path[:-1]:
                level = level.setdefault(key, {})
            level[path[-1]] = by_name[name]
        with Writer(self._vault.store, self._upload, run=self._commit.run) as writer:
            self.checkpoint = writer.commit(self._commit, Content(_nested(root), merged.types))

    def _upload_for(self, plan: SavePlan) -> str:
        """The upload that the coordinator named for this save."""
        # Taking the id out of the plan keeps it out of the planner's cache.
        if type(plan.storage_data) is list and plan.storage_data:
            return str(plan.storage_data.pop())
        if self._is_coordinator:
            return self._upload
        ranks = current_group(0)
        if not (ranks and (upload := ranks.job.board.get(f"dcp/{self._commit.run}"))):
            raise InvalidInput(f"the coordinator is not saving to the run {self._commit.run!r}")
        return upload.decode()


def _write_item(writer: Writer, item: WriteItem, planner: Any) -> Content:
    whole = planner.state_dict[item.index.fqn]
    if item.type is not WriteItemType.SHARD:
        value = planner.resolve_data(item) if item.tensor_data else whole
        return write_tree(writer, value, item.index.fqn)
    assert item.tensor_data is not None
    local: torch.Tensor = planner.resolve_data(item).detach()
    form = Form(framework_named("torch").form(local).dtype, tuple(item.tensor_data.size), "torch")
    layout = dtensor.layout(whole) if dtensor.is_dtensor_class(type(whole)) else Sharded(())
    shard = (tuple(item.tensor_data.chunk.offsets), tuple(local.shape), memory.source(local))
    return Content(writer.sharded(form, layout, [shard] if local.numel() else []))


def _under(name: str, part: Content) -> Content:
    return Content(Node(DICT, [part.tree], [name]), part.types)


def _nested(level: Any) -> Tree:
    """DCP's paths have a string for each key of a dict, and an int for each item of a list."""
    if type(level) is not dict:
        return level
    if level and all(type(key) is int for key in level):
        # DCP leaves out an empty dict, which in a list would move the items after it.
        return Node(LIST, [_nested(level.get(index, {})) for index in range(max(level) + 1)])
    return Node(DICT, list(map(_nested, level.values())), list(map(str, level)))
