"""Reading manifests, which are stored as chunks like any other bytes."""

import json
from collections.abc import Callable

from treevault_schemas.assembly import read_chunks
from treevault_schemas.chunks import Chunk, scratch
from treevault_schemas.content import Content, decode_content
from treevault_schemas.errors import Damaged, InvalidInput
from treevault_schemas.limits import UNLIMITED
from treevault_schemas.slots import chunks_by_slot
from treevault_storage.packs.files import Packs
from treevault_storage.packs.recent import Recent
from treevault_storage.packs.uses import Stored

Share = Callable[[str, int, Callable[[], Content]], Content]
"""Takes a manifest's id, the size of its text and the way to decode it, and gives its content."""

_slots: Recent[dict[str, Chunk]] = Recent(50_000, len)
"""By manifest. Its id follows from its random places, so all repositories share this."""


class Manifests:
    def __init__(self, packs: Packs) -> None:
        self._packs = packs
        self.share: Share = lambda id, size, decode: decode()
        """A server puts its own here, so that readers share one content within one budget."""

    def text(self, manifest: Stored, ref: str) -> memoryview:
        """The manifest's verified JSON."""
        chunks = manifest.chunks
        text, reads, at = scratch(sum(chunk.size for chunk in chunks)), [], 0
        for chunk in chunks:
            reads.append((chunk, text[at : at + chunk.size]))
            at += chunk.size
        if read_chunks(self._packs.fetch, reads):
            raise Damaged(f"the manifest of {ref} is damaged: it is gone or fails its hash")
        return text

    def content(self, manifest: Stored, ref: str) -> Content:
        def decode() -> Content:
            try:
                return decode_content(json.loads(str(self.text(manifest, ref), "ascii")), UNLIMITED)
            except InvalidInput as error:
                raise Damaged(f"the manifest of {ref} is damaged: {error}") from None

        return self.share(manifest.id, sum(chunk.size for chunk in manifest.chunks), decode)

    def slots(self, manifest: Stored) -> dict[str, Chunk]:
        """Its large chunks by slot. A damaged manifest has none."""
        found = _slots.get(manifest.id) if manifest.patchable else {}
        if found is None:
            try:
                return self.note_slots(manifest, self.content(manifest, ""))
            except Damaged:
                return {}
        return found

    def note_slots(self, manifest: Stored, content: Content) -> dict[str, Chunk]:
        _slots.put(manifest.id, found := chunks_by_slot(content.stored))
        return found
