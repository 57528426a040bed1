"""A file or a folder as a new checkpoint, and a folder of steps as several."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from treevault.exchange import trainer
from treevault.exchange.bucket_source import bucket_source
from treevault.exchange.detect import read_source
from treevault.exchange.foreign_errors import file_errors
from treevault.exchange.imported import Imported
from treevault.exchange.models.file_names import is_index
from treevault.exchange.models.weight_files import shards_of
from treevault.exchange.step_folders import (
    STAMP,
    Fetched,
    Steps,
    due_steps,
    is_step,
    stamp_of,
    steps_in,
)
from treevault.transfer.files import Listed, list_files, write_files
from treevault.transfer.progress import progress
from treevault.transfer.writer import Writer
from treevault_schemas.errors import Conflict, InvalidInput
from treevault_schemas.limits import DEFAULT_LIMITS
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store, every_item

LEFT_OUT = "left_out"
"""The meta key that lists the files which the import skipped."""

_LIMITS = replace(DEFAULT_LIMITS, json_bytes=DEFAULT_LIMITS.checkpoint_bytes)
"""The limit on JSON protects a server's memory; here it would only refuse our own exports."""
_NAMES_LOGGED, _NAMES_KEPT = 20, 500
_log = logging.getLogger("treevault")


def import_file(
    store: Store,
    file: str | os.PathLike[str],
    commit: Commit,
    compress: bool,
    files: Listed,
    wants_steps: bool,
) -> Checkpoint:
    """Save what a file or folder holds. For a folder of steps, return the last step."""
    with ExitStack() as exits:
        if "://" in os.fspath(file):
            bucket = exits.enter_context(bucket_source(os.fspath(file)))
            source, importer = bucket.path, _Importer(store, compress, files, bucket.fetched)
        else:
            source, importer = Path(file).expanduser(), _Importer(store, compress, files)
        exits.enter_context(file_errors("read", source))
        if wants_steps and (steps := steps_in(source, importer.fetched)):
            return importer.save_steps(source, steps, commit)
        with (
            progress(f"importing {source.name}", _size([source])) as advance,
            importer.fetched(source),
        ):
            return importer.save(source, commit, advance)


def commit_imported(
    writer: Writer,
    source: Path,
    imported: Imported,
    commit: Commit,
    more: Listed,
    stamp: str | None,
) -> Checkpoint:
    """Commit what was read, with `more` files. `stamp` is the source's from before the reading."""
    files = write_files(writer, list_files(imported.files | more))
    if trainer.ARGUMENTS in files:
        imported.left_out.pop(trainer.PICKLED_ARGUMENTS, None)
    meta = dict(imported.meta)
    if imported.left_out:
        meta[LEFT_OUT] = dict(sorted(imported.left_out.items())[:_NAMES_KEPT])
    if imported.step is not None:
        meta[STAMP] = stamp
    writer.flush()
    # A job that is still running may write, or rotate away, what is being read.
    if stamp is not None and stamp != stamp_of(source):
        raise InvalidInput(f"{source} changed while it was being read; import it again")
    commit = replace(
        commit,
        step=imported.step if commit.step is None else commit.step,
        metrics={**imported.metrics, **commit.metrics},
        meta={**meta, **commit.meta},
    )
    saved = writer.commit(commit, replace(imported.content, files=files))
    _name_left_out(source, imported.left_out)
    return saved


@dataclass(frozen=True)
class _Importer:
    store: Store
    compress: bool
    files: Listed
    fetched: Fetched = nullcontext

    def save(self, source: Path, commit: Commit, advance: Callable[[int], None]) -> Checkpoint:
        stamp = stamp_of(source) if is_step(source) or source.is_file() else None
        with Writer(
            self.store, run=commit.run, compress=self.compress, limits=_LIMITS, progress=advance
        ) as writer:
            imported = read_source(source, writer)
            return commit_imported(writer, source, imported, commit, self.files, stamp)

    def save_steps(self, folder: Path, steps: Steps, commit: Commit) -> Checkpoint:
        """Import the steps in order. The caller's tags and metrics go to the last one."""
        if commit.step is not None:
            raise InvalidInput(
                f"{folder} is a folder of steps, which keep their own numbers; leave out the step, "
                f"or name one of them, such as {steps.sources[max(steps.sources)]}"
            )
        run, last = commit.run, max(steps.sources)
        present = every_item(lambda after: self.store.checkpoints(run, after))
        due, passed = due_steps(steps.sources, present)
        if last in passed:
            raise Conflict(f"{run} is past step {last}, the last in {folder}; name another run")
        if last not in due and (commit.tags or commit.metrics or commit.meta):
            due.append(last)
        by_step = {checkpoint.step: checkpoint for checkpoint in present}
        best = None if steps.best is None or steps.best in due else by_step.get(steps.best)
        if best and trainer.BEST_MODEL not in best.tags:
            by_step[best.step] = self.store.tag(Ref(run, best.step), trainer.BEST_MODEL)
        with progress(
            f"importing {folder.name}", _size([steps.sources[s] for s in due])
        ) as advance:
            for step in due:
                own = commit if step == last else replace(commit, tags=(), metrics={})
                tags = (*own.tags, trainer.BEST_MODEL) if step == steps.best else own.tags
                own = replace(own, step=step, tags=tuple(dict.fromkeys(tags)))
                with self.fetched(steps.sources[step]):
                    by_step[step] = self.save(steps.sources[step], own, advance)
        behind = {steps.sources[step].name: f"{run} is past this step" for step in passed}
        _name_left_out(folder, steps.left_out | behind)
        return by_step[last]


def _size(sources: Iterable[Path]) -> int:
    """Add up the bytes on disk, as an estimate for the progress bar."""
    files: list[Path] = []
    for source in sources:
        if source.is_dir():
            files += source.rglob("*")
        else:
            files += shards_of(source) if is_index(source.name) else [source]
    return sum(file.stat().st_size for file in files if file.is_file())


def _name_left_out(source: Path, left_out: Mapping[str, str]) -> None:
    if left_out:
        named = [f"{name!r} ({what})" for name, what in sorted(left_out.items())[:_NAMES_LOGGED]]
        more = f", and {len(left_out) - len(named)} more" * (len(left_out) > len(named))
        _log.warning("Left out of %s: %s%s", source, ", ".join(named), more)
