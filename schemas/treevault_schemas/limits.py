"""How large a tree may be. The server takes each of these as a setting."""

from dataclasses import dataclass

KiB, MiB, GiB, TiB = 1 << 10, 1 << 20, 1 << 30, 1 << 40


@dataclass(frozen=True, slots=True)
class Limits:
    depth: int = 64
    nodes: int = 2_000_000
    """Nodes and leaves count together."""
    key_length: int = 1024
    """A key's characters are repeated in the path of every leaf below it."""
    json_bytes: int = 64 * MiB
    manifest_bytes: int = GiB
    checkpoint_bytes: int = 4 * TiB
    """This also limits a streamed binary body."""


DEFAULT_LIMITS = Limits()
UNLIMITED = Limits(
    depth=2**62, nodes=2**62, key_length=2**62, manifest_bytes=2**62, checkpoint_bytes=2**80
)
"""What is stored is read without limits, since it has passed those of whoever stored it."""
