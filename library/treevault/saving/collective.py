"""One checkpoint from many processes.

Each rank stores its own shards under an upload that rank 0 names. Rank 0 gathers the records, never
the bytes, and commits. Whatever fails on one rank is raised on all, so none is left waiting.
"""

import json
import uuid
from collections.abc import Callable, Mapping

from treevault.objects import adapters
from treevault.objects.codecs import Shards
from treevault.objects.flatten import Flat, Live
from treevault.ranks.group import Group
from treevault.saving.capture import Captured, content_of, write_array
from treevault.saving.merge import merge
from treevault.transfer.writer import Writer
from treevault_schemas.checkpoints import Checkpoint, Commit, decode_checkpoint, encode_checkpoint
from treevault_schemas.content import decode_content, encode_content
from treevault_schemas.errors import BY_CODE, TreeMismatch, TreevaultError
from treevault_schemas.scalars import Json
from treevault_schemas.store import Store


def current_group(timeout: float) -> Group | None:
    return next(filter(None, (adapter.group(timeout) for adapter in adapters.in_use())), None)


def rank_and_size() -> tuple[int, int]:
    group = current_group(0)
    return (group.rank, group.size) if group else (0, 1)


def group_for(flat: Flat, timeout: float) -> Group | None:
    """None for a tree that this process holds whole: that never waits for others."""
    group = current_group(timeout)
    if group and (
        flat.per_rank
        or any(a.framework and a.framework.spans_processes(a.value) for a in flat.arrays)
    ):
        return group
    return None


def save_together(
    store: Store,
    group: Group,
    flat: Flat,
    captured: Mapping[Live, Captured],
    commit: Commit,
    compress: bool,
) -> Checkpoint:
    def intent() -> Json:
        flat.refuse_faults()
        return [commit.run, commit.step, flat.per_rank]

    # The id is new for each attempt, and only records that are gathered in it get committed.
    upload = exchange(group, intent, _agree)
    with (
        Writer(store, upload, compress=compress) as writer,
        Writer(store, hash_only=True) as hasher,
    ):

        def part() -> Json:
            # Rank 0 stores what all ranks hold; the others hash it, to prove that they agree.
            arrays = {
                live: write_array(
                    writer
                    if group.rank == 0 or live.per_rank or isinstance(held, Shards)
                    else hasher,
                    live,
                    held,
                )
                for live, held in captured.items()
            }
            writer.flush()
            hasher.flush()
            return encode_content(content_of(flat, arrays))

        def finish(parts: list[Json]) -> Json:
            content = merge((decode_content(data, partial=True) for data in parts), flat.per_rank)
            return encode_checkpoint(writer.commit(commit, content))

        return decode_checkpoint(exchange(group, part, finish))


def exchange(group: Group, mine: Callable[[], Json], decide: Callable[[list[Json]], Json]) -> Json:
    """Every rank does `mine`, rank 0 decides on the results, and all get the decision."""
    local: list[Exception] = []

    def attempt(work: Callable[[], Json], prefix: str) -> bytes:
        try:
            return json.dumps({"value": work()}).encode()
        except TreevaultError as error:
            failure = {"code": error.code, "message": f"{prefix}{error}", "path": error.path}
        except Exception as error:
            local.append(error)
            failure = {"code": TreevaultError.code, "message": f"{prefix}{error!r}", "path": None}
        return json.dumps(failure).encode()

    messages = group.gather(attempt(mine, f"on rank {group.rank}, "))
    decision = (
        attempt(lambda: decide([_open(message) for message in messages]), "") if messages else b""
    )
    decision = group.broadcast(decision)
    if local:
        raise local[0]
    return _open(decision)


def _open(message: bytes) -> Json:
    data = json.loads(message)
    if "value" not in data:
        raise BY_CODE.get(data["code"], TreevaultError)(data["message"], path=data["path"])
    return data["value"]


def _agree(intents: list[Json]) -> str:
    for rank, intent in enumerate(intents):
        for what, first, other in zip(
            ("run", "step", "per-rank paths"), intents[0], intent, strict=True
        ):
            if other != first:
                raise TreeMismatch(
                    f"the ranks disagree on the {what}: "
                    f"rank 0 has {first!r}, rank {rank} has {other!r}"
                )
    return uuid.uuid4().hex
