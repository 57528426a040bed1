"""The three ways in which a class is saved: as a node, as a value, or as an array."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from treevault.ranks.board import Job
from treevault.transfer.boxes import Selection
from treevault.transfer.plan import Sink
from treevault.transfer.sources import Source
from treevault_schemas.tree.arrays import Form, Shape, Sharded
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype
from treevault_schemas.tree.nodes import Tree
from treevault_schemas.tree.scalars import Json, Scalar
from treevault_schemas.tree.types import Description

Thaw: TypeAlias = Callable[[Scalar], Any]


class Parts(NamedTuple):
    """One level of a container, still as Python objects. The fields are those of a Node."""

    children: list[Any]
    keys: Sequence[Any] | None = None
    named: bool = False
    context: Any = None

    @classmethod
    def of(cls, items: Mapping[Any, Any], named: bool = False, context: Any = None) -> "Parts":
        return cls(list(items.values()), list(items), named, context)

    def items(self) -> dict[Any, Any]:
        return dict(zip(self.keys or (), self.children, strict=True))


@dataclass(frozen=True)
class NodeCodec:
    """How a class is saved as a node: a container whose children are saved in turn."""

    cls: type
    name: str
    description: Description
    split: Callable[[Any], Parts]
    """Takes an instance apart. Raises Unsupported for one that could not be built again."""
    build: Callable[[Parts], Any]
    assign: Callable[[Any, Parts], object] | None = None
    """Puts new children into an existing instance. None for an immutable class."""
    dump_context: Callable[[Any], Json] | None = None
    load_context: Callable[[Json, Thaw], Any] | None = None
    """With `dump_context`, replaces the usual `encode_context` and `decode_context`."""
    adopt: Callable[[Any, Any, bool], Any] | None = None
    """Set for a node that users think of as one value, such as a sparse tensor or a generator.
    Such a node loads as it was saved, and a template must have the same context.
    `adopt(template, loaded, in_place)` then returns the value that the user gets."""
    context_from: Literal["saved", "template", "both"] = "saved"
    """Whose context a load with a template gives. With "both" the two must be equal, and the
    children are the parts of one array, which no option may leave out or convert."""
    settings: Callable[[Any], Collection[Any]] | None = None
    """Lists the keys of the children that stay the template's, such as a model's mode."""
    keeps_identity: bool = False
    """True if an instance that a template holds in two places is also shared in the result."""
    static_fields: Callable[[Any], Collection[Any]] | None = None
    """Set for a node of JAX's. Lists the keys of the children that JAX takes for static. Those
    children and the context stay the template's in a load, and need not be storable."""
    stores_only_arrays: bool = False
    """True if the class's own library stores None for leaves that are no arrays, like equinox."""


@dataclass(frozen=True)
class ValueCodec:
    """How a class is saved as a value: a leaf without arrays, which can also be a key."""

    cls: type
    name: str
    to_data: Callable[[Any], Any]
    """Turns an instance into anything that `freeze` takes."""
    from_data: Callable[[Any], Any]
    description: Description = Description("value")  # noqa: RUF009


Codec: TypeAlias = NodeCodec | ValueCodec


class Shards(NamedTuple):
    """This process's share of a sharded array: (start, shape, source) for each shard."""

    layout: Sharded
    held: Sequence[tuple[Shape, Shape, Source]]


class Destination(NamedTuple):
    """Memory for an array that is about to be read."""

    parts: Sequence[tuple[NDArray | Sink, Selection | None]]
    """Where each selection goes; None selects all."""
    finish: Callable[[], Any]
    """Called once the parts are filled. Returns the array."""
    staged: int = 0
    """How many bytes `finish` frees."""


class Region(NamedTuple):
    """Where the items of an array lie. The address and the strides are in bytes."""

    device: str
    address: int
    strides: tuple[int, ...]
    conjugate: bool = False
    negative: bool = False
    """These two say that the memory holds the conjugates, or the negatives, of the values."""


