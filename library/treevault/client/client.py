"""Each method of a Store as requests that are safe to repeat."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from http.client import HTTPResponse, IncompleteRead
from urllib.parse import urlencode

from treevault.client import wire
from treevault.client.session import Request, Session, read_json
from treevault_schemas.checkpoints import (
    Checkpoint,
    Collected,
    Commit,
    Page,
    Retention,
    Run,
    Verified,
    decode_checkpoint,
)
from treevault_schemas.chunks import Blob, Chunk, Extent
from treevault_schemas.content import Content
from treevault_schemas.errors import NotFound
from treevault_schemas.refs import Ref, check_ref, check_run, check_tag
from treevault_schemas.scalars import Json
from treevault_schemas.store import Manifest

_JSON = {"Content-Type": "application/json"}
_FRAMES = {"Content-Type": wire.FRAMES}
_SCAN_SECONDS = 24 * 3600
"""`verify`, for one, may go through a whole repository before it answers."""
_HOLD_PATIENCE = 2.0
"""A hold is renewed again soon and expires by itself, so neither is worth a long wait."""


class Client:
    """A Store at `url`, or at any of several comma-separated URLs of one repository.

    `token` defaults to TREEVAULT_TOKEN. `timeout` is how many seconds a connection may be silent,
    and also for how long a request that has failed is tried again before Unavailable is raised.
    """

    def __init__(self, url: str, token: str | None = None, *, timeout: float = 120) -> None:
        token = os.environ.get("TREEVAULT_TOKEN", "") if token is None else token
        self.url = url
        self._session = Session(url, token.strip(), timeout)

    def missing(self, upload: str, blobs: Sequence[Blob]) -> list[Blob]:
        return self._session.retry(lambda _: self._missing(upload, blobs))

    def put(self, upload: str, chunks: Sequence[Chunk]) -> None:
        def attempt(again: bool) -> None:
            left = chunks
            if again:
                missing = set(self._missing(upload, [chunk.blob for chunk in chunks]))
                left = [chunk for chunk in chunks if chunk.blob in missing]
            if left:
                target = f"/v1/uploads/{upload}/blobs"
                request = Request("POST", target, wire.blob_frames(left), _FRAMES)
                self._session.send(request, read_json)

        self._session.retry(attempt)

    def commit(
        self, upload: str, commit: Commit, content: Content, chunks: Sequence[Chunk] = ()
    ) -> Checkpoint:
        body = [wire.commit_frame(commit, content), *wire.blob_frames(chunks)]
        wait = (len(content.leaves) + len(content.blobs)) / 1000
        request = Request("POST", f"/v1/uploads/{upload}/commit", body, _FRAMES, wait)
        return decode_checkpoint(self._session.call(request))

    def lease(self, lease: str, ref: Ref) -> Manifest:
        target = _query(f"/v1/leases/{lease}", ref=check_ref(ref))
        return wire.decode_manifest(self._call("PUT", target))

    def read(self, reads: Sequence[tuple[Extent, memoryview]]) -> list[Extent]:
        return [
            extent
            for at in range(0, len(reads), wire.MAX_ITEMS)
            for extent in self._read(reads[at : at + wire.MAX_ITEMS])
        ]

    def renew(self, hold: str) -> None:
        self._hold(Request("POST", f"/v1/holds/{hold}/renew"))

    def release(self, hold: str) -> None:
        self._hold(Request("DELETE", f"/v1/holds/{hold}"))

    def checkpoint(self, ref: Ref) -> Checkpoint:
        return decode_checkpoint(self._get(wire.checkpoint_path(check_ref(ref), "info")))

    def manifest(self, ref: Ref) -> Manifest:
        return wire.decode_manifest(self._get(wire.checkpoint_path(check_ref(ref), "manifest")))

    def runs(self, after: str | None = None, limit: int = 1000) -> Page[Run]:
        page = self._get(_query("/v1/runs", after=after, limit=limit))
        return Page([wire.decode_run(item) for item in page["items"]], page["next"])

    def checkpoints(
        self, run: str, after: str | None = None, limit: int = 1000
    ) -> Page[Checkpoint]:
        path = wire.run_path(check_run(run), "checkpoints")
        page = self._get(_query(path, after=after, limit=limit))
        return Page([decode_checkpoint(item) for item in page["items"]], page["next"])

    def tag(self, ref: Ref, tag: str) -> Checkpoint:
        path = wire.run_path(check_ref(ref).run, "tags", check_tag(tag))
        return decode_checkpoint(self._call("PUT", path, {"at": ref.at}))

    def untag(self, run: str, tag: str) -> None:
        self._remove(Request("DELETE", wire.run_path(check_run(run), "tags", check_tag(tag))))

    def delete(self, ref: Ref, force: bool = False) -> None:
        # By step and id: after a delete whose reply was lost, `latest` is another checkpoint.
        found = self.checkpoint(ref)
        path = wire.checkpoint_path(Ref(found.run, found.step))
        self._remove(Request("DELETE", _query(path, force=bool(force), id=found.id)))

    def retention(self, run: str) -> Retention:
        return Retention(**self._get(wire.run_path(check_run(run), "retention")))

    def set_retention(self, run: str, policy: Retention, dry_run: bool = False) -> list[Checkpoint]:
        target = _query(wire.run_path(check_run(run), "retention"), dry_run=bool(dry_run))
        reply = self._call("PUT", target, asdict(policy))
        return [decode_checkpoint(item) for item in reply["removed"]]

    def verify(self, full: bool = True) -> Verified:
        return wire.decode_verified(self.ask("POST", "/v1/verify", full=bool(full)))

    def gc(self) -> Collected:
        reply = self.ask("POST", "/v1/gc")
        return Collected(reply["blobs"], reply["nbytes"])

    def close(self) -> None:
        self._session.close()

    def ask(
        self,
        method: str,
        path: str,
        /,
        data: Json = None,
        *,
        key: str | None = None,
        **query: object,
    ) -> Json:
        """The JSON reply of a route that may read whole checkpoints before it answers.

        It is retried like any other, so one that writes needs an Idempotency-Key as `key`.
        """
        request = _request(method, _query(path, **query), data)
        headers = {**request.headers, **({"Idempotency-Key": key} if key else {})}
        return self._session.call(request._replace(headers=headers, wait=_SCAN_SECONDS))

    def _get(self, target: str) -> Json:
        return self._call("GET", target)

    def _call(self, method: str, target: str, data: Json = None) -> Json:
        return self._session.call(_request(method, target, data))

    def _missing(self, upload: str, blobs: Sequence[Blob]) -> list[Blob]:
        missing = []
        for at in range(0, len(blobs), wire.MAX_ITEMS):
            asked = {"blobs": list(blobs[at : at + wire.MAX_ITEMS])}
            request = _request("POST", f"/v1/uploads/{upload}/missing", asked)
            missing += wire.decode_blobs(self._session.send(request, read_json))
        return missing

    def _read(self, reads: Sequence[tuple[Extent, memoryview]]) -> list[Extent]:
        asked = {"extents": [wire.encode_extent(extent) for extent, _ in reads]}
        request = _request("POST", "/v1/blobs/read", asked)
        return self._session.retry(lambda _: self._session.send(request, partial(_fill, reads)))

    def _hold(self, request: Request) -> None:
        self._session.retry(lambda _: self._session.send(request, read_json), _HOLD_PATIENCE)

    def _remove(self, request: Request) -> None:
        def attempt(again: bool) -> None:
            try:
                self._session.send(request, read_json)
            except NotFound:
                if not again:  # Otherwise the try whose reply was lost has removed it.
                    raise

        self._session.retry(attempt)


def _fill(reads: Sequence[tuple[Extent, memoryview]], reply: HTTPResponse) -> list[Extent]:
    bad = []
    for extent, buffer in reads:
        state = reply.read(1)
        # A reply that breaks off is an outage to retry, not damage to report.
        if not state or reply.readinto(buffer) < extent.size:
            raise IncompleteRead(b"")
        if state != wire.INTACT or not extent.matches(buffer):
            bad.append(extent)
    reply.read()
    return bad


def _request(method: str, target: str, data: Json) -> Request:
    if data is None:
        return Request(method, target)
    return Request(method, target, [wire.dumps(data)], _JSON)


def _query(path: str, /, **parameters: object) -> str:
    given = {name: str(value) for name, value in parameters.items() if value is not None}
    return f"{path}?{urlencode(given, errors='surrogatepass')}"
