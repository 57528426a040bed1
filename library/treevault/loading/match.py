"""A stored tree laid over a template (`like=`) or a live tree (`into=`), path by path."""

from operator import is_
from typing import Any

from treevault.loading.leaves import ABSENT, LeafMatcher, summary
from treevault.loading.rebuild import Plan, Rebuilder, constant
from treevault.objects.codecs import NodeCodec, Parts
from treevault.objects.flatten import Splitter
from treevault.objects.job import rank_and_size
from treevault.objects.markers import AsSaved, PerRank, Tracked
from treevault.objects.stand_ins import needs_functions, without_functions, without_numbers
from treevault.objects.values import Freezer, is_function
from treevault.objects.zero import Zero
from treevault_schemas.descriptions import BUILT_IN, type_names
from treevault_schemas.errors import (
    InvalidInput,
    TooLarge,
    TreeMismatch,
    TreevaultError,
    UnknownType,
)
from treevault_schemas.limits import DEFAULT_LIMITS
from treevault_schemas.nodes import LIST, ZERO, Node, Tree
from treevault_schemas.paths import entry
from treevault_schemas.scalars import FUNCTION, Value, encode_scalar, show


class Matcher:
    def __init__(self, rebuilder: Rebuilder, in_place: bool) -> None:
        self._rebuilder, self._options, self._in_place = rebuilder, rebuilder.options, in_place
        self._splitter = Splitter()
        self._leaves = LeafMatcher(rebuilder, in_place)

    def match(self, saved: Tree, template: Any, path: str, depth: int = 0) -> Plan:
        """`saved` is ABSENT for a part of the template that `missing=` lets pass."""
        if depth > DEFAULT_LIMITS.depth:
            raise TooLarge.at(path, f"the template nests deeper than {DEFAULT_LIMITS.depth} levels")
        try:
            return self._match(saved, template, path, depth)
        except TooLarge:
            raise
        except InvalidInput as error:
            return self._rebuilder.fault(path, error)

    def _match(self, saved: Tree, template: Any, path: str, depth: int) -> Plan:
        if type(template) is Tracked:
            return self._tracked(saved, template, path, depth)
        if type(template) is PerRank:
            return self._per_rank(saved, template, path, depth)
        if type(template) is AsSaved:
            return self._as_saved(saved, template, path, depth)
        codec = self._splitter.node_codec(template)
        framework = self._splitter.framework_for(type(template))
        is_node = type(saved) is Node and saved.type != ZERO
        if framework and (codec is None or (framework.is_abstract(template) and not is_node)):
            return self._leaves.array(saved, template, framework, path)
        if type(template) is Zero:
            return self._leaves.zero(saved, template, path)
        if codec is None:
            if type(saved) is Value and self._supplies(saved, template):
                return constant(template)
            return self._leaves.scalar(saved, template, path)
        if saved is not ABSENT and not is_node:
            raise TreeMismatch(f"saved {summary(saved)}, template {codec.name}")
        if codec.adopt:
            return self._whole(saved, template, codec, path)
        return self._node(saved, template, codec, path, depth)

    def _supplies(self, saved: Value, template: Any) -> bool:
        """Whether it is the function, or the set of functions, that was left out here."""
        if saved.type == FUNCTION:
            return is_function(template)
        if FUNCTION not in type_names(saved) or template is None:
            return False
        wanted = self._splitter.freeze(template, functions=True)
        return bool(
            without_functions(encode_scalar(saved)) == without_functions(encode_scalar(wanted))
        )

    def _tracked(self, saved: Tree, tracked: Tracked, path: str, depth: int) -> Plan:
        if saved is ABSENT:
            return constant(tracked)
        state = tracked.prepare(saved)
        for below, cause in state.faults:
            self._rebuilder.fault(path + below, TreeMismatch(cause))
        plan = self.match(saved, state.template, path, depth)
        restore = (self._options.cast and state.load_cast) or state.load

        def load() -> Tracked:
            values = plan()
            try:
                restore(values)
            except TreevaultError:
                raise
            except Exception as error:
                raise TreeMismatch.at(
                    path, f"the object refused its saved state: {error!r}"
                ) from error
            return tracked

        return load if self._in_place else plan

    def _per_rank(self, saved: Tree, template: PerRank, path: str, depth: int) -> Plan:
        rank, size = rank_and_size()
        if saved is not ABSENT and not (type(saved) is Node and saved.type == LIST):
            raise TreeMismatch(f"saved {summary(saved)}, template PerRank")
        if saved is not ABSENT and len(saved.children) != size:
            if template.if_resized == "error":
                raise TreeMismatch(
                    f"saved by {len(saved.children)} ranks, loaded by {size}; "
                    "PerRank(…, if_resized='keep') leaves it as it is"
                )
            return constant(template)
        plan = self.match(
            saved if saved is ABSENT else saved.children[rank],
            template.tree,
            f"{path}[{rank}]",
            depth + 1,
        )
        return lambda: PerRank(plan(), template.if_resized)

    def _as_saved(self, saved: Tree, template: AsSaved, path: str, depth: int) -> Plan:
        if saved is ABSENT:
            return constant(template.otherwise)
        if framework := self._splitter.framework_for(type(template.beside)):
            return self._leaves.beside(saved, template.beside, framework)
        if template.otherwise is not None and needs_functions(saved):
            return self._with_functions(saved, template.otherwise, path, depth)
        return self._rebuilder.rebuild(saved, path, convert=False)

    def _with_functions(self, saved: Tree, current: Any, path: str, depth: int) -> Plan:
        """As saved, with the functions that `current` has in the same places."""
        codec = self._splitter.node_codec(current)
        if not (codec and type(saved) is Node and saved.type == codec.name in BUILT_IN):
            return self.match(saved, current, path, depth)
        parts = codec.split(current)
        wanted = self._splitter.node(codec, parts)
        held = dict(zip(self._keys(wanted), parts.children, strict=True))
        plans = [
            self.match(child, AsSaved(otherwise=held.get(key)), path + entry(saved, i), depth + 1)
            for i, (key, child) in enumerate(zip(self._keys(saved), saved.children, strict=True))
        ]
        keys = saved.keys and [self._rebuilder.value(key) for key in saved.keys]
        new = Parts([], keys, saved.named, self._context(saved, wanted, codec, parts))
        return lambda: self._rebuilder.build(
            codec, new._replace(children=[plan() for plan in plans]), path
        )

    def _whole(self, saved: Tree, template: Any, codec: NodeCodec, path: str) -> Plan:
        if saved is ABSENT:
            return constant(template)
        wanted = self._splitter.node(codec, codec.split(template))
        if (saved.type, saved.context) != (wanted.type, wanted.context):
            raise TreeMismatch(f"saved {summary(saved)}, template {summary(wanted)}")
        plan, adopt = self._rebuilder.rebuild(saved, path), codec.adopt
        assert adopt is not None
        return lambda: adopt(template, plan(), self._in_place)

    def _node(self, saved: Tree, template: Any, codec: NodeCodec, path: str, depth: int) -> Plan:
        parts = codec.split(template)
        wanted = self._splitter.node(codec, parts)
        saved_keys, wanted_keys = [] if saved is ABSENT else self._keys(saved), self._keys(wanted)
        places = {key: index for index, key in enumerate(saved_keys)}
        plans = []
        for index, (key, child) in enumerate(zip(wanted_keys, parts.children, strict=True)):
            below = path + entry(wanted, index)
            if key in places:
                plans.append(self.match(saved.children[places.pop(key)], child, below, depth + 1))
            elif self._options.missing != "error":
                plans.append(self.match(ABSENT, child, below, depth + 1))
            else:
                cause = 'only in the template; pass missing="keep" to leave it as it is'
                self._rebuilder.fault(below, TreeMismatch(cause))
        if self._options.extra == "error":
            for index in places.values():
                cause = 'only in the checkpoint; pass extra="ignore" to leave it out'
                self._rebuilder.fault(path + entry(saved, index), TreeMismatch(cause))
        context = parts.context
        if saved is not ABSENT and saved_keys == wanted_keys:
            context = self._context(saved, wanted, codec, parts)

        def build() -> Any:
            new = parts._replace(children=[plan() for plan in plans], context=context)
            same = context is parts.context and all(map(is_, new.children, parts.children))
            if self._in_place and codec.assign and not same:
                codec.assign(template, new)
            if self._in_place and (codec.assign or same):
                return template
            return self._rebuilder.build(codec, new, path)

        return build

    def _context(self, saved: Node, wanted: Node, codec: NodeCodec, parts: Parts) -> Any:
        """What was saved, with the template's functions."""
        if saved.type != wanted.type:
            return parts.context
        if without_functions(saved.context) == without_functions(wanted.context):
            return parts.context
        differs = TreeMismatch(f"saved {summary(saved)}, template {summary(wanted)}")
        if saved.keys is None and saved.children and saved.type not in BUILT_IN:
            raise differs  # Its context may be what says which child is which.
        functions = None
        if not codec.dump_context and without_numbers(saved.context) == without_numbers(
            wanted.context
        ):
            freezer = Freezer()
            freezer.freeze(parts.context, functions=True)
            functions = iter(freezer.functions)
        try:
            return self._rebuilder.context(codec, saved, functions)
        except UnknownType:
            if saved.type in BUILT_IN:
                return parts.context
            raise differs from None

    def _keys(self, node: Node) -> list[str]:
        """Spelled so that a field matches the dict key of its name."""
        if node.keys is None:
            return [str(index) for index in range(len(node.children))]
        return [repr(key) if type(key) is str else show(self._renamed(key)) for key in node.keys]

    def _renamed(self, key: Any) -> Any:
        try:
            return self._splitter.freeze(self._rebuilder.thaw(key))
        except InvalidInput:
            return key