class Framework(Protocol):
    """The arrays of NumPy, torch or JAX."""

    def owns(self, cls: type) -> bool:
        """Tell whether instances of the class are this framework's arrays."""

    def special(self, value: Any) -> NodeCodec | None:
        """Return the codec of an instance that is more than a dense array, such as a sparse one."""

    def form(self, value: Any, attributes: bool = True) -> Form:
        """Describe an array, concrete or abstract, or raise Unsupported.

        With `attributes=False`, Python attributes on the array are neither checked nor listed.
        """

    def is_abstract(self, value: Any) -> bool:
        """Tell whether the array has a shape and a dtype but no values."""

    def identity(self, value: Any) -> Hashable | None:
        """Return a key that is equal for tied arrays, or None for one that is tied to nothing."""

    def capture(self, value: Any, replicas: bool = False) -> Source | Shards:
        """Return the source of the array's bytes, or this process's shards of it.

        Of a shard that several processes hold, only the first returns it, unless `replicas` is set.
        """

    def spans_processes(self, value: Any) -> bool:
        """Tell whether other processes hold parts or replicas of the array."""

    def placement(self, like: Any) -> Hashable:
        """Return a key that is equal for arrays which are spread over devices in the same way."""

    def check(self, form: Form, like: Any, device: Any) -> None:
        """Raise Unsupported if `allocate` could not make an array of exactly this form."""

    def allocate(self, form: Form, like: Any, device: Any) -> Destination:
        """Allocate a new array, on the devices of the template array `like` if there is one."""

    def is_writable(self, value: Any) -> bool:
        """Tell whether a load can write into the array. If not, the load replaces the array."""

    def overwrite(self, value: Any) -> Destination:
        """Return the array's own memory, for a load to fill."""

    def alias(self, value: Any, form: Form) -> Any:
        """Return an array on the same memory as `value`, with the flags of `form`."""


class LoadRules(NamedTuple):
    """The options of a load that bear on a tracked object."""

    in_place: bool
    missing: str
    extra: str
    cast: bool
    transforms: Callable[[str, Any], bool] | None = None
    """Offers an array, with its path below the object, to `transform=`. True if it is supplied."""


class UnpairedKeys(NamedTuple):
    """The keys that only an object had, and only its saved state, as it found while loading."""

    missing: Sequence[str]
    extra: Sequence[str]
    none_loaded: bool


class StateTemplate(NamedTuple):
    """How a saved `state_dict` goes back into one object."""

    template: Any
    load: Callable[[Any], object]
    """Gives the object its state. May return UnpairedKeys."""
    faults: Sequence[tuple[str, str]] = ()
    """(path below the object, cause) for each misfit that the template cannot show."""
    arrange: Callable[[Any], Any] = lambda filled: filled
    """Turns the filled template into the object's state, which `load` takes and `like=` returns."""


class Zeros(NamedTuple):
    """How a framework makes arrays of zeros."""

    arrays: type | tuple[type, ...]
    """The base classes of the framework's arrays, which include JAX's tracers."""
    like: Callable[[Any], Any]
    of_form: Callable[[Form], Any]


@dataclass(frozen=True)
class Adapter:
    """What one library adds. Each function returns None for what it does not know."""

    codecs: Sequence[Codec] = ()
    framework: Framework | None = None
    zeros: Zeros | None = None
    specials: Sequence[NodeCodec] = ()
    """The codecs that `Framework.special` returns."""
    classes: Mapping[str, type] = field(default_factory=dict)
    """Classes that can stand in a tree themselves, such as scalar types."""
    function_classes: tuple[type, ...] = ()
    """Classes whose instances belong to the program, as functions do, and leave stand-ins."""
    name_of: Callable[[type], str | None] = lambda cls: None
    class_named: Callable[[str], type | None] = lambda name: None
    codec_for: Callable[[type, str], Codec | None] = lambda cls, name: None
    """Makes a codec for a class that has no other, given the name that the class goes by."""
    refine: Callable[[NodeCodec], NodeCodec] = lambda codec: codec
    """Adds what the library knows of a class to the codec that was found for it."""
    dtype_named: Callable[[str], Any] = numpy_dtype
    """Gives the framework's own dtype for a stored dtype's name."""
    region_of: Callable[[Any], Region | None] = lambda array: None
    """Locates one of the framework's writable arrays."""
    state_of: Callable[[Any], Any] = lambda obj: None
    """Reads a tracked object whose `state_dict()` does not give all of its state."""
    live_arrays_of: Callable[[Any], Any] = lambda obj: None
    """Gives `Tracked.live_arrays` for a tracked object."""
    state_template: Callable[[Any, Tree, LoadRules], StateTemplate | None] = lambda *_: None
    global_rng: Mapping[str, tuple[Callable[[], Any], Callable[[Any], object]]] = field(
        default_factory=dict
    )
    """How to get and to set the state of each global generator."""
    is_split: Callable[[Any], bool] = lambda obj: False
    """True for a tracked object whose state is spread over the ranks, though its arrays are not."""
    buffers_of: Callable[[Any], Sequence[Any]] = lambda obj: ()
    """Lists the arrays of a tracked object in which its replicas on other ranks may differ."""
    job: Callable[[Any], Job | None] = lambda process_group: None
    """Gives this process's place in a process group or, for None, in a job of several processes."""
