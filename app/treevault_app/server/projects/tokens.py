"""Named tokens. A token is a setting of its project's repository, which keeps only a hash."""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Literal, get_args

from treevault.projects.registry import PROJECT_NAME
from treevault_schemas.errors import (
    Conflict,
    InvalidInput,
    NotFound,
    TreevaultError,
    Unauthorized,
    did_you_mean,
)
from treevault_schemas.tree.scalars import Json
from treevault_storage.repository import Repository
from treevault_storage.settings import StoredSettings

TokenRole = Literal["read", "save", "write", "admin"]

NAME = re.compile(r"(?!TREEVAULT_)[A-Za-z0-9][\w.@-]{0,63}", re.ASCII)
SECRET = re.compile(
    rf"tv\.(?P<project>{PROJECT_NAME.pattern}|)\.(?P<name>{NAME.pattern})\.[0-9a-f]{{48}}", re.ASCII
)
"""A secret names its project and token, so one lookup finds its hash, and scanners spot a leak."""
LONGEST_LIFE = timedelta(days=36500)
_USE_NOTED_EVERY = timedelta(minutes=15)
FOLDER = "token/"


@dataclass(frozen=True)
class Token:
    """What may be shown of a token. `project` is "" for the root."""

    name: str
    project: str
    role: TokenRole
    created: datetime
    expires: datetime | None
    last_used: datetime | None


def without_secrets(text: str) -> str:
    """Hide the random part of each secret in the text, such as a secret pasted as a name."""
    return SECRET.sub(r"tv.\g<project>.\g<name>.***", text)


def list_tokens(settings: dict[str, Json], project: str) -> list[Token]:
    """List the tokens that are not revoked, by name. `settings` are those below `FOLDER`."""
    records = sorted(settings.items())
    return [_decode(record, project) for _, record in records if not record["revoked"]]


def create_token(
    repository: Repository,
    project: str,
    name: str,
    role: TokenRole,
    life: timedelta | None,
    key: str | None = None,
) -> tuple[Token, str]:
    """Return the token and its secret. A repeat with the same `key` replaces the lost secret."""
    _check(name, role, life)
    secret, now = _new_secret(project, name), datetime.now(UTC)
    record = {
        "name": name,
        "role": role,
        "hash": _hash(secret),
        "created": now.isoformat(),
        "expires": life and (now + life).isoformat(),
        "last_used": None,
        "revoked": False,
        "key": key and _hash(key),
    }

    def create(settings: StoredSettings) -> None:
        earlier = settings.get(FOLDER + name)
        taken = earlier and not earlier["revoked"]
        if taken and not (key and earlier["key"] == record["key"] and not earlier["last_used"]):
            raise Conflict(f"a token named {name!r} exists; revoke it, or choose another name")
        settings.put(FOLDER + name, record)
        if not taken:
            settings.event("token_created", name=name, role=role, expires=record["expires"])

    repository.change_settings(create)
    return _decode(record, project), secret


def rotate_token(
    repository: Repository, project: str, name: str, overlap: timedelta, key: str | None = None
) -> tuple[Token, str]:
    """Give the token a new secret and a new life of the same length. Return the token and secret.

    Every older secret stays valid for at most `overlap`. A repeat with the same `key` replaces
    the secret whose reply was lost.
    """
    secret, now = _new_secret(project, name), datetime.now(UTC)

    def rotate(settings: StoredSettings) -> Json:
        record = _find(settings, name)
        if record["revoked"]:
            raise Conflict(f"the token {name!r} was revoked; create it again")
        if not (key and record["key"] == _hash(key)):
            old, until = _decode(record, project), now + overlap
            ends = {hash: min(end or until, until) for hash, end in _secrets(record).items()}
            record = record | {
                "older": {hash: end.isoformat() for hash, end in ends.items() if end > now},
                "created": now.isoformat(),
                "expires": old.expires and (now + (old.expires - old.created)).isoformat(),
                "key": key and _hash(key),
            }
            settings.event("token_rotated", name=name, role=old.role, until=until.isoformat())
        settings.put(FOLDER + name, record := record | {"hash": _hash(secret)})
        return record

    return _decode(repository.change_settings(rotate), project), secret


def revoke_token(repository: Repository, name: str) -> None:
    """Revoke the token. Revoking it again changes nothing."""

    def revoke(settings: StoredSettings) -> None:
        record = _find(settings, name)
        if not record["revoked"]:
            settings.put(FOLDER + name, {**record, "revoked": True})
            settings.event("token_revoked", name=name, role=record["role"])

    repository.change_settings(revoke)


def use_token(repository: Repository, project: str, name: str, secret: str) -> Token | None:
    """Return the token and note its use, or None if the secret is wrong."""
    record = repository.setting(FOLDER + name)
    if not record or _hash(secret) not in (ends := _secrets(record)):
        return None
    token, now = _decode(record, project), datetime.now(UTC)
    if record["revoked"]:
        raise Unauthorized(f"the token {name!r} was revoked")
    if (end := ends[_hash(secret)]) and end <= now:
        raise Unauthorized(f"the token {name!r} expired at {end:%Y-%m-%d %H:%M} UTC")

    def note_use(settings: StoredSettings) -> None:
        if settings.get(FOLDER + name) == record:
            settings.put(FOLDER + name, {**record, "last_used": now.isoformat()})

    # Noting a use writes to the log, so it is rare, and a read-only repository may refuse it.
    if not token.last_used or now - token.last_used > _USE_NOTED_EVERY:
        with suppress(TreevaultError):
            repository.change_settings(note_use)
    return token


def _find(settings: StoredSettings, name: str) -> Json:
    if record := NAME.fullmatch(name) and settings.get(FOLDER + name):
        return record
    names = [known.removeprefix(FOLDER) for known in settings.list(FOLDER)]
    shown = without_secrets(name)
    raise NotFound(f"there is no token named {shown!r:.100}{did_you_mean(shown, names)}")


def _new_secret(project: str, name: str) -> str:
    return f"tv.{project}.{name}.{secrets.token_hex(24)}"


def _secrets(record: Json) -> dict[str, datetime | None]:
    """Map the hash of each of the token's secrets to the time at which that secret expires."""
    ends = {**record.get("older", {}), record["hash"]: record["expires"]}
    return {hash: end and datetime.fromisoformat(end) for hash, end in ends.items()}


def _check(name: str, role: str, life: timedelta | None) -> None:
    if not NAME.fullmatch(name) or SECRET.search(name):
        raise InvalidInput(
            "a token's name has up to 64 letters, digits and _.@-, starts with a letter or a "
            "digit, and does not start with TREEVAULT_"
        )
    if role not in get_args(TokenRole):
        raise InvalidInput(f"a token's role is read, save, write or admin, not {role!r:.40}")
    if life is not None and not timedelta(0) < life <= LONGEST_LIFE:
        raise InvalidInput("a token expires after more than 0 seconds, and within 100 years")


def _hash(secret: str) -> str:
    # A secret has 192 random bits, so a slow hash would add nothing.
    return sha256(secret.encode()).hexdigest()


def _decode(record: Json, project: str) -> Token:
    times = [record[name] for name in ("created", "expires", "last_used")]
    created, expires, last_used = (text and datetime.fromisoformat(text) for text in times)
    return Token(record["name"], project, record["role"], created, expires, last_used)
