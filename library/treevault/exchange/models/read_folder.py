"""A model's folder, or a Trainer's, as a tree and the files beside it.

A plain model's tree is its dict of tensors. Any other folder's maps the name of each file of
tensors to what the file holds. `folder.py` goes the other way.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

from treevault.exchange import trainer
from treevault.exchange.flax_msgpack import read_flax
from treevault.exchange.foreign_errors import naming, read_by, require
from treevault.exchange.imported import Imported, is_litter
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
from treevault.exchange.pickles.torch_file import read_torch
from treevault.exchange.signatures import is_torch_file
from treevault.exchange.suffixes import is_torch
from treevault.formats.safetensors import METADATA, with_metadata
from treevault.saving.capture import write_tree
from treevault.transfer.files import is_hidden
from treevault.transfer.writer import Writer
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.manifest.content import Content
from treevault_schemas.tree.nodes import DICT, Node


def read_folder(folder: Path, writer: Writer) -> Imported:
    imported = Imported(Content(None))
    unread = dict(_listing(folder, "", imported.left_out))
    _refuse_distributed(folder, unread)
    if trainer.is_trainer_step(folder):
        state = trainer.read_state(folder)
        imported.step, imported.metrics = state["global_step"], trainer.metrics_of(state)
        unread.pop(trainer.UNFINISHED_MARK, None)
        chosen = _weights_of_each_folder(unread)
        contents = _read_each(chosen, unread, imported, writer)
        imported.content = _by_name(contents | _read_training(unread, imported, writer))
    elif PIPELINE not in unread and len(chosen := _weights_at_top(folder, unread)) == 1:
        _read_plain(chosen[0], unread, imported, writer)
    elif chosen := _weights_of_each_folder(unread):
        imported.content = _by_name(_read_each(chosen, unread, imported, writer))
    else:
        raise InvalidInput(
            f"{folder} holds no model (model.safetensors, pytorch_model.bin and the like), and no "
            f"checkpoint of Orbax or the Trainer; it has {', '.join([*unread][:6]) or 'no files'}"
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
        elif trainer.STEP_FOLDER.fullmatch(entry.name):
            left_out[name] = "a checkpoint of its own"
        elif folder.resolve().is_relative_to(entry.resolve()):
            left_out[name] = "a link to a folder that holds it"
        else:
            yield from _listing(entry, name, left_out)


def _refuse_distributed(folder: Path, names: Mapping[str, Path]) -> None:
    for name in names:
        if name.endswith(".distcp") and ("/" not in name or trainer.is_trainer_step(folder)):
            raise Unsupported(
                f"{folder / name} is part of a torch.distributed.checkpoint, whose pickles a vault "
                "does not hold; join it into one file with `python -m torch.distributed.checkpoint"
                ".format_utils dcp_to_torch`, or train with state_dict_type='FULL_STATE_DICT'"
            )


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
        imported.content = write_tree(writer, read_flax(unread[name]))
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
    unread: dict[str, Path], imported: Imported, writer: Writer
) -> dict[str, Content]:
    """Read the optimizer, the random states and whatever other tensors a callback has added."""
    whole = [name for name in best_of_each(unread).values() if name.endswith(".safetensors")]
    contents = _read_each(whole, unread, imported, writer)
    for name, file in list(unread.items()):
        needed = trainer.is_resume_pickle(name)
        if needed or (is_torch(name) and name != trainer.PICKLED_ARGUMENTS and is_torch_file(file)):
            try:
                tree = read_torch(file)
            except Unsupported:
                if needed:
                    raise
                continue
            with naming(file):
                contents[name] = write_tree(writer, tree)
            del unread[name]
    return contents


def _by_name(contents: Mapping[str, Content]) -> Content:
    names = sorted(contents)
    types = {key: kind for content in contents.values() for key, kind in content.types.items()}
    return Content(Node(DICT, [contents[name].tree for name in names], names), types)


def _take(name: str, unread: dict[str, Path], imported: Imported) -> Path:
    """Strike off these weights, and any others that `from_pretrained` passes over for them."""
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
        # A model cannot do without these, such as the dense layer of a sentence transformer.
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
