"""How the state of an optimizer is saved, and how that of an optimizer or a scheduler goes back.

State is saved under its parameter's name, as `torch.distributed.checkpoint` has it. A fresh
optimizer has no state to match, so the template follows what was saved.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from treevault.adapters.torch import optimizer_state, parameter_names
from treevault.adapters.torch.private import has_load_hooks
from treevault.objects.codecs import LoadRules, StateTemplate
from treevault.objects.companions import companions, ever_tracked
from treevault.objects.markers import AsSaved
from treevault.objects.state_dicts import (
    PARAM_DTYPES,
    PARAM_LISTS,
    UNORDERED,
    is_saved_optimizer,
    saved_items,
)
from treevault_schemas.errors import TreeMismatch
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import Node, Tree, descendants, form_of, leaves, map_leaves
from treevault_schemas.tree.scalars import show

Faults = list[tuple[str, str]]

_SWITCHES = {
    "capturable",
    "decoupled_weight_decay",
    "differentiable",
    "foreach",
    "fused",
    "maximize",
}
"""Settings that came with later versions of torch, which fills them in where a save has none."""
_TELLTALES = {"amsgrad", "centered", "momentum_decay", "nesterov"}
"""Settings that show the kind of optimizer, where another kind has all the other settings too."""
_SCHEDULER_TELLTALES = {"_milestones", "milestones", "step_size", "total_size"}
_REPLAY = "leave its scheduler out of the load, and call the scheduler's step() to catch up"


class _Wrapped(Optimizer):
    """Shows an object that holds an optimizer and passes its state on, as LARC does, as one."""

    def __init__(self, wrapper: Any, optimizer: Optimizer) -> None:
        self.wrapper, self.optimizer = wrapper, optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    def state_dict(self) -> Any:
        return self.wrapper.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self.wrapper.load_state_dict(state_dict)


def as_optimizer(obj: Any) -> Optimizer | None:
    """Return an optimizer, or a view of an object that holds exactly one."""
    if isinstance(obj, Optimizer):
        return obj
    held = _optimizers_in(obj)
    return _Wrapped(obj, held[0]) if len(held) == 1 else None


def refuse_positions(obj: Any, saved: Tree) -> None:
    """Refuse another class's state that goes by the position of parameters which have moved."""
    holds_state = any(map(is_saved_optimizer, descendants(saved)))
    groups = [group for held in _optimizers_in(obj) for group in held.param_groups]
    if (holds_state and parameter_names.reordered_parameter(groups)) or (
        parameter_names.lists_reordered_parameters(saved)
    ):
        raise TreeMismatch(
            "this state goes by the position of the model's parameters, and their order has "
            "changed since the save; declare the model's layers in the saved order"
        )


def named_state(optimizer: Optimizer) -> Any:
    """Return the optimizer's `state_dict()` with the names of its parameters, where they have any.

    The result still fits `load_state_dict`, which takes any ids in the order of "params".
    """
    state = optimizer.state_dict()
    if (parameters := _parameters(optimizer, state)) is None:
        return state
    inner, groups = _unwrapped(optimizer), state["param_groups"]
    namings = parameter_names.live_namings(parameters, groups)
    names = parameter_names.first_names(namings[0]) if namings else {}
    # Other loading code may index with the ids, so those stay and torch's own field has the names.
    keeps_ids = (
        type(optimizer) is _Wrapped
        or type(inner).load_state_dict is not Optimizer.load_state_dict
        or has_load_hooks(inner)
        or len(state) > 2
        or not state["state"].keys().isdisjoint(names.values())
    )
    if keeps_ids:
        if len(names) == len(parameters):
            groups = [{"param_names": [names[key] for key in g["params"]]} | g for g in groups]
        names = {}
    dtypes = {
        names.get(key, key): dtype
        for key, parameter in parameters.items()
        if (dtype := optimizer_state.dtype_to_record(state["state"].get(key), parameter, inner))
    }
    return state | {
        "state": {names.get(key, key): entries for key, entries in state["state"].items()},
        "param_groups": [g | {"params": [names.get(k, k) for k in g["params"]]} for g in groups],
        **({PARAM_DTYPES: dtypes} if dtypes else {}),
    }


