"""As much of S3 as the benchmarks need, in memory. It checks no signature and hashes nothing.

A real store's work is done on other machines. SeaweedFS spends over 10 CPU-seconds on each GB that
it is sent, so beside the client on a small machine it would be the only thing measured.
"""

import os
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "unchecked",
    "AWS_SECRET_ACCESS_KEY": "unchecked",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


class _Object(NamedTuple):
    data: bytes
    etag: str
    modified: float


@contextmanager
def serving() -> Iterator[int]:
    """Serve one bucket, under any name, and give the port."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.parts = {}, {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


class _Server(ThreadingHTTPServer):
    request_queue_size, block_on_close = 1024, False


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self) -> None:
        url, objects = urlsplit(self.path), self.server.objects
        key, query = unquote(url.path[1:]).partition("/")[2], dict(parse_qsl(url.query, True))
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if "list-type" in query:
            self._list(query.get("prefix", ""), query.get("start-after", ""))
        elif "delete" in query:
            keys = re.findall("<Key>(.*?)</Key>", body.decode())
            for name in keys:
                objects.pop(name, None)
            self._xml("DeleteResult", *(f"<Deleted><Key>{name}</Key></Deleted>" for name in keys))
        elif "uploads" in query:
            self.server.parts[key] = {}
            self._xml("InitiateMultipartUploadResult", "<UploadId>1</UploadId>")
        elif "partNumber" in query:
            self.server.parts[key][int(query["partNumber"])] = body
            self._reply(200, etag='"part"')
        elif "uploadId" in query:
            parts = sorted(self.server.parts.pop(key).items())
            objects[key] = _new(b"".join(data for _, data in parts))
            self._xml("CompleteMultipartUploadResult", f"<ETag>{objects[key].etag}</ETag>")
        elif source := self.headers.get("x-amz-copy-source"):
            objects[key] = objects[unquote(source).lstrip("/").partition("/")[2]]
            self._xml("CopyObjectResult", f"<ETag>{objects[key].etag}</ETag>")
        elif self.command == "DELETE":
            objects.pop(key, None)
            self._reply(204)
        elif self.command == "PUT":
            if "if-none-match" not in self.headers:
                objects[key] = _new(body)
            elif objects.setdefault(key, new := _new(body)) is not new:
                return self._reply(412)
            self._reply(200, etag=objects[key].etag)
        elif found := objects.get(key):
            self._get(found)
        else:
            self._reply(404 if key else 200)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def _get(self, found: _Object) -> None:
        data = memoryview(found.data)
        headers = {"etag": found.etag, "last-modified": formatdate(found.modified, usegmt=True)}
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))):
            return self._reply(200, data, **headers)
        start, end = int(asked[1]), min(int(asked[2]) + 1, len(data))
        headers["content-range"] = f"bytes {start}-{end - 1}/{len(data)}"
        self._reply(206, data[start:end], **headers)

    def _list(self, prefix: str, after: str) -> None:
        rows = [
            f"<Contents><Key>{key}</Key><Size>{len(found.data)}</Size><ETag>{found.etag}</ETag>"
            f"<LastModified>{time.strftime('%FT%TZ', time.gmtime(found.modified))}</LastModified>"
            "</Contents>"
            for key, found in self.server.objects.copy().items()
            if key > after and key.startswith(prefix)
        ]
        self._xml("ListBucketResult", f"<KeyCount>{len(rows)}</KeyCount>", *sorted(rows))

    def _xml(self, root: str, *rows: str) -> None:
        self._reply(200, f"<{root}>{''.join(rows)}</{root}>".encode())

    def _reply(self, status: int, body: bytes | memoryview = b"", **headers: str) -> None:
        self.send_response_only(status)
        for name, value in {"content-length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)


def _new(data: bytes) -> _Object:
    return _Object(data, f'"{uuid.uuid4().hex}"', time.time())
