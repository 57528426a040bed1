"""The server's settings. Each is also a variable: `max_nodes` is TREEVAULT_MAX_NODES."""

import re
from functools import cached_property
from ipaddress import ip_address
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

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

DEFAULT_PORT = 8700


def _whole_size(given: object) -> object:
    """Refuse a size that pydantic would misread, such as "2,5TB", which it takes for 2 bytes."""
    if not re.fullmatch(r"\s*[0-9]*\.?[0-9]+\s*([kKMmGgTtPp]i?[Bb]?|B)?\s*", str(given)):
        raise ValueError("a size is a number with a unit, such as 2TB, 1.5GB or 256MiB")
    return given


def _plain_prefix(given: str) -> str:
    prefix = f"/{given.strip('/')}".rstrip("/")
    if not PREFIX.fullmatch(prefix):
        raise ValueError("a prefix is a plain path, such as /vault")
    return prefix


def _secure_url(given: str) -> str:
    parts = urlsplit(given)
    if not parts.hostname or not (
        parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname))
    ):
        raise ValueError("an issuer is an https:// URL, since its keys decide who gets in")
    return given


def _own_port(given: object) -> object:
    """Ignore the TREEVAULT_PORT=tcp://… that Kubernetes sets for a Service named treevault."""
    return DEFAULT_PORT if str(given).startswith("tcp://") else given


IssuerUrl = Annotated[str, AfterValidator(_secure_url)]
Token = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[ -~]+$")]
Size = Annotated[ByteSize, BeforeValidator(_whole_size), Field(gt=0, lt=2**63)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TREEVAULT_", env_ignore_empty=True)

    data: str = "checkpoints"
    direct: bool = False
    host: str = "127.0.0.1"
    port: Annotated[int, BeforeValidator(_own_port)] = Field(DEFAULT_PORT, ge=0, le=65535)
    workers: PositiveInt = 1
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    token: Token | None = Field(None, repr=False)
    read_token: Token | None = Field(None, repr=False)
    allowed_hosts: str = ""
    prefix: Annotated[str, AfterValidator(_plain_prefix)] = ""
    ssl_certfile: FilePath | None = None
    ssl_keyfile: FilePath | None = None

    oidc_issuer: IssuerUrl | None = None
    oidc_audience: str | None = None
    oidc_rules: FilePath | None = None
    oidc_client_id: str | None = None
    oidc_client_secret: Token | None = Field(None, repr=False)
    oidc_scopes: str = "openid email profile"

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
        if self.direct and "://" not in self.data:
            raise ValueError("direct needs a bucket as data, since only a bucket has signed URLs")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile needs ssl_certfile")
        oidc = self.oidc_issuer, self.oidc_audience
        if any((*oidc, self.oidc_rules, self.oidc_client_id)) and not all(oidc):
            raise ValueError("OIDC needs both oidc_issuer and oidc_audience")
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
        return not is_loopback(self.host) or bool(
            self.public_names or self.read_token or self.oidc_issuer
        )


def read_settings(**given: Any) -> Settings:
    """Take each setting from `given` unless it is None, else from its variable or its default."""
    given = {name: str(value) for name, value in given.items() if value is not None}
    try:
        return Settings(**given)
    except ValidationError as error:
        raise InvalidInput(f"bad settings: {describe_faults(error)}") from None


def describe_faults(error: ValidationError) -> str:
    """Name each fault but not its value, which may be a token and which pydantic would show."""
    faults = [": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors()]
    return "; ".join(faults).replace("Value error, ", "")


def is_loopback(host: str) -> bool:
    """
    >>> [is_loopback(host) for host in ("localhost", "::1", "0.0.0.0", "127.0.0.1.example.com")]
    [True, True, False, False]
    """
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
