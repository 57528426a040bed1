"""A Python tree as class-free nodes around its live arrays, or a refusal that names every fault."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, cast

from treevault.objects import adapters, registry
from treevault.objects.codecs import Framework, NodeCodec, Parts
from treevault.objects.companions import together
from treevault.objects.dense import Dense, DenseArrays
from treevault.objects.freezing import NATIVE, Freezer, StaticFreezer, encode_context, stand_in
from treevault.objects.lookup import framework_for
from treevault.objects.markers import PerRank, Tracked
from treevault.objects.opaque import Opaque
from treevault.objects.state_dicts import is_state_dict
from treevault_schemas.chunks.chunk import SMALL_LEAF
from treevault_schemas.errors import InvalidInput, TooLarge, Unsupported
from treevault_schemas.limits import DEFAULT_LIMITS, UNLIMITED, Limits
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.nodes import LIST, Node, Tree
from treevault_schemas.tree.paths import check_key_lengths, path_below
from treevault_schemas.tree.scalars import Json
from treevault_schemas.tree.types import BUILT_IN, Description, check_keys


@dataclass(eq=False, slots=True)
class Live:
    """An array of the user's. Tied leaves are one and the same `Live`."""

    form: Form
    value: Any
    framework: Framework | None
    """The framework that owns the value, or None if the value is a `bytes`."""
    per_rank: bool = False
    dense: Dense | None = None


@dataclass
class Flat:
    """A tree that has been taken apart for a save."""

    tree: Tree = None
    types: dict[str, Description] = field(default_factory=dict)
    arrays: list[Live] = field(default_factory=list)
    per_rank: list[str] = field(default_factory=list)
    """The path of each PerRank. It is a list of this process's item, for the ranks to extend."""
    faults: list[tuple[str, str]] = field(default_factory=list)
    tracked: bool = False
    """True if a part of the tree was read from a tracked object."""

    def refuse_faults(self) -> None:
        if self.faults:
            raise Unsupported.at_each("nothing was saved: the tree cannot be stored", self.faults)


class Splitter(Freezer):
    """Classifies one object as an array, a node or a value. Saves and loads share it."""

    def __init__(self) -> None:
        super().__init__()
        self._frameworks: dict[type, Framework | None] = {}
        # Contexts have freezers of their own: a type that only a context names is not described.
        self._contexts, self._static_contexts = Freezer(), StaticFreezer()
        self._contexts.classes = self._static_contexts.classes = self.classes

    def framework_for(self, cls: type) -> Framework | None:
        if cls not in self._frameworks:
            self._frameworks[cls] = framework_for(cls)
        return self._frameworks[cls]

    def node_codec(self, value: Any) -> NodeCodec | None:
        framework = self.framework_for(type(value))
        codec = framework.special(value) if framework else self.codec_for(type(value))
        return codec if isinstance(codec, NodeCodec) else None

    def node(self, codec: NodeCodec, parts: Parts) -> Node:
        """Make the class-free node, with the Python objects still as its children."""
        self.describe(codec.name, codec.description)
        keys = parts.keys
        if keys is not None and not all(type(key) is str for key in keys):
            if parts.named:
                raise Unsupported("the names of its attributes must be strings")
            keys = [self.freeze(key) for key in keys]
            check_keys(keys)
        elif keys is not None and codec.description.kind == "custom":
            check_keys(keys)
        return Node(codec.name, parts.children, keys, parts.named, self._context(codec, parts))

    def abstract_keys(self, state_dict: Any) -> list[str]:
        """List the keys of the arrays that could be saved, though they have no values."""
        frameworks = {cls: self.framework_for(cls) for cls in set(map(type, state_dict.values()))}
        return [
            key
            for key, value in state_dict.items()
            if (framework := frameworks[type(value)])
            and framework.is_abstract(value)
            and framework.special(value)
        ]

    def _context(self, codec: NodeCodec, parts: Parts) -> Json:
        if codec.dump_context:
            return codec.dump_context(parts.context)
        if codec.name in BUILT_IN or codec.description.kind != "custom":
            return parts.context
        freezer = self._static_contexts if codec.static_fields else self._contexts
        return encode_context(parts.context, freezer)


