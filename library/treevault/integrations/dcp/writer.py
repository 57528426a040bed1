"""DCP's storage writer. Each rank stores what the plan gives it, and the coordinator commits."""

import json
import os
import uuid
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from treevault.adapters.torch import dtensor, memory
from treevault.objects.adapters import framework_named
from treevault.objects.flatten import flatten
from treevault.saving.capture import capture_all, content_of, write_array
from treevault.saving.labels import Labels, commit_for
from treevault.transfer.writer import Writer
from treevault.vault import Vault
from treevault_schemas.arrays import Array, Form, Sharded
from treevault_schemas.checkpoints import Checkpoint
from treevault_schemas.content import Content, decode_content, encode_content
from treevault_schemas.descriptions import Description
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.nodes import DICT, LIST, Node, Tree
from treevault_schemas.shards import check_cover


class VaultWriter(StorageWriter):
    """Takes the arguments of `Vault.save`. On the coordinator, `checkpoint` is what it saved."""

    def __init__(self, vault: Vault, run: str, **labels: Unpack[Labels]) -> None:
        self._vault, self._commit = vault, commit_for(run, **labels)
        self._upload = ""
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

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        self._upload = uuid.uuid4().hex
        return [replace(plan, storage_data=self._upload) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        with Writer(self._vault.store, plan.storage_data, compress=self._vault.compress) as writer:
            parts = [_write_item(writer, item, planner) for item in plan.items]
            writer.hand_over()
        done: Future[list[WriteResult]] = Future()
        done.set_result(
            [
                WriteResult(
                    item.index, item.tensor_storage_size() or 0, json.dumps(encode_content(part))
                )
                for item, part in zip(plan.items, parts, strict=True)
            ]
        )
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        parts: dict[str, list[Tree]] = {}
        types: dict[str, Description] = {}
        for result in (result for rank in results for result in rank):
            part = decode_content(json.loads(result.storage_data), partial=True)
            parts.setdefault(result.index.fqn, []).append(part.tree)
            types |= part.types
        paths = metadata.planner_data or {name: (name,) for name in metadata.state_dict_metadata}
        root: dict[Any, Any] = {}
        for name, path in paths.items():
            level = root
            for key in path[:-1]:
                level = level.setdefault(key, {})
            entry = metadata.state_dict_metadata[name]
            level[path[-1]] = _joined(name, parts.get(name, []), entry)
        self.checkpoint = self._vault.store.commit(
            self._upload, self._commit, Content(_nested(root), types)
        )


def _write_item(writer: Writer, item: WriteItem, planner: Any) -> Content:
    whole = planner.state_dict[item.index.fqn]
    if item.type is not WriteItemType.SHARD:
        flat = flatten(planner.resolve_data(item) if item.tensor_data else whole)
        captured = capture_all(flat)
        flat.faults = [(item.index.fqn + path, cause) for path, cause in flat.faults]
        flat.refuse_faults()
        return content_of(
            flat, {live: write_array(writer, live, held) for live, held in captured.items()}
        )
    assert item.tensor_data is not None
    local: torch.Tensor = planner.resolve_data(item).detach()
    form = Form(framework_named("torch").form(local).dtype, tuple(item.tensor_data.size), "torch")
    layout = dtensor.layout(whole) if dtensor.is_dtensor_class(type(whole)) else Sharded(())
    shard = (tuple(item.tensor_data.chunk.offsets), tuple(local.shape), memory.source(local))
    return Content(writer.sharded(form, layout, [shard] if local.numel() else []))


def _joined(name: str, parts: list[Tree], entry: object) -> Tree:
    first = parts[0]
    if not (
        isinstance(entry, TensorStorageMetadata)
        and type(first) is Array
        and isinstance(first.data, Sharded)
    ):
        return first
    shards = tuple(
        sorted((shard for part in parts for shard in part.shards), key=lambda shard: shard.start)
    )
    try:
        check_cover(first.form.shape, [shard[:2] for shard in shards])
    except InvalidInput as error:
        raise InvalidInput.at(name, str(error)) from None
    return Array(first.form, replace(first.data, shards=shards))


def _nested(level: Any) -> Tree:
    """DCP's paths have a string for each key of a dict, and an int for each item of a list."""
    if type(level) is not dict:
        return level
    if level and all(type(key) is int for key in level):
        # DCP leaves out an empty dict, which in a list would move the items after it.
        return Node(LIST, [_nested(level.get(index, {})) for index in range(max(level) + 1)])
    return Node(DICT, list(map(_nested, level.values())), list(map(str, level)))
