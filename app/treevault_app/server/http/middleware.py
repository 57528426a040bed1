"""The middleware that checks, bounds and logs each request, and replies if the request fails."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treevault.client.session import API_VERSION
from treevault.client.wire import API_HEADER, DIRECT_HEADER
from treevault_app.server.auth.authorize import RequestState
from treevault_app.server.auth.cross_site import check_site
from treevault_app.server.http.errors import INTERNAL, Problem, problem_of
from treevault_app.server.monitoring import metrics
from treevault_app.server.monitoring.logs import log
from treevault_app.server.settings import Settings
from treevault_app.server.urls import locate
from treevault_schemas.errors import InvalidInput, TooLarge, TreevaultError, Unavailable
from treevault_schemas.limits import KiB, MiB

_REQUEST_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")
_CHECK_SECONDS = 1.0
_PROGRESS_BYTES = 16 * KiB
"""A body must bring this much within the stall time, so that a trickle cannot go on for ever."""
_REPLY_HEADERS = [
    (API_HEADER.encode(), API_VERSION.encode()),
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' data:; object-src 'none'; base-uri 'none'; "
        b"form-action 'self'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
]


class Exchange(RequestState):
    """One request and its reply. It counts bytes, and ends a body that is too long or slow."""

    def __init__(self, headers: Headers, receive: Receive, send: Send, settings: Settings) -> None:
        super().__init__()
        given = headers.get("x-request-id", "")
        self.id = given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8)
        self.size = (
            None if "transfer-encoding" in headers else int(headers.get("content-length", 0))
        )
        """The bytes of the request's body, or None if it is chunked."""
        self.status = self.received = self.sent = 0
        self._limit, self._advice = 2 * MiB, ""
        self._receive, self._send = receive, send
        self._stall, self._waited, self._complete = settings.stall_seconds, 0.0, False
        self._is_direct = settings.direct
        self._checked = time.monotonic()

    def allow(self, limit: int, advice: str = "") -> None:
        """Allow a body of up to `limit` bytes. The default limit suits only small JSON."""
        self._limit, self._advice = limit, advice
        self._check_size()

    async def receive(self) -> Message:
        self._check_size()
        if self._complete:  # The caller only listens for a disconnect.
            return await self._receive()
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._stall - self._waited):
                message = await self._receive()
        except TimeoutError:
            detail = f"the body stalled for {self._stall:g} s after {self.received} bytes"
            raise Problem(408, "stalled", detail) from None
        before = self.received
        self.received += len(message.get("body", b""))
        self._complete = not message.get("more_body")
        moved = self.received // _PROGRESS_BYTES > before // _PROGRESS_BYTES
        self._waited = 0 if moved else self._waited + time.monotonic() - began
        self._check_size()
        try:
            await self._check_caller()
        except TreevaultError as error:
            raise problem_of(error) from None  # FastAPI would report any other kind as a bad body.
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [
                *message.get("headers", ()),
                *_REPLY_HEADERS,
                *[(DIRECT_HEADER.encode(), b"1")] * self._is_direct,
                (b"x-request-id", self.id.encode()),
            ]
        elif message.get("more_body"):
            await self._check_caller()
        self.sent += len(message.get("body", b""))
        await self._send(message)

    async def _check_caller(self) -> None:
        """End a long upload, download or stream of events once its token is revoked."""
        if self.check_again and time.monotonic() - self._checked > _CHECK_SECONDS:
            self._checked = time.monotonic()
            with suppress(Unavailable):  # An outage revokes nothing.
                await self.check_again()

    def _check_size(self) -> None:
        if max(self.size or 0, self.received) > self._limit:
            cause = f"the body passes the limit of {self._limit} bytes{self._advice}"
            raise problem_of(TooLarge(cause))


ErrorPage = Callable[[Request, int, str, str], Response]
"""Makes the page that a browser gets for a status, a code and a detail."""


class ExchangeMiddleware:
    """The middleware that wraps each request in an Exchange, and replies to every error."""

    def __init__(self, app: ASGIApp, settings: Settings, error_page: ErrorPage) -> None:
        self._app, self._settings, self._error_page = app, settings, error_page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, headers = time.perf_counter(), Headers(scope=scope)
        exchange = Exchange(headers, receive, send, self._settings)
        scope["state"]["exchange"] = exchange
        try:
            check_site(self._settings, scope["method"], headers)
            _check_version(headers)
            exchange.place = locate(scope, headers, self._settings.prefix)
            await self._app(scope, exchange.receive, exchange.send)
        except Exception as error:
            problem = problem_of(error)
            # A reply that has begun is left unfinished, so uvicorn breaks the connection.
            if not exchange.status:
                reply = problem.reply(exchange.id)
                if _wants_page(scope["method"], headers):
                    said = problem.status_code, problem.code, problem.detail
                    reply = self._error_page(Request(scope), *said)
                await reply(scope, receive, exchange.send)
            _record(scope, exchange, time.perf_counter() - began, problem, error)
        else:
            _record(scope, exchange, time.perf_counter() - began)
        finally:
            exchange.at_end.close()
            exchange.check_again = None  # It refers to the request, which refers to the exchange.


def _wants_page(method: str, headers: Headers) -> bool:
    """True if a browser will show the reply. A browser states an Origin when it sends a form."""
    return "text/html" in headers.get("accept", "") and (method == "GET" or "origin" in headers)


def _check_version(headers: Headers) -> None:
    """Refuse a Python client of another protocol version, which would misread the replies."""
    version = headers.get(API_HEADER, API_VERSION)
    if version != API_VERSION:
        raise InvalidInput(
            f"this server speaks version {API_VERSION} of treevault's protocol, and the client "
            f"version {version:.20}; upgrade treevault where the number is lower"
        )


def _record(
    scope: Scope,
    exchange: Exchange,
    seconds: float,
    problem: Problem | None = None,
    error: Exception | None = None,
) -> None:
    method, route = scope["method"], getattr(scope.get("route"), "path", "")
    metrics.REQUESTS.labels(method, route, exchange.status).inc()
    metrics.SECONDS.labels(method, route).observe(seconds)
    metrics.RECEIVED.inc(exchange.received)
    metrics.SENT.inc(exchange.sent)
    # Headers and the query are left out, since they may hold a secret.
    fields = {
        "request_id": exchange.id,
        "client": (scope["client"] or [None])[0],
        "actor": exchange.caller.name or None,
        "project": exchange.place.project or None,
        "method": method,
        "path": scope["path"][:1000],
        "status": exchange.status,
        "seconds": round(seconds, 4),
        "received": exchange.received,
        "sent": exchange.sent,
    }
    level = logging.DEBUG if route in ("/healthz", "/livez", "/metrics") else logging.INFO
    if problem:
        metrics.ERRORS.labels(problem.code).inc()
        fields["code"] = problem.code
        if problem.status_code >= 500:
            level, fields["detail"] = logging.ERROR, problem.detail
    unforeseen = error if problem and problem.code == INTERNAL else None
    log.log(level, "request", extra={"fields": fields}, exc_info=unforeseen)
