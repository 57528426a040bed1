"""Ways to look at a server from outside: its replies, its files, its memory and its sockets."""

import os
import socket
import subprocess
import time
from http.client import HTTPResponse
from pathlib import Path

import numpy as np

import treevault
from tests import damage

LONG = os.environ.get("TREEVAULT_LONG") == "1"
MiB = 1 << 20


def problem(reply, status, code):
    """The document of a reply that has to be this problem."""
    assert reply.status_code == status, reply.text
    assert reply.headers["content-type"] == "application/problem+json"
    document = reply.json()
    assert (document["status"], document["code"]) == (status, code), document
    return document


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


def flip_a_bit(server, ref, path):
    with treevault.open(server.url) as vault:
        damage.flip_a_bit(vault, Path(server.data), ref, path, -1)


def memory(server, measure="VmHWM"):
    """Its peak resident bytes, or with "VmRSS" the present ones."""
    lines = Path(f"/proc/{server.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(measure))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def begin(server, request, *headers):
    """A socket on which only a request's head has been sent."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    lines = [f"{request} HTTP/1.1", "Host: 127.0.0.1", *headers, "", ""]
    connection.sendall("\r\n".join(lines).encode())
    return connection


def begin_upload(server, target, media_type, size):
    """Like `begin`, and returns once the server has given the upload its turn."""
    head = f"Content-Type: {media_type}", f"Content-Length: {size}", "Expect: 100-continue"
    connection = begin(server, f"POST {target}", *head)
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    return connection


def reply_on(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    return reply


def certify(folder, name):
    """The settings of a server with a new certificate for `name`, such as `IP:127.0.0.1`."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    kind = "ec -pkeyopt ec_paramgen_curve:prime256v1"  # Browsers do not take Ed25519.
    make = f"openssl req -x509 -newkey {kind} -nodes -subj /CN=test -addext subjectAltName={name}"
    subprocess.run(
        [*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    return {"ssl_certfile": certificate, "ssl_keyfile": key}


def bearer(token):
    return {"authorization": f"Bearer {token}"}
