"""DCP's storage writer. Each rank stores what the plan gives it, and the coordinator commits."""

import json
import os
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from treevault.adapters.torch.group import current_job
from treevault.integrations.dcp.items import join_items, write_items
from treevault.ranks.board import Job
from treevault.ranks.meeting import Ranks
from treevault.saving.alone import save_alone
from treevault.saving.labels import commit_for
from treevault.transfer.writer import Writer
from treevault.vault import Vault
from treevault_schemas.errors import InvalidInput, Unavailable, Unsupported
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.store import HOLD_SECONDS
from treevault_schemas.tree.scalars import Json


class VaultWriter(StorageWriter):
    """The `storage_writer` with which `dcp.save` saves to a run.

    The arguments after `vault` are those of `Vault.save`. After the save, `checkpoint` holds the
    new checkpoint on DCP's coordinator.
    """

    def __init__(
        self,
        vault: Vault,
        run: str,
        *,
        step: Any = None,
        metrics: Mapping[str, Any] | None = None,
        meta: Mapping[str, Any] | None = None,
        tags: Iterable[str] = (),
        parent: str | Checkpoint | None = None,
        overwrite: bool = False,
        force: bool = False,
    ) -> None:
        self._vault = vault
        self._commit = commit_for(run, step, metrics, meta, tags, overwrite, force, parent)
        self._upload, self._ranks, self._is_coordinator = "", 1, False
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
        self._upload, self._ranks = uuid.uuid4().hex, len(plans)
        if len(plans) > 1 and not all(plan.usable for plan in plans):
            # For a plan that has not changed, a rank takes its cached one and drops what we send.
            _job().board.put(f"dcp/{self._commit.run}", self._upload.encode())
        return [replace(plan, storage_data=[part, self._upload]) for part, plan in enumerate(plans)]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        part, upload = self._place_of(plan)
        vault, invitation = self._vault, None if self._is_coordinator else _invitation(upload, part)
        with Writer(
            vault.store,
            upload,
            run=self._commit.run,
            compress=vault.compress,
            part=part,
            invitation=invitation,
        ) as writer:
            if self._is_coordinator and self._ranks > 1:
                self._invite(writer, part)
            report = write_items(writer, plan.items, planner)
        results = [WriteResult(i.index, i.tensor_storage_size() or 0, None) for i in plan.items]
        done: Future[list[WriteResult]] = Future()
        done.set_result(
            [replace(first, storage_data=report) for first in results[:1]] + results[1:]
        )
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        reports = [rank[0].storage_data if rank else None for rank in results]
        paths = metadata.planner_data or {name: (name,) for name in metadata.state_dict_metadata}
        vault = self._vault
        with Writer(vault.store, self._upload, run=self._commit.run) as writer:
            writer.take_over()
            content = join_items(writer, reports, paths)
            # With no_dist=True, every rank of a job may be a coordinator that saves to this run.
            if self._ranks == 1 and (job := current_job(None)):
                ranks, written = Ranks(job, vault.rank_timeout), nullcontext((writer, content))
                self.checkpoint = save_alone(vault.store, ranks, self._commit, written, written)
            else:
                self.checkpoint = writer.commit(self._commit, content)

    def _place_of(self, plan: SavePlan) -> tuple[int, str]:
        """Return this rank's part of the manifest, and the upload that the coordinator named."""
        if type(plan.storage_data) is not list:
            raise InvalidInput(
                "the planner has cached its plan for another storage writer; give VaultWriter a "
                "planner without enable_plan_caching, or one of a subclass of its own"
            )
        part, *upload = plan.storage_data
        del plan.storage_data[1:]  # This keeps the upload out of the planner's cache.
        if upload or self._is_coordinator:
            return part, upload[0] if upload else self._upload
        if not (posted := _job().board.get(f"dcp/{self._commit.run}")):
            raise InvalidInput(f"the coordinator is not saving to the run {self._commit.run!r}")
        return part, posted.decode()

    def _invite(self, writer: Writer, own: int) -> None:
        invitations: list[Json] = [{}] * self._ranks
        try:
            invitations = writer.invite(self._ranks)
        finally:  # The other ranks hear of a failure from DCP, once they have written.
            for part in set(range(self._ranks)) - {own}:
                _job().send(f"dcp/{writer.upload}/{part}", json.dumps(invitations[part]).encode())


def _job() -> Job:
    """Return the world. Only its board is used, which the ranks of any process group can reach."""
    job = current_job(None)
    assert job, "DCP has several ranks only in a job"
    return job


def _invitation(upload: str, part: int) -> Json:
    """Wait until the coordinator has begun the upload, and return its invitation."""
    look = partial(_job().receive, f"dcp/{upload}/{part}", remove=True)
    message = _job().poll(look, time.monotonic() + HOLD_SECONDS)
    if message is None:
        raise Unavailable(f"the coordinator did not begin the save within {HOLD_SECONDS} s")
    return json.loads(message)
