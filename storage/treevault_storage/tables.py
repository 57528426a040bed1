"""The catalog's tables, as the migrations leave them. Times are microseconds since 1970."""

from typing import Any

from sqlalchemy import BigInteger, Column, Double, Index, Integer, MetaData, Table, Text

metadata = MetaData()

_Name = Text().with_variant(Text(collation="C"), "postgresql")
"""Sorted by code point in both databases."""


def _key(name: str, kind: Any = _Name) -> Column[Any]:
    return Column(name, kind, primary_key=True)


def _required(name: str, kind: Any = BigInteger) -> Column[Any]:
    return Column(name, kind, nullable=False)


# One row: the id that treevault.json has too, and where the repository was created.
Table("repository", metadata, _key("id"), _required("location", Text))

# A run's policy, and totals that are kept up to date so that listing runs adds nothing up.
Table(
    "runs",
    metadata,
    _key("name"),
    Column("retention", Text),
    _required("checkpoints"),
    _required("nbytes"),
    _required("stored_bytes"),
    sqlite_with_rowid=False,
)

Table(
    "checkpoints",
    metadata,
    _key("id"),
    _required("run", _Name),
    _required("step"),
    _required("sequence"),  # Commit order within the run.
    _required("nbytes"),
    Column("score", Double),  # The policy's metric, negated for mode="max". NULL if NaN or absent.
    _required("milestone", Integer),  # 1 if the policy's keep_every keeps it.
    _required("fingerprint", Text),  # The hash of the content's JSON.
    _required("record", Text),  # The manifest's "checkpoint" object.
    _required("blobs", Text),  # A JSON list of hashes: deleting needs no readable manifest.
    Index("checkpoints_by_step", "run", "step", unique=True),
    Index("checkpoints_by_sequence", "run", "sequence"),
    Index("checkpoints_by_score", "run", "score", "sequence"),
    Index("checkpoints_by_milestone", "run", "milestone"),
)

# Manifests that may be on disk but are no checkpoint: pending while their upload is held, and
# otherwise deleted or abandoned.
Table(
    "loose",
    metadata,
    _key("id"),
    _required("run", _Name),
    _required("step"),
    _required("sequence"),
    Column("upload", _Name),
    Index("loose_by_run", "run", "upload"),
    sqlite_with_rowid=False,
)

Table(
    "tags",
    metadata,
    _key("run"),
    _key("name"),
    _required("step"),
    Index("tags_by_step", "run", "step"),
    sqlite_with_rowid=False,
)

Table("types", metadata, _key("name"), _required("description", Text))

# The runs and types whose files lag behind the catalog.
Table("unmirrored", metadata, _key("folder"), _key("name"), sqlite_with_rowid=False)

# A row is made before its file and removed after it.
Table(
    "blobs",
    metadata,
    _key("hash"),
    _required("size"),
    _required("stored"),  # The size of its file.
    Column("checked", BigInteger),  # When its hash was last right. NULL unless it is present.
    _required("claimed"),  # Changes whenever gc may have removed the file.
    Column("going", BigInteger),  # When gc marked it.
    _required("unused", Integer),  # 1 if no checkpoint uses it: gc looks at no others.
    Index("blobs_by_unused", "unused"),
    sqlite_with_rowid=False,
)

# How many of a run's checkpoints use a blob.
Table(
    "uses", metadata, _key("blob"), _key("run"), _required("checkpoints"), sqlite_with_rowid=False
)

# Uploads, and leases (which name a checkpoint).
Table(
    "holds",
    metadata,
    _key("id"),
    _required("expires"),
    Column("checkpoint", _Name),
    sqlite_with_rowid=False,
)

Table(
    "pins",
    metadata,
    _key("hold"),
    _key("blob"),
    _required("added", Integer),  # 1 if this upload stored it.
    Index("pins_by_blob", "blob"),
    sqlite_with_rowid=False,
)

# What each upload's commit returned, for its retries.
Table(
    "receipts",
    metadata,
    _key("upload"),
    _required("expires"),
    _required("fingerprint", Text),  # The hash of all that the commit asked for.
    _required("record", Text),
    Index("receipts_by_expiry", "expires"),
)
