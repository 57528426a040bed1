"""The names that models give their files of weights, and which of them `from_pretrained` reads."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Any

from treevault_schemas.errors import InvalidInput
from treevault_schemas.json.strict import parse_json

CONFIG, ADAPTER_CONFIG, PIPELINE = "config.json", "adapter_config.json", "model_index.json"
FLAX_WEIGHTS = "flax_model.msgpack"
WEIGHTS_FILE, WEIGHTS_PATH = "weights_file", "weights_path"
"""The meta keys for the name of the weights' file, and for their path in the tree."""

_TRANSFORMERS, _DIFFUSERS = "model.safetensors", "diffusion_pytorch_model.safetensors"
ADAPTER_WEIGHTS, _OPEN_CLIP = "adapter_model.safetensors", "open_clip_model.safetensors"
_SAFETENSORS_FOR = {
    "pytorch_model.bin": _TRANSFORMERS,
    "diffusion_pytorch_model.bin": _DIFFUSERS,
    "adapter_model.bin": ADAPTER_WEIGHTS,
    "open_clip_pytorch_model.bin": _OPEN_CLIP,
}
_INDEX = re.compile(r"(.+)(\.safetensors|\.bin)(\.[^.]+)?\.index(\.[^.]+)?\.json")
_SHARD = re.compile(r"-(\d{3,})-of-(\d{3,})(?=(\.[^./]+)?\.(safetensors|bin)$)")
_VARIANT = re.compile(r"(.*/)?([^./]+)(\.[^/]+)?(\.safetensors|\.bin)")


def is_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def shard_count(name: str) -> int:
    """How many shards the name says that there are, or 0 if it is no shard's."""
    return int(found[2]) if (found := _SHARD.search(name)) else 0


def joined_name(name: str) -> str:
    """Name the one file that an index and its shards would make.

    >>> joined_name("model.safetensors.index.fp16.json"), joined_name("a-00001-of-00002.bin")
    ('model.fp16.safetensors', 'a.bin')
    """
    if index := _INDEX.fullmatch(name):
        return index.expand(r"\1\3\4\2")
    return _SHARD.sub("", name)


def safetensors_name(name: str) -> str | None:
    """Name the one safetensors file that can stand for these weights, or None if there is none.

    >>> safetensors_name("unet/pytorch_model.bin.index.fp16.json")
    'unet/model.fp16.safetensors'
    >>> safetensors_name("optimizer.bin")
    """
    name = joined_name(name)
    if name.endswith(".safetensors"):
        return name
    parts = _VARIANT.fullmatch(name)
    if parts is None or (safe := _SAFETENSORS_FOR.get(parts[2] + parts[4])) is None:
        return None
    return f"{parts[1] or ''}{safe.removesuffix('.safetensors')}{parts[3] or ''}.safetensors"


def without_variant(name: str) -> str:
    """Name the safetensors file of which these weights are a variant, a shard or a copy.

    >>> without_variant("unet/pytorch_model.fp16.bin")
    'unet/model.safetensors'
    """
    return _VARIANT.sub(r"\1\2\4", safetensors_name(name) or name)


def index_name(name: str) -> str:
    """Name the index of a safetensors file that is cut into shards.

    >>> index_name("unet/model.fp16.safetensors")
    'unet/model.safetensors.index.fp16.json'
    """
    return name if is_index(name) else _VARIANT.sub(r"\1\2\4.index\3.json", name)


def parse_config(data: bytes) -> dict[str, Any]:
    """Read a config.json for what it says about the weights. A broken one says nothing."""
    try:
        config = parse_json(data, CONFIG, nan=True)
    except InvalidInput:
        return {}
    return config if type(config) is dict else {}


def usual_name(names: Collection[str], config: dict[str, Any]) -> str:
    """Name the file in which the library that wrote these configs looks for the weights."""
    if ADAPTER_CONFIG in names:
        return ADAPTER_WEIGHTS
    if type(named := config.get("transformers_weights")) is str:
        return named
    if "_diffusers_version" in config:
        return _DIFFUSERS
    return _OPEN_CLIP if "open_clip_config.json" in names and not config else _TRANSFORMERS


def best_of_each(names: Collection[str]) -> dict[str, str]:
    """For each `safetensors_name`, pick the file or index that `from_pretrained` would read."""

    def rank(name: str) -> tuple[bool, bool]:
        # diffusers looks for an index first, and transformers for a single file.
        index_first = PurePosixPath(name).name.startswith("diffusion_")
        return joined_name(name).endswith(".bin"), is_index(name) != index_first

    best: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (rank(name), name)):
        if not shard_count(name) and (safe := safetensors_name(name)):
            best.setdefault(safe, name)
    return best


def main_weights(names: Collection[str], config: dict[str, Any]) -> list[str]:
    """Pick a model's main file of weights. A folder with only variants gives all of them."""
    if type(named := config.get("transformers_weights")) is str:
        if named not in names:
            raise InvalidInput(f"{CONFIG} names the weights {named!r:.200}, which are missing")
        return [named]
    best = best_of_each(names)
    usual = [usual_name((), config), *_SAFETENSORS_FOR.values()]
    for wanted in usual:
        stem = wanted.removesuffix("safetensors")
        if wanted in best:
            return [best[wanted]]
        if variants := [name for safe, name in sorted(best.items()) if safe.startswith(stem)]:
            return variants
        if shards := [n for n in names if (safetensors_name(n) or "").startswith(stem)]:
            raise lone_shard(min(shards))
    return [FLAX_WEIGHTS] if FLAX_WEIGHTS in names else []


def lone_shard(name: str) -> InvalidInput:
    return InvalidInput(
        f"{name} is one of {shard_count(name)} shards, which hold the model only together: import "
        f"a folder that has them all, with their index {index_name(joined_name(name))}"
    )
