"""Sending a request to a server or its replicas, checking the reply, and retrying."""

import json
import logging
import random
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any, NamedTuple, TypeVar

import zstandard

from treevault.client import wire
from treevault.client.address import Address
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import (
    BY_CODE,
    InvalidInput,
    TreevaultError,
    Unauthorized,
    Unavailable,
)
from treevault_schemas.limits import KiB
from treevault_schemas.tree.scalars import Json

T = TypeVar("T")

API_VERSION = "2"
"""The version of the protocol, which the client and the server send as `wire.API_HEADER`."""

_HEADERS = {"Accept-Encoding": "identity", wire.API_HEADER: API_VERSION}
_WORTH_A_RETRY = frozenset({408, 429, 502, 503, 504})
_ROUTE_IS_GONE = frozenset({404, 500})
"""A proxy answers with these too while the server behind it restarts."""
_QUIET_SECONDS = 3.0
"""A longer wait is logged, since a mistyped address looks the same as a restart."""
_LONGEST_PAUSE = 2.0
_random = random.SystemRandom()
"""The global generator is left alone, since a training job saves its state."""


class Request(NamedTuple):
    method: str
    target: str
    body: Sequence[Buffer] = ()
    headers: Mapping[str, str] = {}
    wait: float = 0
    """Seconds that the server may work on the request, on top of the timeout."""


