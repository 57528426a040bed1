"""A uvicorn that does nothing with the bytes: the most that loopback HTTP carries here."""

import http.client
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from tests.servers import free_port

PIECE = bytes(4 << 20)


async def app(scope, receive, send) -> None:
    while (await receive()).get("more_body"):
        pass
    count = int(scope["path"][1:] or 0)
    headers = [(b"content-length", b"%d" % (count * len(PIECE)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for _ in range(count):
        await send({"type": "http.response.body", "body": PIECE, "more_body": True})
    await send({"type": "http.response.body"})


@contextmanager
def serving() -> Iterator[int]:
    port = free_port()
    options = ["--port", str(port), "--lifespan", "off", "--log-level", "error"]
    with subprocess.Popen(
        [sys.executable, "-m", "uvicorn", "benchmarks.idle:app", *options]
    ) as process:
        try:
            for _ in range(300):
                with suppress(OSError):
                    upload(port, 0)
                    break
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def upload(port: int, size: int) -> None:
    count = size // len(PIECE)
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("PUT", "/", [PIECE] * count, {"Content-Length": str(count * len(PIECE))})
        connection.getresponse().read()


def download(port: int, size: int) -> None:
    """Read into one buffer again and again, so that not even memory has to be found."""
    buffer = bytearray(len(PIECE))
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", f"/{size // len(PIECE)}")
        reply = connection.getresponse()
        while reply.readinto(buffer):
            pass
