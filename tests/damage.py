"""Rot, as a disk would do it."""

from treevault_schemas.paths import select


def flip_a_bit(vault, root, ref, path, blob=0):
    """In the stored bytes of the leaf at `path`."""
    extent = list(select(vault.inspect(ref).content.tree, path).extents())[blob]
    (file,) = root.glob(f"blobs/*/{extent.blob.hash}*")
    data = bytearray(file.read_bytes())
    data[extent.offset + extent.size // 2] ^= 4
    file.write_bytes(data)


def bytes_under(root):
    return sum(file.stat().st_size for file in root.rglob("*") if file.is_file())
