"""torch's own files: the one pickle that treevault reads, and only with `weights_only=True`."""

import pickle
import re
import threading
import warnings
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

from treevault.exchange.foreign_errors import read_by, require
from treevault.exchange.pickles.plain_data import PlainData
from treevault.exchange.signatures import check_downloaded, first_bytes, is_torch_file, is_zip
from treevault.loading.load import load_from
from treevault.loading.options import Options
from treevault.transfer.reader import Reader
from treevault.tree import instantiate_zeros
from treevault_schemas.errors import InvalidInput, UnknownType, Unsupported

_allowing = threading.Lock()
"""torch has one list of allowed names for the whole process."""
_BY_HAND = "if you trust the file, load it yourself and pass what you need to vault.save"


def read_torch(file: Path, device: Any = "cpu", *, lazily: bool = True) -> Any:
    """Load tensors and plain data. `lazily` maps the file to memory where that is possible."""
    check_downloaded(file)
    mappable = _check_container(file) and lazily
    require("torch", "torch", f"reading {file.name}")
    import torch

    plain = PlainData()
    with (
        read_by("torch", file),
        _allowing,
        torch.serialization.safe_globals(list(plain.allowed())),
        warnings.catch_warnings(),
        file.open("rb") as opened,
    ):
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        try:
            tree = torch.load(
                file if mappable else opened, device, weights_only=True, mmap=mappable
            )
        except pickle.UnpicklingError as error:
            raise _refusal(file, str(error)) from None
        except Unsupported as error:
            raise Unsupported(f"{file} holds {error}; {_BY_HAND}") from None
        return plain.finish(tree)


def write_torch(reader: Reader, path: str, file: BinaryIO, *, as_tensors: bool) -> None:
    """Save the subtree at `path`. With `as_tensors`, NumPy's and JAX's arrays become torch's."""
    require("torch", "torch", "writing a torch file")
    import torch

    options = Options(framework="torch" if as_tensors else None, device="cpu")
    try:
        tree = _fill_zeros(load_from(reader, path, None, False, options))
    except UnknownType as error:
        raise UnknownType(
            f"{error}\n  A torch file holds classes; export a path without them, or another format",
            path=error.path,
        ) from None
    try:
        torch.save(tree, file)
    except RuntimeError as error:  # torch wraps the OSError of a failed write.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Unsupported(f"torch.save cannot hold the tree: {error}") from None


def _check_container(file: Path) -> bool:
    """Refuse what `torch.save` did not write. Returns whether the file can be mapped to memory."""
    if not is_zip(file):
        if is_torch_file(file):
            return False
        start = first_bytes(file)
        if start.startswith(b"\x80") and start[8:9] != b"{":
            raise Unsupported(f"{file} is a pickle that torch.save did not write; {_BY_HAND}")
        if start[8:9] == b"{":
            raise InvalidInput(f"{file} is a safetensors file; end its name in .safetensors")
        raise InvalidInput(f"{file} was not written by torch.save: it begins with {start[:60]!r}")
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile:
        raise InvalidInput(f"{file} is cut short or damaged: its zip has no directory") from None
    names = {member.filename.partition("/")[2] for member in members}
    if "constants.pkl" in names:
        raise Unsupported(f"{file} is a TorchScript program; save its state_dict() instead")
    if "data.pkl" not in names:
        raise InvalidInput(f"{file} is a zip that torch.save did not write; unpack it first")
    # torch maps a member's bytes as they lie in the zip, even if they are compressed.
    return all(member.compress_type == zipfile.ZIP_STORED for member in members)


def _refusal(file: Path, message: str) -> InvalidInput:
    """Find the cause in torch's message, which leads with how to switch the protection off."""
    if named := re.search(r"GLOBAL (\S+)", message):
        return Unsupported(
            f"{file} holds {named[1]}, which torch.load refuses with weights_only=True, since it "
            f"could run code; {_BY_HAND}"
        )
    if "Unsupported operand" in message:
        return Unsupported(
            f"{file} is damaged, or was saved with a pickle_protocol other than torch's default, "
            f"which torch.load cannot read with weights_only=True; {_BY_HAND}"
        )
    lines = [line for line in message.splitlines() if line.strip()]
    cause = lines[0 if " must be " in lines[0] else -2].removeprefix("Weights only load failed. ")
    return Unsupported(f"torch.load refuses {file} with weights_only=True: {cause}; {_BY_HAND}")


def _fill_zeros(tree: Any) -> Any:
    """Replace each Zero. Dicts change in place, so that a state dict keeps its `_metadata`."""
    if type(tree) in (list, tuple):
        return type(tree)(map(_fill_zeros, tree))
    if not isinstance(tree, dict):
        return instantiate_zeros(tree, framework="torch")
    for key, child in tree.items():
        tree[key] = _fill_zeros(child)
    return tree
