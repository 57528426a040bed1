"""Large trees pass through a server that stays small. TREEVAULT_LONG=1 uses the full sizes."""

import json
import shutil
import struct

import httpx
import numpy as np
import pytest
from blake3 import blake3

import treevault
from tests.app.server.probes import LONG, MiB, memory, noise
from tests.servers import Server

PIECE = 4 * MiB
# Leaves, and pieces in each: 3.02 GB in 24 leaves, and 4.03 GiB in one.
SHAPES = {"many": (24, 30), "one": (1, 1032)} if LONG else {"one": (1, 80)}
CHECKPOINTS = "/v1/runs/run/checkpoints"

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(params=SHAPES)
def shape(request):
    return SHAPES[request.param]


@pytest.fixture
def server(tmp_path, request):
    with Server(tmp_path / "data") as running:
        yield running
        peak = memory(running)
    shutil.rmtree(tmp_path / "data")
    print(f"\n{request.node.name}: the server's peak was {peak / 1e6:.0f} MB")
    assert peak < 300e6


def pieces(count):
    """All different, so that no blob is stored only once."""
    rest = noise(PIECE - 8).tobytes()
    return (struct.pack("<Q", number) + rest for number in range(count))


def safetensors_body(leaves, each):
    size = each * PIECE
    entries = {
        f"w{i:02}": {"dtype": "U8", "shape": [size], "data_offsets": [i * size, (i + 1) * size]}
        for i in range(leaves)
    }
    header = json.dumps(entries).encode()
    yield struct.pack("<Q", len(header)) + header
    yield from pieces(leaves * each)


def digest(buffers):
    hasher = blake3()
    for buffer in buffers:
        hasher.update(buffer)
    return hasher.hexdigest()


def after_header(buffers):
    start = next(buffers)
    yield start[8 + struct.unpack_from("<Q", start)[0] :]
    yield from buffers


def test_bodies_stream_both_ways(server, shape):
    with httpx.Client(base_url=server.url, timeout=600) as http:

        def post(name, body):
            return http.post(f"{CHECKPOINTS}?format={name}", content=body).raise_for_status().json()

        step = post("safetensors", safetensors_body(*shape))["step"]
        for name in "msgpack", "npz":
            with http.stream("GET", f"{CHECKPOINTS}/{step}?format={name}") as reply:
                step = post(name, reply.iter_raw(MiB))["step"]
        with http.stream("GET", f"{CHECKPOINTS}/{step}?format=safetensors") as reply:
            assert digest(after_header(reply.iter_raw(MiB))) == digest(pieces(shape[0] * shape[1]))
        with http.stream("GET", f"{CHECKPOINTS}/{step}") as reply:
            assert sum(map(len, reply.iter_raw())) > shape[0] * shape[1] * PIECE * 4 / 3


def test_the_client_saves_and_loads(server, shape):
    data = np.empty((*shape, PIECE), np.uint8)
    for row, piece in zip(data.reshape(-1, PIECE), pieces(shape[0] * shape[1]), strict=True):
        row[:] = np.frombuffer(piece, np.uint8)
    with treevault.open(server.url) as vault:
        vault.save("run", list(data))
        del data, row
        loaded = vault.load("run")
    assert digest(leaf.reshape(-1).data for leaf in loaded) == digest(pieces(shape[0] * shape[1]))
