"""The adapters in a state dict, under the names that PEFT's `save_pretrained` gives them."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from treevault.exchange.models.adapter_check import check_adapter
from treevault.exchange.models.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    parse_config,
)
from treevault.exchange.models.known_misfits import EMBEDDING
from treevault.exchange.models.tensor_names import Tensors, inside, is_known_model, shapes_of
from treevault_schemas.errors import Unsupported

_PREFIX = "base_model.model."
_PROMPT = "prompt_embeddings"
_ADAPTER = re.compile(
    r"(^|\.)(base_model\.model|base_layer|prompt_encoder)\.|^prompt_embeddings$"
    r"|\.(lora|ia3|hada|lokr|oft|boft|vera)_"
)
_NAMED = re.compile(
    r"(.+\.(?:lora_embedding_[AB]|lora_magnitude_vector|ia3_l|modules_to_save|lora_[AB](?=\.[^.]+\.)))"
    r"\.(?!weight$)([^.]+)(\..+)?"
)
"""A tensor of a running LoRA or IA3 model: its module, its adapter's name, and the rest."""
_RUNNING = re.compile(r"\.default(\.|$)|\.original_module\.|prompt_encoder\.")
_EMBEDDING = re.compile(r"\.(embed_tokens|lm_head)\.")
_SAVE_IT = "save peft.get_peft_model_state_dict(model) in place of the model's state"


def has_adapter(tensors: Tensors, config: dict[str, Any] | None) -> bool:
    """Tell an adapter's weights from a plain or a merged model's. `config` is the adapter's."""
    if config is None:  # Some models have LoRA layers of their own, so look for PEFT's wrappers.
        is_wrapped = all(name.startswith(_PREFIX) for name in tensors)
        return is_wrapped or any(".base_layer." in name for name in tensors)
    own = f".{str(config.get('peft_type')).lower()}_"
    return any(_ADAPTER.search(name) or own in name for name in tensors)


def adapter_files(
    tensors: Tensors, config_in: Callable[[str], dict[str, Any] | None], path: str, for_user: bool
) -> dict[str, Tensors]:
    """Return each adapter's file with its tensors. `config_in` parses a file of the checkpoint."""
    if holders := {name[: name.index(_PREFIX)] for name in tensors if _PREFIX in name} - {""}:
        tensors = inside(tensors, holders, path)
    adapters = sorted({found[2] for found in map(_NAMED.fullmatch, tensors) if found})
    if not adapters:
        config = _config(config_in, "", path)
        # Only an embedding's base layer is ever saved with its adapter.
        frozen = [
            n for n in tensors if n.endswith("base_layer.weight") and not _EMBEDDING.search(n)
        ]
        if frozen or any(map(_RUNNING.search, tensors)):
            raise Unsupported.at(
                path, f"only PEFT knows this kind of adapter's weights; {_SAVE_IT}"
            )
        saved = tensors if _PROMPT in tensors else _prefixed(tensors)
        check_adapter(shapes_of(saved), config, for_user)
        return {ADAPTER_WEIGHTS: saved}
    plain = {name.replace(".base_layer.", ".") for name in tensors}
    if not (next(iter(tensors)).startswith(_PREFIX) or is_known_model(plain)):
        raise Unsupported.at(path, f"cannot tell which model has this adapter; {_SAVE_IT}")
    files = {}
    for adapter in adapters:
        at_top = len(adapters) == 1 or adapter == "default"
        folder = (
            "" if at_top and config_in(f"{adapter}/{ADAPTER_CONFIG}") is None else f"{adapter}/"
        )
        config = _config(config_in, folder, path)
        _check_plain(config, path)
        saved = _of_adapter(tensors, adapter, config)
        saved |= _new_embeddings(tensors, config, config_in(CONFIG), for_user)
        files[folder + ADAPTER_WEIGHTS] = saved = _prefixed(saved)
        check_adapter(shapes_of(saved), config, for_user, shapes_of(_prefixed(tensors)))
    return files


def _config(
    config_in: Callable[[str], dict[str, Any] | None], folder: str, path: str
) -> dict[str, Any]:
    if (config := config_in(folder + ADAPTER_CONFIG)) is None:
        raise Unsupported.at(
            path,
            f"these weights have an adapter, but the checkpoint lacks {folder}{ADAPTER_CONFIG}. "
            "Write that with model.peft_config[name].save_pretrained(folder) and pass it as files= "
            "to save or add_files, or save the state of model.merge_and_unload()",
        )
    return config


def _check_plain(config: dict[str, Any], path: str) -> None:
    """Refuse an adapter for which PEFT would save more than `_of_adapter` takes."""
    if (
        config.get("peft_type") not in ("LORA", "IA3")
        or config.get("trainable_token_indices")
        or config.get("target_parameters")
    ):
        raise Unsupported.at(path, f"only PEFT knows all that this adapter needs; {_SAVE_IT}")


def _new_embeddings(
    tensors: Tensors, config: dict[str, Any], stored: dict[str, Any] | None, for_user: bool
) -> Tensors:
    """Take the tensors with a row for each token, unless the base is known to have as many."""
    shapes = {
        name: shape
        for name, shape in shapes_of(tensors).items()
        if shape and not _NAMED.fullmatch(name) and ".original_module." not in name
    }
    rows = {shape[0] for name, shape in shapes.items() if EMBEDDING.search(name)}
    base = stored or {"vocab_size": max(rows, default=0)}
    if name := config.get("base_model_name_or_path"):
        # The stored config may be from after the resize, so only the base's own config tells.
        base = _base_config(str(name)) if for_user else {}
    text = base.get("text_config")
    if (text if type(text) is dict else base).get("vocab_size") in [*rows]:
        return {}
    return {name: tensors[name] for name, shape in shapes.items() if shape[0] in rows}


def _base_config(name: str) -> dict[str, Any]:
    """Read a model's config from its folder, or from Hugging Face's cache. Nothing is fetched."""
    file: object = os.path.join(name, CONFIG)
    with suppress(OSError, ValueError):
        if not os.path.isdir(name) and find_spec("huggingface_hub"):
            from huggingface_hub import try_to_load_from_cache

            file = try_to_load_from_cache(name, CONFIG)
        if type(file) is str and os.path.isfile(file):
            return parse_config(Path(file).read_bytes())
    return {}


def _of_adapter(tensors: Tensors, adapter: str, config: dict[str, Any]) -> Tensors:
    taken = {}
    for found in map(_NAMED.fullmatch, tensors):
        if found and found[2] == adapter:
            rest = "" if found[1].endswith("magnitude_vector") else found[3] or ""
            taken[found[1].removesuffix(".modules_to_save") + rest] = tensors[found[0]]
    adapted = {name.partition(".lora_")[0] for name in taken}
    for name, leaf in tensors.items():
        module, in_base, _ = name.partition(".base_layer.")
        is_adapted = in_base and module in adapted
        bias = config.get("bias") if name.endswith("bias") and not _NAMED.fullmatch(name) else None
        if bias == "all" or (is_adapted and (bias == "lora_only" or _EMBEDDING.search(name))):
            taken[name] = leaf
    return taken


def _prefixed(tensors: Tensors) -> Tensors:
    """Add the prefix of a PeftModel, which a model's own `add_adapter` leaves out."""
    if next(iter(tensors)).startswith("base_model."):
        return tensors
    return {_PREFIX + name: leaf for name, leaf in tensors.items()}
