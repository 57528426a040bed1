"""Reading packs, wherever gc has moved them, and rewriting one. None of this needs the log."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from treevault_schemas.chunks.chunk import (
    CHUNK_SIZE,
    SMALL_LEAF,
    Buffer,
    Chunk,
    Span,
    check_pack,
    scratch,
)
from treevault_schemas.chunks.encodings import decompress, plain_size
from treevault_schemas.chunks.reading import UNREAD, read_chunks
from treevault_schemas.errors import Damaged, Unreadable
from treevault_schemas.limits import KiB
from treevault_storage.backends import Backend, Stat
from treevault_storage.backends.parallel import ask_each
from treevault_storage.cache import Cache
from treevault_storage.layout import (
    PACKS,
    REPACKED,
    is_blob,
    is_direct,
    our_keys,
    pack_in,
    pack_key,
    repacked_key,
    writer_of,
)
from treevault_storage.packs.index import FOOTER, MAGIC, Index, decode_index, encode_index
from treevault_storage.packs.ranges import Ranges, Uses, contains, difference, pairs

_TAIL = 16 * KiB
"""This much of a file's end holds most indexes, so one read gets both footer and index."""
_REPACKS_OUTRUN = 4
"""How many times a read follows a pack that gc keeps rewriting under it."""
_indexes: Cache[Index] = Cache(200_000, lambda index: len(index.chunks))
"""The indexes, by file. A file never changes, so all repositories share this cache."""


