"""A model's folder, or a trainer's, as a tree and the files beside it.

A plain model's tree is its dict of tensors. Any other folder's maps the name of each file of
tensors to what the file holds. `exchange/folder.py` goes the other way.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from treevault.exchange import trainer
from treevault.exchange.foreign_errors import naming, read_by, require
from treevault.exchange.imported import Imported, is_litter
from treevault.exchange.jax_tools.flax_msgpack import read_flax
from treevault.exchange.jax_tools.orbax_reader import is_orbax
from treevault.exchange.models.file_names import (
    CONFIG,
    FLAX_WEIGHTS,
    PIPELINE,
    WEIGHTS_FILE,
    best_of_each,
    is_index,
    joined_name,
    lone_shard,
    main_weights,
    parse_config,
    safetensors_name,
    shard_count,
    usual_name,
)
from treevault.exchange.models.weight_files import (
    TORCH_METADATA,
    read_pickled_weights,
    read_weights,
    shards_of,
)
from treevault.exchange.pickles import deepspeed
from treevault.exchange.pickles.dcp_reader import DATA_SUFFIX, is_dcp, read_dcp
from treevault.exchange.pickles.dcp_reader import METADATA as DCP_METADATA
from treevault.exchange.pickles.torch_file import read_torch, store_torch
from treevault.exchange.signatures import is_torch_file
from treevault.exchange.suffixes import is_torch, step_in_name
from treevault.formats.safetensors import METADATA, with_metadata
from treevault.transfer.files import is_hidden
from treevault.transfer.writer import Writer
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.manifest.content import Content
from treevault_schemas.tree.nodes import DICT, Node

Only = Callable[[str], bool]
"""Takes a file's relative name, or a DCP subfolder's name and then an item's: `optimizer_0/lr`."""


def read_folder(folder: Path, writer: Writer, only: Only | None = None) -> Imported:
    """`only` picks the files of a trainer's folder that this rank reads; see `Only`."""
    imported = Imported(Content(None))
    # DeepSpeed loads a folder by its name, which the file beside the folder gives.
    tag = f"{folder.resolve().name}/" if deepspeed.is_tag(folder) else ""
    unread = dict(_listing(folder, tag, imported.left_out))
    if tag:
        imported.files[deepspeed.LATEST] = tag[:-1].encode()
    is_trainer = trainer.is_trainer_step(folder)
    if (
        is_trainer
        or trainer.is_accelerate_step(folder)
        or any(map(deepspeed.STATES.fullmatch, unread))
    ):
        imported.step = step_in_name(folder.resolve().name)
        unread.pop(trainer.UNFINISHED_MARK, None)
        imported.content = _by_name(_read_training(unread, imported, writer, only))
        if is_trainer:
            state = trainer.read_state(folder)
            imported.step, imported.metrics = state["global_step"], trainer.metrics_of(state)
    elif PIPELINE not in unread and len(chosen := _weights_at_top(folder, unread)) == 1:
        _read_plain(chosen[0], unread, imported, writer)
    elif chosen := _weights_of_each_folder(unread):
        imported.content = _by_name(_read_each(chosen, unread, imported, writer))
    elif inner := [e.name for e in folder.iterdir() if e.is_dir() and (is_dcp(e) or is_orbax(e))]:
        is_numbered = step_in_name(min(inner)) is not None
        cause = "" if is_numbered else ", but no step could be read from their names"
        raise InvalidInput(
            f"{folder} holds checkpoints such as {min(inner)}{cause}; "
            "import each by its own folder, and give its step"
        )
    else:
        raise InvalidInput(
            f"{folder} holds no model (model.safetensors, pytorch_model.bin and the like), and no "
            "checkpoint of a trainer, DCP or Orbax; it has "
            f"{', '.join([*unread][:6]) or 'no files'}"
        )
    _keep_the_rest(unread, imported)
    return imported


def _listing(folder: Path, prefix: str, left_out: dict[str, str]) -> Iterator[tuple[str, Path]]:
    for entry in sorted(folder.iterdir()):
        name = prefix + entry.name + "/" * entry.is_dir()
        if is_litter(entry.name) or entry.name == trainer.NOTE:
            continue
        if is_hidden(entry):
            left_out[name] = "hidden"
        elif not entry.is_dir():
            yield name, entry
        elif (entry / "treevault.json").exists():
            left_out[name] = "a vault"
        elif trainer.STEP_FOLDER.fullmatch(entry.name) or trainer.is_accelerate_step(entry):
            left_out[name] = "a checkpoint of its own"
        elif folder.resolve().is_relative_to(entry.resolve()):
            left_out[name] = "a link to a folder that holds it"
        else:
            yield from _listing(entry, name, left_out)


def _main_weights(prefix: str, files: Mapping[str, Path]) -> list[str]:
    names = [name.removeprefix(prefix) for name in files if name.startswith(prefix)]
    config = files.get(prefix + CONFIG)
    parsed = parse_config(config.read_bytes()) if config else {}
    return [prefix + name for name in main_weights([n for n in names if "/" not in n], parsed)]


