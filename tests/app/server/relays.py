"""HTTP proxies on loopback: a real Traefik, and a small one that a test can watch and bend."""

import json
import select
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import zstandard

from tests.app.server.probes import eventually
from tests.servers import free_port


@contextmanager
def traefik(server, folder, prefix, tls=None, most_bytes=0):
    """The URL of `server` behind the stock middlewares that strip a prefix and compress.

    A list of servers get the requests in turn.
    `tls` is what `certify` returns, and `most_bytes` limits the size of a request's body.
    """
    program = shutil.which("traefik") or pytest.skip("`traefik` is not on PATH (conda-forge)")
    replicas = server if isinstance(server, list) else [server]
    route = {"rule": f"PathPrefix(`{prefix}`)", "service": "vault", "middlewares": ["cut", "zip"]}
    routes = {
        "routers": {"vault": route},
        "middlewares": {"cut": {"stripPrefix": {"prefixes": [prefix]}}, "zip": {"compress": {}}},
        "services": {
            "vault": {"loadBalancer": {"servers": [{"url": each.url} for each in replicas]}}
        },
    }
    if most_bytes:
        routes["middlewares"]["limit"] = {"buffering": {"maxRequestBodyBytes": most_bytes}}
        route["middlewares"].append("limit")
    dynamic, scheme, trusted = {"http": routes}, "http", True
    if tls:
        pair = {"certFile": str(tls["ssl_certfile"]), "keyFile": str(tls["ssl_keyfile"])}
        dynamic["tls"], route["tls"] = {"stores": {"default": {"defaultCertificate": pair}}}, {}
        scheme, trusted = "https", ssl.create_default_context(cafile=tls["ssl_certfile"])
    (folder / "routes.yml").write_text(json.dumps(dynamic))
    address = f"127.0.0.1:{free_port()}"
    options = [
        f"--entrypoints.web.address={address}",
        f"--providers.file.filename={folder / 'routes.yml'}",
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
    ]

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"{scheme}://{address}{prefix}/healthz", verify=trusted).is_success

    with subprocess.Popen([program, *options], cwd=folder) as process:
        try:
            eventually(answers)
            yield f"{scheme}://{address}{prefix}"
        finally:
            process.kill()


class Relay(ThreadingHTTPServer):
    """Passes each request to `server`, whatever host it names. `seen` lists them.

    `compress` is None, "asked" or "always". `version` replaces the one that replies state.
    """

    def __init__(self, server, compress=None, version=None):
        super().__init__(("127.0.0.1", 0), _Relaying)
        self.behind, self.compress, self.version = ("127.0.0.1", server.port), compress, version
        self.url, self.seen = f"http://127.0.0.1:{self.server_port}", []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relaying(BaseHTTPRequestHandler):
    def relay(self):
        self.server.seen.append((self.command, self.path, self.headers))
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        with closing(HTTPConnection(*self.server.behind)) as far:
            far.request(self.command, self.path, body, dict(self.headers))
            reply = far.getresponse()
            data, headers = reply.read(), dict(reply.getheaders())
        asked = "zstd" in self.headers.get("accept-encoding", "")
        wanted = self.server.compress == "always" or (self.server.compress and asked)
        if data and wanted and "content-encoding" not in headers:
            pack = zstandard.ZstdCompressor(write_content_size=False).compress
            data = pack(data[:9]) + pack(data[9:])
            headers |= {"content-encoding": "zstd", "content-length": len(data)}
        if self.server.version:
            headers["treevault-api"] = self.server.version
        self.send_response_only(reply.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def do_CONNECT(self):
        self.server.seen.append((self.command, self.path, self.headers))
        self.send_response_only(200)
        self.end_headers()
        with socket.create_connection(self.server.behind) as far, suppress(OSError):
            other = {far: self.connection, self.connection: far}
            while data := (end := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[end].sendall(data)
