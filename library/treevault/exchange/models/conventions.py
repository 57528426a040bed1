"""What each library does to a state dict when it saves a folder, and so expects of an export."""

import json
import posixpath
import re

from treevault.exchange.models.file_names import parse_config
from treevault_schemas.errors import Unsupported
from treevault_schemas.json.strict import parse_json
from treevault_schemas.tree.nodes import Tree, form_of

MODULES = "modules.json"
"""The file in which sentence-transformers lists a model's modules, each with its folder."""

_COMPILED = re.compile(r"(^|(?<=\.))(_orig_mod|_checkpoint_wrapped_module)\.")
_NAMED_ADAPTER = re.compile(r"\.lora_A\.[^.]+\.weight|_[A-Za-z]+\.default(\.|$)")
_PEFT_WRAPPER = re.compile(r"^base_model\.model\.|\.base_layer\.")
_ENCODER = re.compile(r"^(auto_)?model\.")
_MODEL_DTYPES = {"float16", "bfloat16", "float32", "float64"}


def unwrapped(tensors: dict[str, Tree]) -> dict[str, Tree]:
    """Drop what `torch.compile`, activation checkpointing and DDP add to the names.

    >>> unwrapped({"module._orig_mod.fc.bias": 0, "module.blocks.0._orig_mod.bias": 1})
    {'fc.bias': 0, 'blocks.0.bias': 1}
    """
    names = [_COMPILED.sub("", name) for name in tensors]
    if all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return dict(zip(names, tensors.values(), strict=True))


def check_peft(tensors: dict[str, Tree], is_adapter: bool, path: str) -> None:
    """Refuse a PeftModel's names, for which `from_pretrained` would leave the weights as new."""
    if any(map((_NAMED_ADAPTER if is_adapter else _PEFT_WRAPPER).search, tensors)):
        raise Unsupported.at(
            path,
            "from_pretrained would not load these weights of a PeftModel; save "
            "peft.get_peft_model_state_dict(model) with adapter_config.json among the files, "
            "or the state of model.merge_and_unload()",
        )


def by_module(tensors: dict[str, Tree], listing: bytes, path: str) -> dict[str, dict[str, Tree]]:
    """Split a SentenceTransformer's state dict into each module's file. Any other gives none."""
    listed = parse_json(listing, MODULES) if listing else None
    modules = (
        {str(m.get("name")): m for m in listed if type(m) is dict} if type(listed) is list else {}
    )
    if not all(key.partition(".")[0] in modules for key in tensors):
        return {}
    files: dict[str, dict[str, Tree]] = {}
    for key, leaf in tensors.items():
        name, _, inner = key.partition(".")
        kind = str(modules[name].get("type"))
        if kind.endswith((".Router", ".Asym")) or ".base_layer." in key:
            raise Unsupported.at(
                path,
                "a SentenceTransformer with a Router or an adapter has to write its own folder: "
                "call model.save(folder), and import that",
            )
        file = posixpath.join(str(modules[name].get("path", "")), "model.safetensors")
        wraps_a_model = kind.endswith(("Transformer", ".CLIPModel"))
        files.setdefault(file, {})[_ENCODER.sub("", inner) if wraps_a_model else inner] = leaf
    return files


def with_dtype_of(tensors: dict[str, Tree], config: bytes) -> bytes | None:
    """Correct a config that names another dtype than the weights', which they would be cast to."""
    dtypes = {form.dtype for form in map(form_of, tensors.values()) if form} & _MODEL_DTYPES
    parsed = parse_config(config)
    stale = [k for k in ("dtype", "torch_dtype") if parsed.get(k) and [parsed[k]] != [*dtypes]]
    if len(dtypes) != 1 or not stale:
        return None
    return f"{json.dumps(parsed | dict.fromkeys(stale, *dtypes), indent=2)}\n".encode()
