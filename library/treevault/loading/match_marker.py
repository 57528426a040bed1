"""The markers in a template: tracked objects, per-rank subtrees, and places that take anything."""

from collections.abc import Callable
from contextlib import suppress
from itertools import starmap
from typing import Any, Protocol

from treevault.loading.dcp_forms import nested_optimizer, with_integer_keys
from treevault.loading.match_leaf import ABSENT, LeafMatcher, summary
from treevault.loading.rebuild import Plan, Rebuilder, constant
from treevault.loading.unpaired import Arrays, Unpaired
from treevault.objects.codecs import LoadRules, NodeCodec, UnpairedKeys
from treevault.objects.flatten import Splitter
from treevault.objects.job import rank_and_size
from treevault.objects.markers import AsSaved, Deferred, PerRank, Tracked
from treevault.objects.stand_ins import needs_functions
from treevault_schemas.errors import TreeMismatch, TreevaultError
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import DICT, LIST, Node, Tree, descendants, form_of, map_leaves
from treevault_schemas.tree.types import BUILT_IN

MARKERS = (Tracked, PerRank, AsSaved, Deferred)


class Walk(Protocol):
    """The walk over a template, as the markers and the containers in it see it."""

    rebuilder: Rebuilder
    splitter: Splitter
    leaves: LeafMatcher
    unpaired: Unpaired
    in_place: bool
    tracked_paths: set[str]
    fill_now: Callable[[Tree, str, Any], None]
    """Reads one saved array, which has that path, into an array."""

    def match(self, saved: Tree, template: Any, path: str, depth: int) -> Plan: ...

    def transformed(self, path: str, target: Any) -> Plan | None: ...

    def alongside(self, saved: Tree, current: Any, path: str, depth: int) -> Plan: ...


def match_marker(walk: Walk, saved: Tree, marker: Any, path: str, depth: int) -> Plan:
    if type(marker) is Tracked:
        return _tracked(walk, saved, marker, path, depth)
    if type(marker) is PerRank:
        return _per_rank(walk, saved, marker, path, depth)
    if type(marker) is AsSaved:
        return _as_saved(walk, saved, marker, path, depth)
    walk.unpaired.note_array(path, None, is_saved=True)
    walk.rebuilder.pending.deferred.append(saved)
    return lambda: marker.wrap(lambda array: walk.fill_now(saved, path, array))


def _tracked(walk: Walk, saved: Tree, tracked: Tracked, path: str, depth: int) -> Plan:
    options = walk.rebuilder.options

    def transforms(below: str, target: Any) -> bool:
        return walk.transformed(path + below, target) is not None

    if saved is ABSENT and options.transform and any(starmap(transforms, _arrays(walk, tracked))):
        saved = Node(DICT, [], [])
    if saved is ABSENT:
        listed = _arrays(walk, tracked) if options.missing != "keep" else []
        arrays: Arrays = [(below, tuple(array.shape)) for below, array in listed]
        if arrays and options.missing == "zeros":
            raise TreeMismatch(
                'only in the template, and missing="zeros" cannot zero a tracked object that was '
                'not saved at all; pass missing="keep" to leave it as it is'
            )
        for below, shape in arrays or [("", None)]:
            walk.unpaired.note_array(path + below, shape, is_saved=False)
        return constant(tracked)
    walk.tracked_paths.add(path)
    extra = options.extra if walk.unpaired.for_others is None else "ignore"
    asks = transforms if options.transform else None
    rules = LoadRules(walk.in_place, options.missing, extra, options.cast, asks)
    with walk.unpaired.something_must_match(path, "this object", even_without_arrays=True):
        nested = nested_optimizer(saved) if hasattr(tracked.obj, "param_groups") else None
        state = tracked.prepare(nested or saved, rules)
        # An object that takes its state as it was saved, as torchtitan's does, wants flat keys.
        if nested and (state.faults or type(state.template) is not AsSaved):
            saved = nested
        for below, cause in state.faults:
            walk.rebuilder.fault(path + below, TreeMismatch(cause))
        plan = walk.match(saved, state.template, path, depth)
    walk.unpaired.note_leaf(is_saved=True)

    def filled() -> Any:
        return state.arrange(plan())

    def load() -> Tracked:
        values = filled()
        try:
            late = state.load(values)
        except TreevaultError:
            raise
        except Exception as error:
            cause = f"the object refused its saved state: {type(error).__name__}: {error}"
            raise TreeMismatch.at(path, cause) from error
        if isinstance(late, UnpairedKeys):
            for keys, in_template in ((late.missing, True), (late.extra, False)):
                for key in keys:
                    walk.unpaired.found_late(f"{path}[{key!r}]", in_template)
            if late.none_loaded:
                walk.unpaired.none_loaded(path, "this object")
        return tracked

    return load if walk.in_place else filled


