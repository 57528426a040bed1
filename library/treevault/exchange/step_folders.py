"""A folder of steps: which checkpoints it has, and which of them a run still lacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from treevault.exchange import trainer
from treevault.exchange.flax_msgpack import flax_steps
from treevault.exchange.imported import is_litter
from treevault.exchange.models.file_names import PIPELINE, safetensors_name
from treevault.exchange.orbax import is_orbax, orbax_steps
from treevault.transfer.files import files_under
from treevault_schemas.chunks.chunk import hash_of
from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.checkpoints import Checkpoint

STAMP = "import_stamp"
"""The key of a checkpoint's meta by which a later import knows that its folder has not changed."""


@dataclass(frozen=True)
class Steps:
    sources: dict[int, Path]
    """Each finished checkpoint, in the order of the steps."""
    left_out: dict[str, str]
    best: int | None = None


def steps_in(folder: Path) -> Steps | None:
    if not folder.is_dir() or is_orbax(folder) or trainer.is_trainer_step(folder):
        return None
    sources, unfinished = trainer.trainer_steps(folder)
    best = trainer.best_step(trainer.read_state(sources[max(sources)])) if sources else None
    if not sources:
        sources, more = orbax_steps(folder)
        sources, unfinished = flax_steps(folder) | sources, unfinished + more
    if not sources:
        if unfinished and not any(_is_model(entry.name) for entry in folder.iterdir()):
            raise InvalidInput(
                f"{folder} has no finished step: {min(unfinished).name} lacks the Trainer's "
                f"{trainer.STATE} or Orbax's commit"
            )
        return None
    left_out = {}
    for entry in sorted(set(folder.iterdir()) - set(sources.values())):
        name = entry.name + "/" * entry.is_dir()
        if entry in unfinished:
            left_out[name] = "unfinished"
        elif _is_model(name):
            left_out[name] = "no step; steps=False or --no-steps imports this model"
        elif name != "metadata/" and not is_litter(entry.name):
            left_out[name] = "no step"
    return Steps(dict(sorted(sources.items())), left_out, best)


def _is_model(name: str) -> bool:
    return name == PIPELINE or safetensors_name(name) is not None


def due_steps(
    sources: Mapping[int, Path], present: Sequence[Checkpoint]
) -> tuple[list[int], list[int]]:
    """List the steps that are new or have changed, and apart from them those that the run is past.

    An earlier step would become the run's latest, and retention may have removed it on purpose.
    """
    stamps = {checkpoint.step: checkpoint.meta.get(STAMP) for checkpoint in present}
    highest = max(stamps, default=-1)
    passed = [step for step in sources if step < highest and step not in stamps]
    due = [
        step
        for step, source in sources.items()
        if step > highest or (step in stamps and stamps[step] != stamp_of(source))
    ]
    return due, passed


def stamp_of(source: Path) -> str:
    """Hash the names, sizes and times of a step's files, without reading them."""
    files = files_under(source) if source.is_dir() else {"": source}
    files.pop(trainer.NOTE, None)
    marks = [
        (name, (stat := file.stat()).st_size, stat.st_mtime_ns) for name, file in files.items()
    ]
    return hash_of(ascii(marks).encode())[:16]
