"""The first catalog."""

from typing import Any

from alembic.operations import Operations
from sqlalchemy import BigInteger, Column, Double, Integer, Text

revision = "0001"
down_revision = None

_Name = Text().with_variant(Text(collation="C"), "postgresql")


def upgrade(op: Operations) -> None:
    def table(name: str, keys: str, rowid: bool = False, /, **kinds: Any) -> None:
        optional = ("retention", "score", "upload", "checked", "going", "checkpoint")
        op.create_table(
            name,
            *[Column(key, _Name, primary_key=True) for key in keys.split()],
            *[Column(key, kind, nullable=key in optional) for key, kind in kinds.items()],
            sqlite_with_rowid=rowid,
        )

    big = BigInteger
    table("repository", "id", True, location=Text)
    table("runs", "name", retention=Text, checkpoints=big, nbytes=big, stored_bytes=big)
    table(
        "checkpoints",
        "id",
        True,
        run=_Name,
        step=big,
        sequence=big,
        nbytes=big,
        score=Double,
        milestone=Integer,
        fingerprint=Text,
        record=Text,
        blobs=Text,
    )
    table("loose", "id", run=_Name, step=big, sequence=big, upload=_Name)
    table("tags", "run name", step=big)
    table("types", "name", True, description=Text)
    table("unmirrored", "folder name")
    table(
        "blobs", "hash", size=big, stored=big, checked=big, claimed=big, going=big, unused=Integer
    )
    table("uses", "blob run", checkpoints=big)
    table("holds", "id", expires=big, checkpoint=_Name)
    table("pins", "hold blob", added=Integer)
    table("receipts", "upload", True, expires=big, fingerprint=Text, record=Text)

    op.create_index("checkpoints_by_step", "checkpoints", ["run", "step"], unique=True)
    op.create_index("checkpoints_by_sequence", "checkpoints", ["run", "sequence"])
    op.create_index("checkpoints_by_score", "checkpoints", ["run", "score", "sequence"])
    op.create_index("checkpoints_by_milestone", "checkpoints", ["run", "milestone"])
    op.create_index("loose_by_run", "loose", ["run", "upload"])
    op.create_index("tags_by_step", "tags", ["run", "step"])
    op.create_index("blobs_by_unused", "blobs", ["unused"])
    op.create_index("pins_by_blob", "pins", ["blob"])
    op.create_index("receipts_by_expiry", "receipts", ["expires"])
