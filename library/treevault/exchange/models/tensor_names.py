"""Finding the model in a state dict, under the names that `from_pretrained` will look for.

A server has no torch, and so cannot build a model to ask for its names. `first_weights.json` lists,
for each family of transformers and diffusers, what its classes call their first weight.
`scripts/first_weights.py` makes that table.
"""

import json
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

from treevault.objects.state_dicts import without_wrappers
from treevault_schemas.errors import Unsupported
from treevault_schemas.tree.nodes import Tree, form_of

Tensors = dict[str, Tree]

_AVERAGED_COUNT = "n_averaged"
AS_A_FILE = "To write the names as they are, export to a .safetensors file"


def unwrapped(tensors: Tensors) -> Tensors:
    """Drop what DDP, FSDP, `torch.compile`, activation checkpointing and `AveragedModel` add.

    >>> unwrapped({"n_averaged": 0, "module._orig_mod.fc.bias": 1, "module.h.0._orig_mod.bias": 2})
    {'fc.bias': 1, 'h.0.bias': 2}
    """
    tensors = {without_wrappers(name): leaf for name, leaf in tensors.items()}
    inner = [name for name in tensors if name != _AVERAGED_COUNT]
    if inner and all(name.startswith("module.") for name in inner):
        return unwrapped({name.removeprefix("module."): tensors[name] for name in inner})
    return tensors


def shapes_of(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: form.shape for name, leaf in tensors.items() if (form := form_of(leaf))}


def family_of(config: dict[str, Any]) -> str | None:
    kind = config.get("_class_name" if "_diffusers_version" in config else "model_type")
    return kind if type(kind) is str else None


def for_config(tensors: Tensors, config: dict[str, Any], path: str) -> Tensors:
    """Return the tensors under the names that the config's model has, or refuse them.

    >>> for_config({"net.model.embed_tokens.weight": 0}, {"model_type": "llama"}, "")
    {'model.embed_tokens.weight': 0}
    """
    if (kind := family_of(config)) is None:
        return tensors
    firsts = _first_weights().get(kind, ())
    if any(first in tensors for first in firsts):
        return tensors
    if holders := {n.removesuffix(f) for f in firsts for n in tensors if n.endswith(f".{f}")}:
        return inside(tensors, holders, path)
    # Other releases of a library may nest the first weight differently, but they keep its name.
    endings = tuple(".".join(first.split(".")[-2:]) for first in firsts)
    if firsts and not any(name.endswith(endings) for name in tensors):
        raise Unsupported.at(
            path,
            f"from_pretrained would not find these weights: a {kind} model has "
            f"{' or '.join(firsts)}, and they have names like {next(iter(tensors))}. {AS_A_FILE}",
        )
    roots = {name.partition(".")[0] if name.count(".") > 1 else "" for name in tensors}
    heads = {name.partition(".")[0] for name in tensors if name.split(".")[1:2] == ["lm_head"]}
    usual = {"", "model", "transformer", "text_model", "vision_model", kind} if not heads else set()
    if suspects := (heads - {"language_model"}) or (len(roots) == 1 and roots - usual):
        raise Unsupported.at(
            path,
            f"cannot tell whether {min(suspects)!r} is a part of the {kind} model or the attribute "
            f"that holds it. If it holds the model, pass path={path}[{min(suspects)!r}]. "
            f"{AS_A_FILE}",
        )
    return tensors


def inside(tensors: Tensors, holders: Collection[str], path: str) -> Tensors:
    """Strip the prefix of the attribute that holds the model, if it holds all the tensors."""
    prefixes = [one for one in holders if not any(one.startswith(o) for o in {*holders} - {one})]
    outside = [name for name in tensors if not name.startswith(prefixes[0])]
    if outside:
        paths = " or ".join(f"{path}[{prefix[:-1]!r}]" for prefix in sorted(prefixes)[:4])
        raise Unsupported.at(
            path,
            f"these weights hold a model and more, such as {outside[0]}, which from_pretrained "
            f"would not load. To export only the model, pass path={paths}",
        )
    return {name.removeprefix(prefixes[0]): leaf for name, leaf in tensors.items()}


def is_known_model(names: Collection[str]) -> bool:
    """Whether the names are those of a model of any family in the table."""
    return any(first in names for firsts in _first_weights().values() for first in firsts)


@cache
def _first_weights() -> dict[str, list[str]]:
    table = json.loads(Path(__file__).with_name("first_weights.json").read_bytes())
    return {kind: names.split() for kinds, names in table.items() for kind in kinds.split()}
