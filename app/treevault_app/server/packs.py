"""Checking a client's manifest against the blobs that its small leaves share."""

from collections.abc import Sequence

from treevault_schemas.arrays import Array
from treevault_schemas.chunks import Blob, Buffer, Chunk, Extent, scratch
from treevault_schemas.content import Content
from treevault_schemas.errors import InvalidInput, MissingBlobs
from treevault_schemas.paths import leaves_with_paths
from treevault_schemas.store import Store


def check_packs(store: Store, content: Content, chunks: Sequence[Chunk]) -> None:
    """Refuse a small leaf whose hash is not that of its bytes.

    Diffs and retried saves go by that hash, and so does a load once the blob is partly damaged.
    """
    packs: dict[Blob, dict[Extent, Array]] = {}
    for array in content.arrays:
        for extent in (array.data,) if type(array.data) is Extent else array.extents():
            if extent.hash != extent.blob.hash:
                packs.setdefault(extent.blob, {})[extent] = array
    inline = {chunk.blob: chunk.data for chunk in chunks}
    for blob, members in packs.items():
        data = memoryview(inline[blob] if blob in inline else _stored(store, blob))
        for extent, array in members.items():
            if not extent.matches(data[extent.offset : extent.offset + extent.size]):
                path = next(path for path, leaf in leaves_with_paths(content.tree) if leaf is array)
                raise InvalidInput.at(path, f"its bytes in blob {blob.hash} do not have its hash")


def _stored(store: Store, blob: Blob) -> Buffer:
    data = scratch(blob.size)
    if store.read([(Extent.of(blob), data)]):
        raise MissingBlobs(f"the repository lacks blob {blob.hash}; send it and commit again")
    return data
