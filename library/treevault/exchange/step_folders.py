"""A folder of steps: which checkpoints it has, and which of them a run still lacks."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from treevault.exchange import trainer
from treevault.exchange.detect import LIGHTNING_REST, lightning_step
from treevault.exchange.imported import is_litter
from treevault.exchange.jax_tools.flax_msgpack import flax_steps
from treevault.exchange.jax_tools.orbax_reader import is_orbax, orbax_steps
from treevault.exchange.models.file_names import PIPELINE, safetensors_name
from treevault.exchange.pickles import deepspeed
from treevault.exchange.pickles.dcp_reader import METADATA as DCP_METADATA
from treevault.exchange.pickles.dcp_reader import is_dcp
from treevault.exchange.pickles.torch_file import read_torch
from treevault.exchange.suffixes import step_in_name
from treevault.transfer.files import files_under
from treevault_schemas.chunks.chunk import hash_of
from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.checkpoints import Checkpoint

STAMP = "import_stamp"
"""The meta key with a hash of the source's file times, which lets a later import skip the step."""

Fetched = Callable[[Path], AbstractContextManager[object]]
"""Makes the bytes of a file or folder local for the length of a block."""


@dataclass(frozen=True)
class Steps:
    sources: dict[int, Path]
    """Each finished checkpoint, in the order of the steps."""
    left_out: dict[str, str]
    best: int | None = None


def is_step(folder: Path) -> bool:
    """Whether the folder is one checkpoint of a training, and so no folder of steps."""
    checks = (
        is_orbax,
        is_dcp,
        trainer.is_trainer_step,
        trainer.is_accelerate_step,
        deepspeed.is_tag,
    )
    return folder.is_dir() and any(check(folder) for check in checks)


def steps_in(folder: Path, fetched: Fetched) -> Steps | None:
    if not folder.is_dir() or is_step(folder):
        return None
    has_model = any(_is_model(entry.name) for entry in folder.iterdir())
    sources, unfinished = trainer.trainer_steps(folder)
    best = trainer.best_step(trainer.read_state(sources[max(sources)])) if sources else None
    if not sources:
        sources, more = orbax_steps(folder)
        sources, unfinished = flax_steps(folder) | sources, unfinished + more
    if not sources:
        sources, more = _torch_steps(folder)
        unfinished += more
    if not (sources or has_model):  # A model's folder may have a .ckpt as another copy.
        sources = _lightning_steps(folder, fetched)
    if not sources:
        if unfinished and not has_model:
            raise InvalidInput(
                f"{folder} has no finished step: {min(unfinished).name} lacks the file that its "
                f"writer adds last, such as the Trainer's {trainer.STATE}"
            )
        return None
    _check_order(folder, sources)
    left_out = {}
    for entry in sorted(set(folder.iterdir()) - set(sources.values())):
        name = entry.name + "/" * entry.is_dir()
        if entry in unfinished:
            left_out[name] = "unfinished"
        elif _is_model(name):
            left_out[name] = "no step; steps=False or --no-steps imports this model"
        elif name not in ("metadata/", deepspeed.LATEST) and not is_litter(entry.name):
            left_out[name] = "no step"
    return Steps(dict(sorted(sources.items())), left_out, best)


def _check_order(folder: Path, sources: Mapping[int, Path]) -> None:
    """Refuse steps that start again, as in each epoch: the highest would not be the newest."""
    names = [sources[step].name for step in sorted(sources)]
    for lower, higher in pairwise(filter(_counters, names)):
        if _counters(lower) > _counters(higher):
            raise InvalidInput(
                f"{folder} has {lower} and {higher}, whose numbers disagree on which is newer; "
                "import each by itself, with a step that counts from the start of the training"
            )


def _counters(name: str) -> list[int]:
    """Read a name's epoch, and the whole numbers before its step. A fraction is a metric."""
    before = re.findall(r"(?<![\d.])\d+(?!\.?\d)", name.rpartition("step")[0])
    return [int(number) for number in re.findall(r"epoch[-_=]?(\d+)", name) + before]


def _torch_steps(folder: Path) -> tuple[dict[int, Path], list[Path]]:
    """List the numbered folders of DCP, Accelerate and DeepSpeed, and the unfinished ones."""
    steps: dict[int, Path] = {}
    unfinished, series = [], set()
    for entry in sorted(folder.iterdir()):
        step = step_in_name(entry.name)
        if step is None or entry.suffix == ".ckpt" or not is_step(entry):
            continue
        if is_dcp(entry) and not (entry / DCP_METADATA).exists():
            unfinished.append(entry)
            continue
        series.add(re.split(r"\d", entry.name)[0])
        if steps.setdefault(step, entry) != entry or len(series) > 1:
            raise InvalidInput(
                f"{folder} has several series of steps, such as {entry.name} and "
                f"{min(steps.values()).name}; import each step by its own folder"
            )
    return steps, unfinished


def _lightning_steps(folder: Path, fetched: Fetched) -> dict[int, Path]:
    """List Lightning's checkpoints. `last.ckpt` counts only if no other file has its step."""
    steps: dict[int, Path] = {}
    for entry in sorted(folder.glob("[!.]*.ckpt"), key=lambda e: (e.name.startswith("last"), e)):
        step, file = step_in_name(entry.name), entry / LIGHTNING_REST if entry.is_dir() else entry
        if step is None and file.is_file():
            with fetched(file):
                step = lightning_step(read_torch(file))
        if step is None or not file.is_file():
            continue
        # Lightning adds -v1 to a name that an earlier training in this folder has taken.
        names = steps.setdefault(step, entry).stem, entry.stem
        if steps[step] != entry and any(re.fullmatch(r"(?!last).*-v\d+", name) for name in names):
            raise InvalidInput(
                f"{folder} has step {step} from several trainings ({' and '.join(names)}); "
                "import each file by itself"
            )
    return steps


def _is_model(name: str) -> bool:
    return name == PIPELINE or safetensors_name(name) is not None


def due_steps(
    sources: Mapping[int, Path], present: Sequence[Checkpoint]
) -> tuple[list[int], list[int]]:
    """Return the steps to import, and the missing steps that lie below the run's highest.

    Such a step is skipped: it would become the run's latest, and retention may have removed it.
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
