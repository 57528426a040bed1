"""Reading a model's weights: one file, or the shards that an index lists, joined into one dict."""

from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from treevault.exchange.foreign_errors import naming
from treevault.exchange.models.file_names import ADAPTER_CONFIG, CONFIG, is_index, joined_name
from treevault.exchange.pickles.torch_file import read_torch, store_torch
from treevault.exchange.signatures import check_downloaded
from treevault.formats.safetensors import read_apart
from treevault.transfer.writer import Writer
from treevault_schemas.errors import InvalidInput
from treevault_schemas.json.strict import parse_json
from treevault_schemas.manifest.content import Content
from treevault_schemas.tree.nodes import DICT, ORDERED_DICT, Node

TORCH_METADATA = {"format": "pt"}


def read_weights(file: Path, writer: Writer) -> tuple[Content, dict[str, str]]:
    """Give the tensors to the writer. Returns their tree, and the metadata of safetensors."""
    is_safe = joined_name(file.name).lower().endswith(".safetensors")
    if not (is_safe or is_index(file.name)):
        return store_torch(writer, read_torch(file), file), {}
    if not is_index(file.name):
        # A model's weights are torch's unless they say otherwise, as transformers has it.
        in_model = any((file.parent / name).exists() for name in (CONFIG, ADAPTER_CONFIG))
        return _read_safetensors(file, writer, TORCH_METADATA if in_model else {})
    metadata: dict[str, str] = {}

    def read_shard(shard: Path) -> dict[Any, Any]:
        content, strings = (
            _read_safetensors(shard, writer, TORCH_METADATA)
            if is_safe
            else read_weights(shard, writer)
        )
        root = content.tree
        if type(root) is not Node or root.type not in (DICT, ORDERED_DICT) or content.types:
            raise InvalidInput(f"{shard} is no plain dict of tensors, as a shard has to be")
        for key, value in strings.items():
            if metadata.setdefault(key, value) != value:
                metadata[f"{shard.name}:{key}"] = value
        return dict(zip(root.keys or (), root.children, strict=True))

    tensors = _join(file, read_shard)
    return Content(Node(DICT, list(tensors.values()), list(tensors))), metadata


def read_pickled_weights(file: Path) -> Any:
    return _join(file, read_torch) if is_index(file.name) else read_torch(file)


def shards_of(index: Path) -> dict[Path, list[str]]:
    """List each shard, with the names of the tensors that the index puts in it."""
    check_downloaded(index)
    listing = parse_json(index.read_bytes(), str(index), nan=True)
    places = listing.get("weight_map") if type(listing) is dict else None
    if not (places and type(places) is dict and all(type(p) is str for p in places.values())):
        raise InvalidInput(f"{index} has no weight_map from tensor names to file names")
    suffix = Path(joined_name(index.name)).suffix
    shards: dict[Path, list[str]] = {}
    for name, place in places.items():
        # By name only, since the files in Hugging Face's own cache are links that lead outside.
        # Windows' rules know both kinds of slash.
        spelled = PureWindowsPath(place)
        if spelled.anchor or ".." in spelled.parts or not place.isprintable():
            raise InvalidInput(f"{index} names {place!r:.200}, which is outside its folder")
        if spelled.suffix != suffix:
            raise InvalidInput(f"{index} names {place!r:.200}, which is no {suffix} file")
        shards.setdefault(index.parent / place, []).append(name)
    for shard in shards:
        if not shard.is_file():
            raise InvalidInput(f"{index} names {shard.name}, which is missing")
    return shards


def _read_safetensors(
    file: Path, writer: Writer, defaults: dict[str, str]
) -> tuple[Content, dict[str, str]]:
    check_downloaded(file)
    with naming(file), file.open("rb") as body:
        return read_apart(body, writer, {}, defaults)


def _join(index: Path, read: Callable[[Path], Any]) -> dict[str, Any]:
    """Read the shards into one dict. Each must hold exactly what the index says."""
    joined: dict[str, Any] = {}
    for file, names in shards_of(index).items():
        part = read(file)
        held = part.keys() if isinstance(part, Mapping) else set()
        if faults := [
            (f"[{name!r}]", "only in the shard" if name in held else "only in the index")
            for name in sorted(held ^ set(names), key=str)
        ]:
            raise InvalidInput.at_each(f"{file} differs from its index", faults)
        joined.update(part)
    return joined
