"""What a file's first bytes say that it is, whatever its name."""

import os
import zipfile
from pathlib import Path

from treevault_schemas.errors import InvalidInput

PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib", ".distcp", ".pt", ".pth", ".ckpt")
_ZIP = b"PK\3\4"
_LEGACY_TORCH = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
"""The magic number of torch's files from before they were zips."""


def first_bytes(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(200)


def placeholder(file: Path) -> str | None:
    """Describe the file if it is only a pointer to content that was never downloaded."""
    start = first_bytes(file).removeprefix(b"\xef\xbb\xbf")
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"
    if start.startswith(b"/annex/objects/"):
        return "a git-annex pointer, not the file itself; fetch that with `git annex get`"
    return None


def check_downloaded(file: Path) -> None:
    """Refuse what a failed download leaves: an empty file, a web page or a pointer."""
    if not file.is_file():
        file.stat()
        raise InvalidInput(f"{file} is not a regular file")
    start = first_bytes(file)
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise InvalidInput(f"{file} is a web page, not a checkpoint; download it again")
    if what := placeholder(file) if start else "empty":
        raise InvalidInput(f"{file} is {what}")


def is_zip(file: Path) -> bool:
    return first_bytes(file).startswith(_ZIP)


def is_torch_file(file: Path) -> bool:
    """Whether `torch.save` wrote the file."""
    if not is_zip(file):
        start = first_bytes(file)
        return start.startswith(b"\x80") and _LEGACY_TORCH in start[:30]
    try:
        with zipfile.ZipFile(file) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def is_pickle(file: Path) -> bool:
    """Whether the file is made to be unpickled. A `.bin` often is not: OpenVINO's holds numbers."""
    if file.suffix == ".safetensors":
        return False
    if file.name.lower().endswith(PICKLE_SUFFIXES) or is_torch_file(file):
        return True
    with file.open("rb") as opened:
        if opened.read(2) not in (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"):
            return False
        opened.seek(-1, os.SEEK_END)
        return opened.read() == b"."