class _Failed(Exception):
    """A request has failed in a way that is worth another try."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


def read_json(reply: HTTPResponse) -> Json:
    data = reply.read()
    if reply.getheader("content-encoding") == "zstd":
        # As a stream, since the frames of a proxy that compresses do not state their size.
        data = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read()
    return json.loads(data) if data else None


def _advice(reply: HTTPResponse) -> str:
    """Say what to do about a refusal that comes from a proxy or another program."""
    if reply.status == 413:
        return "have the proxy pass bodies of any size, as nginx does with client_max_body_size 0"
    if reply.status == 407:
        return "give the proxy's variable a login, as in http://user:password@host:3128"
    if location := reply.getheader("location"):
        return f"check the URL, which it redirects to {location!r:.200}"
    return "check the URL"


class Session:
    """Sends requests. It is safe from any thread and after a fork, and starts no threads."""

    def __init__(self, urls: str, token: Callable[[], str], timeout: float) -> None:
        if not timeout > 0:
            raise InvalidInput("timeout is a number of seconds above 0")
        self._addresses = [Address(url.strip()) for url in urls.split(",")]
        # Each client starts at a random replica, and stays there until it fails.
        self._current = _random.randrange(len(self._addresses))
        self.is_direct = False
        """True if the server that answered last hands out signed URLs."""
        self._same_version: set[Address] = set()
        self._token, self.timeout = token, timeout

    def call(self, request: Request) -> Json:
        """Send a request that is safe to repeat, and return its JSON reply."""
        request = request._replace(headers={**request.headers, "Accept-Encoding": "zstd"})
        return self.retry(lambda _: self.send(request, read_json))

    def retry(self, attempt: Callable[[bool], T], patience: float | None = None) -> T:
        """Call `attempt(again)` until the requests that it sends get through."""
        failures, since, logged = 0, 0.0, False
        while True:
            try:
                return attempt(failures > 0)
            except _Failed as failure:
                failures, since = failures + 1, since or time.monotonic()
                limit = self.timeout if patience is None else min(patience, self.timeout)
                left = since + limit - time.monotonic()
                # Each address is tried once without a pause: a kept connection may just be stale.
                rounds = failures - len(self._addresses)
                if rounds <= 0:
                    time.sleep(max(0, min(left, failure.retry_after)))
                    continue
                if left <= 0:
                    raise Unavailable(f"{failure} (tried {failures} times)") from None
                if not logged and limit - left > _QUIET_SECONDS:
                    logging.getLogger(__name__).warning("%s; trying for %.0f s more", failure, left)
                    logged = True
                pause = max(failure.retry_after, min(_LONGEST_PAUSE, 0.05 * 2 ** min(rounds, 9)))
                time.sleep(min(left, pause * _random.uniform(0.75, 1.25)))

    def send(self, request: Request, read: Callable[[HTTPResponse], T]) -> T:
        """Send the request once, from within `retry`. `read` consumes a successful reply."""
        index = self._current
        address, token = self._addresses[index], self._token()
        try:
            try:
                return self._send_as(token, address, request, read)
            except Unauthorized:
                if (newer := self._token()) == token:
                    raise
                return self._send_as(newer, address, request, read)  # It expired on the way.
        except ssl.SSLCertVerificationError as error:
            raise Unavailable(
                f"{address} has a certificate that fails: {error.verify_message}; "
                "SSL_CERT_FILE names the authorities to trust"
            ) from None
        except (OSError, HTTPException, _Failed) as error:
            self._current = (index + 1) % len(self._addresses)
            if isinstance(error, _Failed):
                raise
            address.close()
            raise _Failed(f"no answer from {address}: {error}") from None

    def close(self) -> None:
        for address in self._addresses:
            address.close()

    def _send_as(
        self, token: str, address: Address, request: Request, read: Callable[[HTTPResponse], T]
    ) -> T:
        login = {"Authorization": f"Bearer {token}"} if token else {}
        # A server of another version could misread a change and still carry it out.
        if request.method != "GET" and address not in self._same_version:
            self._exchange(address, Request("GET", "/v1/version", headers=login), read_json)
        return self._exchange(address, request._replace(headers={**request.headers, **login}), read)

    def _exchange(self, address: Address, request: Request, read: Callable[[HTTPResponse], T]) -> T:
        connection = address.take(self.timeout + request.wait)
        try:
            self._write(connection, address, request)
            with connection.getresponse() as reply:
                self._check(reply, address, request)
                result = read(reply)
        except BaseException:
            connection.close()
            raise
        address.keep(connection)
        return result

    def _write(self, connection: HTTPConnection, address: Address, request: Request) -> None:
        size, target = sum(map(len, request.body)), address.prefix + request.target
        connection.putrequest(request.method, target, skip_accept_encoding=True)
        for name, value in {**_HEADERS, **address.headers, **request.headers}.items():
            connection.putheader(name, value)
        if request.method != "GET":
            connection.putheader("Content-Length", str(size))
        connection.endheaders()
        # A peer that refuses the request may hang up before its end; its reply says why.
        with suppress(ConnectionError, ssl.SSLError):
            for buffer in [b"".join(request.body)] if size < 128 * KiB else request.body:
                view = memoryview(buffer)
                while view:  # Not `sendall`, whose timeout would also end a slow but live link.
                    view = view[connection.sock.send(view) :]

    def _check(self, reply: HTTPResponse, address: Address, request: Request) -> None:
        version = reply.getheader(wire.API_HEADER)
        ours = version is not None
        if version == API_VERSION:
            self._same_version.add(address)
            self.is_direct = reply.getheader(wire.DIRECT_HEADER) is not None
        elif ours:
            raise TreevaultError(
                f"{address} speaks version {version:.20} of treevault's protocol, and this client "
                f"version {API_VERSION}; upgrade treevault where the number is lower"
            )
        encoding = reply.getheader("content-encoding", "identity")
        if ours and encoding not in ("identity", request.headers.get("Accept-Encoding")):
            # Otherwise its bytes would fail their hashes, and sound checkpoints look damaged.
            raise TreevaultError(
                f"a proxy before {address} compressed a reply as {encoding!r:.40}, "
                "which the client did not ask for; have it honour Accept-Encoding"
            )
        if ours and reply.status < 300:
            return
        problem: dict[str, Any] = {}
        if ours and reply.getheader("content-type") == "application/problem+json":
            problem = read_json(reply)
        detail = problem.get("detail") or f"{address} answered {reply.status} {reply.reason:.80}"
        if reply.status in _WORTH_A_RETRY:
            after = reply.getheader("retry-after", "")
            raise _Failed(detail, float(after) if after.isdecimal() else 0)
        if not problem:
            # This is never NotFound, on which a job would start again from scratch.
            kind = _Failed if reply.status in _ROUTE_IS_GONE else TreevaultError
            raise kind(f"{detail}, which is no treevault server's reply; {_advice(reply)}")
        raise BY_CODE.get(problem["code"], TreevaultError)(detail, path=problem.get("path"))
