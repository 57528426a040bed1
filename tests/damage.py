"""Rot, as a disk would do it."""

from treevault_schemas.tree.paths import select
from treevault_storage.layout import pack_key


def chunk_at(vault, ref, path, number=0):
    return select(vault.inspect(ref).content.tree, path).chunks()[number]


def pack_file(root, chunk):
    """The file that the chunk was first written to."""
    return root / pack_key(chunk.pack)


def flip_a_bit(vault, root, ref, path, chunk=0):
    """Flip one in the stored bytes of the leaf at `path`."""
    found = chunk_at(vault, ref, path, chunk)
    with pack_file(root, found).open("r+b") as file:
        file.seek(found.offset + found.stored // 2)
        (byte,) = file.read(1)
        file.seek(-1, 1)
        file.write(bytes([byte ^ 4]))


def bytes_under(root):
    return sum(file.stat().st_size for file in root.rglob("*") if file.is_file())
