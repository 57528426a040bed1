"""The messages between the client and the server, defined once for both.

An upload's requests are frames: the length of a zstd frame, that frame with a JSON document, and
then the bytes of each piece that the document lists, one after the other.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

import zstandard

from treevault_schemas.chunks.chunk import Buffer, Patches, Piece, check_hash
from treevault_schemas.chunks.encodings import WIDTHS
from treevault_schemas.chunks.slots import MAX_SLOT_LENGTH
from treevault_schemas.errors import InvalidInput
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.manifest.content import dumps
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.runs.refs import Ref
from treevault_schemas.tree.scalars import Json

API_HEADER = "treevault-api"
"""Every reply of a server has this header, which tells it from a proxy's own reply."""
DIRECT_HEADER = "treevault-direct"
"""A server that hands out signed URLs says so in every reply."""
FRAMES = "application/vnd.treevault.frames"
HEAD = struct.Struct("<Q")
MAX_PIECES = 16_384
"""The most pieces that one request sends, or asks about."""
MAX_SPANS = 4096


def run_path(run: str, *rest: object) -> str:
    """
    >>> run_path("50% ü?", "tags", "a#b")
    '/v1/runs/50%25%20%C3%BC%3F/tags/a%23b'
    """
    return "/v1/runs/" + "/".join(quote(str(part), safe="") for part in (run, *rest))


def checkpoint_path(ref: Ref, *rest: str) -> str:
    return run_path(ref.run, "checkpoints", ref.at, *rest)


def frames(pieces: Sequence[Piece] = (), **members: bytes) -> list[Buffer]:
    """Make a request's body. The members are JSON already, and the pieces are not copied."""
    members["pieces"] = dumps(list(map(_encode_piece, pieces)))
    text = b"{%s}" % b",".join(b'"%s":%s' % (name.encode(), v) for name, v in members.items())
    packed = zstandard.compress(text, 1)
    return [HEAD.pack(len(packed)) + packed, *(piece.data for piece in pieces)]


class Announced(NamedTuple):
    """A piece whose bytes are yet to be read."""

    size: int
    piece: Piece


def _encode_piece(piece: Piece) -> Json:
    return [piece.hash, len(piece.data), piece.width, piece.compress, piece.slot, piece.patches]


def decode_pieces(rows: Json) -> list[Announced]:
    """Check and decode the list of pieces that `frames` makes."""

    def announced(row: Json) -> Announced:
        match row:
            case [hash, size, int(width), bool(compress), slot, None | [_, _, _] as patches] if (
                width in WIDTHS
            ):
                if patches:
                    base, made, whole = patches
                    patches = Patches(check_hash(base, whole), check_hash(made, whole), whole)
                hash = check_hash(hash, size)
                return Announced(
                    size, Piece(b"", width, compress, _slot(slot), False, hash, patches)
                )
        raise InvalidInput("a piece is [hash, size, width, compress, slot, patches]")

    return list(map(announced, _rows(rows, "pieces")))


def decode_wanted(rows: Json) -> list[tuple[str, int, str]]:
    if not all(type(row) is list and len(row) == 3 for row in _rows(rows, "wanted")):
        raise InvalidInput("each wanted chunk is [hash, size, slot]")
    return [(check_hash(hash, size), size, _slot(slot)) for hash, size, slot in rows]


def encode_labels(commit: Commit) -> dict[str, Json]:
    """Encode the labels of a save, for a route that has the run in its path."""
    labels = encode(commit)
    return {
        name: labels[name] for name in ("step", "metrics", "meta", "tags", "overwrite", "force")
    }


def _rows(rows: Json, name: str) -> list[Json]:
    if type(rows) is not list or len(rows) > MAX_PIECES:
        raise InvalidInput(f"{name} is a list of at most {MAX_PIECES}")
    return rows


def _slot(slot: Json) -> str:
    if type(slot) is not str or len(slot) > MAX_SLOT_LENGTH:
        raise InvalidInput(f"a slot is a string of at most {MAX_SLOT_LENGTH} characters")
    return slot
