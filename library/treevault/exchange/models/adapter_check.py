"""Checking a LoRA or IA3 adapter against its config. PEFT ignores what the config does not name."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from treevault.exchange.models.file_names import ADAPTER_CONFIG
from treevault.exchange.models.known_misfits import Faults, Shapes
from treevault_schemas.errors import Unsupported

_ADAPTED = re.compile(r"base_model\.model\.(.+)\.((?:lora|ia3)_\w+(?:\.\w+)?)")
"""A tensor of a saved adapter: its module, and its role in that module."""
_PLAIN = re.compile(r"base_model\.model\.(.+?)(\.base_layer)?\.weight")
_INDEX = re.compile(r"\.(\d{1,9})\.")
_WRAPPED = re.compile(r"\.(lora_|ia3_|original_module|modules_to_save)")
_TASK_HEADS = ["classifier.", "score.", "qa_outputs."]


def check_adapter(
    saved: Shapes, config: dict[str, Any], for_user: bool, running: Shapes | None = None
) -> None:
    """Refuse a config that is not the adapter's. `running` is the whole model, if it was saved."""
    if config.get("peft_type") not in ("LORA", "IA3") or config.get("target_parameters"):
        return
    modules: dict[str, Shapes] = {}
    for found in filter(None, map(_ADAPTED.fullmatch, saved)):
        modules.setdefault(found[1], {})[found[2]] = saved[found[0]]
    faults = [
        (module, cause)
        for module, roles in modules.items()
        for cause in _misfits(roles, config, _is_target(module, config, for_user))
    ]
    faults += _whole_modules(saved, config, running or {})
    for found in filter(None, map(_PLAIN.fullmatch, running or ())):
        is_layer = running and len(running[found[0]]) > 1 and not _WRAPPED.search(found[0])
        if is_layer and found[1] not in modules and _is_target(found[1], config, for_user):
            faults.append((found[1], "it is a target, and has no adapter's weights"))
    if faults:
        error = Unsupported.at_each(
            f"this adapter differs from its {ADAPTER_CONFIG}", list(dict.fromkeys(faults))
        )
        raise Unsupported(
            f"{error}\nStore the config that model.peft_config[name].save_pretrained(folder) writes"
        )


def _whole_modules(saved: Shapes, config: dict[str, Any], running: Shapes) -> Faults:
    """Find modules that were trained whole. PEFT loads those that `modules_to_save` names."""
    named = [f"{name}." for name in _listed(config, "modules_to_save")]
    faults = [
        (name[:-1], "modules_to_save names it, and the adapter lacks it")
        for name in named
        if any(name in key for key in running) and not any(name in key for key in saved)
    ]
    if config.get("ensure_weight_tying"):  # PEFT then adds the modules that are tied to those.
        return faults
    named += _TASK_HEADS if config.get("task_type") else []
    return faults + [
        (module, "it was trained whole, and modules_to_save lacks it")
        for module, is_whole, rest in (key.partition(".original_module.") for key in running)
        if is_whole and f"{module}.{rest}" in saved and not any(n in f"{module}." for n in named)
    ]


def _misfits(roles: Shapes, config: dict[str, Any], is_target: bool | None) -> Iterator[str]:
    if is_target is False:
        yield "it is no target, so its adapter would be ignored"
    if ("ia3_l" in roles) != (config["peft_type"] == "IA3"):
        yield f"its adapter is not of the type {config['peft_type']}"
    elif "ia3_l" not in roles:
        has_magnitude = any(role.startswith("lora_magnitude") for role in roles)
        for option, has in (("use_dora", has_magnitude), ("lora_bias", "lora_B.bias" in roles)):
            if has != bool(config.get(option)):
                yield f"its adapter was made with {option}={has}"
        down = roles.get("lora_A.weight") or roles.get("lora_embedding_A")
        ranks = [config.get("r", 8), *_listed(config, "rank_pattern")]
        if not (down and roles.keys() & {"lora_B.weight", "lora_embedding_B"}):
            yield "it lacks lora_A or lora_B"
        elif down[0] not in ranks:
            yield f"its adapter was made with r={down[0]}"


def _is_target(module: str, config: dict[str, Any], for_user: bool) -> bool | None:
    """Whether PEFT would adapt the module, or None if only the base model can tell."""

    def is_in(key: str) -> bool | None:
        if type(pattern := config.get(key)) is not str:
            return any(f".{module}".endswith(f".{name}") for name in _listed(config, key))
        # A stored pattern could keep a server busy for ever.
        with suppress(re.error):
            if for_user and pattern != "all-linear":
                return bool(re.fullmatch(pattern, module))
        return None

    is_named, is_excluded = is_in("target_modules"), is_in("exclude_modules")
    layers, index = _listed(config, "layers_to_transform"), _INDEX.search(module)
    if is_excluded:
        return False
    if not config.get("target_modules") or (is_named and is_excluded is None):
        return None
    if is_named and layers and module not in _listed(config, "target_modules"):
        return None if len(_INDEX.findall(module)) > 1 else bool(index and int(index[1]) in layers)
    return is_named


def _listed(config: dict[str, Any], key: str) -> list[Any]:
    """Read a setting that may be absent, one value, a list, or a dict of values."""
    value = config.get(key)
    if type(value) is dict:
        return list(value.values())
    return value if type(value) is list else [] if value is None else [value]
