"""The named tokens of a project, or of the root."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from fastapi import Path, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from treevault_app.server.auth.authorize import caller_of, key_of, project_of, service_of
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.routing import api_router
from treevault_app.server.projects.tokens import LONGEST_LIFE, Token, TokenRole
from treevault_schemas.errors import Forbidden

router = api_router("service")


NameInPath = Annotated[str, Path(description="The token's name.", examples=["ci"])]


class Rotation(BaseModel):
    model_config = ConfigDict(extra="forbid")
    overlap: int = Field(
        strict=True,
        ge=0,
        le=LONGEST_LIFE.total_seconds(),
        description="Seconds for which the old secret stays valid.",
    )


class NewToken(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str = Field(examples=["ci"])
    role: TokenRole
    expires_in: int | None = Field(
        None, strict=True, gt=0, le=LONGEST_LIFE.total_seconds(), description="Seconds from now."
    )


@dataclass(frozen=True)
class CreatedToken(Token):
    token: str


class Tokens(BaseModel):
    items: list[Token]


@router.get("/v1/tokens")
@needs("admin")
def list_tokens(
    request: Request,
    all: Annotated[bool, Query(description="Of the root and of every project.")] = False,
) -> Tokens:
    """List the tokens by name, each with its last use to within 15 minutes."""
    service = service_of(request)
    if all and not caller_of(request).may("service"):
        raise Forbidden("only the server's TREEVAULT_TOKEN may list every project's tokens")
    return Tokens(items=service.all_tokens() if all else service.tokens(project_of(request)))


@router.post("/v1/tokens", status_code=201)
@needs("admin")
def create_token(request: Request, reply: Response, new: NewToken) -> CreatedToken:
    """Create a token. Only this reply holds it: the server keeps just its hash."""
    life = timedelta(seconds=new.expires_in) if new.expires_in else None
    token, secret = service_of(request).create_token(
        caller_of(request).name, project_of(request), new.name, new.role, life, key_of(request)
    )
    reply.headers["cache-control"] = "no-store"
    return CreatedToken(**vars(token), token=secret)


@router.post("/v1/tokens/{name}/rotate")
@needs("admin")
def rotate_token(
    request: Request, reply: Response, name: NameInPath, rotation: Rotation
) -> CreatedToken:
    """Give the token a new secret. If the token expires, its life starts again."""
    overlap = timedelta(seconds=rotation.overlap)
    token, secret = service_of(request).rotate_token(
        caller_of(request).name, project_of(request), name, overlap, key_of(request)
    )
    reply.headers["cache-control"] = "no-store"
    return CreatedToken(**vars(token), token=secret)


@router.delete("/v1/tokens/{name}", status_code=204)
@needs("admin")
def revoke_token(request: Request, name: NameInPath) -> None:
    """Revoke the token. It stops working on every replica within 5 seconds."""
    service_of(request).revoke_token(caller_of(request).name, project_of(request), name)