def scheduler_template(scheduler: Any, saved: Tree, rules: LoadRules) -> StateTemplate:
    # `load_state_dict` would take any dict, and another scheduler's would change nothing.
    current = scheduler.state_dict()
    needed = [key for key in current if not key.startswith("_")]
    faults: Faults = []
    template = _settings(needed, current, saved, rules, "", faults)
    if type(scheduler).__module__.startswith("torch.optim."):
        unshared = (saved_items(saved).keys() ^ current.keys()) & _SCHEDULER_TELLTALES
        cause = "only one side has this setting, so the state is another kind of scheduler's"
        faults += [(f"[{key!r}]", cause) for key in sorted(unshared)]
        # SequentialLR and ChainedScheduler hand each of their schedulers the state at its position.
        live, held = vars(scheduler).get("_schedulers", ()), saved_items(saved).get("_schedulers")
        states = held.children if type(held) is Node else []
        if len(states) != len(live):
            faults.append(
                ("['_schedulers']", f"saved {len(states)}, the scheduler has {len(live)}")
            )
        for number, (inner, state) in enumerate(zip(live, states, strict=False)):
            found = scheduler_template(inner, state, rules).faults
            faults += [(f"['_schedulers'][{number}]{below}", cause) for below, cause in found]
    for key in ("base_lrs", "min_lrs"):
        rates, count = saved_items(saved).get(key), len(current.get(key, ()))
        if type(rates) is Node and count not in (0, len(rates.children)):
            cause = f"saved for {len(rates.children)} groups, the optimizer has {count}"
            faults.append((f"[{key!r}]", cause))
    return StateTemplate(template, scheduler.load_state_dict, faults)


def optimizer_template(optimizer: Optimizer, saved: Tree, rules: LoadRules) -> StateTemplate | None:
    """Return None for an optimizer whose own code alone knows what state it takes."""
    if any(p.is_meta for group in optimizer.param_groups for p in group["params"]):
        raise TreeMismatch(
            "this optimizer's parameters are on the meta device, and a load replaces those; "
            "load the model first, and then make the optimizer"
        )
    try:
        current = optimizer.state_dict()
    except RuntimeError:  # ZeroRedundancyOptimizer gives its state only once that is gathered.
        return None
    if (parameters := _parameters(optimizer, current)) is None:
        return None
    resume = _Resume(optimizer, current, parameters, saved_items(saved), rules)
    faults = list(resume.pairing_faults())
    template = AsSaved() if faults else resume.template(faults)
    # A hook may migrate what does not fit. What fits is still put in the optimizer's order.
    if has_load_hooks(resume.inner) and (faults or not resume.is_complete()):
        return None
    return StateTemplate(template, resume.load, faults, resume.state_dict)