def _arrays(walk: Walk, tracked: Tracked) -> list[tuple[str, Any]]:
    """List the paths and the arrays at the top level of a tracked object that was not saved."""
    with suppress(Exception):  # Some objects have no state before a load, or none by name.
        if tracked.live_arrays:
            items = tracked.live_arrays().items()
            return [(f"[{k!r}]", v) for k, v in items if walk.splitter.framework_for(type(v))]
    return []


def _per_rank(walk: Walk, saved: Tree, template: PerRank, path: str, depth: int) -> Plan:
    rank, size = rank_and_size()
    if saved is not ABSENT:
        if not (type(saved) is Node and saved.type == LIST):
            raise TreeMismatch(f"saved {summary(saved)}, template PerRank")
        if len(saved.children) != size:
            if template.if_resized == "keep":
                walk.unpaired.note_resized(path, len(saved.children), size)
                return constant(template)
            raise TreeMismatch(
                f"saved by {len(saved.children)} ranks, loaded by {size}; "
                "PerRank(…, if_resized='keep') leaves it as it is"
            )
        saved = saved.children[rank]
    plan = walk.match(saved, template.tree, f"{path}[{rank}]", depth + 1)
    return lambda: PerRank(plan(), template.if_resized)


def _as_saved(walk: Walk, saved: Tree, template: AsSaved, path: str, depth: int) -> Plan:
    if saved is ABSENT:
        return constant(template.otherwise)
    walk.unpaired.note_leaf(is_saved=True)
    saved = with_integer_keys(saved, template.otherwise)
    has_arrays, current = any(map(form_of, descendants(saved))), template.otherwise
    if has_arrays:
        walk.unpaired.note_array(path, None, is_saved=True)
    if type(saved) is Array and (plan := walk.transformed(path, current)):
        return plan
    if framework := walk.splitter.framework_for(type(template.beside)):
        return walk.leaves.beside(saved, template.beside, framework)
    if type(saved) is Array and (plan := walk.leaves.in_place_of(saved, current, walk.splitter)):
        return plan
    if current is not None and needs_functions(saved):
        return walk.alongside(saved, current, path, depth)
    if has_arrays and is_same_container(saved, walk.splitter.node_codec(current)):
        return walk.alongside(saved, current, path, depth)
    if has_arrays and rank_and_size()[1] > 1:
        saved = _on_current_device(saved)
    return walk.rebuilder.rebuild(saved, path, convert=False)


def is_same_container(saved: Tree, codec: NodeCodec | None) -> bool:
    """Whether `saved` is a list, a dict or another built-in container of the codec's type."""
    return bool(codec and type(saved) is Node and saved.type == codec.name in BUILT_IN)


def _on_current_device(saved: Tree) -> Tree:
    """Turn "cuda:0" into "cuda", so that each rank loads to its own GPU and not to the saver's."""
    moved = {
        leaf: Array(leaf.form._replace(device=leaf.form.device.partition(":")[0]), leaf.data)
        for leaf in descendants(saved)
        if type(leaf) is Array and leaf.form.device
    }
    return map_leaves(lambda leaf: moved.get(leaf, leaf) if type(leaf) is Array else leaf, saved)
