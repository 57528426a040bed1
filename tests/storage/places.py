"""Where a test's repository lives, and a plain way to save to it and load from it.

A tree here is a dict from names to bytes. All is done in the caller's thread, in a fixed order.
"""

import os
import random
import shutil
import uuid
from pathlib import Path

from treevault_schemas.arrays import Array, Form
from treevault_schemas.checkpoints import Commit
from treevault_schemas.chunks import (
    CHUNK_SIZE,
    LEAF_HASH_LENGTH,
    SMALL_LEAF,
    Blob,
    Chunk,
    Extent,
    hash_of,
)
from treevault_schemas.content import Content
from treevault_schemas.errors import Damaged
from treevault_schemas.nodes import DICT, Node
from treevault_schemas.refs import parse_ref
from treevault_storage.backends import open_backend
from treevault_storage.layout import BLOBS, MANIFESTS, blob_key, listing
from treevault_storage.repository import Repository

LONG = os.environ.get("TREEVAULT_LONG") == "1"


class Place:
    def __init__(self, location, postgres=None):
        self.location, self.postgres = str(location), postgres
        self.catalog = postgres and postgres.database()
        self.files = open_backend(location)
        self._opened = []

    def open(self, **options):
        self._opened.append(Repository(self.location, self.catalog, **options))
        return self._opened[-1]

    def close(self):
        while self._opened:
            self._opened.pop().close()

    def blobs(self):
        return set(listing(self.files, BLOBS))

    def manifests(self):
        return set(listing(self.files, MANIFESTS))

    def flip_bit(self, key, at=0):
        data = bytearray(self.files.get(key))
        data[at] ^= 1
        self.files.put(key, bytes(data))

    def lose_catalog(self):
        self.close()
        if self.postgres:
            self.catalog = self.postgres.database()
        else:
            os.unlink(Path(self.location, "catalog.sqlite"))

    def back_up_catalog(self):
        """Returns a function that puts the copy back."""
        self.close()
        file = Path(self.location, "catalog.sqlite")
        copy = self.postgres.database(self.catalog) if self.postgres else file.read_bytes()

        def restore():
            self.close()
            if self.postgres:
                self.catalog = copy
            else:
                file.write_bytes(copy)

        return restore

    def copy_to(self, directory):
        shutil.copytree(self.location, directory)
        return Place(directory)


def new_id():
    return uuid.uuid4().hex


def large(seed, size=SMALL_LEAF):
    """Bytes that get a blob of their own."""
    return random.Random(seed).randbytes(size)


def chunk_of(data, planes=0):
    return Chunk(Blob(hash_of(data), len(data)), data, planes)


def key_of(data):
    return blob_key(hash_of(data))


def cut(tree, planes=0):
    """The tree's content, and the chunks that hold its bytes."""
    pack = chunk_of(b"".join(data for data in tree.values() if len(data) < SMALL_LEAF), planes)
    chunks, arrays, offset = [pack] if pack.data else [], [], 0
    for data in tree.values():
        if len(data) < SMALL_LEAF:
            place = Extent(pack.blob, offset, len(data), hash_of(data)[:LEAF_HASH_LENGTH])
            offset += len(data)
        else:
            own = [
                chunk_of(data[at : at + CHUNK_SIZE], planes)
                for at in range(0, len(data), CHUNK_SIZE)
            ]
            chunks += own
            place = tuple(chunk.blob for chunk in own)
        arrays.append(Array(Form("uint8", (len(data),)), place))
    return Content(Node(DICT, arrays, list(tree))), chunks


def hashes_of(*trees):
    return {chunk.blob.hash for tree in trees for chunk in cut(tree)[1]}


def send(repository, upload, chunks):
    missing = repository.missing(upload, [chunk.blob for chunk in chunks])
    repository.put(upload, [chunk for chunk in chunks if chunk.blob in missing])


def save(repository, run, tree, step=None, *, planes=0, inline=False, upload=None, **options):
    (content, chunks), upload = cut(tree, planes), upload or new_id()
    try:
        if not inline:
            send(repository, upload, chunks)
        commit = Commit(run, step, **options)
        return repository.commit(upload, commit, content, chunks if inline else ())
    except Exception:
        repository.release(upload)
        raise


def read(repository, content, only=None):
    tree = {}
    for name, array in zip(content.tree.keys, content.tree.children, strict=True):
        if only in (None, name):
            reads = [(extent, memoryview(bytearray(extent.size))) for extent in array.extents()]
            if repository.read(reads):
                raise Damaged(name)
            tree[name] = b"".join(buffer for _, buffer in reads)
    return tree


def load(repository, ref, only=None):
    lease = new_id()
    content = repository.lease(lease, parse_ref(ref)).content
    try:
        return read(repository, content, only)
    finally:
        repository.release(lease)


def steps(repository, run):
    return [checkpoint.step for checkpoint in repository.checkpoints(run).items]


def contents(repository):
    """Every checkpoint's tree and tags, by ref."""
    return {
        found.ref: (read(repository, repository.manifest(parse_ref(found.ref)).content), found.tags)
        for run in repository.runs().items
        for found in repository.checkpoints(run.name).items
    }
