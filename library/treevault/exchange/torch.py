"""torch's own files: the one pickle that treevault reads, and only with `weights_only=True`."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

from treevault.exchange.errors import read_by, require
from treevault_schemas.errors import Unsupported


def read_torch(file: Path) -> Any:
    require("torch", "torch", f"reading {file.name}")
    import torch

    with read_by("torch", file):
        try:
            return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except pickle.UnpicklingError as error:
            # torch's message leads with how to switch the protection off.
            named = re.search(r"GLOBAL (\S+)", str(error))
            raise Unsupported(
                f"{file} holds {named[1] if named else 'data'} that torch.load refuses with "
                "weights_only=True, since it could run code; if you trust the file, load it "
                "yourself and pass what you need to vault.save"
            ) from None


def write_torch(tree: Any, file: BinaryIO) -> None:
    import torch

    try:
        torch.save(tree, file)
    except RuntimeError as error:  # How torch reports a failed write.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Unsupported(f"torch.save cannot hold the tree: {error}") from None
