"""The folder that a checkpoint stands for. Planning it reads no array."""

import json
from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

from treevault.analysis.thinned import refuse_thinned
from treevault.exchange import trainer
from treevault.exchange.casts import CastReader
from treevault.exchange.models.conventions import Companions, as_model, match_dtype
from treevault.exchange.models.file_names import (
    CONFIG,
    WEIGHTS_FILE,
    WEIGHTS_PATH,
    index_name,
    is_index,
    joined_name,
    safetensors_name,
)
from treevault.exchange.models.find_weights import (
    USUAL_KEYS,
    find_weights,
    locate_weights,
    named_tensors,
)
from treevault.exchange.models.tensor_names import family_of, unwrapped
from treevault.exchange.pickles import deepspeed
from treevault.exchange.suffixes import is_torch
from treevault.formats.safetensors import METADATA, tensors_file
from treevault.formats.virtual_file import VirtualFile, stored_file
from treevault.objects.state_dicts import saved_items
from treevault.transfer.files import without
from treevault.transfer.reader import Reader
from treevault_schemas.errors import Unsupported
from treevault_schemas.manifest.files import check_file_names
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import DICT, Node, Tree, descendants, form_of
from treevault_schemas.tree.paths import locate

SHARD_BYTES = 40 * 10**9
"""Weights past this size are cut into shards: huggingface_hub downloads no file over 50 GB."""
_MAIN = "model.safetensors"


class _Weights(NamedTuple):
    tensors: dict[str, Tree]
    """The arrays by name, a tied one under each of its names."""
    metadata: dict[str, str]


def folder_of(
    reader: Reader,
    path: str = "",
    exclude_files: Sequence[str] = (),
    sharded: bool = True,
    for_user: bool = False,
    for_resume: bool = False,
) -> dict[str, VirtualFile]:
    """List the files of the model whose weights are at `path`, without its training's state.

    `for_user` says that this is the user's own process and no server. The checks may then use the
    installed libraries and the local files. `for_resume` keeps the names that a trainer wrote.
    """
    meta = reader.checkpoint.meta
    given = path or meta.get(WEIGHTS_PATH)
    place, tree = locate_weights(reader.content.tree, given if type(given) is str else "")
    usual = [f"[{key!r}]" for key, _ in _children(tree) if key in USUAL_KEYS]
    refuse_thinned(reader.checkpoint, place or "".join(usual[:1]))
    stored = _stored_files(reader)
    names = without(stored, exclude_files)
    if trainer.stored_state(reader.content) is not None:
        names = [name for name in names if not _is_training_state(name)]
    files = Companions(reader, {name: stored[name] for name in names})
    weights = _weights_by_name(tree, place)
    is_loop = _is_training(tree) and trainer.stored_state(reader.content) is None
    if not (weights or place) and _is_training(tree):
        place, tree = locate(tree, _trained_weights(tree))
    if not weights and (place or not _has_only_files(reader, files)):
        place, tree = (place, tree) if place else find_weights(tree)
        tensors, name = named_tensors(tree, place), meta.get(WEIGHTS_FILE)
        name = name if type(name) is str and safetensors_name(name) else None
        # An imported model goes out as it came in, since its own library wrote it.
        if not place and isinstance(kept := meta.get(METADATA), dict):
            strings = {k: v for k, v in kept.items() if type(k) is type(v) is str}
            weights = {name or files.weights_name(): _Weights(tensors, strings)}
        else:
            metadata = _strings(dict(_children(tree)).get(METADATA))
            held = as_model(tensors, name, files, place, for_user)
            weights = {file: _Weights(held[file], metadata) for file in held}
    # Accelerate's folders, and single files, may hold a running model's names beside a config.
    main = weights.get(_MAIN) if family_of(files.config(CONFIG) or {}) and not for_resume else None
    if main and (is_loop or unwrapped(main.tensors).keys() != main.tensors.keys()):
        del weights[_MAIN]
        held = as_model(main.tensors, None, files, place, for_user)
        weights |= {file: _Weights(held[file], main.metadata) for file in held}
    for name, whole in weights.items() if isinstance(reader, CastReader) else ():
        match_dtype(files, name, whole.tensors)
    replaced = set(map(safetensors_name, weights))
    parts = {
        name: stored_file(reader, file)
        for name, file in files.items()
        if safetensors_name(name) not in replaced
    }
    for name, whole in weights.items():
        parts |= _in_shards(reader, name, whole, sharded)
    check_file_names(parts)
    return dict(sorted(parts.items()))