def _weights_at_top(folder: Path, files: Mapping[str, Path]) -> list[str]:
    """Find the weights by their usual names, or else as the only safetensors that there are."""
    with naming(folder):
        if chosen := _main_weights("", files):
            return chosen
        names = [name for name in files if "/" not in name]
        others = list(best_of_each(names).values())
        if not (indexes := list(filter(is_index, others))):
            for name in filter(shard_count, names):
                raise lone_shard(name)
    if len(others := indexes or others) > 1:
        listed = ", ".join(others[:4])
        raise InvalidInput(f"{folder} has several files of weights ({listed}); name one")
    return others


def _weights_of_each_folder(files: Mapping[str, Path]) -> list[str]:
    prefixes = {name[: name.rfind("/") + 1] for name in files if safetensors_name(name)}
    chosen = [name for prefix in sorted(prefixes) for name in _main_weights(prefix, files)]
    return [name for name in chosen if not name.endswith(FLAX_WEIGHTS)]


def _read_plain(name: str, unread: dict[str, Path], imported: Imported, writer: Writer) -> None:
    if name == FLAX_WEIGHTS:  # Only flax writes such a file, so it is also kept as it is.
        imported.content = read_flax(unread[name], writer)
        imported.meta[WEIGHTS_FILE] = name
        return
    imported.content, metadata = read_weights(_take(name, unread, imported), writer)
    imported.meta[METADATA] = metadata
    config = parse_config(unread[CONFIG].read_bytes()) if CONFIG in unread else {}
    if usual_name(unread, config) not in (name, safetensors_name(name)):
        imported.meta[WEIGHTS_FILE] = safetensors_name(name)


def _read_each(
    names: list[str], unread: dict[str, Path], imported: Imported, writer: Writer
) -> dict[str, Content]:
    contents = {}
    for name in names:
        content, metadata = read_weights(_take(name, unread, imported), writer)
        if metadata and metadata != TORCH_METADATA:
            content = Content(with_metadata(content.tree, metadata))
        contents[joined_name(name)] = content
    return contents


def _read_training(
    unread: dict[str, Path], imported: Imported, writer: Writer, only: Only | None
) -> dict[str, Content]:
    """Read the weights, the optimizer, the random states and any tensors that a callback added."""
    contents = {}
    for inside in {name[: name.rfind("/") + 1] for name in unread if name.endswith(DATA_SUFFIX)}:
        files = [unread.pop(name) for name in list(unread) if name.startswith(inside)]
        folder = next(file.parent for file in files if file.suffix == DATA_SUFFIX)
        imported.left_out.pop(inside + DCP_METADATA, None)
        contents[inside] = read_dcp(folder, writer, only and partial(_is_taken, only, inside))
    for name in [name for name in unread if only and not only(name)]:
        del unread[name]
    contents |= _read_each(_weights_of_each_folder(unread), unread, imported, writer)
    whole = [name for name in best_of_each(unread).values() if name.endswith(".safetensors")]
    contents |= _read_each(whole, unread, imported, writer)
    for name, file in list(unread.items()):
        needed = trainer.is_resume_pickle(name)
        if needed or (is_torch(name) and name != trainer.PICKLED_ARGUMENTS and is_torch_file(file)):
            try:
                tree = read_torch(file)
            except Unsupported:
                if needed:
                    raise
                continue
            if deepspeed.STATES.fullmatch(name) and not only:
                deepspeed.check_partitions(file, tree, os.listdir(file.parent))
                if imported.step is None and type(tree.get("global_steps")) is int:
                    imported.step = tree["global_steps"]
            with naming(file):
                contents[name] = store_torch(writer, tree, file)
            del unread[name]
    return contents


def _is_taken(only: Only, inside: str, item: str) -> bool:
    return only(inside + item)


def _by_name(contents: Mapping[str, Content]) -> Content:
    names = sorted(contents)
    types = {key: kind for content in contents.values() for key, kind in content.types.items()}
    return Content(Node(DICT, [contents[name].tree for name in names], names), types)


def _take(name: str, unread: dict[str, Path], imported: Imported) -> Path:
    """Remove these weights from `unread`, with the copies that `from_pretrained` would ignore."""
    file = unread.pop(name)
    shards = shards_of(file) if is_index(name) else {}
    for other in list(unread):
        if unread[other] in shards:
            del unread[other]
        elif safetensors_name(other) == safetensors_name(name):
            imported.left_out[other] = f"{name} is read in its place"
            del unread[other]
    return file


def _keep_the_rest(unread: dict[str, Path], imported: Imported) -> None:
    for safe, name in best_of_each(unread).items():
        file = unread[name]
        # A model may need these pickled weights, such as a sentence transformer's dense layer.
        if joined_name(name).endswith(".bin") and (is_index(name) or is_torch_file(file)):
            imported.files[safe] = _as_safetensors(_take(name, unread, imported))
    for name, file in unread.items():
        imported.keep(name, file)


def _as_safetensors(file: Path) -> bytes:
    require("safetensors", "safetensors", f"keeping {file.name}")
    import safetensors.torch

    tensors = read_pickled_weights(file)
    with read_by("safetensors", file):
        apart = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        return safetensors.torch.save(apart, TORCH_METADATA)
