"""The names of the files that a checkpoint holds beside its tree."""

from collections.abc import Collection

from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.tree.arrays import Form

MAX_FILES = 100_000
MAX_NAME_BYTES, MAX_PART_BYTES = 1024, 255


def file_form(size: int) -> Form:
    """A file is stored as an array of bytes."""
    return Form("uint8", (size,), "bytes")


def check_file_name(name: str) -> str:
    """Refuse a name that could lead out of a folder, on any system, or that no folder can hold.

    >>> check_file_name("unet/config.json")
    'unet/config.json'
    """
    if not (
        isinstance(name, str)
        and name.isprintable()
        and len(name.encode()) <= MAX_NAME_BYTES
        and "\\" not in name
        and all(
            part not in ("", ".", "..")
            and part[1:2] != ":"
            and len(part.encode()) <= MAX_PART_BYTES
            for part in name.split("/")
        )
    ):
        raise InvalidInput(
            f"{name!r:.220} cannot name a file: use a relative path such as 'unet/config.json', "
            f"of at most {MAX_NAME_BYTES} printable bytes, without '..', a drive or a backslash"
        )
    return name


def check_file_names(names: Collection[str]) -> None:
    """Refuse names that could not all be written into one folder."""
    if len(names) > MAX_FILES:
        raise TooLarge(f"{len(names)} files were given; a checkpoint holds at most {MAX_FILES}")
    for name in names:
        folder = check_file_name(name)
        while folder := folder.rpartition("/")[0]:
            if folder in names:
                raise InvalidInput(f"{folder!r} cannot be both a file and the folder of {name!r}")
