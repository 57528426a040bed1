"""What a failure of an object store means. `Unavailable` is the one that is worth a retry."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from obstore import exceptions

from treevault_schemas.errors import (
    Forbidden,
    RepositoryError,
    StorageFull,
    TreevaultError,
    Unavailable,
    Unreadable,
)

_NO_BUCKET = {"NoSuchBucket", "ContainerNotFound"}
_REFUSED = {"AccessDenied", "ExpiredToken", "InvalidToken"}
_ARCHIVED = {"InvalidObjectState", "BlobArchived", "BlobBeingRehydrated"}
_OTHER_REGION = {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException"}
_PASSING = re.compile(
    "Throttl|LimitExceeded|ThroughputExceeded|TooManyRequests|SlowDown|RequestTimeout"
    "|PriorRequestNotComplete|TransactionInProgress|InternalError|ServiceUnavailable"
)
"""Matches each code that botocore retries whatever the status is."""


def is_absent_file(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError) and _code(error) not in _NO_BUCKET


def is_race(error: Exception) -> bool:
    """True if S3 turned a conditional write away because another was under way."""
    return _code(error) == "ConditionalRequestConflict"


def is_wrong_region(error: Exception) -> bool:
    """True if S3 may mean that the bucket is in another region. A reply to a HEAD has no code."""
    code = _code(error)
    return _is_redirect(error) or code in _OTHER_REGION or (_status(error) == 400 and not code)


def translate(location: str, key: str, error: Exception) -> TreevaultError:
    """Go by obstore's class, and for its generic class by the reply's status and code."""
    status, code = _status(error), _code(error)
    if code in _ARCHIVED:
        return Unreadable(
            f"{location}/{key} is in an archive storage class ({code}); restore it to read it"
        )
    message = describe(location, error)
    if status == 507 or "Quota" in code:
        return StorageFull(message)
    if _PASSING.search(code) or "provider: TransportError" in message:  # Google's token server.
        return Unavailable(message)
    refused = exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
    if isinstance(error, refused) or status in (401, 403) or code in _REFUSED:
        return Forbidden(message)
    if status in (408, 409, 429) or (status >= 500 and status != 501):
        return Unavailable(message)
    unanswered = not (status or code or _is_redirect(error))
    if unanswered and isinstance(error, exceptions.GenericError):
        return Unavailable(message)
    return RepositoryError(message)


def describe(location: str, error: Exception) -> str:
    """Leave out the reply's body, which may echo a token, and the URL's query, which may be one."""
    said = re.sub(r"\?\S*", "", _text(error).partition("<")[0]).rstrip(": \ufeff")
    code = _code(error)
    return f"{location}: {said}" + (f" ({code})" if code not in said else "")


@contextmanager
def spool_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Not StorageFull, which says that removing checkpoints would help.
        raise RepositoryError(
            f"{tempfile.gettempdir()} cannot hold a file on its way to the bucket: "
            f"{error.strerror}; set TMPDIR to another folder"
        ) from None


def _text(error: Exception) -> str:
    return " ".join(str(error).partition("Debug source")[0].split())


def _is_redirect(error: Exception) -> bool:
    return "received redirect" in _text(error).lower()


def _status(error: Exception) -> int:
    found = re.search(r"status(?: code)?:? (\d{3})", _text(error))
    return int(found[1]) if found else 0


def _code(error: Exception) -> str:
    """Find the store's own name for the failure, in a reply or in one row of a bulk delete's."""
    found = re.search(r"(?:<Code>|\(code: )([\w.]+)", _text(error))
    return found[1] if found else ""
