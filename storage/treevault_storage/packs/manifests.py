"""Reading manifests, which are stored as chunks like any other bytes."""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from treevault_schemas.budget import ACCOUNT, reserve
from treevault_schemas.chunks.chunk import Chunk, scratch
from treevault_schemas.chunks.reading import read_chunks
from treevault_schemas.chunks.slots import chunks_by_slot, shards_in
from treevault_schemas.errors import Damaged, InvalidInput, TooLarge, Unavailable, Unreadable
from treevault_schemas.json.strict import parse_manifest
from treevault_schemas.limits import UNLIMITED
from treevault_schemas.manifest.content import Content, decode_content
from treevault_storage.cache import Cache
from treevault_storage.packs.reader import Packs
from treevault_storage.packs.usage import Stored

SharedContent = Callable[[str, Callable[[], Content]], Content]
"""Takes the hashes of a manifest's text and the way to decode it, and gives its content."""


class PreviousChunks(NamedTuple):
    """The chunks of a checkpoint, for the next save of its run."""

    by_slot: dict[str, Chunk]
    by_hash: dict[str, Chunk]


_chunks: Cache[PreviousChunks] = Cache(100_000, lambda chunks: len(chunks.by_hash))
"""By manifest and part. A manifest's id names its packs, so all repositories share this cache."""


class Manifests:
    def __init__(self, packs: Packs) -> None:
        self._packs = packs
        self.share: SharedContent = lambda hashes, decode: decode()
        """A server puts its own here, so that readers share one content within one budget."""

    def text(self, manifest: Stored, ref: str) -> memoryview:
        """Return the manifest's verified JSON."""
        chunks = manifest.chunks
        reserve(2 * sum(chunk.size for chunk in chunks))  # Whoever asks makes a copy.
        text, reads, at = scratch(sum(chunk.size for chunk in chunks)), [], 0
        for chunk in chunks:
            reads.append((chunk, text[at : at + chunk.size]))
            at += chunk.size
        if read_chunks(self._packs.fetch, reads):
            raise _gone(ref)
        return text

    def content(self, manifest: Stored, ref: str) -> Content:
        decoded = False

        def decode() -> Content:
            nonlocal decoded
            try:
                text = self.text(manifest, ref)
                data = (
                    parse_manifest(text, "it") if ACCOUNT.get() else json.loads(str(text, "ascii"))
                )
                decoded = True
                content = decode_content(data, UNLIMITED)
                if parts := content.parts:
                    parts.fetch, parts.name = self._packs.fetch, ref or parts.name
                return content
            except TooLarge:
                raise
            except InvalidInput as error:
                raise Damaged(f"the manifest of {ref} is damaged: {error}") from None

        content = self.share("".join(chunk.hash for chunk in manifest.chunks), decode)
        for chunk in () if decoded else manifest.chunks:  # A kept copy must not hide damage.
            if read_chunks(self._packs.fetch, [(chunk, scratch(chunk.size))]):
                raise _gone(ref)
        return content

    def chunks(self, manifest: Stored, part: int | None) -> PreviousChunks:
        """Index the manifest's chunks, or one part's. A manifest that cannot be read has none."""
        found = _chunks.get(f"{manifest.id} {part}")
        if found is None and manifest.patchable:  # Hints find small chunks at less cost.
            with suppress(Damaged, TooLarge, Unavailable, Unreadable):
                return self.remember(manifest, self.content(manifest, ""), part)
        return found or PreviousChunks({}, {})

    def remember(self, manifest: Stored, content: Content, part: int | None) -> PreviousChunks:
        if content.parts and part is None:
            reserve(6 * content.parts.nbytes)
        shards = (shard for array in content.parted for shard in shards_in(array, part))
        chunks = chain(content.listed(), *(shard.data for shard in shards))
        by_slot = chunks_by_slot(content.stored, part) if manifest.patchable else {}
        return _chunks.put(
            f"{manifest.id} {part}", PreviousChunks(by_slot, {c.hash: c for c in chunks})
        )


def _gone(ref: str) -> Damaged:
    return Damaged(f"the manifest of {ref} is damaged: it is gone or fails its hash")
