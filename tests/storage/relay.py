"""An HTTP relay in front of an object store's emulator, which can fail as the real stores do."""

import threading
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "hunter2"
"""Every refusal echoes it, as S3 echoes a session token. No message may show it."""


def refusal(status, code):
    return status, [], f"<Error><Code>{code}</Code><Token>{SECRET}</Token></Error>".encode()


class Relay:
    """Passes requests on to the loopback port `onward`, unless `fault(method, path)` gives one.

    A fault is (status, headers, body), "drop", "stall", "cut" for a reply that breaks off, or
    "lose" for a request that is carried out and not answered.
    """

    def __init__(self, onward):
        self.onward, self.fault, self.closed = onward, lambda method, path: None, threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.relay, self.port = self, self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()

    def pass_on(self, method, path, headers, body):
        with closing(HTTPConnection("127.0.0.1", self.onward)) as onward:
            onward.request(method, path, body or None, dict(headers))
            reply = onward.getresponse()
            return reply.status, reply.getheaders(), reply.read()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        relay = self.server.relay
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = relay.fault(self.command, self.path)
        if fault == "stall":
            relay.closed.wait()
        if fault == "lose":
            relay.pass_on(self.command, self.path, self.headers, body)
        if fault in ("drop", "stall", "lose"):
            return
        if fault in (None, "cut"):
            status, headers, data = relay.pass_on(self.command, self.path, self.headers, body)
        else:
            status, headers, data = fault
        headers = {"content-length": len(data)} | {name.lower(): value for name, value in headers}
        self.send_response_only(status)
        for name, value in (headers | {"connection": "close"}).items():
            if name != "transfer-encoding":
                self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = answer
