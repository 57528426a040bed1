"""A checkpoint as a vault describes it, and the commit that asks for one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar, NamedTuple

from treevault_schemas.errors import TooLarge
from treevault_schemas.runs.labels import check_labels
from treevault_schemas.runs.refs import (
    SAVE_DIGITS,
    Ref,
    check_run,
    check_step,
    check_tag,
    parse_ref,
)

MAX_PARENTS = 1000


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """One saved step of a run. Every call that takes a ref takes a Checkpoint too."""

    run: str
    step: int
    tags: tuple[str, ...]
    metrics: Mapping[str, float]
    meta: Mapping[str, Any]
    created: datetime
    nbytes: int
    """The bytes of the arrays, with tied arrays counted once."""
    new_bytes: int
    """The bytes that this save added to the repository, for arrays and files."""
    id: str
    """Names the content. The first half names the save, and stays when files are added."""
    sequence: int = 0
    """The place in the order of commits. A run's latest checkpoint has the highest."""
    parents: tuple[str, ...] = ()
    """The refs of the checkpoints that this one was made from, by their runs' present names.
    If another checkpoint has taken a parent's step, the ref is pinned and loads nothing."""
    descent: tuple[str, ...] = ()
    """The refs of the run's ancestors, nearest first."""
    source: str | None = None
    """For a copy, the id of the repository that it was copied from."""
    ancestor_ids: tuple[str, ...] = ()
    """The ids of the saves that `parents` and then `descent` mean."""
    thinned: tuple[str, ...] = ()
    """The paths of the subtrees that retention has dropped from this checkpoint."""
    source_run: str | None = None
    """For a copy, the id of the run that it was copied from."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    """Warnings for the user. Only the replies of `save` and `set_retention` have any."""

    computed: ClassVar = ("ref", "parent")

    @property
    def ref(self) -> str:
        """The run and the step, such as "gpt2@400"."""
        return f"{self.run}@{self.step}"

    @property
    def pinned(self) -> str:
        """The ref with this save's id added, so that it never names a later save at that step."""
        return f"{self.ref}@{self.id[:SAVE_DIGITS]}"

    @property
    def parent(self) -> str | None:
        """The first of `parents`, or None."""
        return self.parents[0] if self.parents else None


@dataclass(frozen=True, slots=True)
class Commit:
    """The run, step and labels of a save. They are checked when it is made."""

    run: str
    step: int | None = None
    """None means the highest plus one, or 0 in a new run."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    meta: Mapping[str, Any] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    overwrite: bool = False
    force: bool = False
    parents: tuple[str, ...] = ()
    """The refs of the checkpoints that it was made from."""
    attach: bool = False
    """Add the content's files to the checkpoint at `step`, whose tree stays as it is."""
    original: Checkpoint | None = None
    """The checkpoint that this is a copy of, whose id, time, sequence and descent it keeps."""
    replaces: str | None = None
    """The id of the checkpoint that the caller saw at `step`. Any other, or none, is a Conflict."""
    undoable: bool = False
    """Put in the trash what retention removes at this save, since another rank may dispute it."""

    def __post_init__(self) -> None:
        check_run(self.run)
        if self.step is not None or self.attach:
            check_step(self.step)  # type: ignore[arg-type]
        for tag in self.tags:
            check_tag(tag)
        if len(self.parents) > MAX_PARENTS:
            raise TooLarge(f"a checkpoint has at most {MAX_PARENTS} parents")
        for parent in self.parents:
            parse_ref(parent)
        check_labels(self.metrics, self.meta, self.tags)


def as_ref(ref: str | Checkpoint) -> Ref:
    """Read a ref. A Checkpoint means that very save, and never another one at its step."""
    return parse_ref(ref.pinned if isinstance(ref, Checkpoint) else ref)


class Plan(NamedTuple):
    """What an upload is for. A full disk purges the trash only for a save that then succeeds."""

    size: int
    """The most bytes that this process will put."""
    commit: Commit
