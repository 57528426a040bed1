"""The settings that say what weights mean. Checkpoints that differ in one have no average.

Settings are in JSON files, in configs inside the tree, and in JAX's static values.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from treevault.adapters.stored_nnx import is_variable, static_values
from treevault.analysis.averaging.kinds import is_about_training
from treevault.analysis.places import ABSENT, is_container
from treevault_schemas.tree.nodes import Node, Tree, form_of
from treevault_schemas.tree.scalars import encode_scalar
from treevault_schemas.tree.types import Types, describe

_BOOKKEEPING = re.compile(
    r"(transformers|peft|_diffusers)_version|__version__|_?name_or_path|_commit_hash|is_local"
    r"|_from_model_config|local_files_only"
    r"|use_cache|gradient_checkpointing|inference_mode|.*(dropout|pdrop).*"
    r"|rate|deterministic|use_running_average|training"
)
"""Keys of a config that do not change what its weights compute."""
_UNORDERED = ("target_modules", "exclude_modules", "modules_to_save")
"""PEFT writes these lists from sets."""
_CONFIG_PATH = re.compile(
    r"(?<![a-z])(config|conf|cfg|args|kwargs|settings|hyper_parameters|hparams|lora_alpha"
    r"|labels|label_names|id2label|label2id|classes|class_names|class_to_idx|vocab|stoi|itos)\W*$",
    re.IGNORECASE,
)
_KNOWN_CONTEXTS = ("torch.", "numpy.", "jax.key", "omegaconf.", "treevault.")
"""These nodes keep no setting of a model in their contexts."""


def difference(configs: Iterable[Any]) -> str | None:
    """Say how parsed configs differ in more than bookkeeping, or return None if they do not.

    >>> difference([{"r": 8, "lora_dropout": 0.0}, {"r": 4, "lora_dropout": 0.1}])
    'it differs in r'
    """
    for one, other in pairwise(map(_stripped, configs)):
        if one == other:
            continue
        if type(one) is not dict or type(other) is not dict:
            return "it differs in its content"
        keys = (key for key in one | other if one.get(key, ...) != other.get(key, ...))
        return f"it differs in {', '.join(keys):.300}"
    return None


def setting_fault(path: str, terms: Sequence[Tree], types: Types) -> str | None:
    """Say how the checkpoints' settings at a path differ, if it holds any."""
    held = [item for item in terms if item is not ABSENT]
    if _CONFIG_PATH.search(path[-40:]):
        return difference([_plain(item) for item in held])
    if not all(is_container(item) and item.type == held[0].type for item in held):
        return None
    found = difference([dict(_statics(node, types)) for node in held])
    return found and f"{found}, a static value"


def _statics(node: Node, types: Types) -> Iterator[tuple[str, Any]]:
    description = describe(node.type, types)
    for name, child in (
        zip(node.keys or (), node.children, strict=False) if description.static else ()
    ):
        if name in description.static and not is_about_training(name):
            yield name, _plain(child)
    if description.kind == "custom" and not (
        node.type.startswith(_KNOWN_CONTEXTS) or is_variable(node)
    ):
        for name, value in static_values(node).items():
            if not is_about_training(name):
                yield name.removeprefix(".") or "its auxiliary data", value


def _plain(tree: Tree) -> Any:
    """Turn a stored config into data that compares, without the settings of its training."""
    if not is_container(tree):
        # Arrays have rules of their own. As text, a NaN equals itself.
        return None if form_of(tree) else repr(encode_scalar(tree))
    if tree.keys is None:
        return [_plain(child) for child in tree.children]
    pairs = zip(map(str, tree.keys), tree.children, strict=True)
    return {key: _plain(child) for key, child in pairs if not is_about_training(key)}


def _stripped(config: Any) -> Any:
    if type(config) is not dict:
        return config
    return {
        key: sorted(value, key=str)
        if key in _UNORDERED and type(value) is list
        else _stripped(value)
        for key, value in config.items()
        # A tokenizer's file remembers how the tokenizer was last called.
        if not _BOOKKEEPING.fullmatch(key)
        and not ("added_tokens" in config and key in ("padding", "truncation"))
    }
