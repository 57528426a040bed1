"""All that the plugin knows of Lightning beyond the interface of a CheckpointIO.

Lightning comes as two packages with classes of their own, and a program may use either.
"""

import re
import sys
import traceback
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from treevault_schemas.errors import InvalidInput, Unsupported

Module = TypeVar("Module")

_FABRICS = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_INSTALLED = [package for package in _FABRICS if find_spec(package.partition(".")[0])]
_PLUGINS = [import_module(f"{_FABRICS[package]}.plugins") for package in _INSTALLED]
if not _PLUGINS:
    raise ModuleNotFoundError("VaultCheckpointIO needs the package lightning or pytorch_lightning")
STRATEGIES = [import_module(f"{package}.strategies") for package in _INSTALLED]
FABRIC_STRATEGIES = [import_module(f"{_FABRICS[package]}.strategies") for package in _INSTALLED]
SHARDED_OPTIMIZER = re.compile(r"optimizer_\d+")
"""The key under which Lightning's own folder of shards has an optimizer."""

if TYPE_CHECKING:
    from lightning.fabric.plugins import CheckpointIO as CheckpointIO
    from lightning.fabric.plugins import TorchCheckpointIO as TorchCheckpointIO
else:
    CheckpointIO, TorchCheckpointIO = _PLUGINS[0].CheckpointIO, _PLUGINS[0].TorchCheckpointIO


def accept_everywhere(plugin: type) -> None:
    """Make the Trainer of each installed package take this class as its CheckpointIO."""
    for plugins in _PLUGINS:
        plugins.CheckpointIO.register(plugin)


def calling_trainer() -> Any:
    """Find the Trainer on whose behalf this thread calls the plugin, or return None.

    A CheckpointIO is told only a path. That does not tell a resume, which rolls the run back, from
    a load for `trainer.test`, which must change nothing.
    """
    modules = [f"{package}.trainer.trainer" for package in _FABRICS]
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") in modules and "self" in frame.f_locals:
            return frame.f_locals["self"]
    return None


def is_fitting(trainer: Any) -> bool:
    return bool(trainer.state.fn == "fit" and not trainer.state.finished)


def saves_shards(strategy: Any) -> bool:
    """Tell whether each rank of an FSDP or model-parallel strategy saves only its own shards."""
    is_sharded_fsdp = getattr(strategy, "_state_dict_type", None) == "sharded"
    return is_sharded_fsdp or getattr(strategy, "_save_distributed_checkpoint", False)


def edits_checkpoints(module: Any) -> bool:
    """Tell whether a LightningModule overrides `on_save_checkpoint`."""
    return not module.on_save_checkpoint.__module__.endswith(".core.hooks")


def is_scratch(path: str | Path) -> bool:
    """Tell the files that the tuner and `ddp_spawn` write, read back and remove by themselves."""
    return bool(re.fullmatch(r"\.(temp|lr_find_.+|scale_batch_size_.+)\.ckpt", Path(path).name))


def package_of(cls: type) -> str:
    """Name the package to which the class of a model or a data module belongs."""
    bases = [base.__module__ for base in getattr(cls, "__mro__", ())]
    for package in _FABRICS:
        if f"{package}.core.hooks" in bases:
            return package
    raise InvalidInput(f"{cls!r:.100} is not the class of a LightningModule or a data module")


def build(
    package: str, cls: type[Module], checkpoint: dict[str, Any], arguments: dict[str, Any]
) -> Module:
    """Do what `load_from_checkpoint` does once it has read its file."""
    saved = checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})  # type: ignore[attr-defined]
    if "_instantiator" in saved:  # LightningCLI saves names of classes, and would import them.
        del saved["_instantiator"]
        saved.pop("_class_path", None)
        named = [name for name, v in saved.items() if isinstance(v, dict) and "class_path" in v]
        if missing := [name for name in named if name not in arguments]:
            raise Unsupported(
                f"the hyperparameters {missing} name classes, and a vault imports nothing by "
                "name; pass their values to load_model"
            )
    saved.update({name: value for name, value in arguments.items() if name != "strict"})
    module: Module = import_module(f"{package}.core.saving")._load_state(
        cls, checkpoint, **arguments
    )
    return module
