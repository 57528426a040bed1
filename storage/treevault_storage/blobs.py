"""Storing and reading blobs. No byte goes in or out without its hash being checked."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np
from blake3 import blake3

from treevault_schemas.chunks import Blob, Buffer, Chunk, Extent, check_blob, hash_of, scratch
from treevault_schemas.errors import InvalidInput, TreevaultError
from treevault_schemas.limits import MiB
from treevault_storage import claims
from treevault_storage.backends import Backend
from treevault_storage.catalog import SECOND, Catalog, Transaction, now
from treevault_storage.claims import Claim
from treevault_storage.compression import MAX_PLANES, compress, decompress
from treevault_storage.layout import blob_key

T = TypeVar("T")

TRUSTED_SECONDS = 24 * 3600
"""For this long after its hash was checked, a blob of the right size is reused unread."""
_PIECE = MiB
"""Small enough to stay in the cache from its copy to its hash to its write."""


class Blobs:
    def __init__(self, backend: Backend, catalog: Catalog) -> None:
        self._backend, self._catalog = backend, catalog

    def missing(self, upload: str, blobs: Sequence[Blob]) -> list[Blob]:
        return self.unusable(dict.fromkeys(blobs), self._claim(upload, blobs))

    def put(self, upload: str, chunks: Sequence[Chunk]) -> None:
        blobs = [chunk.blob for chunk in chunks]
        found = self._claim(upload, blobs)
        written = self.write(chunks, self.unusable(blobs, found))

        def record(tx: Transaction) -> list[str]:
            claims.record_written(tx, upload, written, found)
            return claims.absent(tx, [blob.hash for blob in written])

        lost = self._catalog.write(record) if written else []
        if lost:
            self.put(upload, chunks)  # The upload expired meanwhile, and gc came by.

    def once_claimed(self, attempt: Callable[[Transaction], T | None]) -> T:
        """Run a transaction that claims blobs, again and again while gc is removing one."""
        while (result := self._catalog.write(attempt)) is None:
            time.sleep(0.05)
        return result

    def unusable(self, blobs: Iterable[Blob], found: Mapping[str, Claim]) -> list[Blob]:
        """Those of the claimed blobs that are absent, or turn out to be damaged."""
        bad, results = [], []
        trusted = now() - TRUSTED_SECONDS * SECOND
        for blob in blobs:
            row = found[blob.hash]
            if row.checked is None or row.size != blob.size:
                bad.append(blob)
            elif row.checked < trusted or self._backend.size(blob_key(blob.hash)) != row.stored:
                size = self.sound_size(blob)
                results.append((blob.hash, row.checked, size))
                bad += [] if size else [blob]
        if results:
            self._catalog.write(lambda tx: claims.record_checked(tx, results))
        return bad

    def write(self, chunks: Sequence[Chunk], wanted: Iterable[Blob]) -> dict[Blob, int]:
        """Check all the chunks, and make the wanted ones durable. Returns their files' sizes."""
        sizes, left = {}, set(wanted)
        piece = scratch(min(_PIECE, max((chunk.blob.size for chunk in chunks), default=0)))

        def stored(chunk: Chunk) -> Iterator[Buffer]:
            sizes[chunk.blob] = chunk.blob.size
            if chunk.planes:
                (plain,) = _checked(chunk, scratch(chunk.blob.size))
                packed = compress(plain, chunk.planes)
                sizes[chunk.blob] = len(packed)
                yield packed
            else:
                yield from _checked(chunk, piece)

        files = []
        for chunk in chunks:
            if chunk.blob in left:
                left.remove(chunk.blob)
                files.append((blob_key(chunk.blob.hash), stored(chunk)))
            elif hash_of(chunk.data) != chunk.blob.hash:
                raise _mismatch(chunk.blob)
        self._backend.add(files)
        return sizes

    def read(self, reads: Sequence[tuple[Extent, memoryview]]) -> list[Extent]:
        bad = [extent for extent, into in reads if not self.read_one(extent, into)]
        if bad:
            with suppress(TreevaultError):  # The damage is the thing to report.
                self._catalog.write(lambda tx: claims.suspect(tx, [e.blob.hash for e in bad]))
        return bad

    def read_one(self, extent: Extent, into: memoryview) -> bool:
        blob, offset, size, _ = extent
        check_blob(*blob)
        if not (0 <= offset <= blob.size - size and into.nbytes == size and extent.hash):
            raise InvalidInput(f"blob {blob.hash} has no {into.nbytes} bytes at {offset}")
        into = into.cast("B")
        stored = self._backend.read_into(blob_key(blob.hash), blob.size, offset, into)
        if stored is not None:
            plain = into if size == blob.size else scratch(blob.size)
            if not decompress(stored, plain):
                plain = memoryview(stored)  # Cut short or grown: the extent may still be whole.
            if len(plain) < offset + size:
                return False
            if plain is not into:
                into[:] = plain[offset : offset + size]
        return extent.matches(into)

    def sound_size(self, blob: Blob) -> int | None:
        """The size of the blob's file, if that reads back right."""
        sound = self.read_one(Extent.of(blob), scratch(blob.size))
        return self._backend.size(blob_key(blob.hash)) if sound else None

    def _claim(self, upload: str, blobs: Sequence[Blob]) -> dict[str, Claim]:
        late = self._backend.late_removal
        return self.once_claimed(lambda tx: claims.claim(tx, upload, blobs, late))


def check_chunks(chunks: Sequence[Chunk]) -> None:
    """All but their hashes, which are checked as they are written."""
    for blob, data, planes in chunks:
        if len(data) != check_blob(*blob).size:
            raise _mismatch(blob)
        if type(planes) is not int or not 0 <= planes <= MAX_PLANES:
            raise InvalidInput(f"a blob is compressed as 1 to {MAX_PLANES} planes, or 0 for none")


def _checked(chunk: Chunk, buffer: memoryview) -> Iterator[Buffer]:
    """The chunk's bytes in pieces, and then an error if those had the wrong hash.

    They are copies, since a thread may be changing the array: what is hashed has to be what is
    written, or a blob under a wrong name would poison every later save of the right bytes.
    """
    hasher, source = blake3(), np.frombuffer(chunk.data, np.uint8)
    if type(chunk.data) is bytes:
        hasher.update(chunk.data)
        yield chunk.data
    else:
        for at in range(0, len(source), len(buffer)):
            piece = buffer[: len(source) - at]
            np.frombuffer(piece, np.uint8)[:] = source[at : at + len(piece)]
            hasher.update(piece)
            yield piece
    if hasher.hexdigest() != chunk.blob.hash:
        raise _mismatch(chunk.blob)


def _mismatch(blob: Blob) -> InvalidInput:
    return InvalidInput(
        f"the bytes given for blob {blob.hash} have another hash or size: they were damaged "
        "on the way, or an array changed while it was being saved"
    )
