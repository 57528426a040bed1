"""The router of the API, which refuses unknown input, and the parameters that routes share."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, get_origin

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response
from fastapi.routing import APIRoute

from treevault_app.server.auth.authorize import admit, repository_of
from treevault_app.server.auth.roles import declared_role
from treevault_app.server.http.bodies import media_type
from treevault_app.server.http.errors import PROBLEM_JSON, problem_of, wrong_media_type
from treevault_app.server.http.replies import JsonReply
from treevault_app.server.limits.concurrency import Capacity
from treevault_schemas.chunks.chunk import hash_of
from treevault_schemas.errors import InvalidInput, TreevaultError, did_you_mean
from treevault_schemas.json.strict import decode_text, parse_json
from treevault_schemas.limits import KiB
from treevault_schemas.runs.refs import Ref, make_ref
from treevault_schemas.tree.scalars import Json
from treevault_storage.repository import Repository

RunInPath = Annotated[str, Path(description="The run's name.", examples=["gpt2"])]
HoldInPath = Annotated[
    str,
    Path(
        pattern="^[0-9a-f]{32}$",
        description="An id that the client makes up.",
        examples=["0123456789abcdef0123456789abcdef"],
    ),
]
After = Annotated[str | None, Query(description="The `next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=10_000, description="Items on a page.")]

_PARSED_AT_ONCE = 64 * KiB
"""Parsing a longer body would hold up the event loop, so a thread does that."""
_PROBLEM = {"content": {PROBLEM_JSON: {"schema": {"$ref": "#/components/schemas/Problem"}}}}


async def _ref(
    run: RunInPath,
    at: Annotated[str, Path(description="A step, a tag, `latest` or `best`.", examples=["latest"])],
) -> Ref:
    return make_ref(run, at)


async def _upload(
    idempotency_key: Annotated[
        str | None,
        Header(min_length=1, max_length=255, description="Makes the request safe to repeat."),
    ] = None,
) -> str | None:
    """Turn the key into the id of an upload, which a repository commits only once."""
    return idempotency_key and hash_of(f"Idempotency-Key: {idempotency_key}".encode())[:32]


KeyedUpload = Annotated[str | None, Depends(_upload)]
Repo = Annotated[Repository, Depends(repository_of)]
RefInPath = Annotated[Ref, Depends(_ref)]


def api_router(tag: str) -> APIRouter:
    return APIRouter(
        tags=[tag],
        route_class=_StrictRoute,
        default_response_class=JsonReply,
        generate_unique_id_function=lambda route: route.name,
        responses={
            "4XX": {"description": "The request is refused.", **_PROBLEM},
            "5XX": {"description": "Damage, an outage, a busy server or a full disk.", **_PROBLEM},
        },
    )


class _StrictRoute(APIRoute):
    """A route that refuses what FastAPI would ignore, so that `?dryrun=true` deletes nothing."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        role = declared_role(endpoint)
        extra: dict[str, Any] = {"x-role": role, **({"security": []} if role == "anyone" else {})}
        options["openapi_extra"] = extra | (options.get("openapi_extra") or {})
        super().__init__(path, endpoint, **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        repeatable = {
            field.alias: get_origin(field.field_info.annotation) is list
            for dependant in (self.dependant, *self.dependant.dependencies)
            for field in dependant.query_params
        }
        takes_body = self.body_field is not None or "requestBody" in (self.openapi_extra or {})

        async def handle_strictly(request: Request) -> Response:
            await admit(request)  # FastAPI would read the body before running its dependencies.
            if request.scope["query_string"]:
                _check_query(request, repeatable)
            # Some libraries send `{}` or `null` in place of no body.
            if not takes_body and (request.state.exchange.size or 0) > len("null"):
                given = f"; its parameters {list(repeatable)} go in the URL" * bool(repeatable)
                raise InvalidInput(f"this route takes no body{given}")
            if self.body_field is None:
                return await handle(request)
            if media_type(request) != "application/json":
                raise wrong_media_type(media_type(request), ["application/json"])
            return await handle(_StrictRequest(request.scope, request.receive))

        return handle_strictly


class _StrictRequest(Request):
    async def json(self) -> Json:
        try:
            text = decode_text(await self.body())
            capacity: Capacity = self.app.state.capacity
            if len(text) <= _PARSED_AT_ONCE:
                return parse_json(text, "the body")
            return await capacity.parse(parse_json, text, "the body")
        except TreevaultError as error:
            raise problem_of(error) from None


def _check_query(request: Request, repeatable: dict[str, bool]) -> None:
    seen = set()
    for name, _ in request.query_params.multi_items():
        if name not in repeatable:
            hint = did_you_mean(name[:80], repeatable) or f"; it has {list(repeatable)}"
            raise InvalidInput(f"this route has no parameter {name!r:.80}{hint}")
        if name in seen and not repeatable[name]:
            raise InvalidInput(f"the parameter {name!r} is given twice")
        seen.add(name)