class _Flattener(Splitter):
    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self.flat = Flat(types=self.types)
        self._limits = limits
        self._count = 1
        self._parents: list[Node] = []
        self._open: set[int] = set()
        self._tied: dict[tuple[Hashable, bool], list[Live]] = {}
        self._forms: dict[Form, Form] = {}  # Many arrays have equal forms, which can share one.
        self._per_rank = False
        self._by_address: dict[int, Live | None] = {}
        self._dense: dict[type, Any] = {
            cls: adapter.framework
            for adapter in adapters.in_use()
            if hasattr(adapter.framework, "dense")
            for cls in cast(DenseArrays, adapter.framework).dense_classes
            if not registry.by_class(cls)
        }

    def visit(self, value: Any, known: bool = False, static: bool = False) -> Tree:
        """Flatten one value.

        Within a node of a known class (`known`), a function is left for a template to supply.
        Within a static field (`static`), so is any value that cannot be stored.
        """
        cls = type(value)
        if cls in self._dense and (dense := (framework := self._dense[cls]).dense(value)):
            return self._dense_array(
                Live(dense.form, value, framework, self._per_rank, dense), dense
            )
        if cls in NATIVE:
            if cls is bytes and len(value) >= SMALL_LEAF:
                return self._keep(Live(Form("uint8", (len(value),), "bytes"), value, None))
            return value
        try:
            while type(value) is Tracked:
                value, self.flat.tracked = value.read(), True
            if type(value) is not cls and type(value) in self._dense:
                return self.visit(value, known, static)
            cls = type(value)
            codec = self.node_codec(value) if cls not in (PerRank, Opaque) else None
            if codec is None and (framework := self.framework_for(cls)):
                return self._array(value, framework)
            node = self._node(value, codec)
            if node is None:
                return self.freeze(value, functions=known)
            self._count += len(node.children)
            if id(value) in self._open:
                raise Unsupported(f"this {cls.__name__} holds itself; a tree has no cycles")
            if len(self._parents) >= self._limits.depth:
                raise TooLarge(f"the tree nests deeper than {self._limits.depth} levels")
            check_key_lengths(node.keys, self._limits)
            if self._count > self._limits.nodes:
                raise TooLarge(f"the tree has more than {self._limits.nodes} nodes and leaves")
        except TooLarge as error:
            raise TooLarge.at(path_below(self._parents), str(error)) from None
        except InvalidInput as error:
            if static:
                return stand_in(value)
            self.flat.faults.append((path_below(self._parents), str(error)))
            return None
        fields = codec.static_fields(value) if codec and codec.static_fields else ()
        return self._descend(value, node, known or node.type not in BUILT_IN, static, fields)

    def _node(self, value: Any, codec: NodeCodec | None) -> Node | None:
        if is_state_dict(value) and (absent := self.abstract_keys(value)):
            raise Unsupported(
                f"this state dict lacks the weights {absent[0]!r}, which are on the meta device; "
                "if the model is offloaded, save treevault.attrs.track(model), which reads them"
            )
        if codec is not None:
            return self.node(codec, codec.split(value))
        if type(value) is PerRank:
            if self._per_rank:
                raise Unsupported("a PerRank cannot be inside another")
            return Node(LIST, [value.tree])
        if type(value) is Opaque and isinstance(value.stored, Node):
            for name, description in value.descriptions.items():
                self.describe(name, description)
            return replace(value.stored)
        return None

    def _descend(
        self, value: Any, node: Node, known: bool, static: bool, static_fields: Collection[Any]
    ) -> Node:
        children, node.children = node.children, []
        outer = self._per_rank
        if type(value) is PerRank:
            self.flat.per_rank.append(path_below(self._parents))
            self._per_rank = True
        self._open.add(id(value))
        self._parents.append(node)
        for child in children:
            is_static = static or bool(
                static_fields and node.keys and node.keys[len(node.children)] in static_fields
            )
            node.children.append(self.visit(child, known, is_static))
        self._parents.pop()
        self._open.remove(id(value))
        self._per_rank = outer
        return node

    def _array(self, value: Any, framework: Framework) -> Live:
        form = framework.form(value)
        form = self._forms.setdefault(form, form)
        if framework.is_abstract(value):
            raise Unsupported(f"this {type(value).__name__} has no values to save")
        if self._per_rank and framework.spans_processes(value):
            raise Unsupported("an array that is sharded over processes cannot be per-rank")
        return self._tie(Live(form, value, framework, self._per_rank))

    def _dense_array(self, live: Live, dense: Dense) -> Live:
        """Keep an ordinary array. Only arrays at one address are checked for being tied."""
        address = dense.address_of(live.value)
        if (first := self._by_address.setdefault(address, live)) is live:
            self.flat.arrays.append(live)
            return live
        if first:
            self._twins(first).append(first)
            self._by_address[address] = None
        return self._tie(live)

    def _twins(self, live: Live) -> list[Live]:
        identity = live.framework.identity(live.value) if live.framework else None
        return [] if identity is None else self._tied.setdefault((identity, live.per_rank), [])

    def _tie(self, live: Live) -> Live:
        """Keep the array, unless it is an array that was met before."""
        twins = self._twins(live)
        for twin in twins:
            if twin.form._replace(memory=None) == live.form:
                return twin
        if twins:
            if twins[0].form.memory is None:
                twins[0].form = twins[0].form._replace(memory=len(self.flat.arrays))
            live.form = live.form._replace(memory=twins[0].form.memory)
        twins.append(self._keep(live))
        return live

    def _keep(self, live: Live) -> Live:
        live.per_rank = self._per_rank
        self.flat.arrays.append(live)
        return live


def flatten(tree: Any, limits: Limits = DEFAULT_LIMITS) -> Flat:
    """Take a tree apart. A tree past a limit raises TooLarge; the result lists all other faults."""
    flattener = _Flattener(limits)
    with together(tree):
        flattener.flat.tree = flattener.visit(tree)
    return flattener.flat


def flatten_static(value: Any) -> Tree:
    """Give the tree that a save would store for the value of a static field."""
    return value if type(value) in NATIVE else _Flattener(UNLIMITED).visit(value, True, True)


def classes_in(template: Any) -> dict[str, type]:
    """Collect the classes of a template's nodes, keys and values, by type name."""
    flattener = _Flattener(replace(DEFAULT_LIMITS, key_length=UNLIMITED.key_length))
    flattener.visit(template)
    return flattener.classes
