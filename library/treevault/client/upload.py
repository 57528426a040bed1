"""An upload to a server: ask what it has, send the rest, whole or as patches, and commit."""

from collections.abc import Sequence
from urllib.parse import urlencode

from treevault.client import wire
from treevault.client.copies import Copies
from treevault.client.direct import Direct
from treevault.client.session import Request, Session, read_json
from treevault_schemas.chunks.chunk import (
    SMALL_LEAF,
    Buffer,
    Chunk,
    Patches,
    Piece,
    chunk_hash,
    decode_sized,
)
from treevault_schemas.chunks.duplicates import Duplicates
from treevault_schemas.json.dataclasses import decode, encode
from treevault_schemas.limits import MiB
from treevault_schemas.manifest.content import Content, dumps, manifest_text
from treevault_schemas.runs.checkpoints import Checkpoint, Commit, Plan
from treevault_schemas.tree.scalars import Json

_FRAMES = {"Content-Type": wire.FRAMES, "Accept-Encoding": "zstd"}


class RemoteUpload:
    """See `treevault_schemas.store.Upload`."""

    batch_bytes = 64 * MiB
    """What one request brings becomes one pack, on whichever replica takes it."""

    def __init__(
        self,
        session: Session,
        direct: Direct,
        id: str,
        run: str | None,
        part: int | None,
        copies: Copies | None,
        plan: Plan | None,
    ) -> None:
        self._session, self._copies = session, copies
        self._path = f"/v1/uploads/{id}"
        self._query = {"run": run, "part": part if run else None}
        self._left, self._target = (plan.size, _target(plan.commit)) if plan else (0, {})
        self._duplicates, self._direct = Duplicates(), direct

    def look_up(
        self, wanted: Sequence[tuple[str, int, str]]
    ) -> list[tuple[Chunk | None, str, int]]:
        return self._session.retry(lambda _: self._look_up(wanted))

    def put(self, pieces: Sequence[Piece]) -> list[Chunk]:
        hashed = _hashed(pieces)
        chunks = self._duplicates.once(
            [piece.hash for piece in hashed], lambda new: self._send([hashed[i] for i in new])
        )
        self._left = self._left and max(1, self._left - sum(chunk.size for chunk in chunks))
        if self._copies:
            for piece in hashed:
                if len(piece.data) >= SMALL_LEAF:
                    self._copies.keep(piece)
        return chunks

    def flush(self) -> None:
        """Do nothing, since what was put is durable already."""

    def invite(self, ranks: int) -> list[Json]:
        return [{}] * ranks  # Each asks the server itself.

    def findings(self) -> Json:
        return {}

    def hear(self, findings: Sequence[Json]) -> None:
        """Do nothing, since the server has made all the findings itself."""

    def commit(self, commit: Commit, content: Content, inline: Sequence[Piece] = ()) -> Checkpoint:
        text = manifest_text(content)
        body = wire.frames(_hashed(inline), commit=dumps(encode(commit)), content=text)
        size = len(text) + (content.parts.nbytes if content.parts else 0)
        request = Request("POST", f"{self._path}/commit", body, _FRAMES, size / 50_000)
        return decode(Checkpoint, self._session.call(request))

    def close(self) -> None:
        """Do nothing, since only the server holds anything for the upload."""

    def _look_up(
        self, wanted: Sequence[tuple[str, int, str]], again: bool = False
    ) -> list[tuple[Chunk | None, str, int]]:
        answers = self._post("look-up", wire.frames(wanted=dumps(wanted), again=dumps(again)))[
            "answers"
        ]
        return [(a["chunk"] and decode_sized(a["chunk"]), a["base"], a["room"]) for a in answers]

    def _send(self, pieces: list[Piece]) -> list[Chunk]:
        wanted = [(piece.hash, len(piece.data), piece.slot) for piece in pieces]

        def attempt(again: bool) -> list[Chunk]:
            answers = self._look_up(wanted, again)
            lacking = [
                self._smallest(piece, base, room)
                for piece, (chunk, base, room) in zip(pieces, answers, strict=True)
                if not chunk
            ]
            sent, lacking = self._send_direct(lacking) if self._session.is_direct else ([], lacking)
            rows = self._post("chunks", wire.frames(lacking))["chunks"] if lacking else []
            return [*(chunk for chunk, _, _ in answers if chunk), *sent, *map(decode_sized, rows)]

        return self._session.retry(attempt)

    def _send_direct(self, pieces: list[Piece]) -> tuple[list[Chunk], list[Piece]]:
        """Send to the bucket what the server need not encode. Returns it, and the other pieces."""
        plain: list[Piece] = []
        others: list[Piece] = []
        for piece in pieces:
            is_near = piece.patches or (self._copies and self._copies.is_near(piece))
            (others if is_near or piece.compress else plain).append(piece)
        chunks = self._direct.put(f"{self._path}/sign", plain)
        return (chunks, others) if chunks else ([], pieces)

    def _smallest(self, piece: Piece, base: str, room: int) -> Piece:
        patch = self._copies.patch(piece, base) if self._copies and room else None
        if patch is None or len(patch) > room:
            return piece
        made = Patches(base, piece.hash, len(piece.data))
        return piece._replace(data=patch, hash=chunk_hash(patch), patches=made)

    def _post(self, route: str, body: list[Buffer]) -> Json:
        plan = {"left": self._left or None, **self._target} if route == "chunks" else {}
        given = {name: value for name, value in (self._query | plan).items() if value is not None}
        query = urlencode(given, doseq=True)
        request = Request("POST", f"{self._path}/{route}?{query}", body, _FRAMES)
        return self._session.send(request, read_json)


def _target(commit: Commit) -> dict[str, Json]:
    """Name what could get the commit refused. A URL has room for only a few parents."""
    flags = {"overwrite": commit.overwrite or None, "force": commit.force or None}
    return {"step": commit.step, "parent": list(commit.parents[:8]), **flags}


def _hashed(pieces: Sequence[Piece]) -> list[Piece]:
    """Give each piece its hash. The server checks it, and so refuses an array that changes."""
    return [piece._replace(hash=chunk_hash(piece.data)) for piece in pieces]
