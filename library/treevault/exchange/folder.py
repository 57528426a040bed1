"""The folder that a checkpoint stands for, as a plan that reads no array. It needs no torch."""

import json
from typing import NamedTuple, TypeGuard

from treevault.exchange import trainer
from treevault.exchange.models.conventions import (
    MODULES,
    by_module,
    check_peft,
    unwrapped,
    with_dtype_of,
)
from treevault.exchange.models.file_names import (
    CONFIG,
    PIPELINE,
    WEIGHTS_FILE,
    WEIGHTS_PATH,
    index_name,
    is_index,
    joined_name,
    parse_config,
    safetensors_name,
    usual_name,
    without_variant,
)
from treevault.exchange.models.find_weights import find_weights, locate_weights, named_tensors
from treevault.exchange.suffixes import is_torch
from treevault.formats.safetensors import METADATA, tensors_file
from treevault.formats.virtual_file import VirtualFile, stored_file
from treevault.transfer.reader import Reader
from treevault_schemas.errors import Unsupported
from treevault_schemas.limits import MiB
from treevault_schemas.manifest.files import check_file_names
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import DICT, Node, Tree, descendants, form_of
from treevault_schemas.tree.paths import entry

SHARD_BYTES = 40 * 10**9
"""Weights past this size are cut into shards: huggingface_hub downloads no file over 50 GB."""
_LARGEST_CONFIG = 16 * MiB


class _Weights(NamedTuple):
    tensors: dict[str, Tree]
    """The arrays by name, a tied one under each of its names."""
    metadata: dict[str, str]


def folder_of(reader: Reader, path: str = "") -> dict[str, VirtualFile]:
    """List the files of the model, without what only a resume needs."""
    meta = reader.checkpoint.meta
    given = path or meta.get(WEIGHTS_PATH)
    place, tree = locate_weights(reader.content.tree, given if type(given) is str else "")
    stored = _stored_files(reader)
    if trainer.stored_state(reader.content) is not None:
        stored = {n: file for n, file in stored.items() if not _is_training_state(n)}
    if by_name := _weights_by_name(tree, place):
        weights = by_name
    elif not place and _has_only_files(reader, stored):
        weights = {}
    else:
        place, tree = (place, tree) if place else find_weights(tree)
        name, tensors = _file_name(reader, stored), named_tensors(tree, place)
        if not place and isinstance(kept := meta.get(METADATA), dict):  # It was imported.
            strings = {k: v for k, v in kept.items() if type(k) is type(v) is str}
            weights = {name: _Weights(tensors, strings)}
        else:
            metadata = _strings(dict(_children(tree)).get(METADATA))
            files = _as_model(reader, name, unwrapped(tensors), place, stored)
            weights = {file: _Weights(held, metadata) for file, held in files.items()}
    replaced = set(map(safetensors_name, weights))
    parts: dict[str, VirtualFile] = {
        name: stored_file(reader, file)
        for name, file in stored.items()
        if safetensors_name(name) not in replaced
    }
    for name, whole in weights.items():
        parts |= _in_shards(reader, name, whole)
    check_file_names(parts)
    return dict(sorted(parts.items()))


def _stored_files(reader: Reader) -> dict[str, Array | bytes]:
    """Collect the files beside the tree, and those that an older Trainer's run has in it."""
    content = reader.content
    files: dict[str, Array | bytes] = {}
    if trainer.stored_state(content) is not None:
        files = {name: leaf for name, leaf in _children(content.tree) if is_bytes(leaf)}
    return files | dict(content.files)


def resume_files(reader: Reader) -> tuple[dict[str, VirtualFile], dict[str, str]]:
    """List what a resume needs beyond the model: files, and the path of each torch file's tree."""
    content, ref = reader.content, reader.checkpoint.ref
    if trainer.stored_state(content) is None:
        raise Unsupported(f"{ref} is no Trainer's checkpoint; export its optimizer to a .pt file")
    stored = _stored_files(reader)
    for name in stored:
        is_weights = safetensors_name(name.lower()) and is_torch(name)
        if trainer.is_resume_pickle(name) or is_weights:
            raise Unsupported(f"{ref} has {name} as bytes, which a resume would unpickle")
    paths = {
        name: entry(content.tree, content.tree.keys.index(name))
        for name, _ in _children(content.tree)
        if is_torch(name) and not safetensors_name(name)
    }
    check_file_names(paths)
    return {
        name: stored_file(reader, stored[name]) for name in filter(_is_training_state, stored)
    }, paths


def is_bytes(leaf: Tree) -> TypeGuard[Array | bytes]:
    return type(leaf) is bytes or (type(leaf) is Array and leaf.form.framework == "bytes")


