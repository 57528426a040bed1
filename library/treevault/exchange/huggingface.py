"""Hugging Face folders: which file has the weights, and joining the shards that an index lists."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, TypeAlias

from treevault.exchange.errors import read_by
from treevault.formats.safetensors import read_apart
from treevault.transfer.writer import Writer
from treevault_schemas.content import Content
from treevault_schemas.errors import InvalidInput
from treevault_schemas.nodes import DICT, Node

Shards: TypeAlias = dict[Path, list[str]]
"""Each file, with the names of the tensors that the index puts in it."""

_INDEXES = (".safetensors.index.json", ".bin.index.json")
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "*.safetensors.index.json",
    "*.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "flax_model.msgpack",
)
"""The names that weights may have, the preferred ones first."""


def weights_in(folder: Path) -> Path:
    for pattern in _WEIGHTS:
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            names = ", ".join(file.name for file in found[:4])
            raise InvalidInput(f"{folder} has several files of weights ({names}); name one")
        if found:
            return found[0]
    raise InvalidInput(
        f"{folder} is neither a Hugging Face folder, with model.safetensors or pytorch_model.bin, "
        "nor one step of an Orbax checkpoint"
    )


def read_index(file: Path) -> Shards:
    """List the shards that an index names, or none if the file is no index."""
    if not file.name.endswith(_INDEXES):
        return {}
    with read_by("json", file):
        index = json.loads(file.read_bytes())
    places = index.get("weight_map") if type(index) is dict else None
    if not (places and type(places) is dict and all(type(p) is str for p in places.values())):
        raise InvalidInput(f"{file} has no weight_map from tensor names to file names")
    suffix = Path(file.name.removesuffix(".index.json")).suffix
    shards: Shards = {}
    for name, place in places.items():
        # By name only, since the files in Hugging Face's own cache are links that lead outside.
        # Windows' rules know both kinds of slash.
        spelled = PureWindowsPath(place)
        if spelled.anchor or ".." in spelled.parts or not place.isprintable():
            raise InvalidInput(f"{file} names {place!r:.200}, which is outside its folder")
        if spelled.suffix != suffix:
            raise InvalidInput(f"{file} names {place!r:.200}, which is no {suffix} file")
        shards.setdefault(file.parent / place, []).append(name)
    for shard in shards:
        if not shard.is_file():
            raise InvalidInput(f"{file} names {shard.name}, which is missing")
    return shards


def read_shards(shards: Shards, read: Callable[[Path], Any]) -> dict[str, Any]:
    """Join the shards into one dict. Each must hold exactly what the index says."""
    joined: dict[str, Any] = {}
    for file, names in shards.items():
        part = read(file)
        held = part.keys() if isinstance(part, Mapping) else set()
        if faults := [
            (f"[{name!r}]", "only in the shard" if name in held else "only in the index")
            for name in sorted(held ^ set(names), key=str)
        ]:
            raise InvalidInput.at_each(f"{file} differs from its index", faults)
        joined.update(part)
    return joined


def read_safetensors(file: Path, shards: Shards, writer: Writer) -> tuple[Content, dict[str, str]]:
    """One file, or the shards of an index, and their metadata."""
    # A model's weights are torch's unless they say otherwise, as transformers has it.
    defaults = {"format": "pt"} if shards or (file.parent / "config.json").exists() else {}
    if not shards:
        with file.open("rb") as body:
            return read_apart(body, writer, {}, defaults)
    metadata: dict[str, str] = {}

    def read(shard: Path) -> dict[Any, Any]:
        try:
            with shard.open("rb") as body:
                content, strings = read_apart(body, writer, {}, defaults)
            root = content.tree
            if type(root) is not Node or root.type != DICT or content.types:
                raise InvalidInput("a shard is a plain dict of tensors")
        except InvalidInput as error:
            raise type(error)(f"{shard}: {error}", path=error.path) from None
        for key, value in strings.items():
            if metadata.setdefault(key, value) != value:
                metadata[f"{shard.name}:{key}"] = value
        return dict(zip(root.keys or (), root.children, strict=True))

    tensors = read_shards(shards, read)
    return Content(Node(DICT, list(tensors.values()), list(tensors))), metadata
