"""Each method of a Store as requests that are safe to repeat."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from http.client import HTTPResponse, IncompleteRead
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from treevault.client import wire
from treevault.client.copies import CopiesByRun
from treevault.client.direct import Direct
from treevault.client.session import Request, Session, read_json
from treevault.client.tokens import Token, token_source
from treevault.client.upload import RemoteUpload
from treevault_schemas.chunks.chunk import SMALL_LEAF, Chunk, Span
from treevault_schemas.json.dataclasses import decode, encode
from treevault_schemas.limits import UNLIMITED
from treevault_schemas.manifest.content import decode_content, dumps
from treevault_schemas.runs.checkpoints import Checkpoint, Plan
from treevault_schemas.runs.events import Event, News
from treevault_schemas.runs.listing import Page, Run, Search
from treevault_schemas.runs.refs import Ref, check_ref, check_run, check_tag
from treevault_schemas.runs.reports import Collected, Verified
from treevault_schemas.runs.retention import Retention, Rules
from treevault_schemas.runs.trash import Deletion
from treevault_schemas.store import ANYWHERE, Manifest, Summary, every_item
from treevault_schemas.tree.scalars import Json, encode_meta
from treevault_schemas.tree.types import Description, decode_types, encode_description

T = TypeVar("T")

_JSON = {"Content-Type": "application/json"}
_SCAN_SECONDS = 24 * 3600
"""`verify`, for one, may go through a whole repository before it answers."""
_HOLD_PATIENCE = 2.0
"""A hold is renewed again soon and expires by itself, so neither is worth a long wait."""


class Client:
    """A Store at `url`, or at any of several comma-separated URLs of one repository.

    A connection may be silent for `timeout` seconds, and a failed request is tried again for as
    long before Unavailable is raised.
    """

    def __init__(self, url: str, token: Token | None = None, *, timeout: float = 120) -> None:
        self.url, self._token = url, token_source(token)
        self._session = Session(url, self._token, timeout)
        self._direct = Direct(partial(self._call, "POST"), timeout)
        self._copies = CopiesByRun()

    def project(self, name: str) -> "Client":
        """Return a new client, for a project of this root."""
        urls = ",".join(f"{url.strip().rstrip('/')}/p/{name}" for url in self.url.split(","))
        return Client(urls, self._token, timeout=self._session.timeout)

    def upload(
        self,
        id: str,
        run: str | None = None,
        *,
        repeats: bool = False,
        part: int | None = None,
        plan: Plan | None = None,
    ) -> RemoteUpload:
        copies = self._copies.for_save(run) if repeats and run else None
        return RemoteUpload(self._session, self._direct, id, run, part, copies, plan)

    def join(
        self, id: str, run: str, invitation: Json, *, repeats: bool, part: int, plan: Plan | None
    ) -> RemoteUpload:
        return self.upload(id, run, repeats=repeats, part=part, plan=plan)

    def create(self) -> str:
        return self.summary().id  # A server makes its repositories itself.

    def lease(self, lease: str, ref: Ref) -> Manifest:
        return self._manifest(self._call("PUT", _query(f"/v1/leases/{lease}", ref=check_ref(ref))))

    def fetch(self, reads: Sequence[tuple[Span, memoryview]]) -> None:
        reads = self._direct.fetch(reads) if self._session.is_direct else reads
        for at in range(0, len(reads), wire.MAX_SPANS):
            self._fetch(reads[at : at + wire.MAX_SPANS])

    def vouch(self, chunks: Iterable[Chunk]) -> None:
        """Do nothing, since a server takes no client's word for its files."""

    def suspect(self, packs: Sequence[str]) -> None:
        self._hold(_request("POST", "/v1/packs/suspect", {"packs": packs[: wire.MAX_SPANS]}))

    def renew(self, hold: str) -> None:
        self._hold(Request("POST", f"/v1/holds/{hold}/renew"))

    def release(self, hold: str) -> None:
        self._hold(Request("DELETE", f"/v1/holds/{hold}"))

    def checkpoint(self, ref: Ref) -> Checkpoint:
        return decode(Checkpoint, self._get(wire.checkpoint_path(check_ref(ref), "info")))

    def manifest(self, ref: Ref) -> Manifest:
        return self._manifest(self._get(wire.checkpoint_path(check_ref(ref), "manifest")))

    def small_manifest(self, ref: Ref) -> Manifest | None:
        return self.manifest(ref) if self.checkpoint(ref).nbytes <= SMALL_LEAF else None

    def damaged(self, refs: Sequence[Ref]) -> list[str]:
        texts, found = list(map(str, map(check_ref, refs))), []
        for at in range(0, len(texts), 1000):
            found += self.ask("POST", "/v1/damaged", {"refs": texts[at : at + 1000]})["refs"]
        return found

    def run(self, name: str) -> Run:
        return decode(Run, self._get(wire.run_path(check_run(name))))

    def runs(self, after: str | None = None, limit: int = 1000) -> Page[Run]:
        return _page(Run, self._get(_query("/v1/runs", after=after, limit=limit)))

    def checkpoints(
        self, run: str, after: str | None = None, limit: int = 1000
    ) -> Page[Checkpoint]:
        path = wire.run_path(check_run(run), "checkpoints")
        return _page(Checkpoint, self._get(_query(path, after=after, limit=limit)))

    def find(self, search: Search) -> list[Checkpoint]:
        query = encode(search) | {"meta": dumps(encode_meta(search.meta)).decode()}
        return _page(Checkpoint, self._get(_query("/v1/find", **query))).items

    def events(
        self,
        run: str | None = None,
        after: str | None = None,
        limit: int = 1000,
        *,
        kind: str | None = None,
        actor: str | None = None,
        newest_first: bool = False,
    ) -> Page[Event]:
        wanted = {"run": run, "kind": kind, "actor": actor, "newest_first": newest_first}
        return _page(Event, self._get(_query("/v1/history", after=after, limit=limit, **wanted)))

    def news(self, run: str | None, after: int, wait: float = 0) -> News:
        target = _query("/v1/events/next", run=run, after=after, wait=wait)
        return decode(News, self._session.call(Request("GET", target, wait=wait)))

    def trash(self, run: str | None = None) -> list[Deletion]:
        return _page(Deletion, self._get(_query("/v1/trash", run=run))).items

    def retention(self, run: str) -> Retention:
        return decode(Retention, self._get(wire.run_path(check_run(run), "retention")))

    def types(self) -> dict[str, Description]:
        def page(after: str | None) -> Page[Json]:
            reply = self._get(_query("/v1/types", after=after))
            return Page(reply["items"], reply["next"])

        put = [item for item in every_item(page) if not item.pop("built_in")]
        return decode_types({item.pop("name"): item for item in put})

    def put_type(self, name: str, description: Description) -> None:
        self._call("PUT", f"/v1/types/{quote(name, safe='')}", encode_description(description))

    def summary(self) -> Summary:
        return decode(Summary, self._get("/v1/summary"))

    def tag(self, ref: Ref, tag: str, expect: int | None = ANYWHERE) -> Checkpoint:
        path = wire.run_path(check_ref(ref).run, "tags", check_tag(tag))
        body = {"at": ref.at} | ({} if expect == ANYWHERE else {"expect": expect})
        return decode(Checkpoint, self._change("PUT", path, body))

    def untag(self, run: str, tag: str, expect: int = ANYWHERE) -> None:
        path = wire.run_path(check_run(run), "tags", check_tag(tag))
        self._change("DELETE", _query(path, expect=None if expect == ANYWHERE else expect))

    def label(
        self, ref: Ref, metrics: Mapping[str, float | None], meta: Mapping[str, Any]
    ) -> Checkpoint:
        body = {"metrics": encode_meta(metrics), "meta": encode_meta(meta)}
        path = wire.checkpoint_path(check_ref(ref), "label")
        return decode(Checkpoint, self._change("POST", path, body))

    def fork(self, ref: Ref, run: str, path: str = "") -> Checkpoint:
        target = wire.checkpoint_path(check_ref(ref), "fork")
        body = {"run": check_run(run), "path": path}
        return decode(Checkpoint, self._change("POST", target, body))

    def rename(self, run: str, name: str, *, id: str | None = None) -> None:
        target = _query(wire.run_path(check_run(run), "rename"), id=id)
        self._change("POST", target, {"run": check_run(name)})

    def delete(
        self, refs: Sequence[Ref], force: bool = False, *, trash: bool = True
    ) -> list[Checkpoint]:
        named = ["{}@{}".format(*check_ref(ref)) for ref in refs]
        body = {"refs": named, "force": bool(force), "trash": bool(trash)}
        return _page(Checkpoint, self._change("POST", "/v1/delete", body)).items

    def rollback(
        self, ref: Ref, force: bool = False, *, expect: str | None = None
    ) -> list[Checkpoint]:
        path = wire.checkpoint_path(check_ref(ref), "rollback")
        target = _query(path, force=bool(force), expect=expect)
        return _page(Checkpoint, self._change("POST", target)).items

    def delete_run(
        self, run: str, force: bool = False, *, id: str | None = None, expect: str | None = None
    ) -> list[Checkpoint]:
        target = _query(wire.run_path(check_run(run)), force=bool(force), id=id, expect=expect)
        return _page(Checkpoint, self._change("DELETE", target)).items

    def undelete(
        self, ref: Ref, force: bool = False, *, deletion: int | None = None, name: str | None = None
    ) -> list[Checkpoint]:
        body = {
            "ref": str(check_ref(ref)),
            "force": bool(force),
            "deletion": deletion,
            "name": name,
        }
        return _page(Checkpoint, self._change("POST", "/v1/undelete", body)).items

    def set_retention(
        self,
        run: str,
        rules: Rules,
        dry_run: bool = False,
        *,
        id: str | None = None,
        expect: str | None = None,
        apply: bool = True,
    ) -> list[Checkpoint]:
        path = wire.run_path(check_run(run), "retention")
        target = _query(path, dry_run=bool(dry_run), id=id, expect=expect, apply=apply)
        return [decode(Checkpoint, item) for item in self._change("PUT", target, rules)["removed"]]

    def verify(self, full: bool = True) -> Verified:
        return decode(Verified, self.ask("POST", "/v1/verify", full=bool(full), projects=False))

    def gc(self, *, expect: str | None = None) -> Collected:
        # With a key, a repeat does not purge what was deleted after the first try.
        return decode(Collected, self.ask("POST", "/v1/gc", key=uuid.uuid4().hex, expect=expect))

    def close(self) -> None:
        self._session.close()
        self._direct.close()
        self._copies = CopiesByRun()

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
        """Return the JSON reply of a route that may read whole checkpoints before it answers.

        It is retried like any other, so one that writes needs an Idempotency-Key as `key`.
        """
        request = _request(method, _query(path, **query), data)
        headers = {**request.headers, **({"Idempotency-Key": key} if key else {})}
        return self._session.call(request._replace(headers=headers, wait=_SCAN_SECONDS))

    def _get(self, target: str) -> Json:
        return self._call("GET", target)

    def _call(self, method: str, target: str, data: Json = None) -> Json:
        return self._session.call(_request(method, target, data))

    def _change(self, method: str, target: str, data: Json = None) -> Json:
        """Send a change with a key, so that it happens once however often it is tried."""
        request = _request(method, target, data)
        headers = {**request.headers, "Idempotency-Key": uuid.uuid4().hex}
        return self._session.call(request._replace(headers=headers))

    def _manifest(self, reply: Json) -> Manifest:
        checkpoint = decode(Checkpoint, reply["checkpoint"])
        content = decode_content(reply["content"], UNLIMITED)
        if parts := content.parts:
            parts.fetch, parts.name = self.fetch, checkpoint.ref
        return Manifest(checkpoint, content)

    def _fetch(self, reads: Sequence[tuple[Span, memoryview]]) -> None:
        request = _request("POST", "/v1/packs/read", {"spans": [span for span, _ in reads]})
        self._session.retry(lambda _: self._session.send(request, partial(_fill, reads)))

    def _hold(self, request: Request) -> None:
        self._session.retry(lambda _: self._session.send(request, read_json), _HOLD_PATIENCE)


def _fill(reads: Sequence[tuple[Span, memoryview]], reply: HTTPResponse) -> None:
    for span, buffer in reads:
        if reply.readinto(buffer) < span.size:
            raise IncompleteRead(b"")  # An outage to retry, and no damage to report.
    reply.read()


def _page(cls: type[T], reply: Json) -> Page[T]:
    return Page([decode(cls, item) for item in reply["items"]], reply["next"])


def _request(method: str, target: str, data: Json) -> Request:
    if data is None:
        return Request(method, target)
    return Request(method, target, [dumps(data)], _JSON)


def _query(path: str, /, **parameters: object) -> str:
    given = {name: str(value) for name, value in parameters.items() if value is not None}
    return f"{path}?{urlencode(given, errors='surrogatepass')}"
