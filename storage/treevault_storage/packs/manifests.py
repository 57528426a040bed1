"""Reading manifests, which are stored as chunks like any other bytes."""

import json
from collections.abc import Callable

from treevault_schemas.budget import ACCOUNT, reserve
from treevault_schemas.chunks.chunk import Chunk, scratch
from treevault_schemas.chunks.reading import read_chunks
from treevault_schemas.chunks.slots import chunks_by_slot
from treevault_schemas.errors import Damaged, InvalidInput, TooLarge, Unavailable
from treevault_schemas.json.strict import parse_manifest
from treevault_schemas.limits import UNLIMITED
from treevault_schemas.manifest.content import Content, decode_content
from treevault_storage.packs.files import Packs
from treevault_storage.packs.recent import Recent
from treevault_storage.packs.uses import Stored

Share = Callable[[str, Callable[[], Content]], Content]
"""Takes the hashes of a manifest's text and the way to decode it, and gives its content."""

_slots: Recent[dict[str, Chunk]] = Recent(50_000, len)
"""The slots, by manifest and part. No two repositories have one id, so all share this cache."""


class Manifests:
    def __init__(self, packs: Packs) -> None:
        self._packs = packs
        self.share: Share = lambda hashes, decode: decode()
        """A server puts its own here, so that readers share one content within one budget."""

    def text(self, manifest: Stored, ref: str) -> memoryview:
        """Give the manifest's verified JSON."""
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

    def slots(self, manifest: Stored, part: int | None) -> dict[str, Chunk]:
        """Give the manifest's large chunks by slot, or none if it is damaged or finds no memory."""
        found = _slots.get(f"{manifest.id} {part}") if manifest.patchable else {}
        if found is None:
            try:
                return self.note_slots(manifest, self.content(manifest, ""), part)
            except (Damaged, TooLarge, Unavailable):
                return {}
        return found

    def note_slots(self, manifest: Stored, content: Content, part: int | None) -> dict[str, Chunk]:
        if content.parts and part is None:
            reserve(6 * content.parts.nbytes)
        _slots.put(f"{manifest.id} {part}", found := chunks_by_slot(content.stored, part))
        return found


def _gone(ref: str) -> Damaged:
    return Damaged(f"the manifest of {ref} is damaged: it is gone or fails its hash")
