"""`transform=`: the user's function supplies arrays of the template, from the lazy checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from treevault.adapters.lazy import LazyArray, is_from, stored
from treevault.loading.lazy import OpenCheckpoint
from treevault.loading.match_leaf import LeafMatcher
from treevault.loading.pending import Computed
from treevault.loading.rebuild import Plan, Rebuilder, constant
from treevault.loading.unpaired import Unpaired
from treevault.objects.codecs import Framework, Shards
from treevault.objects.flatten import Splitter
from treevault.transfer.boxes import view
from treevault.transfer.reader import Reader
from treevault.transfer.sources import Source, bytes_of
from treevault_schemas.errors import InvalidInput, TreeMismatch, Unsupported
from treevault_schemas.limits import MiB
from treevault_schemas.tree.arrays import Shape
from treevault_schemas.tree.dtypes import DType, NDArray, numpy_dtype
from treevault_schemas.tree.nodes import Node, Tree, leaves
from treevault_schemas.tree.paths import entry

HELD_BYTES = 256 * MiB
"""So many bytes of results wait until the whole template is checked. More are written at once."""


class TransformFailed(Exception):
    """Carries the function's own exception past the handlers that collect a load's faults."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Transformer:
    """Asks the function once for each array of the template, and plans what it returns."""

    def __init__(self, reader: Reader, rebuilder: Rebuilder, root: str, saved: Tree) -> None:
        assert rebuilder.options.transform
        self._function: Callable[..., Any] = rebuilder.options.transform
        self._rebuilder, self._root, self._splitter = rebuilder, root, Splitter()
        self._opened = OpenCheckpoint(reader, rebuilder.options, owns_reader=False)
        self._tree = self._opened.tree(saved)
        self._plans: dict[str, Plan | None] = {}
        self._left_over: list[tuple[str, Tree, bool]] = []
        self._held = 0

    def plan(self, path: str, target: Any, leaf_matcher: LeafMatcher) -> Plan | None:
        """Return None for the usual match, and for a target that is no plain array."""
        if path not in self._plans:
            framework = self._splitter.framework_for(type(target))
            if framework is None or not _is_plain(target, framework):
                return None
            try:
                self._plans[path] = self._ask(path, target, framework, leaf_matcher)
            except InvalidInput as error:
                self._plans[path] = self._rebuilder.fault(path, error)
        return self._plans[path]

    def left_over(self, path: str, saved: Tree, template_is_empty: bool = False) -> None:
        """Note a saved subtree without a place in the template. The function may yet read it."""
        self._left_over.append((path, saved, template_is_empty))

    @contextmanager
    def at_work(self, unpaired: Unpaired) -> Iterator[None]:
        """Wraps the walk over the template. Left-overs that nothing read are then reported."""

        def report(path: str, saved: Tree, template_is_empty: bool) -> None:
            if self._opened.used.isdisjoint(leaves(saved)):
                unpaired.only_in_checkpoint(path, saved, template_is_empty)
            elif type(saved) is Node:
                for index, child in enumerate(saved.children):
                    if child is not None:
                        report(path + entry(saved, index), child, False)

        try:
            yield
        finally:
            self._opened.close("the load that they were passed to has ended")
        for place in self._left_over:
            report(*place)

    def _ask(
        self, path: str, target: Any, framework: Framework, leaf_matcher: LeafMatcher
    ) -> Plan | None:
        try:
            result = self._function(path.removeprefix(self._root), self._tree, target)
        except Exception as error:
            error.add_note(f"transform= raised this for {path}")
            raise TransformFailed(error) from None
        if result is None or (result is target and not framework.is_abstract(target)):
            return None if result is None else constant(target)
        if type(result) is LazyArray and is_from(result, self._opened):
            self._opened.used.add(stored(result))  # It is read straight into the target, later.
            return leaf_matcher.array(stored(result), target, framework, path)
        computed = self._computed(result)
        plan = leaf_matcher.array(computed, target, framework, path)
        self._held += computed.values.nbytes
        if self._held > HELD_BYTES:
            self._held = 0
            self._rebuilder.pending.free_computed(write=not self._rebuilder.faults)
        return plan

    def _computed(self, result: Any) -> Computed:
        """Copy the result to the host, since it may be a view of a target that will change."""
        framework = self._splitter.framework_for(type(result))
        if framework is None or framework.special(result) or framework.is_abstract(result):
            raise TreeMismatch(
                f"transform= must return a dense array or None, not this {type(result).__name__}"
            )
        if framework.spans_processes(result):
            raise TreeMismatch("transform= must return the whole array; each rank takes its shard")
        form, captured = framework.form(result, attributes=False), framework.capture(result)
        dtype = numpy_dtype(form.dtype)
        if not isinstance(captured, Shards):
            return Computed(form, _gathered(captured, form.shape, dtype))
        values = np.empty(form.shape, dtype)
        for start, shape, source in captured.held:
            index = (slice(at, at + size) for at, size in zip(start, shape, strict=True))
            view(values, index)[...] = _gathered(source, shape, dtype)
        return Computed(form, values)


def _is_plain(target: Any, framework: Framework) -> bool:
    """Tell a dense array, or a template for one, from a PRNG key or a sparse tensor."""
    if not framework.special(target):
        return True
    with suppress(Unsupported):
        return framework.is_abstract(target) and bool(framework.form(target, attributes=False))
    return False


def _gathered(source: Source, shape: Shape, dtype: DType) -> NDArray:
    values, done = np.empty(shape, dtype), 0
    for buffer in source.buffers:
        bytes_of(values)[done : done + len(buffer)] = buffer
        done += len(buffer)
    return values
