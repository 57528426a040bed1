"""Other tools' files and folders, in and out."""

from typing import Any


def import_file(vault: Any, file: Any, run: str, **labels: Any) -> Any:
    from treevault.exchange import importing

    return importing.import_file(vault.store, file, run, vault.compress, **labels)


def export(vault: Any, ref: str, file: Any, path: str = "", **options: Any) -> None:
    from treevault.exchange import exporting
    from treevault_schemas.refs import parse_ref

    exporting.export(vault.store, parse_ref(ref), file, path=path, **options)