class _Resume:
    """One load into one optimizer. `pairs` maps each live parameter's id to its saved id."""

    def __init__(
        self,
        optimizer: Optimizer,
        current: dict[str, Any],
        parameters: parameter_names.Parameters,
        stored: dict[Any, Tree],
        rules: LoadRules,
    ) -> None:
        self.optimizer, self.inner, self.rules = optimizer, _unwrapped(optimizer), rules
        self.current, self.parameters, self.stored = current, parameters, stored
        self.entries = saved_items(stored.get("state"))
        groups = stored.get("param_groups")
        self.groups = groups.children if type(groups) is Node else []
        lists = [
            {key: leaves(items[key]) if key in items else [] for key in PARAM_LISTS}
            for items in map(saved_items, self.groups)
        ]
        self.group_of = {key: n for n, group in enumerate(lists) for key in group["params"]}
        if groups is None:  # The user has dropped them, to keep the optimizer's own settings.
            lists = [{"params": [key for key in self.entries if type(key) is str]}]
        self.saved_ids = list(dict.fromkeys(key for group in lists for key in group["params"]))
        self.saved_names = parameter_names.saved_namings(lists)
        self.names = parameter_names.live_namings(parameters, current["param_groups"])
        self.pairs = parameter_names.pair(parameters, self.names, self.saved_ids, self.saved_names)

    def is_complete(self) -> bool:
        return len(self.pairs) == len(self.parameters) == len(self.saved_ids)

    def pairing_faults(self) -> Iterator[tuple[str, str]]:
        path, live = "['param_groups']", self.current["param_groups"]
        if not (self.saved_ids or self.groups) or not all(
            "params" in saved_items(group) for group in self.groups
        ):
            yield path, "what was saved here is not an optimizer's state"
        elif self.names and (self.entries.keys() - set(self.saved_ids)) & self.names[0].keys():
            yield (
                path,
                "they lack parameters that have state, as DCP keeps only one pipeline stage's; to "
                "keep this optimizer's own settings, pass "
                'rename=lambda path: None if "param_groups" in path else path, missing="keep", '
                + _REPLAY,
            )
        elif self.names and self.saved_names and not self.pairs:
            saved, wanted = next(iter(self.saved_names[0])), next(iter(self.names[0]))
            yield (
                path,
                f"saved for parameters such as {saved!r}, the optimizer has {wanted!r}; "
                "pass rename=, or name them as they were saved with track(optimizer, model=…)",
            )
        elif not self.pairs and len(self.saved_ids) != len(self.parameters):
            yield (
                path,
                f"saved {len(self.saved_ids)} parameters, the optimizer has {len(self.parameters)}"
                + "; to match them by name, pass track(optimizer, model=model)"
                * bool(self.saved_names),
            )
        elif not self.saved_names and (
            name := parameter_names.reordered_parameter(self.optimizer.param_groups)
        ):
            yield (
                path,
                f"the state was saved by position, and the model has since moved {name!r}; "
                "give the optimizer its parameters in the order of the saved model's keys",
            )
        elif not self.names and any(UNORDERED in saved_items(group) for group in self.groups):
            yield (
                path,
                "the parameters were joined from several ranks in an unknown order; "
                "to match them by name, pass track(optimizer, model=model)",
            )
        elif not (self.names and self.saved_names) and self.groups:
            # Position is all that ties these parameters together, so the groups must be alike.
            sizes = [len(leaves(saved_items(group)["params"])) for group in self.groups]
            if sizes != (wanted_sizes := [len(group["params"]) for group in live]):
                yield path, f"saved groups of {sizes} parameters, the optimizer has {wanted_sizes}"
        if not self.groups and self._loads_scheduler():
            yield path, f"a saved scheduler does not fit the optimizer's own settings; {_REPLAY}"
        if not self.saved_names and self.rules.missing != "error":
            stateful = [n for n, key in self.pairs.items() if self._key(key) in self.entries]
            if name := parameter_names.unloaded_parameter([self.parameters[n] for n in stateful]):
                yield (
                    "['state']",
                    f"it was saved by position, and would give {name!r} the state of a weight that "
                    "is not loaded; leave the optimizer and its scheduler out of this load",
                )
        others = self.stored.keys() - {"state", "param_groups", PARAM_DTYPES}
        if isinstance(self.inner, torch.optim.LBFGS):  # It keeps flat vectors of all parameters.
            others.add("state")
        if others and self.pairs and list(map(self.pairs.get, self.parameters)) != self.saved_ids:
            cause = "it may go by position, and the optimizer has other parameters or another order"
            yield from ((f"[{show(key)}]", cause) for key in others)

    def template(self, faults: Faults) -> dict[str, Any]:
        """Make the template under the saved ids. What one side lacks is reported by the load."""
        template: dict[str, Any] = {
            key: AsSaved(otherwise=self.current.get(key)) for key in self.stored
        }
        # A saved parameter that has state is reported with that state, like any left-over subtree.
        paired = set(self.pairs.values())
        stateless = [
            k for k in self.saved_ids if k not in paired and self._key(k) not in self.entries
        ]
        if stateless and self.rules.extra == "error":
            cause = (
                f"the optimizer lacks {len(stateless)} of the saved parameters, such as "
                f"""{show(stateless[0])}; add them, or pass extra="ignore" to leave them out"""
            )
            faults.append(("['param_groups']", cause))
        template["param_groups"] = self._groups_template(faults) if self.groups else AsSaved()
        state = {key: AsSaved() for key in self.entries.keys() - map(self._key, self.saved_ids)}
        names = parameter_names.first_names(self.names[0]) if self.names else {}
        by_key: dict[Any, Any] = {}
        for number in self.parameters:
            if number not in self.pairs:
                name = names.get(number)
                by_key[name if name and name not in self.entries else f"#{number}"] = AsSaved()
            elif (key := self._key(self.pairs[number])) in self.entries:
                by_key[key] = self._entries_template(number, key, faults)
        template["state"] = by_key | {key: state[key] for key in self.entries if key in state}
        if "state" not in self.stored and not by_key:  # DCP stores no empty dict.
            del template["state"]
        return template

    def state_dict(self, loaded: dict[str, Any]) -> dict[str, Any]:
        """Put the filled template under the optimizer's own ids, in the optimizer's order."""
        by_key, held = loaded.get("state", {}), self.current["state"]
        taken = set(map(self._key, self.saved_ids))
        state = {key: by_key[key] for key in self.entries if key not in taken}
        for number in self.parameters:
            if number not in self.pairs and number in held:
                state[number] = held[number]
            elif number in self.pairs and (key := self._key(self.pairs[number])) in self.entries:
                state[number] = by_key[key]
        groups = []
        for number, group in enumerate(self.current["param_groups"]):
            sources = self._sources(number)
            settings = deepcopy(loaded["param_groups"][sources[0]]) if sources else group
            groups.append(
                {key: value for key, value in settings.items() if key not in PARAM_LISTS}
                | {key: group[key] for key in PARAM_LISTS if key in group}
            )
        others = {key: value for key, value in loaded.items() if key != PARAM_DTYPES}
        return others | {"state": state, "param_groups": groups}

    def load(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)
        dtypes = saved_items(self.stored.get(PARAM_DTYPES))
        for number, parameter in self.parameters.items():
            key, held = self.pairs.get(number), self.current["state"].get(number, {})
            recorded = dtypes.get(key, dtypes.get(str(key)))
            optimizer_state.undo_conversions(
                self.inner, parameter, state["state"].get(number), held, recorded, self.rules.cast
            )

    def _key(self, saved_id: Any) -> Any:
        """Return a saved parameter's key in "state". DCP turns the key 0 into "0"."""
        return saved_id if saved_id in self.entries else str(saved_id)

    def _entries_template(self, number: Any, key: Any, faults: Faults) -> Any:
        parameter, held = self.parameters[number], self.current["state"].get(number, {})
        template, stored = {}, saved_items(self.entries[key])
        if lacking := optimizer_state.lacking_entry(stored.keys(), self.inner):
            cause = f"it has no {lacking!r}, so it is another kind of optimizer's"
            faults.append((f"['state'][{show(key)}]", cause))
        for name, leaf in stored.items():
            form, is_zero = form_of(leaf), type(leaf) is not Array
            if self.rules.transforms and form and form.shape and not is_lazy(parameter):
                target = optimizer_state.transform_target(form, held.get(name), parameter)
                if self.rules.transforms(f"['state'][{show(key)}][{name!r}]", target):
                    template[name] = target
                    continue
            template[name] = optimizer_state.entry_template(form, held.get(name), parameter)
            if form and not optimizer_state.fits(name, form, is_zero, parameter, self.inner):
                shape = "no shape yet" if is_lazy(parameter) else list(parameter.shape)
                cause = f"saved {form}, but the parameter has {shape}; transform= can resize it"
                faults.append((f"['state'][{show(key)}][{name!r}]", cause))
        return template or AsSaved()

    def _sources(self, number: int) -> list[int]:
        """List the saved groups that hold the parameters of one live group."""
        ids = self.current["param_groups"][number]["params"]
        if not self.groups or not ids:
            return [number] if number < len(self.groups) else []
        return sorted({self.group_of[self.pairs[key]] for key in ids if key in self.pairs})

    def _loads_scheduler(self) -> bool:
        return any(
            saved_items(saved) and self._is_its_scheduler(getattr(obj, "scheduler", obj))
            for obj, _, saved in companions()
        )

    def _is_its_scheduler(self, obj: Any) -> bool:
        own = (self.optimizer, self.inner)
        return isinstance(obj, LRScheduler) and vars(obj).get("optimizer") in own

    def _is_scheduled(self) -> bool:
        """Tell whether a tracked scheduler has values that differ between the groups."""
        count = len(self.current["param_groups"])
        return any(
            type(each) is list and len(each) == count and len(set(map(repr, each))) > 1
            for obj in filter(self._is_its_scheduler, ever_tracked())
            for each in obj.state_dict().values()
        )

    def _groups_template(self, faults: Faults) -> list[Any]:
        template: list[Any] = [AsSaved() for _ in self.groups]
        settings = [comparable_settings(group) for group in self.groups]
        # Another kind of optimizer has other settings, and would ignore the state or fail later.
        defaults = [key for key in self.optimizer.defaults if key not in _SWITCHES]
        for number, group in enumerate(self.current["param_groups"]):
            if not (sources := self._sources(number)):
                continue
            first, path = sources[0], f"['param_groups'][{sources[0]}]"
            needed = [key for key in defaults if key in group]
            template[first] = _settings(needed, group, self.groups[first], self.rules, path, faults)
            foreign = (settings[first].keys() & _TELLTALES) - group.keys()
            if self.rules.extra == "error" and optimizer_state.is_torchs_own(self.inner):
                cause = "this optimizer has no such setting, so the state is another kind's"
                faults += [(f"{path}[{key!r}]", cause) for key in sorted(foreign)]
            rates = [each.get("initial_lr") for each in settings]
            if any(settings[other] != settings[first] for other in sources):
                cause = (
                    f"the parameters of the optimizer's group {number} were saved in the groups "
                    f"{sources}, whose settings differ; group them as they were saved, or keep the "
                    """optimizer's settings with rename={"param_groups": None}, missing="keep", """
                    + _REPLAY
                )
                faults.append((path, cause))
            elif number != first and (
                (number < len(rates) and rates[number] != rates[first]) or self._is_scheduled()
            ):
                cause = (
                    f"this is now the optimizer's group {number}, but a scheduler keeps its rates "
                    "by position; make the groups in the order in which they were saved"
                )
                faults.append((path, cause))
        return template


