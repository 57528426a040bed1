"""The server's settings. Each is also a variable: `max_nodes` is TREEVAULT_MAX_NODES."""

import re
from functools import cached_property
from ipaddress import ip_address
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    FilePath,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from treevault_app.server.urls import PREFIX
from treevault_schemas.errors import InvalidInput
from treevault_schemas.limits import DEFAULT_LIMITS, Limits, MiB


def _whole_size(given: object) -> object:
    """Refuse what pydantic would read only the start of: it takes "2,5TB" for 2 bytes."""
    if not re.fullmatch(r"\s*[0-9]*\.?[0-9]+\s*([kKMmGgTtPp]i?[Bb]?|B)?\s*", str(given)):
        raise ValueError("a size is a number with a unit, such as 2TB, 1.5GB or 256MiB")
    return given


def _plain_prefix(given: str) -> str:
    prefix = f"/{given.strip('/')}".rstrip("/")
    if not PREFIX.fullmatch(prefix):
        raise ValueError("a prefix is a plain path, such as /vault")
    return prefix


Token = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[ -~]+$")]
Size = Annotated[ByteSize, BeforeValidator(_whole_size), Field(gt=0, lt=2**63)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TREEVAULT_", env_ignore_empty=True)

    data: str = "checkpoints"
    catalog: str | None = Field(None, repr=False)
    host: str = "127.0.0.1"
    port: int = Field(8700, ge=0, le=65535)
    workers: PositiveInt = 1
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    token: Token | None = Field(None, repr=False)
    read_token: Token | None = Field(None, repr=False)
    allowed_hosts: str = ""
    prefix: Annotated[str, AfterValidator(_plain_prefix)] = ""
    ssl_certfile: FilePath | None = None
    ssl_keyfile: FilePath | None = None

    # Trees are walked by recursion, which Python bounds.
    max_depth: int = Field(DEFAULT_LIMITS.depth, ge=1, le=128)
    max_nodes: PositiveInt = DEFAULT_LIMITS.nodes
    max_key_length: PositiveInt = DEFAULT_LIMITS.key_length
    max_json_bytes: Size = ByteSize(DEFAULT_LIMITS.json_bytes)
    max_manifest_bytes: Size = ByteSize(DEFAULT_LIMITS.manifest_bytes)
    max_checkpoint_bytes: Size = ByteSize(DEFAULT_LIMITS.checkpoint_bytes)

    max_uploads: PositiveInt = 8
    max_downloads: PositiveInt = 32
    blob_memory: Size = ByteSize(96 * MiB)
    tree_memory: Size = ByteSize(1200 * MiB)
    queue_seconds: PositiveFloat = 20
    stall_seconds: PositiveFloat = 60
    shutdown_seconds: PositiveInt = 60

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.read_token is not None and self.read_token == self.token:
            raise ValueError("read_token must differ from token")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile needs ssl_certfile")
        return self

    @cached_property
    def limits(self) -> Limits:
        return Limits(
            depth=self.max_depth,
            nodes=self.max_nodes,
            key_length=self.max_key_length,
            json_bytes=int(self.max_json_bytes),
            manifest_bytes=int(self.max_manifest_bytes),
            checkpoint_bytes=int(self.max_checkpoint_bytes),
        )

    @property
    def public_names(self) -> frozenset[str]:
        """The host names under which a proxy offers this server."""
        return frozenset(self.allowed_hosts.lower().replace(",", " ").split())

    @property
    def needs_token(self) -> bool:
        return not is_loopback(self.host) or bool(self.public_names or self.read_token)


def read_settings(**given: Any) -> Settings:
    """Take each setting from `given` unless it is None, else from its variable or its default."""
    given = {name: str(value) for name, value in given.items() if value is not None}
    try:
        return Settings(**given)
    except ValidationError as error:
        # Without the values, which pydantic's own message shows: one may be a token.
        faults = [": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors()]
        raise InvalidInput(
            f"bad settings: {'; '.join(faults)}".replace("Value error, ", "")
        ) from None


def is_loopback(host: str) -> bool:
    """
    >>> [is_loopback(host) for host in ("localhost", "::1", "0.0.0.0", "127.0.0.1.example.com")]
    [True, True, False, False]
    """
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
