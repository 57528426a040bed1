"""The exception tree. Each class holds its stable code, its HTTP status and its exit code."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from itertools import islice
from typing import ClassVar, Self

_PLACES_SHOWN = 200
_PATH_SHOWN, _LINE_SHOWN = 400, 4000

BY_CODE: dict[str, type["TreevaultError"]] = {}


class TreevaultError(Exception):
    """The base class of every error that treevault raises.

    `path` is the first place in the tree at fault. `option` names the argument that would lift a
    refusal, such as "force"; the message then gives its advice after the last semicolon.
    """

    code: ClassVar[str] = "error"
    status: ClassVar[int] = 500
    exit_code: ClassVar[int] = 1

    def __init__(self, message: str, *, path: str | None = None, option: str | None = None) -> None:
        if len(message) > _LINE_SHOWN:
            message = "\n".join(shorten(line, _LINE_SHOWN) for line in message.split("\n"))
        super().__init__(message)
        self.path, self.option = path, option

    def __init_subclass__(cls) -> None:
        BY_CODE.setdefault(cls.code, cls)

    @classmethod
    def at(cls, path: str, cause: str) -> Self:
        """Make the error for one place in the tree.

        >>> print(InvalidInput.at("['w']", "300 does not fit int8"))
        ['w']: 300 does not fit int8
        """
        return cls(f"{shorten(path) or 'the root'}: {cause}", path=path)

    @classmethod
    def at_each(cls, headline: str, faults: Sequence[tuple[str, str]]) -> Self:
        """Make one error for several (path, cause) pairs.

        >>> print(TreeMismatch.at_each("gpt2@1 does not fit", [("['ema']", "not saved")]))
        gpt2@1 does not fit in 1 place:
          ['ema']  not saved
        """
        shown = [(shorten(path) or "the root", cause) for path, cause in faults[:_PLACES_SHOWN]]
        width = min(60, max(len(path) for path, _ in shown))
        lines = [f"{headline} in {len(faults)} place{'s' * (len(faults) > 1)}:"]
        lines += [f"  {path:<{width}}  {cause}" for path, cause in shown]
        if len(faults) > len(shown):
            lines.append(f"  and {len(faults) - len(shown)} more")
        return cls("\n".join(lines), path=faults[0][0])


class NotFound(TreevaultError):
    """There is no such run, step or tag. A job catches this on its first start."""

    code, status, exit_code = "not_found", 404, 3


class PathNotFound(TreevaultError):
    """The checkpoint has no such path.

    This is not a NotFound, so that a mistyped path does not make a job start from scratch.
    """

    code, status, exit_code = "path_not_found", 404, 3


class ProjectNotFound(TreevaultError):
    """The server has no such project.

    This is not a NotFound, so that a mistyped URL does not make a job start from scratch.
    """

    code, status, exit_code = "project_not_found", 404, 3


class InvalidInput(TreevaultError, ValueError):
    """An argument, a request's body or a file is not valid."""

    code, status, exit_code = "invalid_input", 422, 2


class Unsupported(InvalidInput):
    """A value could not come back exactly from a checkpoint, format or framework."""

    code = "unsupported"


class UnknownType(InvalidInput):
    """The registry has no type of this name."""

    code = "unknown_type"


class TreeMismatch(InvalidInput):
    """A checkpoint does not fit a template, a class or another checkpoint."""

    code = "tree_mismatch"


class TooLarge(InvalidInput):
    """The input is past a stated limit."""

    code, status = "too_large", 413


class Conflict(TreevaultError):
    """The step or name is taken, a tag protects the checkpoint, or what was seen has changed."""

    code, status, exit_code = "conflict", 409, 4


class MissingChunks(Conflict):
    """A commit names chunks that the repository lacks. Send them and commit again."""

    code = "missing_chunks"


class Damaged(TreevaultError):
    """Stored bytes are gone or fail their hash."""

    code, status, exit_code = "damaged", 500, 5


class Unauthorized(TreevaultError):
    """The token is absent or wrong."""

    code, status, exit_code = "unauthorized", 401, 6


class Forbidden(TreevaultError):
    """The token, host, origin or file system does not allow this."""

    code, status, exit_code = "forbidden", 403, 6


class Unavailable(TreevaultError):
    """The server or the bucket cannot be reached or is busy. Worth a retry."""

    code, status, exit_code = "unavailable", 503, 7


class StorageFull(TreevaultError):
    """No space is left. Earlier checkpoints are intact, and deleting still works."""

    code, status, exit_code = "storage_full", 507, 8


class RepositoryError(TreevaultError):
    """The repository cannot be used as it is: a newer format, a broken log, an I/O error."""

    code, status, exit_code = "repository_error", 500, 9


class Unreadable(RepositoryError):
    """Stored bytes exist but cannot be read now: an archived object, or a disk's read error."""

    code = "unreadable"


def shorten(text: str, length: int = _PATH_SHOWN) -> str:
    """Leave out the middle of a text that is too long to quote.

    >>> shorten("['model']['layers'][3]['weight']", 20)
    "['model'][…'weight']"
    """
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a hint to end a message with, or "" if no known word is close.

    >>> did_you_mean("gtp2", ["gpt2", "bert"])
    "; did you mean 'gpt2'?"
    """
    # Comparing takes quadratic time, so long words and long lists are cut short.
    candidates = [text for text in islice(known, 2000) if len(text) <= 400]
    close = get_close_matches(word[:200], candidates, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""
