"""`track(accelerator)`: all that Accelerate's `save_state` would write, as one tree.

The tree has "model", "optimizer", "scheduler" and "custom_checkpoint", numbered as Accelerate
numbers its files ("model_1"), "scaler", and under "ranks" what each process has for itself. A load
also takes an imported `save_state` folder, whose keys are the names of its files.
"""

import random
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from treevault.attrs.track import track, track_rng
from treevault.objects.codecs import LoadRules, StateTemplate
from treevault.objects.flatten import flatten
from treevault.objects.markers import AsSaved, PerRank, Tracked
from treevault.objects.state_dicts import saved_items
from treevault_schemas.errors import Unsupported
from treevault_schemas.tree.nodes import Tree


def track_accelerator(accelerator: Any) -> Tracked:
    """Make the marker. It covers whatever the accelerator has prepared when a save or load runs."""
    _check(accelerator)

    def read() -> dict[str, Any]:
        parts = _parts(accelerator)
        if accelerator.is_main_process:
            return parts
        # Like Accelerate, take a registered object from the first process, unless it is sharded.
        return {k: v for k, v in parts.items() if not k.startswith("custom") or _is_sharded(v)}

    def prepare(saved: Tree, rules: LoadRules) -> StateTemplate:
        stored = saved_items(saved)
        is_folder = any(str(name).startswith("random_states_") for name in stored)
        template = _for_folder(accelerator, stored) if is_folder else _parts(accelerator)
        return StateTemplate(template, lambda _: None)

    return Tracked(read, prepare, lambda: _parts(accelerator))


def _check(accelerator: Any) -> None:
    if (kind := accelerator.distributed_type.value) in ("DEEPSPEED", "MEGATRON_LM"):
        raise Unsupported(
            f"{kind} keeps its state to itself; call accelerator.save_state(folder), and give the "
            "folder to vault.import_file"
        )
    if accelerator._save_model_state_pre_hook or accelerator._load_model_state_pre_hook:
        raise Unsupported(
            "this accelerator has save_state or load_state hooks, whose files a vault would not "
            "get; remove the hooks, and pass what they save to register_for_checkpointing"
        )


def _parts(accelerator: Any) -> dict[str, Any]:
    _check(accelerator)
    own = {
        "rng": track_rng(),
        "accumulation": track(accelerator, "step"),
        "loaders": [_loader(loader) for loader in accelerator._dataloaders],
    }
    return {
        **_numbered("model", (track(_unwrapped(model)) for model in accelerator._models)),
        **_numbered("optimizer", (track(each.optimizer) for each in accelerator._optimizers)),
        **_numbered("scheduler", (track(each.scheduler) for each in accelerator._schedulers)),
        **_numbered("scaler", [track(accelerator.scaler)] if accelerator.scaler else []),
        **_numbered("custom_checkpoint", map(track, accelerator._custom_objects)),
        "ranks": PerRank(own, if_resized="keep"),
    }


def _numbered(name: str, markers: Iterable[Any]) -> dict[str, Any]:
    return {f"{name}_{index}" if index else name: each for index, each in enumerate(markers)}


def _loader(loader: Any) -> dict[str, Any]:
    # Accelerate leaves these two out, and so shuffles differently after a resume.
    names = [name for name in ("iteration", "synchronized_generator") if name in vars(loader)]
    position = {"position": track(loader)} if loader.use_stateful_dataloader else {}
    return {"order": track(loader, *names), **position}


def _unwrapped(model: Any) -> Any:
    """Take off the wrappers of DDP and `torch.compile`, which would show in the weights' names."""
    if isinstance(model, DistributedDataParallel):
        return _unwrapped(model.module)
    is_compiled = "_orig_mod" in model._modules and not isinstance(model, FullyShardedDataParallel)
    return _unwrapped(model._orig_mod) if is_compiled else model


def _is_sharded(marker: Tracked) -> bool:
    return any(a.framework and a.framework.spans_processes(a.value) for a in flatten(marker).arrays)


def _for_folder(accelerator: Any, stored: dict[Any, Tree]) -> dict[str, Any]:
    """Make the template for an imported `save_state` folder."""
    template: dict[str, Any] = {}

    def place(marker: Tracked, index: int, *files: str, sharded: str = "", key: str = "") -> None:
        if sharded and (folder := f"{sharded}_{index}/") in stored:
            template[folder] = {key: marker}
            return
        names = [file.replace(".", f"_{index}.") if index else file for file in files]
        template[next((name for name in names if name in stored), names[0])] = marker

    models = list(map(_unwrapped, accelerator._models))
    for index, model in enumerate(models):
        files = "model.safetensors", "pytorch_model.bin", "pytorch_model_fsdp.bin"
        place(_under_saved_names(model), index, *files, sharded="pytorch_model_fsdp", key="model")
    for index, each in enumerate(accelerator._optimizers):
        marker = track(each.optimizer, model=models[0] if len(models) == 1 else models)
        place(marker, index, "optimizer.bin", sharded="optimizer", key="optimizer")
    for index, each in enumerate(accelerator._schedulers):
        place(track(each.scheduler), index, "scheduler.bin")
    for index, loader in enumerate(accelerator._dataloaders):
        if loader.use_stateful_dataloader:
            place(track(loader), index, "dl_state_dict.bin")
    for index, custom in enumerate(accelerator._custom_objects):
        template[f"custom_checkpoint_{index}.pkl"] = track(custom)
    if accelerator.scaler:
        template["scaler.pt"] = track(accelerator.scaler)
    template |= {name: AsSaved() for name in stored if str(name).startswith("random_states_")}
    if (own := f"random_states_{accelerator.process_index}.pkl") in stored:
        template[own] = track(SimpleNamespace(get_state=dict, set_state=_rng_setter(accelerator)))
    return template


def _under_saved_names(model: Any) -> Tracked:
    """Accelerate saves a model with its DDP wrapper, whose level "module." is in every name."""

    def prepare(saved: Tree, rules: LoadRules) -> StateTemplate:
        names = [name for name in saved_items(saved) if name != "__metadata__"]
        is_wrapped = all(str(name).startswith("module.") for name in names)
        is_wrapped &= "module" not in model._modules
        target = torch.nn.ModuleDict({"module": model}) if is_wrapped else model
        return track(target).prepare(saved, rules)

    marker = track(model)
    return Tracked(marker.read, prepare, marker.live_arrays, model)


def _rng_setter(accelerator: Any) -> Any:
    def set_states(states: dict[str, Any]) -> None:
        accelerator.step = states.get("step", accelerator.step)
        random.setstate(states["random_state"])
        np.random.set_state(states["numpy_random_seed"])
        torch.set_rng_state(states["torch_manual_seed"])
        kind = accelerator.device.type
        if kind != "cpu" and (saved := states.get(f"torch_{kind}_manual_seed")) is not None:
            device = torch.get_device_module(kind)
            device.current_device()  # This starts CUDA, which would otherwise seed itself later.
            (device.set_rng_state_all if type(saved) is list else device.set_rng_state)(saved)

    return set_states
