"""Arrays that have not been read, as `load(lazy=True)` gives them.

To a save they are one more framework's arrays, whose bytes come from their checkpoint.
"""

from collections.abc import Hashable, Iterator
from math import prod
from typing import Any, NamedTuple, NoReturn, Protocol

from treevault.objects.adapters import adapter, framework_named
from treevault.objects.codecs import Adapter, Shards
from treevault.objects.partition import PartitionSpec
from treevault.transfer.sources import Source
from treevault_schemas.errors import Unsupported
from treevault_schemas.tree.arrays import Array, Form, Shape, Sharded
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype


class OpenArrays(Protocol):
    """The arrays of an open checkpoint, numbered in the tree's order."""

    arrays: list[Array]

    def form(self, number: int) -> Form: ...

    def check_open(self) -> None: ...

    def read(self, number: int, index: Any) -> Any: ...

    def read_numpy(self, number: int) -> NDArray: ...

    def capture(self, number: int) -> Source | Shards: ...


class SavedSharding(NamedTuple):
    """How an array was spread over devices when it was saved."""

    mesh: dict[str, int]
    spec: PartitionSpec


class LazyArray:
    """A stored array that is read only when it is indexed.

    It takes NumPy's indexing, reads and verifies the chunks that hold the selected items, and gives
    an array of the framework that saved it. `[...]` and `np.asarray` read all of it.

    >>> weights = vault.load("gpt2@100", lazy=True)["model"]["w"]
    >>> weights
    LazyArray(float32[2, 3], numpy)
    >>> weights[0, 1:]
    array([100., 100.], dtype=float32)
    """

    __slots__ = ("_number", "_opened")

    def __init__(self, opened: OpenArrays, number: int) -> None:
        self._opened, self._number = opened, number

    @property
    def shape(self) -> Shape:
        return stored(self).form.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the array in its saved dtype, before any compression."""
        return stored(self).form.nbytes

    @property
    def dtype(self) -> Any:
        """The dtype as the array's framework has it, such as `torch.bfloat16`."""
        name, _, framework, *_ = self._opened.form(self._number)
        return numpy_dtype(name) if framework == "bytes" else adapter(framework).dtype_named(name)

    @property
    def sharding(self) -> SavedSharding | None:
        """The mesh and the spec that the array was saved with, or None if it had no mesh."""
        data = stored(self).data
        if not (isinstance(data, Sharded) and data.mesh):
            return None
        return SavedSharding(dict(data.mesh), PartitionSpec(*(axes or None for axes in data.spec)))

    def __getitem__(self, index: Any) -> Any:
        return self._opened.read(self._number, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError("a lazy array cannot change; read it with [...], and put that in the tree")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        framework_named("numpy").check(stored(self).form, None, None)
        values = self._opened.read_numpy(self._number)
        return values if dtype is None else values.astype(dtype, copy=False)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __bool__(self) -> NoReturn:
        raise TypeError("a lazy array has no truth value; read it with [...] first")

    def __eq__(self, other: object) -> NoReturn:
        # Python would compare identities, and call two arrays with equal values different.
        raise TypeError("a lazy array cannot be compared; read it with [...], or use vault.diff")

    __hash__ = object.__hash__

    def __iter__(self) -> Iterator[Any]:
        yield from self[...]  # Row by row, each row would cost a whole chunk.

    def __copy__(self) -> "LazyArray":
        return self

    def __deepcopy__(self, memo: object) -> "LazyArray":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a lazy array cannot be pickled; read it with [...] first")

    def __repr__(self) -> str:
        form, sharding = self._opened.form(self._number), self.sharding
        over = f", {sharding.spec} over {sharding.mesh}" if sharding else ""
        return f"LazyArray({form}, {form.framework}{over})"


def stored(lazy: LazyArray) -> Array:
    return lazy._opened.arrays[lazy._number]


def is_from(lazy: LazyArray, opened: OpenArrays) -> bool:
    return lazy._opened is opened


class LazyArrays:
    """The `Framework` of lazy arrays. A form names the stored framework, which does the rest."""

    def owns(self, cls: type) -> bool:
        return cls is LazyArray

    def special(self, value: LazyArray) -> None:
        return None

    def form(self, value: LazyArray, attributes: bool = True) -> Form:
        value._opened.check_open()
        return value._opened.form(value._number)

    def is_abstract(self, value: LazyArray) -> bool:
        return False

    def identity(self, value: LazyArray) -> Hashable:
        return id(value)

    def capture(self, value: LazyArray, replicas: bool = False) -> Source | Shards:
        return value._opened.capture(value._number)

    def spans_processes(self, value: LazyArray) -> bool:
        return False

    def is_writable(self, value: LazyArray) -> bool:
        return False

    def _never(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported("a lazy array has no memory of its own")

    placement = check = allocate = overwrite = alias = _never


ADAPTER = Adapter(framework=LazyArrays())
