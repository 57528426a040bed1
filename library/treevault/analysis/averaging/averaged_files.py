"""The files of an average: safetensors are averaged, and configs have to agree."""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import NamedTuple

from treevault.analysis.averaging.kinds import comes_from_last, why_not_averaged
from treevault.analysis.averaging.mean import mean
from treevault.analysis.averaging.settings import difference
from treevault.analysis.batches import is_inexact
from treevault.analysis.file_tensors import PIECE, read_bytes, tensors_in
from treevault.transfer.files import without
from treevault.transfer.reader import Reader
from treevault.transfer.sources import Source, bytes_of
from treevault.transfer.writer import Writer
from treevault_schemas.errors import InvalidInput
from treevault_schemas.json.strict import parse_json
from treevault_schemas.limits import MiB
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype

_RECORDS = (
    *("*.md", "*.log", "*.png", "*.jpg", "*.tfevents.*", "*_results.json", "*_results.csv"),
    *("trainer_state.json", "training_args.*", "latest"),
)
"""Files that tell how a model was trained, and that no loader of the model reads."""
_LARGEST_CONFIG = 4 * MiB


class _Span(NamedTuple):
    """A stretch of the averaged file, and where it starts in each checkpoint's file."""

    starts: tuple[int, ...]
    size: int
    dtype: str | None
    """The dtype to average in, or None to copy the last checkpoint's bytes."""


class AveragedFiles:
    """Checks the files of all checkpoints when it is made, and lists those at fault in `faults`."""

    def __init__(self, readers: Sequence[Reader], exclude: Sequence[str]) -> None:
        self._readers = readers
        self._spans: dict[str, list[_Span]] = {}
        self.faults: list[tuple[str, str]] = []
        names = without(sorted({n for reader in readers for n in reader.content.files}), exclude)
        self._kept = [name for name in names if name in readers[-1].content.files]
        for name in names:
            if not any(fnmatchcase(name.rpartition("/")[2], record) for record in _RECORDS):
                try:
                    self._check(name)
                except InvalidInput as error:
                    self.faults.append((name, str(error)))

    def write(self, writer: Writer, weights: Sequence[float]) -> dict[str, Array]:
        def buffers(name: str) -> Iterator[memoryview]:
            for span in self._spans[name]:
                for read in self._pieces(name, span):
                    if span.dtype is None:
                        yield bytes_of(read(-1))
                    else:
                        yield bytes_of(mean(map(read, range(len(weights))), weights, span.dtype))

        files = {name: self._readers[-1].content.files[name] for name in self._kept}
        return files | {n: writer.array(files[n].form, Source(buffers(n))) for n in self._spans}

    def _check(self, name: str) -> None:
        for reader in self._readers:
            if name not in reader.content.files:
                raise InvalidInput(f"{reader.checkpoint.ref} lacks this file")
        files = [reader.content.files[name] for reader in self._readers]
        if all(map(files[-1].same_bytes, files)):
            return
        if name.endswith(".safetensors"):
            self._spans[name] = self._plan(name)
        elif name.endswith(".json") and max(file.form.nbytes for file in files) <= _LARGEST_CONFIG:
            texts = (read_bytes(reader, name, 0, _LARGEST_CONFIG) for reader in self._readers)
            if found := difference(parse_json(text.tobytes(), name, nan=True) for text in texts):
                raise InvalidInput(found)
        else:
            raise InvalidInput("this file differs, and cannot be averaged")

    def _plan(self, name: str) -> list[_Span]:
        """Cover the last checkpoint's file with spans. Tensors that lie side by side share one."""
        tables = [tensors_in(reader, name) for reader in self._readers]
        for table in tables:
            for key in sorted(table.keys() | tables[-1].keys()):
                if len({key in each and each[key].form[:2] for each in (table, tables[-1])}) > 1:
                    raise InvalidInput(f"its tensor {key!r} is missing in one, or has another form")
        header = min((tensor.start for tensor in tables[-1].values()), default=0)
        spans = [_Span((0,) * len(tables), header, None)]
        for key, (start, end, _, form) in tables[-1].items():
            span = _Span(tuple(table[key].start for table in tables), end - start, None)
            if comes_from_last(f"[{key!r}]", form):
                pass
            elif is_inexact(form) and numpy_dtype(form.dtype).itemsize > 1:
                span = span._replace(dtype=form.dtype)
            elif self._varies(name, span):
                raise InvalidInput(f"its tensor {key!r}: {why_not_averaged(form)}")
            last = spans[-1]
            if (tuple(at + last.size for at in last.starts), last.dtype) == span[::2]:
                spans[-1] = last._replace(size=last.size + span.size)
            else:
                spans.append(span)
        return spans

    def _varies(self, name: str, span: _Span) -> bool:
        return any(
            (one != other).any()
            for read in self._pieces(name, span)
            for one, other in pairwise(map(read, range(len(self._readers))))
        )

    def _pieces(self, name: str, span: _Span) -> Iterator[Callable[[int], NDArray]]:
        """For each piece of a span, yield a function that reads it from one checkpoint."""
        for at in range(0, span.size, PIECE):

            def read(side: int, at: int = at) -> NDArray:
                start, size = span.starts[side] + at, min(PIECE, span.size - at)
                return read_bytes(self._readers[side], name, start, size)

            yield read
