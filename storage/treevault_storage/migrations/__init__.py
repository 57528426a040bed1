"""The catalog's Alembic migrations. Alembic is imported only when there is one to run."""

from pathlib import Path

from sqlalchemy import Connection

HEAD = "0001"
VERSION_TABLE = "treevault_version"


def upgrade(connection: Connection, current: str | None) -> None:
    """Bring the catalog from its current revision to HEAD, inside the caller's transaction.

    Each revision's `upgrade` is handed its Operations: `alembic.op` is one global, which threads
    that open different repositories would share.
    """
    from alembic.operations import Operations
    from alembic.runtime.migration import MigrationContext
    from alembic.script import ScriptDirectory

    scripts = ScriptDirectory(str(Path(__file__).parent))
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    for script in reversed(list(scripts.iterate_revisions(HEAD, current))):
        script.module.upgrade(Operations(context))
    context.stamp(scripts, HEAD)
