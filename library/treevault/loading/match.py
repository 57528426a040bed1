"""Matching a stored tree with a template (`like=`) or a live tree (`into=`), path by path."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from operator import is_
from typing import Any

from treevault.loading.foreign import Respeller, unboxed, unwrapped
from treevault.loading.match_leaf import ABSENT, KEPT, TRANSFORM_ADVICE, LeafMatcher, summary
from treevault.loading.match_marker import MARKERS, is_same_container, match_marker
from treevault.loading.match_node import (
    check_bit_generator,
    check_one_value,
    check_optax_class,
    is_history,
    loaded_context,
    same_values,
    spelled_keys,
)
from treevault.loading.optimizer_ids import for_plain_template
from treevault.loading.rebuild import Plan, Rebuilder, constant
from treevault.loading.statics import context_differences, static_differences
from treevault.loading.transform import Transformer
from treevault.loading.unpaired import Unpaired
from treevault.objects.codecs import NodeCodec, Parts
from treevault.objects.flatten import Splitter, flatten_static
from treevault.objects.freezing import is_function, stand_in
from treevault.objects.markers import AsSaved
from treevault.objects.opaque import Opaque
from treevault.objects.stand_ins import without_functions
from treevault.objects.state_dicts import is_saved_optimizer, is_state_dict
from treevault.objects.zero import Zero
from treevault_schemas.errors import InvalidInput, TooLarge, TreeMismatch
from treevault_schemas.limits import DEFAULT_LIMITS
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import ORDERED_DICT, ZERO, Node, Tree, descendants, form_of
from treevault_schemas.tree.paths import entry
from treevault_schemas.tree.scalars import FUNCTION, Value, encode_scalar
from treevault_schemas.tree.types import type_names


@dataclass(slots=True)
class _Shared:
    """The plan for a container that the template may hold at several paths. It runs only once."""

    template: Any
    saved: Tree
    path: str
    plan: Plan

    def __call__(self) -> Any:
        self.plan = constant(self.plan())
        return self.plan()


class Matcher:
    """Walks a template and the stored tree together, and plans each part of the result."""

    def __init__(
        self,
        rebuilder: Rebuilder,
        in_place: bool,
        fill_now: Callable[[Tree, str, Any], None],
        transformer: Transformer | None = None,
        thinned: Collection[str] = (),
    ) -> None:
        self.rebuilder, self.in_place, self.fill_now = rebuilder, in_place, fill_now
        self.splitter = Splitter()
        self.leaves = LeafMatcher(rebuilder, in_place)
        self.unpaired = Unpaired(rebuilder)
        self.tracked_paths: set[str] = set()
        self._respeller = Respeller(self.splitter, rebuilder.types)
        self._transformer, self._writes_dense = transformer, in_place and not transformer
        self._left_over = transformer.left_over if transformer else self.unpaired.only_in_checkpoint
        self._shared: dict[int, _Shared] = {}
        self._thinned = thinned

    def match(self, saved: Tree, template: Any, path: str, depth: int = 0) -> Plan:
        """Plan one subtree, noting its misfits as faults. `saved` may be ABSENT or KEPT."""
        if depth > DEFAULT_LIMITS.depth:
            raise TooLarge.at(path, f"the template nests deeper than {DEFAULT_LIMITS.depth} levels")
        try:
            return self._match(saved, template, path, depth)
        except TooLarge:
            raise
        except InvalidInput as error:
            return self.rebuilder.fault(path, error)

    def alongside(self, saved: Tree, current: Any, path: str, depth: int) -> Plan:
        """Plan a subtree as it was saved, with the functions and devices that `current` has."""
        codec = self.splitter.node_codec(current)
        if not (codec and is_same_container(saved, codec)):
            return self.match(saved, current, path, depth)
        parts = codec.split(current)
        wanted = self.splitter.node(codec, parts)
        held = dict(zip(self._keys(wanted), parts.children, strict=True))
        plans = [
            self.match(child, AsSaved(otherwise=held.get(key)), path + entry(saved, i), depth + 1)
            for i, (key, child) in enumerate(zip(self._keys(saved), saved.children, strict=True))
        ]
        keys = saved.keys and [self.rebuilder.value(key) for key in saved.keys]
        context = loaded_context(saved, wanted, codec, parts, self.rebuilder)
        return lambda: self.rebuilder.build(
            codec, Parts([plan() for plan in plans], keys, saved.named, context), path
        )

    def transformed(self, path: str, target: Any) -> Plan | None:
        """Plan an array of the template from what `transform=` returns for it, if anything."""
        return self._transformer.plan(path, target, self.leaves) if self._transformer else None

    def _match(self, saved: Tree, template: Any, path: str, depth: int) -> Plan:
        if (
            self._writes_dense
            and type(saved) is Array
            and (plan := self._dense(saved, template, path))
        ):
            return plan
        if type(template) in MARKERS and saved is not KEPT:
            return match_marker(self, saved, template, path, depth)
        # An Opaque is a dataclass, but it stands for whatever was saved.
        codec = None if type(template) is Opaque else self.splitter.node_codec(template)
        if saved is KEPT and not (codec and codec.keeps_identity):
            return constant(template)
        framework = self.splitter.framework_for(type(template))
        if framework or type(template) is Zero:
            saved = unboxed(saved)
            if self._transformer and (plan := self.transformed(path, template)):
                self.unpaired.note_array(path, tuple(template.shape), is_saved=True)
                self.unpaired.note_supplied()
                if _is_node(saved):
                    self._left_over(path, saved, False)
                return plan
            self.unpaired.note_array(path, tuple(template.shape), saved is not ABSENT)
            if framework is None:
                return self.leaves.zero(saved, template, path)
            if codec is None or (framework.is_abstract(template) and not _is_node(saved)):
                return self.leaves.array(saved, template, framework, path)
        if codec is None:
            saved = unwrapped(saved)
            self.unpaired.note_leaf(saved is not ABSENT, is_state=type(template) in (int, float))
            if type(saved) is Value and self._supplies(saved, template):
                return constant(template)
            return self.leaves.scalar(saved, template, path)
        is_mutable = codec.assign or (codec.adopt and not framework)
        if codec.keeps_identity or (self.in_place and is_mutable):
            return self._once(saved, template, codec, path, depth)
        return self._container(saved, template, codec, path, depth)

    def _dense(self, saved: Array, target: Any, path: str) -> Plan | None:
        """A shortcut for the common case: an ordinary array of the saved dtype and shape."""
        framework: Any = self.splitter.framework_for(type(target))
        dense = type(target) in getattr(framework, "dense_classes", ()) and framework.dense(target)
        if not dense or saved.form[:2] != dense.form[:2]:
            return None
        self.unpaired.note_array(path, None, is_saved=True)
        return self.rebuilder.pending.overwrite_dense(saved, dense, target, framework, path)

    def _supplies(self, saved: Value, template: Any) -> bool:
        """Whether the template is the function or static value that was left out here."""
        if saved.type == FUNCTION:
            return is_function(template) or stand_in(template) == saved
        if FUNCTION not in type_names(saved) or template is None:
            return False
        wanted = self.splitter.freeze(template, functions=True)
        return bool(
            without_functions(encode_scalar(saved)) == without_functions(encode_scalar(wanted))
        )

    def _once(self, saved: Tree, template: Any, codec: NodeCodec, path: str, depth: int) -> Plan:
        shared = self._shared.get(id(template))
        if shared is None or shared.saved is ABSENT or shared.saved is KEPT:
            plan = self._container(saved, template, codec, path, depth)
            shared = self._shared.setdefault(id(template), _Shared(template, saved, path, plan))
            shared.saved, shared.path, shared.plan = saved, path, plan
        elif saved is ABSENT or saved is KEPT:
            self.unpaired.note_supplied()
        elif not same_values(shared.saved, saved):
            raise TreeMismatch(
                f"it is tied to {shared.path} in the target, but their saved values differ"
            )
        return shared

    def _container(
        self, saved: Tree, template: Any, codec: NodeCodec, path: str, depth: int
    ) -> Plan:
        if saved is ABSENT and codec.adopt:
            return constant(template)
        parts = codec.split(template)
        wanted = self.splitter.node(codec, parts)
        if is_saved_optimizer(saved) and path not in self.tracked_paths:
            saved = for_plain_template(saved, template)
        if saved is not ABSENT and saved is not KEPT:
            saved = self._respeller.respell(saved, template, codec, wanted)
            if saved is not KEPT and not _is_node(saved):
                return self._not_a_container(saved, template, codec, path, depth)
        if not _is_node(saved):
            settings = _settings(codec, template)
            plans = [
                self.match(
                    KEPT if key in settings else saved, child, path + entry(wanted, i), depth + 1
                )
                for i, (key, child) in enumerate(
                    zip(self._keys(wanted), parts.children, strict=True)
                )
            ]
            return partial(self._build, template, codec, parts, plans, path)
        if codec.adopt or codec.context_from == "both":
            check_one_value(saved, wanted, same_parts=not codec.adopt)
        check_optax_class(saved, wanted)
        if adopt := codec.adopt:
            if self.in_place:
                check_bit_generator(saved, template)
            self.unpaired.note_leaf(is_saved=True)
            whole = self.rebuilder.rebuild(saved, path, owner=id(template))
            return lambda: adopt(template, whole(), self.in_place)
        if is_history(saved, wanted, codec, self.rebuilder.options.extra):
            keys = saved.keys and [self.rebuilder.value(key) for key in saved.keys]
            plans = self.rebuilder.children(saved, path)
            return partial(self._build, template, codec, parts, plans, path, keys=keys)
        with self._checking_weights(template, path):
            plans = self._children(saved, template, codec, wanted, path, depth)
        if codec.static_fields and saved.type == wanted.type:
            self.unpaired.statics += context_differences(saved, wanted, path)
        context = parts.context
        if self._has_same_keys(saved, wanted):
            context = loaded_context(saved, wanted, codec, parts, self.rebuilder)
        return partial(self._build, template, codec, parts, plans, path, context=context)

    def _not_a_container(
        self, saved: Tree, template: Any, codec: NodeCodec, path: str, depth: int
    ) -> Plan:
        """A leaf was saved where the template has a container, as for layers that were stacked."""
        can_convert = form_of(saved) and not codec.adopt
        if not (can_convert and self._transformer):
            advice = f"; {TRANSFORM_ADVICE}" if can_convert else ""
            raise TreeMismatch(f"saved {summary(saved)}, template {codec.name}{advice}")
        self._left_over(path, saved, False)
        with self.unpaired.only_in_template(path):
            return self._container(ABSENT, template, codec, path, depth)

    def _checking_weights(self, template: Any, path: str) -> AbstractContextManager[None]:
        if not is_state_dict(template) or path in self.tracked_paths:
            return nullcontext()
        absent = self.splitter.abstract_keys(template) if self.in_place else []
        if 0 < len(absent) < len(template):
            raise TreeMismatch(
                f"{absent[0]!r} is on the meta device, so filling this state dict would load only "
                "a part of its model; load into treevault.attrs.track(model)"
            )
        return self.unpaired.something_must_match(path, "this state dict")

    def _children(
        self, saved: Node, template: Any, codec: NodeCodec, wanted: Node, path: str, depth: int
    ) -> list[Plan]:
        keys = self._keys(wanted)
        is_same = saved.keys and saved.keys == wanted.keys and set(map(type, saved.keys)) == {str}
        places = {key: index for index, key in enumerate(keys if is_same else self._keys(saved))}
        settings, plans = _settings(codec, template), []
        for index, (key, child) in enumerate(zip(keys, wanted.children, strict=True)):
            below = path + entry(wanted, index)
            stored = saved.children[places.pop(key)] if key in places else ABSENT
            if stored is None and child is not None and below in self._thinned:
                stored = ABSENT  # Retention leaves None where a container cannot lose a key.
            if key in settings and not any(map(form_of, descendants(stored))):
                if saved.type == wanted.type and stored is not ABSENT:
                    self.unpaired.statics += static_differences(
                        stored, flatten_static(child), below
                    )
                stored = KEPT
            if stored is not ABSENT:
                plans.append(self.match(stored, child, below, depth + 1))
                continue
            with self.unpaired.only_in_template(below):
                plans.append(self.match(stored, child, below, depth + 1))
        for index in places.values():
            below = path + entry(saved, index)
            self._left_over(below, saved.children[index], not wanted.children)
        return plans

    def _has_same_keys(self, saved: Node, wanted: Node) -> bool:
        """Tell whether the stored context can describe the template's children, in their order."""
        if saved.keys and saved.keys == wanted.keys and type(saved.keys[0]) is str:
            return True
        arrange: Any = set if wanted.type == ORDERED_DICT else list
        return bool(arrange(self._keys(saved)) == arrange(self._keys(wanted)))

    def _build(
        self,
        template: Any,
        codec: NodeCodec,
        old: Parts,
        plans: list[Plan],
        path: str,
        **changes: Any,
    ) -> Any:
        new = old._replace(children=[plan() for plan in plans], **changes)
        if not self.in_place:
            return self.rebuilder.build(codec, new, path)
        if (
            new.context is old.context
            and len(new.children) == len(old.children)
            and all(map(is_, new.children, old.children))
        ):
            return template
        if codec.assign is None:
            return self.rebuilder.build(codec, new, path)
        codec.assign(template, new)
        return template

    def _keys(self, node: Node) -> list[str]:
        return spelled_keys(node, self.rebuilder, self.splitter)


def _settings(codec: NodeCodec, template: Any) -> set[str]:
    """Spell the keys of the template's children that are no state, and stay as they are."""
    listers = filter(None, (codec.settings, codec.static_fields))
    return {repr(key) for lister in listers for key in lister(template)}


def _is_node(saved: Tree) -> bool:
    return type(saved) is Node and saved.type != ZERO
