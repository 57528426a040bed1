"""Turning pieces into chunks: each is found stored, or written whole, compressed or as a patch."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from treevault_schemas.chunks import encodings
from treevault_schemas.chunks.chunk import (
    SMALL_LEAF,
    Buffer,
    Chunk,
    Piece,
    Span,
    chunk_hash,
    scratch,
)
from treevault_schemas.chunks.duplicates import Duplicates
from treevault_schemas.errors import InvalidInput, MissingChunks, Unreadable
from treevault_schemas.limits import KiB
from treevault_storage.packs.deduplicate import Reuse
from treevault_storage.packs.reader import Packs
from treevault_storage.packs.writer import Encoded, PackWriter

_WORTH_COMPRESSING = 4 * KiB
_SAMPLES = 2
"""After this many chunks of an array have changed all over, its other chunks are not sampled."""


class Encoder:
    """Stores pieces from any thread. `reserve` hears of new bytes first, and may refuse them."""

    def __init__(
        self, packs: Packs, writer: PackWriter, known: Reuse, reserve: Callable[[int], None]
    ) -> None:
        self._packs, self._writer, self._known, self._reserve = packs, writer, known, reserve
        self._duplicates = Duplicates()
        self._changed: Counter[str] = Counter()
        self._expect_new = True

    def put(self, pieces: Sequence[Piece]) -> list[Chunk]:
        # What is written has to be what was hashed, though another thread may be changing the
        # array: wrong bytes under a hash would poison every later save of the right ones. So new
        # bytes are copied and then hashed, once. Bytes that seem to be stored need no copy.
        if self._expect_new:
            pieces = list(map(_own, pieces))
        hashes = list(map(_hash, pieces))

        def store(indexes: list[int]) -> list[Chunk]:
            return self._store({hashes[index]: pieces[index] for index in indexes})

        return self._duplicates.once(hashes, store)

    def _store(self, pieces: dict[str, Piece]) -> list[Chunk]:
        whole = {hash: piece for hash, piece in pieces.items() if not piece.patches}
        wanted = [(hash, len(piece.data), piece.slot) for hash, piece in whole.items()]
        found = {chunk.hash: chunk for chunk in self._known.look_up(wanted) if chunk}
        if damaged := self._known.unsound(found.values()):
            self._known.mend({chunk: _own(whole[chunk.hash], chunk.hash).data for chunk in damaged})
            for chunk in self._known.unsound(damaged):
                del found[chunk.hash]
        if any(size >= SMALL_LEAF for _, size, _ in wanted):
            self._expect_new = not found
        new = [self._encode(h, _own(piece, h)) for h, piece in pieces.items() if h not in found]
        self._reserve(sum(len(item.data) for item in new))
        return [*found.values(), *self._writer.append(new)]

    def _encode(self, hash: str, piece: Piece) -> Encoded:
        if piece.patches:
            return self._given_patch(piece, *piece.patches)
        size = len(piece.data)
        base = self._known.previous(piece.slot, size) if size >= SMALL_LEAF else None
        patch = base and self._patch(base, piece)
        if not (base and patch and encodings.extends_chain(base, len(patch), piece.compress)):
            return Encoded(hash, size, _whole(piece, patch))
        if piece.compress and len(patch) >= size // 4 and len(data := _whole(piece)) <= len(patch):
            return Encoded(hash, size, data)
        return Encoded(hash, size, patch, base)

    def _patch(self, base: Chunk, piece: Piece) -> bytes | None:
        array = piece.slot.rpartition(".")[0]
        if self._changed[array] >= _SAMPLES:
            return None
        before = self._packs.read(base) if piece.compress or self._is_near(base, piece) else None
        patch = before and encodings.make_patch(before, piece.data, piece.width, piece.compress)
        self._changed[array] += -1 if patch else 1
        room = encodings.room_for_patch(base, piece.compress)
        return bytes(patch) if patch and len(patch) <= room else None

    def _is_near(self, base: Chunk, piece: Piece) -> bool:
        """True if a patch on `base` promises to be small."""
        if base.stored != base.size:
            return True  # The last save made a patch too, or there is no plain sample to read.
        ours = encodings.sample_of(piece.data)
        span = Span(base.pack, base.offset + encodings.sample_start(base.size), len(ours))
        try:
            self._packs.fetch([(span, theirs := scratch(len(ours)))])
        except Unreadable:
            return False
        return encodings.mostly_equal(ours, theirs, piece.width)

    def _given_patch(self, piece: Piece, base_hash: str, hash: str, size: int) -> Encoded:
        """Store a client's patch, or the whole copy that it leads to if that is due."""
        gone = MissingChunks(f"the base of the patch for {hash} is gone; send the whole chunk")
        base = self._known.previous(piece.slot, size)
        if base is None or base.hash != base_hash or self._known.unsound([base]):
            raise gone
        if len(piece.data) > encodings.room_for_patch(base):
            raise InvalidInput(f"the patch for {hash} is too large; send the whole chunk")
        if encodings.extends_chain(base, len(piece.data)):
            return Encoded(hash, size, piece.data, base, proven=False)
        if (data := self._packs.read(base)) is None:
            raise gone
        if not encodings.apply_patches([piece.data], data) or chunk_hash(data) != hash:
            raise _mismatch(hash)
        return Encoded(hash, size, _whole(piece._replace(data=data), piece.data))


def _whole(piece: Piece, shortcut: Buffer | None = None) -> Buffer:
    """The bytes to store for a whole copy: compressed if asked for, or else with its shortcut."""
    if piece.compress and len(piece.data) >= _WORTH_COMPRESSING:
        return encodings.compress(piece.data, piece.width)
    return b"".join([piece.data, shortcut]) if shortcut else piece.data


def _hash(piece: Piece) -> str:
    hash = chunk_hash(piece.data)
    if piece.hash not in ("", hash):
        raise _mismatch(piece.hash)
    return piece.patches.hash if piece.patches else hash


def _own(piece: Piece, hash: str = "") -> Piece:
    """The piece in memory that nobody changes. The copy has to have `hash`, if one is given."""
    if not piece.volatile:
        return piece
    copy = np.frombuffer(piece.data, np.uint8).copy().data
    if hash and chunk_hash(copy) != hash:
        raise _mismatch(hash)
    return piece._replace(data=copy, volatile=False)


def _mismatch(hash: str) -> InvalidInput:
    return InvalidInput(
        f"the bytes given for the chunk {hash} have another hash: they were damaged on the way, "
        "or an array changed while it was being saved"
    )