def _stored_files(reader: Reader) -> dict[str, Array | bytes]:
    """Collect the files beside the tree, and those that an older Trainer's run has in it."""
    content = reader.content
    files: dict[str, Array | bytes] = {}
    if trainer.stored_state(content) is not None:
        files = {name: leaf for name, leaf in _children(content.tree) if is_bytes(leaf)}
    return files | dict(content.files)


def resume_state(
    reader: Reader, path: str, exclude_files: Sequence[str]
) -> tuple[dict[str, VirtualFile], dict[str, Tree]]:
    """List a trainer's whole folder: its files, and the trees of its pickles and DCP subfolders."""
    root, ref = reader.content.tree, reader.checkpoint.ref
    refuse_thinned(reader.checkpoint, "", whole=True)
    is_trainer = trainer.stored_state(reader.content) is not None
    if not (is_trainer or _is_training(root)):
        raise Unsupported(
            f"{ref} is no checkpoint of the Trainer, Accelerate or DeepSpeed; export it to a .pt "
            'file, or with format="dcp"'
        )
    stored = _stored_files(reader)
    for name in stored:
        if trainer.is_resume_pickle(name) or (safetensors_name(name.lower()) and is_torch(name)):
            raise Unsupported(f"{ref} has {name} as bytes, which a resume would unpickle")
    # Accelerate refuses safetensors that name a tied weight twice, so its .bin stays a .bin.
    trees = {
        name: child
        for name, child in _children(root)
        if name.endswith(("/", ".pkl"))
        or (is_torch(name) and not (is_trainer and safetensors_name(name)))
    }
    check_file_names([name.removesuffix("/") for name in trees])
    has_weights = path or _weights_by_name(root, "")
    files = (
        folder_of(reader, path, exclude_files, for_user=True, for_resume=True)
        if has_weights
        else {}
    )
    for name in without(stored, exclude_files):
        if not has_weights or _is_training_state(name):
            files[name] = stored_file(reader, stored[name])
    for name in trees:
        files.pop(safetensors_name(name) or name, None)
    return files, trees


def _is_training(root: Tree) -> bool:
    """Whether the tree's keys are the names of a trainer's files."""
    return any(trainer.is_resume_pickle(name) or name.endswith("/") for name, _ in _children(root))


def _trained_weights(root: Node) -> str:
    """Find the path of the weights among the files of an FSDP or a DeepSpeed job."""
    names = [name for name, _ in _children(root)]
    for name, below in [("pytorch_model_fsdp_0/", "['model']"), ("pytorch_model_fsdp.bin", "")]:
        if name in names:
            return f"[{name!r}]{below}"
    models = [name for name in names if name.endswith("_model_states.pt")]
    if len(models) == 1 and models[0].endswith(f"/{deepspeed.WHOLE_MODEL}"):
        return f"[{models[0]!r}]['module']"
    raise Unsupported(
        "this checkpoint has no whole model, only each rank's part. Export it with optimizer=True, "
        "and join the parts with the trainer's tool, such as DeepSpeed's zero_to_fp32.py"
    )


def is_bytes(leaf: Tree) -> TypeGuard[Array | bytes]:
    return type(leaf) is bytes or (type(leaf) is Array and leaf.form.framework == "bytes")


def _is_training_state(name: str) -> bool:
    return name in (trainer.STATE, trainer.ARGUMENTS)


def _children(tree: Tree) -> list[tuple[str, Tree]]:
    return [(key, child) for key, child in saved_items(tree).items() if type(key) is str]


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


def _strings(tree: Tree) -> dict[str, str]:
    return {key: value for key, value in _children(tree) if type(value) is str}


def _in_shards(reader: Reader, name: str, whole: _Weights, sharded: bool) -> dict[str, VirtualFile]:
    def lay_out(tensors: dict[str, Tree]) -> VirtualFile:
        # transformers refuses metadata that names no format.
        metadata = {"format": "pt"} | whole.metadata
        return tensors_file(reader, Node(DICT, list(tensors.values()), list(tensors)), metadata)

    shards: list[dict[str, Tree]] = [{}]
    total = held = 0
    for key, leaf in whole.tensors.items():
        size = form.nbytes if (form := form_of(leaf)) else 0
        if sharded and held and held + size > SHARD_BYTES:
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