class Packs:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._repacked: dict[str, list[str]] = {}

    def fetch(self, reads: Sequence[tuple[Span, memoryview]]) -> None:
        """See `Store.fetch`."""

        def fill(number: int) -> None:
            (pack, offset, _), into = reads[number]
            check_pack(pack)
            for _ in range(_REPACKS_OUTRUN):
                if any(self._read(pack, key, offset, into) for key in self._files(pack)):
                    break
                if not self._look_again(pack):
                    break

        if self.backend.remote:
            ask_each(fill, range(len(reads)), remote=True)
        else:
            for number in range(len(reads)):
                fill(number)

    def read(self, chunk: Chunk) -> memoryview | None:
        """Return the chunk's verified bytes, or None if it is damaged or cannot be read now."""
        into = scratch(chunk.size)
        with suppress(Unreadable):
            return None if read_chunks(self.fetch, [(chunk, into)]) else into
        return None

    def damaged(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Read these chunks, a few megabytes at a time, and return those that `read` refuses."""
        bad: list[Chunk] = []
        batch: list[tuple[Chunk, memoryview]] = []
        size = 0
        for number, chunk in enumerate(chunks, 1):
            batch.append((chunk, scratch(chunk.size)))
            size += chunk.size
            if size >= CHUNK_SIZE or number == len(chunks):
                try:
                    bad += read_chunks(self.fetch, batch)
                except Unreadable:
                    bad += (chunk for chunk, _ in batch if self.read(chunk) is None)
                batch, size = [], 0
        return bad

    def why_unread(self, chunk: Chunk) -> str:
        """Say why `read` refuses a chunk."""
        try:
            read_chunks(self.fetch, [(chunk, scratch(chunk.size))])
        except Unreadable as error:
            return str(error)
        return "stored bytes are gone or fail their hash"

    def index(self, pack: str, key: str, *, fresh: bool = False) -> Index | None:
        """Give the index in this file of the pack, or None if it is gone, damaged or has none."""
        if not fresh and (index := _indexes.get(self.backend.location + key)):
            return index
        has_none = key == pack_key(pack) and (is_blob(pack) or is_direct(pack))
        stat = None if has_none else self.backend.stat(key)
        if stat is None or stat.size < FOOTER.size:
            return None
        tail = self._bytes(key, stat.size, min(stat.size, _TAIL))
        size = FOOTER.size + FOOTER.unpack(tail[-FOOTER.size :])[0]
        if len(tail) < size <= stat.size:
            tail = self._bytes(key, stat.size, size)
        index = decode_index(pack, tail)
        if index is None and key != pack_key(pack):
            # A rewritten file cannot be read without its index, so it has it twice.
            index = self._first_copy(pack, key, stat.size)
        return index and self.remember(key, index)

    def written_by(self, upload: str) -> dict[str, Chunk]:
        """Give the chunks in the packs that an upload has finished, by hash."""
        found: dict[str, Chunk] = {}
        for key in our_keys(self.backend, PACKS):
            if writer_of(key) == upload and (index := self.index(pack_in(key), key)):
                found |= index.by_hash
        if found:
            self.backend.sync(PACKS)  # The writer may have died just before its own sync.
        return found

    def remember(self, key: str, index: Index) -> Index:
        return _indexes.put(self.backend.location + key, index)

    def rewrite(
        self, pack: str, old: str, kept: Ranges, hold: str, mends: Mapping[int, Buffer]
    ) -> tuple[str, Stat]:
        """Write the `kept` ranges as a new file, with `mends` put over them at their offsets.

        A read that fails raises Unreadable, since a copy would make the gap permanent. So that the
        same holds when another rewrite has taken the file, bytes that the file lacks raise Damaged
        unless there are mends.
        """
        known = self.index(pack, old)
        chunks = [
            chunk
            for chunk in (known.chunks if known else ())
            if contains(kept, chunk.offset, chunk.offset + chunk.stored)
        ]
        file = self.backend.create(key := repacked_key(pack, hold))
        try:
            for start, end in pairs(kept):
                for at in range(start, end, CHUNK_SIZE):
                    data = scratch(min(CHUNK_SIZE, end - at))
                    if not (self._read(pack, old, at, data, whole=not mends) or mends):
                        raise Damaged(f"{old} is gone, or cannot be read to its end")
                    for offset, mend in mends.items():
                        first, last = max(at, offset), min(at + len(data), offset + len(mend))
                        if first < last:
                            data[first - at : last - at] = mend[first - offset : last - offset]
                    file.write(data)
            file.write(2 * encode_index(pack, Index(chunks, kept)))
            return key, file.finish()
        except BaseException:
            file.abort()
            raise

    def discard_dead(self, pack: str, key: str, kept: Ranges) -> None:
        """Free the file's other ranges where they lie, since a rewrite has found no room."""
        if index := self.index(pack, key):
            for start, end in pairs(difference(index.kept, kept)):
                for _, size, position in index.locate(start, end - start):
                    self.backend.discard(key, position, size)

    def moved(self, pack: str, key: str) -> None:
        """Take note of the file that now holds the pack."""
        self._repacked[pack] = [key]

    def _files(self, pack: str) -> list[str]:
        """List the files that may hold the pack. One that lacks its index is still unfinished."""
        return [*self._repacked.get(pack, ()), pack_key(pack)]

    def _look_again(self, pack: str) -> bool:
        """List the rewritten files anew. Returns whether this pack has one."""
        found: dict[str, list[str]] = {}
        for key in our_keys(self.backend, REPACKED):
            found.setdefault(pack_in(key), []).append(key)
        self._repacked = found
        return pack in found

    def _read(
        self, pack: str, key: str, offset: int, into: memoryview, whole: bool = False
    ) -> bool:
        """Fill `into`, with UNREAD where the file lacks bytes. Returns False if the file is of no
        use or, with `whole`, ends early."""
        if key != pack_key(pack):
            index = self.index(pack, key)
            parts = list(index.locate(offset, len(into))) if index else []
            if sum(size for _, size, _ in parts) < len(into):
                into[:] = UNREAD * len(into)
            return index is not None and all(
                self._fill(key, position, into[first - offset :][:size], whole)
                for first, size, position in parts
            )
        if not pack.endswith("z"):
            return self._fill(key, offset, into, whole)
        stored = self.backend.get(key) or b""
        plain = scratch(plain_size(stored))
        found = plain[offset : offset + len(into)] if decompress(stored, plain) else b""
        into[:] = bytes(found).ljust(len(into), UNREAD)
        return bool(stored)

    def _fill(self, key: str, position: int, into: memoryview, whole: bool = False) -> bool:
        count = self.backend.read_into(key, position, into)
        into[count or 0 :] = UNREAD * (len(into) - (count or 0))
        return count == len(into) if whole else count is not None

    def _bytes(self, key: str, end: int, size: int) -> memoryview:
        self._fill(key, end - size, data := scratch(size))
        return data

    def _first_copy(self, pack: str, key: str, file_size: int) -> Index | None:
        data = self._bytes(key, file_size, min(file_size, 4 * CHUNK_SIZE))
        text, end = bytes(data), len(data) - 1
        while (end := text.rfind(MAGIC, 0, end)) >= FOOTER.size:
            if index := decode_index(pack, data[: end + len(MAGIC)]):
                return index
        return None


class PrefetchedPacks(Packs):
    """The packs for one small load, which has read all its ranges before it knows its chunks."""

    def __init__(self, packs: Packs) -> None:
        self.backend, self._repacked = packs.backend, packs._repacked
        self.spans: dict[Span, memoryview] = {}

    def read_now(self, uses: Uses) -> None:
        spans = {Span(id, a, b - a) for id, ranges in uses.items() for a, b in pairs(ranges)}
        if sum(span.size for span in spans) <= 2 * SMALL_LEAF:
            super().fetch(reads := [(s, scratch(s.size)) for s in spans - self.spans.keys()])
            self.spans.update(reads)

    def fetch(self, reads: Sequence[tuple[Span, memoryview]]) -> None:
        for (pack, offset, size), into in reads:
            for (held, start, length), data in self.spans.items():
                if held == pack and start <= offset <= start + length - size:
                    into[:] = data[offset - start :][:size]
                    break
            else:
                super().fetch([(Span(pack, offset, size), into)])