def _is_training_state(name: str) -> bool:
    return name in (trainer.STATE, trainer.ARGUMENTS)


def _children(tree: Tree) -> list[tuple[str, Tree]]:
    pairs = zip(tree.keys or (), tree.children, strict=False) if type(tree) is Node else ()
    return [(key, child) for key, child in pairs if type(key) is str]


def _has_only_files(reader: Reader, stored: dict[str, Array | bytes]) -> bool:
    named = reader.checkpoint.meta.get(WEIGHTS_FILE)
    if type(named) is str and named in stored and not safetensors_name(named):
        return True
    has_model = any(
        form_of(item)
        for name, child in _children(reader.content.tree) or [("", reader.content.tree)]
        if not trainer.is_resume_pickle(name)
        for item in descendants(child)
        if not is_bytes(item)
    )
    return bool(stored) and not has_model


def _weights_by_name(tree: Tree, place: str) -> dict[str, _Weights]:
    """Find the weights of a tree whose keys are names of files. Shards are joined."""
    joined: dict[str, _Weights] = {}
    for name, child in _children(tree):
        if type(child) is Node and (safe := safetensors_name(name)):
            tensors, metadata = joined.setdefault(safe, _Weights({}, {}))
            tensors |= named_tensors(child, f"{place}[{name!r}]")
            metadata |= _strings(dict(_children(child)).get(METADATA))
    return joined


def _file_name(reader: Reader, stored: dict[str, Array | bytes]) -> str:
    name = reader.checkpoint.meta.get(WEIGHTS_FILE)
    if type(name) is str and safetensors_name(name):
        return name
    if PIPELINE in stored:
        raise Unsupported(
            f"{reader.checkpoint.ref} has a pipeline's files, so its weights need a place: "
            f"save with meta={{{WEIGHTS_FILE!r}: 'unet/diffusion_pytorch_model.safetensors'}}"
        )
    return usual_name(stored, parse_config(_read_config(reader, stored.get(CONFIG, b""))))


def _as_model(
    reader: Reader,
    name: str,
    tensors: dict[str, Tree],
    place: str,
    stored: dict[str, Array | bytes],
) -> dict[str, dict[str, Tree]]:
    """Put a loop's state dict into files as its library would, and bring `stored` in line."""
    is_adapter = name.startswith("adapter_")
    if is_adapter or CONFIG in stored:
        check_peft(tensors, is_adapter, place)
    modules = _read_config(reader, stored.get(MODULES, b""))
    files = by_module(tensors, modules, place) or {name: tensors}
    # A loop that keeps its base model's folder as files must not get the base's weights back.
    replaced = set(map(without_variant, files))
    for other in [n for n in stored if safetensors_name(n) and without_variant(n) in replaced]:
        del stored[other]
    config = b"" if is_adapter or "/" in name else _read_config(reader, stored.get(CONFIG, b""))
    if changed := with_dtype_of(files.get(name, {}), config):
        stored[CONFIG] = changed
    return files


def _read_config(reader: Reader, config: Array | bytes) -> bytes:
    if isinstance(config, bytes):
        return config
    return b"".join(reader.stream(config)) if config.form.nbytes <= _LARGEST_CONFIG else b""


def _strings(tree: Tree) -> dict[str, str]:
    return {key: value for key, value in _children(tree) if type(value) is str}


def _in_shards(reader: Reader, name: str, whole: _Weights) -> dict[str, VirtualFile]:
    def lay_out(tensors: dict[str, Tree]) -> VirtualFile:
        # transformers refuses metadata that names no format.
        metadata = {"format": "pt"} | whole.metadata
        return tensors_file(reader, Node(DICT, list(tensors.values()), list(tensors)), metadata)

    shards: list[dict[str, Tree]] = [{}]
    total = held = 0
    for key, leaf in whole.tensors.items():
        size = form.nbytes if (form := form_of(leaf)) else 0
        if held and held + size > SHARD_BYTES:
            shards.append({})
            held = 0
        shards[-1][key] = leaf
        total, held = total + size, held + size
    if len(shards) == 1 and not is_index(name):
        return {name: lay_out(whole.tensors)}
    stem = joined_name(name).removesuffix(".safetensors")
    parts: dict[str, VirtualFile] = {}
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        parts[file] = lay_out(shard)
        places |= dict.fromkeys(shard, file.rpartition("/")[2])
    index = {"metadata": {"total_size": total}, "weight_map": places}
    return parts | {index_name(name): stored_file(reader, json.dumps(index, indent=2).encode())}
