"""The catalog's tables. They need no migrations, since the log can always fill them anew."""

from sqlalchemy import BigInteger, Column, LargeBinary, MetaData, Table, Text, inspect, select

from treevault_schemas.errors import RepositoryError
from treevault_storage.catalog.transactions import Transaction

VERSION = "0002"
"""The release that wrote format 1 has 0001 here, and refuses a catalog with anything higher."""

metadata = MetaData()

version = Table("treevault_version", metadata, Column("version_num", Text, primary_key=True))

# All that the repository knows, as JSON values under sorted keys. See `records.py`.
records = Table(
    "treevault_records",
    metadata,
    Column("space", Text, primary_key=True),
    Column("key", LargeBinary, primary_key=True),
    Column("next", LargeBinary, nullable=False),
    Column("link", BigInteger, nullable=False),
    Column("seal", BigInteger, nullable=False),
    Column("value", LargeBinary, nullable=False),
)

# Where chunks with some hashes were stored. See `hints.py`.
hints = Table(
    "treevault_hints",
    metadata,
    Column("space", Text, primary_key=True),
    Column("prefix", BigInteger, primary_key=True),
    Column("seal", BigInteger, nullable=False),
    Column("chunk", LargeBinary, nullable=False),
    sqlite_with_rowid=False,
)


def stored_version(tx: Transaction) -> str | None:
    """Give the version of the catalog in this database, or None if it holds none."""
    if not inspect(tx.connection).has_table(version.name):
        return None
    return str(tx.connection.scalar(select(version.c.version_num)))


def create_tables(tx: Transaction) -> None:
    found = stored_version(tx)
    if found is None and tx.connection.dialect.name == "sqlite":
        # A PostgreSQL database may serve others too. A file of this name is someone's own.
        taken = sorted(inspect(tx.connection).get_table_names())
        if taken and not set(taken) & set(metadata.tables):
            raise RepositoryError(
                f"the catalog's database holds another program's tables: {', '.join(taken)}"
            )
    metadata.create_all(tx.connection)
    if found != VERSION:
        tx.connection.execute(version.delete())
        tx.connection.execute(version.insert().values(version_num=VERSION))