def _unwrapped(optimizer: Optimizer) -> Any:
    # Wrappers, such as accelerate's, hand their state on to the optimizer that they hold.
    return vars(optimizer).get("optimizer", optimizer)


def _optimizers_in(obj: Any) -> list[Optimizer]:
    return [held for held in getattr(obj, "__dict__", {}).values() if isinstance(held, Optimizer)]


def _parameters(optimizer: Optimizer, state: Any) -> parameter_names.Parameters | None:
    """Map the ids in a `state_dict()` to the parameters. Returns None if it has another form."""
    if not (type(state) is dict and {"state", "param_groups"} <= state.keys()):
        return None
    ids = [key for group in state["param_groups"] for key in group.get("params", ())]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return dict(zip(ids, parameters, strict=True)) if len(ids) == len(parameters) else None


def comparable_settings(group: Tree) -> dict[Any, Tree]:
    return {
        key: map_leaves(lambda leaf: leaf.fingerprint() if type(leaf) is Array else leaf, value)
        for key, value in saved_items(group).items()
        if key not in PARAM_LISTS
    }


def _settings(
    needed: list[str], current: Any, saved: Tree, rules: LoadRules, path: str, faults: Faults
) -> dict[str, Any]:
    """Make the template for all that a dict was saved with, which should include `needed`."""
    stored, template = saved_items(saved), {}
    absent = [key for key in needed if key not in stored]
    if absent and (rules.missing == "error" or absent == needed):
        cause = "not saved, so the state may be another kind of optimizer's or scheduler's"
        faults += [(f"{path}[{key!r}]", cause) for key in absent]
        absent = []
    for key in (*stored, *absent):
        held, leaf = current.get(key), stored.get(key)
        # A learning rate that is a tensor goes to this rank's device, not to the one that saved it.
        placed = isinstance(held, torch.Tensor) and type(leaf) is Array
        converted = placed and rules.cast and (form := form_of(leaf)) and held.shape == form.shape
        template[key] = held if converted else AsSaved(held if placed else None, held)
    return template
