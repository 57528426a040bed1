"""What the plugin needs from Lightning's strategies, which a CheckpointIO is not given.

The FSDP and model-parallel strategies write and read their checkpoints past the CheckpointIO, and
no strategy tells a CheckpointIO that a training starts. So the plugin wraps those methods.
For a strategy that has another CheckpointIO, each wrapper only calls Lightning's method.
"""

import copy
import functools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

from treevault.attrs import track
from treevault.integrations.lightning import internals, pointers
from treevault.objects.flatten import flatten
from treevault.objects.lookup import framework_for
from treevault.objects.state_dicts import without_wrappers
from treevault.ranks.messages import error_from, error_json
from treevault.vault import Vault
from treevault_schemas.errors import TreevaultError, Unsupported
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.tree.nodes import Tree
from treevault_schemas.tree.paths import select

if TYPE_CHECKING:
    from treevault.integrations.lightning.plugin import VaultCheckpointIO

_Original = Callable[..., Any]


def wrap_strategies(plugin: type) -> None:
    """Make the strategies of each installed Lightning package work with this class of plugin."""

    def wrap(cls: type, name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(cls, name)

        @functools.wraps(original)
        def method(strategy: Any, *args: Any, **kwargs: Any) -> Any:
            io = strategy.checkpoint_io
            io = getattr(io, "checkpoint_io", io)  # An AsyncCheckpointIO holds the plugin.
            if not isinstance(io, plugin):
                return original(strategy, *args, **kwargs)
            return replacement(io, strategy, functools.partial(original, strategy), *args, **kwargs)

        setattr(cls, name, method)

    for strategies in internals.STRATEGIES:
        wrap(strategies.Strategy, "on_train_start", _check_start)
        wrap(strategies.DeepSpeedStrategy, "setup", _refuse_deepspeed)
        for sharding in (strategies.FSDPStrategy, strategies.ModelParallelStrategy):
            wrap(sharding, "save_checkpoint", _save)
            wrap(sharding, "load_checkpoint", _load)
    # Fabric's FSDP and model-parallel strategies refuse any CheckpointIO themselves.
    for strategies in internals.FABRIC_STRATEGIES:
        wrap(strategies.DeepSpeedStrategy, "setup_environment", _refuse_deepspeed)


def _refuse_deepspeed(*_: Any, **__: Any) -> None:
    raise Unsupported(
        "DeepSpeedStrategy writes its own folders, so the vault would stay empty; use FSDPStrategy "
        "or ModelParallelStrategy, or leave out VaultCheckpointIO and import the folders"
    )


def _check_start(io: "VaultCheckpointIO", strategy: Any, original: _Original) -> None:
    """Before the first step, raise what the first save would raise."""
    module = strategy.lightning_module
    trainer = module.trainer
    saving = [
        callback
        for callback in trainer.checkpoint_callbacks
        if getattr(callback, "save_top_k", 0) or getattr(callback, "save_last", False)
    ]
    if saving and not trainer.fast_dev_run:
        if trainer.ckpt_path is None and not trainer.global_step:
            io.check_new_training([callback.dirpath for callback in saving])
        if not internals.edits_checkpoints(module):
            hparams = {"hyper_parameters": dict(module.hparams)}
            if faults := flatten(hparams).faults:
                advice = "leave these out with save_hyperparameters(ignore=…)"
                raise Unsupported.at_each(f"no checkpoint could be saved; {advice}", faults)
    original()


def _save(
    io: "VaultCheckpointIO",
    strategy: Any,
    original: _Original,
    checkpoint: dict[str, Any],
    filepath: str | Path,
    storage_options: Any = None,
) -> None:
    """Save a sharded checkpoint from all ranks. Rank 0 decides where, and tells the others."""
    is_plain = storage_options is not None or internals.is_scratch(filepath)
    if is_plain or not internals.saves_shards(strategy):
        original(checkpoint, filepath, storage_options)
        return
    group = dist.group.WORLD
    names_on_rank_0 = strategy.broadcast(set(checkpoint["state_dict"]))

    def save_together(run: str, tree: Any, **labels: Any) -> Checkpoint:
        strategy.broadcast((run, labels["step"]))
        return io.vault.save(run, tree, process_group=group, **labels)

    if strategy.is_global_zero:
        failure = None
        try:
            io.save_with(save_together, checkpoint, filepath)
        except Exception as error:
            failure = error_json(error)
            raise
        finally:
            strategy.broadcast(failure)
        return
    share = _share_of(checkpoint, names_on_rank_0)
    while type(order := strategy.broadcast(None)) is tuple:
        with suppress(TreevaultError):  # Rank 0 gets the same error, and may try a side run.
            io.vault.save(order[0], share, step=order[1], process_group=group)
    if order is not None:
        raise error_from(order)


def _share_of(checkpoint: dict[str, Any], names_on_rank_0: set[str]) -> dict[str, Any]:
    """Pick what a rank other than rank 0 adds. As in Lightning, all else is rank 0's."""
    weights = copy.copy(checkpoint["state_dict"])
    for name in names_on_rank_0 & weights.keys():
        framework = framework_for(type(weights[name]))
        if not (framework and framework.spans_processes(weights[name])):
            del weights[name]
    optimizers = {key: value for key, value in checkpoint.items() if key == "optimizer_states"}
    return {"state_dict": weights, **optimizers}


def _load(
    io: "VaultCheckpointIO",
    strategy: Any,
    original: _Original,
    checkpoint_path: str | Path,
    weights_only: bool | None = None,
) -> dict[str, Any]:
    """Fill the sharded model and its optimizers, and return the rest of the checkpoint."""
    path = strategy.broadcast(checkpoint_path)
    checkpoint: dict[str, Any]
    if strategy.broadcast(internals.is_scratch(path) or pointers.holds_weights(path)):
        checkpoint, found = original(path, weights_only), None
    else:
        found = io.find(path) if strategy.is_global_zero else None
        found = strategy.broadcast(found) or io.get(path)
        checkpoint = _load_shards(io.vault, found, strategy)
    io.note_load(checkpoint_path, checkpoint, found)
    return checkpoint


def _load_shards(vault: Vault, found: Checkpoint, strategy: Any) -> dict[str, Any]:
    load = functools.partial(vault.load, found.pinned, process_group=dist.group.WORLD)
    tree = vault.inspect(found.pinned).content.tree
    keys = tree.keys
    # An imported folder of shards has "optimizer_0" and, from FSDPStrategy, "model".
    weights = "['state_dict']" if "state_dict" in keys else "['model']"
    optimizers = [f"[{key!r}]" for key in keys if internals.SHARDED_OPTIMIZER.fullmatch(str(key))]
    model, is_strict = strategy.model, strategy.lightning_module.strict_loading
    lenient: Any = {} if is_strict else {"missing": "keep", "extra": "ignore"}
    load(path=weights, into=track(model), rename=_into_compiled_blocks(model), **lenient)

    trainer = internals.calling_trainer()
    if trainer is None or internals.is_fitting(trainer):
        live = [track(optimizer, model=model) for optimizer in strategy.optimizers]
        if "optimizer_states" in keys and live and _is_fsdp1_by_position(model, tree):
            states = load(path="['optimizer_states']", device="cpu")
            for optimizer, state in zip(strategy.optimizers, states, strict=True):
                _set_whole_state(model, optimizer, state)
        elif "optimizer_states" in keys and live:
            load(path="['optimizer_states']", into=live)
        for index, marker in enumerate(live if optimizers else ()):
            load(path=f"['optimizer_{index}']", into=marker)

    loaded = (weights, "['optimizer_states']", *optimizers)
    rest: dict[str, Any] = load(
        rename=lambda at: None if at.startswith(loaded) else at, device="cpu"
    )
    return rest


def _into_compiled_blocks(model: Any) -> dict[str, str] | None:
    """Map saved names to the model's. The strategy saves without `torch.compile`'s level."""
    names = () if FullyShardedDataParallel.fsdp_modules(model) else model.state_dict()
    return {without_wrappers(name): name for name in names if "_orig_mod." in name} or None


def _is_fsdp1_by_position(model: Any, tree: Tree) -> bool:
    """Tell whether optimizer state that has numbers for names is to go into FSDP's flat shards."""
    first_id = select(tree, "['optimizer_states'][0]['param_groups'][0]['params'][0]")
    return type(first_id) is int and bool(FullyShardedDataParallel.fsdp_modules(model))


def _set_whole_state(model: Any, optimizer: Any, state: dict[str, Any]) -> None:
    """Name the parameters of an unsharded optimizer state by their places, and shard the state."""
    name_of = {parameter: without_wrappers(name) for name, parameter in model.named_parameters()}
    names: dict[int, str] = {}
    for saved, live in zip(state["param_groups"], optimizer.param_groups, strict=True):
        own = [name_of[parameter] for parameter in live["params"]]
        names |= dict(zip(saved["params"], own, strict=True))
        saved["params"] = own
    state["state"] = {names[number]: entry for number, entry in state["state"].items()}
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT):
        own_share = FullyShardedDataParallel.optim_state_dict_to_load(model, optimizer, state)
    optimizer.load_state_dict(own_share)
