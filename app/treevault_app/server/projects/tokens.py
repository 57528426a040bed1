"""Named tokens. Each is a setting of its project's repository, which holds only its hash."""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from hmac import compare_digest
from typing import Literal, get_args

from treevault_app.server.urls import PROJECT_NAME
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
from treevault_storage.settings import Settings

TokenRole = Literal["read", "save", "write", "admin"]

NAME = re.compile(r"(?!TREEVAULT_)[A-Za-z0-9][\w.@-]{0,63}", re.ASCII)
SECRET = re.compile(
    rf"tv\.(?P<project>{PROJECT_NAME.pattern}|)\.(?P<name>{NAME.pattern})\.[0-9a-f]{{48}}", re.ASCII
)
"""A token says whose it is, so one look finds its hash, and a scanner can find it in a file."""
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
    """Cut the random part off each token, such as one that was pasted in place of a name."""
    return SECRET.sub(r"tv.\g<project>.\g<name>.***", text)


def list_tokens(settings: dict[str, Json], project: str) -> list[Token]:
    """List by name the tokens among the settings of `FOLDER` that were not revoked."""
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
    secret, now = f"tv.{project}.{name}.{secrets.token_hex(24)}", datetime.now(UTC)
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

    def create(settings: Settings) -> None:
        earlier = settings.get(FOLDER + name)
        taken = earlier and not earlier["revoked"]
        if taken and not (key and earlier["key"] == record["key"] and not earlier["last_used"]):
            raise Conflict(f"a token named {name!r} exists; revoke it, or choose another name")
        settings.put(FOLDER + name, record)
        if not taken:
            settings.event("token_created", name=name, role=role, expires=record["expires"])

    repository.change_settings(create)
    return _decode(record, project), secret


def revoke_token(repository: Repository, name: str) -> None:
    """Revoke the token. Revoking it again changes nothing."""

    def revoke(settings: Settings) -> None:
        record = NAME.fullmatch(name) and settings.get(FOLDER + name)
        if not record:
            names = [known.removeprefix(FOLDER) for known in settings.list(FOLDER)]
            shown = without_secrets(name)
            raise NotFound(f"there is no token named {shown!r:.100}{did_you_mean(shown, names)}")
        if not record["revoked"]:
            settings.put(FOLDER + name, {**record, "revoked": True})
            settings.event("token_revoked", name=name, role=record["role"])

    repository.change_settings(revoke)


def use_token(repository: Repository, project: str, name: str, secret: str) -> Token | None:
    """Return the token and note its use, or None if the secret is wrong."""
    record = repository.setting(FOLDER + name)
    if not (record and compare_digest(record["hash"], _hash(secret))):
        return None
    token, now = _decode(record, project), datetime.now(UTC)
    if record["revoked"]:
        raise Unauthorized(f"the token {name!r} was revoked")
    if token.expires and token.expires <= now:
        raise Unauthorized(f"the token {name!r} expired at {token.expires:%Y-%m-%d %H:%M} UTC")

    def note_use(settings: Settings) -> None:
        if settings.get(FOLDER + name) == record:
            settings.put(FOLDER + name, {**record, "last_used": now.isoformat()})

    # Each note is a write to the log, and a repository that takes none must still be readable.
    if not token.last_used or now - token.last_used > _USE_NOTED_EVERY:
        with suppress(TreevaultError):
            repository.change_settings(note_use)
    return token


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
