"""Where a test's repository lives, and a plain way to save to it and load from it.

A tree here is a dict from names to bytes. All is done in the caller's thread, in a fixed order.
"""

import os
import random
import shutil
import uuid
from contextlib import closing
from pathlib import Path

from treevault_schemas.chunks.chunk import CHUNK_SIZE, SMALL_LEAF, Chunk, Piece, chunk_hash
from treevault_schemas.chunks.reading import read_chunks
from treevault_schemas.chunks.slots import Slots
from treevault_schemas.errors import Damaged
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Commit, Plan
from treevault_schemas.runs.refs import parse_ref
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.nodes import DICT, Node
from treevault_storage.backends import open_backend
from treevault_storage.layout import (
    LOG,
    PACKS,
    REPACKED,
    SNAPSHOTS,
    SPARES,
    our_keys,
    pack_in,
    pack_key,
)
from treevault_storage.maintenance import compaction
from treevault_storage.packs.reader import Packs
from treevault_storage.repository import Repository

LONG = os.environ.get("TREEVAULT_LONG") == "1"


class Place:
    def __init__(self, location):
        self.location, self.files = str(location), open_backend(location)
        self._opened = []

    def open(self, **options):
        self._opened.append(Repository(self.location, **options))
        return self._opened[-1]

    def close(self):
        while self._opened:
            self._opened.pop().close()

    def packs(self):
        return our_keys(self.files, PACKS) + our_keys(self.files, REPACKED)

    def large_chunks(self):
        """The hashes of the large chunks in its files, each as often as it is there."""
        indexes = [Packs(self.files).index(pack_in(key), key, fresh=True) for key in self.packs()]
        return sorted(c.hash for index in indexes for c in index.chunks if c.size >= SMALL_LEAF)

    def pack_bytes(self):
        return sum(self.files.stat(key).size for key in self.packs())

    def flip_in(self, chunk, at=0):
        self.flip_bit(pack_key(chunk.pack), chunk.offset + at % chunk.stored)

    def flip_bit(self, key, at=0):
        data = bytearray(self.files.get(key))
        data[at] ^= 1
        self.put(key, bytes(data))

    def put(self, key, data):
        """Write over a file, as damage would."""
        if self.files.remote:
            return self.files.replace(key, data)
        Path(self.location, key).write_bytes(data)

    def log_files(self):
        return [key for folder in (LOG, SNAPSHOTS, SPARES) for key in our_keys(self.files, folder)]

    def entries(self):
        return [key for key in our_keys(self.files, LOG) if key.endswith(".entry")]

    def copy_to(self, directory):
        shutil.copytree(self.location, directory)
        return Place(directory)


def new_id():
    return uuid.uuid4().hex


def large(seed, size=SMALL_LEAF):
    """Bytes that make a large chunk."""
    return random.Random(seed).randbytes(size)


def cut(tree, width=0):
    """The tree's content, whose chunks have no pack yet, and their pieces."""
    pieces, arrays, slots = [], [], Slots()
    for data in tree.values():
        name, chunks = len(data) >= SMALL_LEAF and slots.next(len(data)), []
        for number, at in enumerate(range(0, len(data), CHUNK_SIZE)):
            part = data[at : at + CHUNK_SIZE]
            chunks.append(Chunk(chunk_hash(part), len(part), "", len(pieces), len(part)))
            pieces.append(Piece(part, width or 1, bool(width), f"{name}{number}" if name else ""))
        arrays.append(Array(Form("uint8", (len(data),)), tuple(chunks)))
    return Content(Node(DICT, arrays, list(tree))), pieces


def hashes_of(*trees):
    """What `Place.large_chunks` gives if it holds these trees and no more."""
    pieces = [piece for tree in trees for piece in cut(tree)[1]]
    return sorted({chunk_hash(piece.data) for piece in pieces if len(piece.data) >= SMALL_LEAF})


def send(repository, upload, tree, run=None, width=0):
    """Store the tree's bytes durably. Returns the content to commit."""
    content, pieces = cut(tree, width)
    opened = repository.upload(upload, run, plan=Plan(content.nbytes, Commit(run or "r")))
    with closing(opened):
        content.place_inline(opened.put(pieces))
        opened.flush()
    return content


def commit(repository, upload, content, run="r", step=None, **options):
    return repository.upload(upload, run).commit(Commit(run, step, **options), content)


def save(repository, run, tree, step=None, *, width=0, inline=False, upload=None, **options):
    """With a `width`, it is compressed as items of that size."""
    upload = upload or new_id()
    try:
        if inline:
            content, pieces = cut(tree, width)
        else:
            content, pieces = send(repository, upload, tree, run, width), ()
        return repository.upload(upload, run).commit(Commit(run, step, **options), content, pieces)
    except Exception:
        repository.release(upload)
        raise


def delete(repository, ref, **options):
    return repository.delete([parse_ref(ref)], **options)


def snapshot(repository):
    compaction.snapshot(repository._log)


def stored(repository):
    """The bytes of the packs, as the log has them."""
    return repository._log.refresh().head.stored


def chunk_of(repository, ref, name):
    tree = repository.manifest(parse_ref(ref)).content.tree
    return tree.children[tree.keys.index(name)].chunks()[0]


def manifest_chunk(repository, ref):
    return repository._opened.look(parse_ref(ref))[1].chunks[0]


def read(repository, content, only=None):
    tree = {}
    for name, array in zip(content.tree.keys, content.tree.children, strict=True):
        if only in (None, name):
            reads = [(chunk, memoryview(bytearray(chunk.size))) for chunk in array.chunks()]
            if bad := read_chunks(repository.fetch, reads):
                repository.suspect([link.pack for chunk in bad for link in chunk.links()])
                raise Damaged(name)
            repository.vouch(array.chunks())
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
