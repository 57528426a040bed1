"""Every failure as an RFC 9457 problem document."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from treevault_schemas.errors import InvalidInput, TreevaultError
from treevault_schemas.manifest.content import dumps

PROBLEM_JSON = "application/problem+json"
INTERNAL = "internal"

# A wrong URL must not give `not_found`, which would tell a job that it has no checkpoint.
_CODES = {404: "no_route", 405: "method_not_allowed"}


class Problem(HTTPException):
    """An error reply. It is an HTTPException, so FastAPI passes it on while reading a body."""

    def __init__(
        self,
        status: int,
        code: str,
        detail: str,
        path: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, detail, headers)
        self.code, self.path = code, path

    def reply(self, request_id: str) -> Response:
        document = {
            "title": HTTPStatus(self.status_code).phrase,
            "status": self.status_code,
            "code": self.code,
            "detail": self.detail,
            **({} if self.path is None else {"path": self.path}),
            "request_id": request_id,
        }
        reply = Response(dumps(document), self.status_code, self.headers, PROBLEM_JSON)
        if self.status_code == 503:
            reply.headers["retry-after"] = "1"
        if self.status_code == 408:
            reply.headers["connection"] = "close"
        if self.status_code == 401:
            reply.headers["www-authenticate"] = 'Bearer realm="treevault"'
        return reply


def problem_of(error: BaseException) -> Problem:
    match error:
        case Problem():
            return error
        case TreevaultError():
            return Problem(error.status, error.code, str(error), error.path)
        case RequestValidationError():
            return problem_of(invalid(error.errors()))
        case ClientDisconnect():
            return Problem(400, "disconnected", "the connection ended before the request did")
        case HTTPException():
            code = _CODES.get(error.status_code, "bad_request")
            detail = f"{error.detail}; /docs lists the routes"
            return Problem(error.status_code, code, detail, headers=error.headers)
    return Problem(500, INTERNAL, "the server failed; its log has the cause under this request_id")


def invalid(faults: Sequence[Mapping[str, Any]]) -> InvalidInput:
    """Put pydantic's findings into one message."""
    lines = [f"{'.'.join(map(str, fault['loc'])):.200}: {fault['msg']}" for fault in faults[:10]]
    return InvalidInput("; ".join(lines).replace(": Value error, ", ": "))


def wrong_media_type(given: str, accepted: Sequence[str]) -> Problem:
    sent = f"is {given!r:.100}" if given else "is missing"
    others = f" (or {', '.join(accepted[1:])})" if accepted[1:] else ""
    return Problem(
        415,
        "unsupported_media_type",
        f"the Content-Type header {sent}; send -H 'Content-Type: {accepted[0]}'{others}",
    )
