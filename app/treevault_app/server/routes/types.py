"""The server's descriptions of types, for bodies that only name them."""

from typing import Annotated

from fastapi import Path, Response

from treevault_app.server.auth.roles import needs
from treevault_app.server.http.errors import Problem
from treevault_app.server.http.replies import JsonReply
from treevault_app.server.http.routing import After, Limit, Repo, api_router
from treevault_schemas import api
from treevault_schemas.errors import Conflict, UnknownType
from treevault_schemas.tree.types import (
    BUILT_IN,
    check_type_name,
    decode_description,
    describe,
    encode_description,
)

router = api_router("types")

NameInPath = Annotated[str, Path(description="The type name.", examples=["demo.State"])]


@router.get("/v1/types", response_model=api.Descriptions)
@needs("read")
def list_types(repository: Repo, after: After = None, limit: Limit = 1000) -> Response:
    """List the descriptions by name, the built-in ones included."""
    types = {**repository.types(), **BUILT_IN}
    names = sorted(name for name in types if name > (after or ""))
    items = [
        {"name": name, **encode_description(types[name]), "built_in": name in BUILT_IN}
        for name in names[:limit]
    ]
    return JsonReply({"items": items, "next": names[limit - 1] if names[limit:] else None})


@router.get("/v1/types/{name:path}", response_model=api.Description)
@needs("read")
def get_type(repository: Repo, name: NameInPath) -> Response:
    """Get the description of one type."""
    try:
        return JsonReply(encode_description(describe(name, repository.types())))
    except UnknownType as error:
        raise Problem(404, error.code, str(error)) from None


@router.put("/v1/types/{name:path}", response_model=api.Description)
@needs("write")
def put_type(repository: Repo, name: NameInPath, given: api.Description) -> Response:
    """Describe a type, or replace its description. Saved checkpoints keep their own."""
    description = decode_description(dict(given))
    if name not in BUILT_IN:
        repository.put_type(check_type_name(name), description)
    elif description != BUILT_IN[name]:
        raise Conflict(f"the built-in type {name!r} cannot be described otherwise")
    return JsonReply(encode_description(description))
