"""What users name: vaults, runs, tags and steps, and the refs made of them."""

import re
from typing import NamedTuple

from treevault_schemas.errors import InvalidInput

MAX_STEP = 2**63 - 1
LATEST, BEST = "latest", "best"
SAVE_DIGITS = 16
"""This many digits of a checkpoint's id name its save. The rest change with its content."""
_NUMBER = re.compile(r"[+-]?[0-9]+")
_ID = re.compile(r"[0-9a-f]{16,32}")


class Ref(NamedTuple):
    run: str
    at: int | str = LATEST
    """A step, a tag, `latest`, `best`, or the best by any metric: `min:loss`, `max:accuracy`.

    A pinned ref adds `@<id>`, and means the checkpoint there only if its id starts with that.
    """

    def unpinned(self) -> tuple["Ref", str]:
        """Split off the id, which is "" unless the ref is pinned.

        >>> parse_ref("gpt2@100@0123456789abcdef").unpinned()
        (Ref(run='gpt2', at=100), '0123456789abcdef')
        """
        if isinstance(self.at, int) or "@" not in self.at:
            return self, ""
        at, _, id = self.at.partition("@")
        return make_ref(self.run, at), id

    def __str__(self) -> str:
        return self.run if self.at == LATEST else f"{self.run}@{self.at}"


def parse_ref(text: str) -> Ref:
    """Read `run`, `run@100`, `run@tag` or the pinned `run@100@<id>`.

    >>> parse_ref("gpt2@100"), parse_ref("gpt2")
    (Ref(run='gpt2', at=100), Ref(run='gpt2', at='latest'))
    """
    if not isinstance(text, str):
        raise InvalidInput(f"a ref is a string such as 'run@100', not {type(text).__name__}")
    run, separator, at = text.partition("@")
    return make_ref(run, at if separator else LATEST)


def parse_checkpoint_ref(text: str) -> Ref:
    """Read a ref that is to be deleted, where a bare name could be taken to mean the whole run."""
    ref = parse_ref(text)
    if "@" not in text:
        raise InvalidInput(
            f"{text!r} is a whole run; name a checkpoint, such as {text}@latest, or use delete_run"
        )
    return ref


def make_ref(run: str, at: str) -> Ref:
    """Check a run's name and what follows its `@`, and join them into a ref."""
    check_run(run)
    place, _, id = at.partition("@")
    if _ID.fullmatch(id):
        return Ref(run, f"{make_ref(run, place).at}@{id}")
    if _NUMBER.fullmatch(_check_name(at, "step or tag")):
        return Ref(run, check_step(int(at)))
    return Ref(run, at)


def check_ref(ref: Ref) -> Ref:
    if isinstance(ref.at, str):
        return make_ref(ref.run, ref.at)
    return Ref(check_run(ref.run), check_step(ref.at))


def is_url(location: str) -> bool:
    """Whether a vault's location is a server."""
    return location.lower().startswith(("http://", "https://"))


def check_run(name: str) -> str:
    return _check_name(name, "run name")


def check_tag(name: str) -> str:
    if _NUMBER.fullmatch(_check_name(name, "tag")) or name in (LATEST, BEST):
        raise InvalidInput(
            f"{name!r} cannot be a tag: in a ref, numbers, 'latest' and 'best' mean other things"
        )
    return name


def check_step(step: int) -> int:
    if type(step) is not int or not 0 <= step <= MAX_STEP:
        raise InvalidInput("a step is a whole number from 0 to 2**63 - 1")
    return step


def _check_name(name: str, what: str) -> str:
    if not (
        isinstance(name, str)
        and 1 <= len(name) <= 200
        and name.isprintable()
        and "/" not in name
        and "@" not in name
        and name not in (".", "..")
    ):
        raise InvalidInput(
            f"{name!r:.220} cannot be a {what}: use 1 to 200 printable characters, "
            "without '/' or '@', and not '.' or '..'"
        )
    return name
