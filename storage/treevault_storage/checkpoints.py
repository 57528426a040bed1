"""The catalog's runs, checkpoints and tags."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict
from datetime import datetime
from typing import NamedTuple

from treevault_schemas.checkpoints import Checkpoint, Page, Retention, Run
from treevault_schemas.errors import InvalidInput, NotFound, did_you_mean
from treevault_schemas.refs import BEST, LATEST, MAX_STEP, Ref
from treevault_storage import holds
from treevault_storage.catalog import Transaction
from treevault_storage.documents import decode_record, dumps
from treevault_storage.layout import RUNS

_HINTS = 2000
"""How many names a "did you mean" looks through."""


class Entry(NamedTuple):
    """A checkpoint with all that its row holds."""

    checkpoint: Checkpoint
    sequence: int
    fingerprint: str
    record: str
    blobs: str


def at_step(tx: Transaction, run: str, step: int) -> Checkpoint | None:
    record = tx.value(
        "SELECT record FROM checkpoints WHERE run = :run AND step = :step", run=run, step=step
    )
    if record is None:
        return None
    tags = tx.column("SELECT name FROM tags WHERE run = :run AND step = :step", run=run, step=step)
    return decode_record(record, tags)


def exists(tx: Transaction, id: str) -> bool:
    return bool(tx.value("SELECT 1 FROM checkpoints WHERE id = :id", id=id))


def resolve(tx: Transaction, ref: Ref) -> Checkpoint:
    run, at = ref
    if isinstance(at, int):
        step = at
    elif at == LATEST:
        step = tx.value(
            "SELECT step FROM checkpoints WHERE run = :run ORDER BY sequence DESC LIMIT 1", run=run
        )
    elif at == BEST:
        step = tx.value(
            """SELECT step FROM checkpoints WHERE run = :run AND score IS NOT NULL
            ORDER BY score, sequence LIMIT 1""",
            run=run,
        )
    else:
        step = tx.value("SELECT step FROM tags WHERE run = :run AND name = :at", run=run, at=at)
    if step is None or (found := at_step(tx, run, step)) is None:
        raise _why_not(tx, ref)
    return found


def _why_not(tx: Transaction, ref: Ref) -> Exception:
    run, at = ref
    steps = tx.column(
        "SELECT step FROM checkpoints WHERE run = :run ORDER BY step DESC LIMIT 6", run=run
    )
    if not steps:
        names = tx.column("SELECT name FROM runs WHERE checkpoints > 0 LIMIT :n", n=_HINTS)
        return NotFound(f"the run {run!r} has no checkpoints{did_you_mean(run, names)}")
    if isinstance(at, int):
        shown = "…, " * (len(steps) > 5) + ", ".join(map(str, steps[:5][::-1]))
        return NotFound(f"the run {run!r} has no step {at}; it has {shown}")
    if at != BEST:
        tags = tx.column("SELECT name FROM tags WHERE run = :run LIMIT :n", run=run, n=_HINTS)
        hint = did_you_mean(at, [*tags, LATEST, BEST])
        return NotFound(f"the run {run!r} has no tag {at!r}{hint}")
    if (metric := policy_of(tx, run).metric) is None:
        return InvalidInput(f"{ref} needs a metric to rank by: set one in the run's retention")
    hint = did_you_mean(metric, resolve(tx, Ref(run)).metrics.keys() - {metric})
    return NotFound(f"no checkpoint of {run!r} has a number for the metric {metric!r}{hint}")


def page_of_runs(tx: Transaction, after: str, limit: int) -> Page[Run]:
    rows = tx.rows(
        """SELECT name, checkpoints, nbytes, stored_bytes,
        (SELECT record FROM checkpoints WHERE run = name ORDER BY sequence DESC LIMIT 1)
        FROM runs WHERE name > :after AND checkpoints > 0 ORDER BY name LIMIT :limit""",
        after=after,
        limit=min(limit + 1, MAX_STEP),
    )
    runs = []
    for name, count, nbytes, stored, record in rows[:limit]:
        latest = json.loads(record)
        updated = datetime.fromisoformat(latest["created"])
        runs.append(Run(name, count, latest["step"], updated, nbytes, stored))
    return Page(runs, runs[-1].name if len(rows) > limit else None)


def page_of_checkpoints(tx: Transaction, run: str, after: int, limit: int) -> Page[Checkpoint]:
    rows = tx.rows(
        """SELECT step, record FROM checkpoints WHERE run = :run AND step > :after
        ORDER BY step LIMIT :limit""",
        run=run,
        after=after,
        limit=min(limit + 1, MAX_STEP),
    )
    tags: dict[int, list[str]] = {step: [] for step, _ in rows}
    for step, name in tx.rows(
        "SELECT step, name FROM tags WHERE run = :run AND step > :after AND step <= :last",
        run=run,
        after=after,
        last=max(tags, default=after),
    ):
        tags[step].append(name)
    items = [decode_record(record, tags[step]) for step, record in rows[:limit]]
    return Page(items, str(items[-1].step) if len(rows) > limit else None)


def add(tx: Transaction, entry: Entry, policy: Retention) -> None:
    """Its blobs have rows, and its step is free."""
    checkpoint, sequence, fingerprint, record, hashes = entry
    run, nbytes = checkpoint.run, checkpoint.nbytes
    tx.run(
        """INSERT INTO runs (name, checkpoints, nbytes, stored_bytes)
        VALUES (:run, 1, :nbytes, :stored) ON CONFLICT (name) DO UPDATE SET
        checkpoints = runs.checkpoints + 1, nbytes = runs.nbytes + excluded.nbytes,
        stored_bytes = runs.stored_bytes + excluded.stored_bytes""",
        run=run,
        nbytes=nbytes,
        stored=_bytes_not_in_run(tx, run, hashes),
    )
    tx.run(
        """INSERT INTO uses (blob, run, checkpoints) SELECT value, :run, 1 FROM :hashes WHERE true
        ON CONFLICT (blob, run) DO UPDATE SET checkpoints = uses.checkpoints + 1""",
        run=run,
        hashes=hashes,
    )
    tx.run("UPDATE blobs SET unused = 0 WHERE hash IN :hashes AND unused <> 0", hashes=hashes)
    tx.run(
        """INSERT INTO checkpoints
        (id, run, step, sequence, nbytes, score, milestone, fingerprint, record, blobs) VALUES
        (:id, :run, :step, :sequence, :nbytes, :score, :milestone,
        :fingerprint, :record, :blobs)""",
        id=checkpoint.id,
        run=run,
        step=checkpoint.step,
        sequence=sequence,
        nbytes=nbytes,
        score=score(checkpoint, policy),
        milestone=int(is_milestone(checkpoint.step, policy)),
        fingerprint=fingerprint,
        record=record,
        blobs=hashes,
    )


def remove(tx: Transaction, id: str) -> None:
    """Leave its manifest and blobs to gc. Tags stay on its step."""
    ((run, step, sequence, nbytes, hashes),) = tx.rows(
        "SELECT run, step, sequence, nbytes, blobs FROM checkpoints WHERE id = :id", id=id
    )
    holds.pin_for_leases(tx, id, hashes)
    add_loose(tx, id, run, step, sequence)
    tx.run("DELETE FROM checkpoints WHERE id = :id", id=id)
    where = "WHERE blob IN :hashes AND run = :run"
    tx.run(f"DELETE FROM uses {where} AND checkpoints = 1", run=run, hashes=hashes)
    tx.run(f"UPDATE uses SET checkpoints = checkpoints - 1 {where}", run=run, hashes=hashes)
    tx.run(
        """UPDATE blobs SET unused = 1
        WHERE hash IN :hashes AND NOT EXISTS (SELECT 1 FROM uses WHERE blob = hash)""",
        hashes=hashes,
    )
    tx.run(
        """UPDATE runs SET checkpoints = checkpoints - 1, nbytes = nbytes - :nbytes,
        stored_bytes = stored_bytes - :freed WHERE name = :run""",
        run=run,
        nbytes=nbytes,
        freed=_bytes_not_in_run(tx, run, hashes),
    )


def add_loose(
    tx: Transaction, id: str, run: str, step: int, sequence: int, upload: str | None = None
) -> None:
    """Record a manifest that is pending in `upload` or, without one, is for gc to remove."""
    tx.run(
        """INSERT INTO loose (id, run, step, sequence, upload)
        VALUES (:id, :run, :step, :sequence, :upload)""",
        id=id,
        run=run,
        step=step,
        sequence=sequence,
        upload=upload,
    )


def _bytes_not_in_run(tx: Transaction, run: str, hashes: str) -> int:
    total = tx.value(
        """SELECT sum(size) FROM blobs WHERE hash IN :hashes
        AND NOT EXISTS (SELECT 1 FROM uses WHERE blob = hash AND run = :run)""",
        run=run,
        hashes=hashes,
    )
    return int(total or 0)


def set_tags(tx: Transaction, run: str, step: int, names: Iterable[str]) -> None:
    for name in names:
        tx.run(
            """INSERT INTO tags (run, name, step) VALUES (:run, :name, :step)
            ON CONFLICT (run, name) DO UPDATE SET step = excluded.step""",
            run=run,
            name=name,
            step=step,
        )
        mark_unmirrored(tx, RUNS, run)


def remove_tags(tx: Transaction, run: str, names: Iterable[str]) -> None:
    for name in names:
        tx.run("DELETE FROM tags WHERE run = :run AND name = :name", run=run, name=name)
        mark_unmirrored(tx, RUNS, run)


def mark_unmirrored(tx: Transaction, folder: str, name: str) -> None:
    tx.run(
        "INSERT INTO unmirrored (folder, name) VALUES (:folder, :name) ON CONFLICT DO NOTHING",
        folder=folder,
        name=name,
    )


def policy_of(tx: Transaction, run: str) -> Retention:
    stored = tx.value("SELECT retention FROM runs WHERE name = :run", run=run)
    return Retention(**json.loads(stored)) if stored else Retention()


def store_policy(tx: Transaction, run: str, policy: Retention) -> None:
    tx.run(
        """INSERT INTO runs (name, retention, checkpoints, nbytes, stored_bytes)
        VALUES (:run, :policy, 0, 0, 0)
        ON CONFLICT (name) DO UPDATE SET retention = excluded.retention""",
        run=run,
        policy=dumps(asdict(policy)),
    )


def store_type(tx: Transaction, name: str, description: str) -> None:
    tx.run(
        """INSERT INTO types (name, description) VALUES (:name, :description)
        ON CONFLICT (name) DO UPDATE SET description = excluded.description""",
        name=name,
        description=description,
    )


def score(checkpoint: Checkpoint, policy: Retention) -> float | None:
    """Lower is better. None never ranks."""
    value = checkpoint.metrics.get(policy.metric or "", math.nan)
    return None if math.isnan(value) else value if policy.mode == "min" else -value


def is_milestone(step: int, policy: Retention) -> bool:
    return policy.keep_every is not None and step % policy.keep_every == 0
