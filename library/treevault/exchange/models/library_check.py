"""Asking transformers or diffusers which weights its loader would make random, or ignore.

The config's model is built on the meta device, so no memory is spent on it. Only the classes that
the installed library ships are used, and a server never calls this module.
"""

import copy
import json
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from treevault.exchange.models.known_misfits import Faults, Shapes, layer_counts

_FETCHES = re.compile(
    r'"backbone": "|"use_(timm|pretrained)_backbone": true|"timm_|_timm"'
    r'|"model_type": "(bark|gpt_neo|mra|rwkv|yoso)"'
)
"""Settings with which building a model would ask the Hub for a part or a kernel."""
_KERNELS = re.compile(r"_?(attn|experts)_implementation.*|auto_map|fusion_config")
"""Keys that may name code to download. They do not change the weights."""


class Verdict(NamedTuple):
    faults: Faults
    architectures: list[str] | None = None
    """The classes that take these weights, if the config names another class."""


def ask_library(shapes: Shapes, config: dict[str, Any]) -> Verdict | None:
    """Return None where the library is absent, or does not have the config's model."""
    library = "diffusers" if "_diffusers_version" in config else "transformers"
    if (
        not (find_spec("torch") and find_spec(library))
        or "quantization_config" in config  # The names then depend on a GPU and on more libraries.
        or _FETCHES.search(json.dumps(config))
        or max(layer_counts(config), default=0) > max(len(shapes), 1000)
    ):
        return None
    try:
        with _quiet(import_module(f"{library}.utils.logging")), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ask = _ask_diffusers if library == "diffusers" else _ask_transformers
            return ask(shapes, _without_kernels(config))
    except Exception:  # This release cannot build the model, or has no such loader.
        return None


def _ask_transformers(shapes: Shapes, settings: dict[str, Any]) -> Verdict | None:
    transformers = import_module("transformers")

    config_class = transformers.CONFIG_MAPPING[settings["model_type"]]
    # Under ZeRO 3, building a model is a collective call.
    is_zero3 = import_module("transformers.integrations").is_deepspeed_zero3_enabled()
    if is_zero3 or not config_class.__module__.startswith("transformers."):
        return None
    module = import_module(config_class.__module__.replace(".configuration_", ".modeling_"))
    family = {
        name: cls
        for name in module.__all__
        if getattr(cls := getattr(module, name), "config_class", None) is config_class
        and not name.endswith("PreTrainedModel")
    }
    settings = config_class._decode_special_floats(settings)
    config = config_class.from_dict(settings, attn_implementation="eager")
    named = (settings.get("architectures") or [None])[0]
    results: dict[str, Faults] = {}
    for name in sorted(family, key=lambda name: name != named):
        try:
            model = _on_meta(family[name], copy.deepcopy(config))
        except Exception:  # Some heads need settings that this config lacks.
            if name == named:
                raise
            continue
        # A bare backbone also takes the weights of a larger model that has lost its head.
        if name != named and model.base_model is model:
            has_own_names = not shapes.keys().isdisjoint(model.state_dict())
            is_prefixed = any(key.startswith(f"{model.base_model_prefix}.") for key in shapes)
            needs_head = named in family and family[named].can_generate()
            if needs_head or (is_prefixed and not has_own_names):
                continue
        results[name] = _load(model, shapes)
        if not results[name] and named in (name, None):
            return Verdict([])
    if fitting := [name for name, faults in results.items() if not faults]:
        return Verdict([], fitting if named in family else None)
    if named is not None and named not in family:
        return None  # The class is the user's own.
    return Verdict(results[named] if named else min(results.values(), key=len))


def _load(model: Any, shapes: Shapes) -> Faults:
    """Run the steps of `from_pretrained` that rename, fuse and tie weights."""
    import torch
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    state = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    mapping: Any = get_model_conversion_mapping(model)
    options = LoadStateDictConfig(device_map={"": "meta"}, weight_mapping=mapping)
    report = convert_and_load_state_dict_in_model(model, state, options)[0]
    model.tie_weights(missing_keys=report.missing_keys, recompute_mapping=False)
    model._adjust_missing_and_unexpected_keys(report)
    return _faults(model, report.missing_keys, report.unexpected_keys, report.mismatched_keys)


def _ask_diffusers(shapes: Shapes, config: dict[str, Any]) -> Verdict | None:
    import diffusers.models

    if config["_class_name"] not in dir(diffusers.models):
        return None
    model = _on_meta(getattr(diffusers.models, config["_class_name"]).from_config, config)
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    given = model._fix_state_dict_keys_on_load(dict(shapes))
    passed_over = model._keys_to_ignore_on_load_unexpected or ()
    extra = [n for n in given.keys() - wanted if not any(re.search(p, n) for p in passed_over)]
    resized = [(n, given[n], wanted[n]) for n in wanted if given.get(n, wanted[n]) != wanted[n]]
    return Verdict(_faults(model, wanted.keys() - given, extra, resized))


def _faults(model: Any, missing: Any, extra: Any, resized: Any) -> Faults:
    owner = type(model).__name__
    return [
        *((name, f"absent, so {owner} would make it random") for name in sorted(missing)),
        *((name, f"{owner} would ignore it") for name in sorted(extra)),
        *(
            (n, f"saved {list(a)}, and the config makes it {list(b)}")
            for n, a, b in sorted(resized)
        ),
    ]


def _on_meta(build: Callable[[Any], Any], config: Any) -> Any:
    import torch

    # A few models draw numbers on the CPU, which must not change the course of a training.
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return build(config)


def _without_kernels(config: Any) -> Any:
    if type(config) is not dict:
        return config
    return {key: _without_kernels(v) for key, v in config.items() if not _KERNELS.fullmatch(key)}


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
