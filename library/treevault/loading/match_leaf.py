"""Matching one stored leaf with one leaf of a template: its shape, its dtype and its place."""

from collections.abc import Hashable
from typing import Any, Final

import numpy as np

from treevault.adapters.lazy import LazyArray
from treevault.loading.pending import Computed, Values
from treevault.loading.rebuild import Plan, Rebuilder, constant
from treevault.objects.codecs import Framework
from treevault.objects.flatten import Splitter
from treevault.objects.freezing import NATIVE, is_function
from treevault.objects.lookup import codec_for
from treevault.objects.opaque import Opaque
from treevault.objects.zero import Zero
from treevault_schemas.errors import TreeMismatch
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.dtypes import NUMERIC, NDArray, numpy_dtype
from treevault_schemas.tree.nodes import Node, Tree, form_of, zero_form
from treevault_schemas.tree.scalars import show

ABSENT: Final[Tree] = object()
"""Stands for the saved side of a path that only the template has."""
KEPT: Final[Tree] = object()
"""Stands for the saved side of a part of the template that is no state, and stays as it is."""
TRANSFORM_ADVICE = "transform= can resize, stack, fuse or transpose saved arrays"
_NUMBERS = (bool, int, float, complex)


def summary(tree: Tree) -> str:
    if form := form_of(tree):
        return str(form)
    if type(tree) is Node:
        return tree.type
    return f"{show(tree):.80}"


class LeafMatcher:
    """Plans the leaves of a template. Each method raises an InvalidInput for a misfit."""

    def __init__(self, rebuilder: Rebuilder, in_place: bool) -> None:
        self._rebuilder, self._options, self._in_place = rebuilder, rebuilder.options, in_place
        self._pending = rebuilder.pending
        self._by_memory: dict[Hashable, Plan] = {}

    def array(self, saved: Tree, template: Any, framework: Framework, path: str) -> Plan:
        plan = self._array(saved, template, framework, path)
        if self._in_place or self._options.missing != "keep" or not framework.is_writable(template):
            return plan
        # A file may have a tied weight under one name only. Keeping the template's values under the
        # other name would overwrite the loaded ones in `load_state_dict`.
        memory = framework.identity(template) or object()
        if saved is ABSENT:
            return lambda: self._by_memory.get(memory, plan)()
        self._by_memory.setdefault(memory, plan)
        return plan

    def _array(self, saved: Tree, template: Any, framework: Framework, path: str) -> Plan:
        if saved is ABSENT and self._options.missing != "zeros":
            if self._options.missing == "keep" and framework.is_abstract(template):
                raise TreeMismatch(
                    'only in the template, which has no values to keep; pass missing="zeros"'
                )
            return constant(template)
        overwrite = self._in_place and framework.is_writable(template)
        form = framework.form(template, attributes=not overwrite)
        values = self._values(saved, form)
        if overwrite:
            return self._pending.overwrite(values, form, template, framework, path)
        if isinstance(values, Array) and values.form.framework == form.framework:
            form = form._replace(weak_type=values.form.weak_type)
        converted = self._rebuilder.converted(form)
        like = template if converted is form and type(template) is not LazyArray else None
        return self._pending.new(values, converted, like, _owner(template, framework, form))

    def zero(self, saved: Tree, template: Zero, path: str) -> Plan:
        """Plan the array for a Zero in the template, which gives only a shape and a dtype."""
        if saved is ABSENT and self._options.missing != "zeros":
            return constant(template)
        form = Form(template.dtype, template.shape)
        values = self._values(saved, form)
        if zero_form(saved):
            return constant(template)
        if isinstance(values, Array):
            form = values.form._replace(dtype=form.dtype)
        form = self._rebuilder.converted(form)
        return self._pending.new(values, form, owner=object() if form.framework == "jax" else None)

    def beside(self, saved: Tree, like: Any, framework: Framework) -> Plan:
        """Plan an array of the saved shape and dtype, on the devices that `like` is on."""
        form = form_of(saved)
        assert form is not None
        place = framework.form(like, attributes=False)
        order = place.order if place.shape == form.shape else None
        form = Form(form.dtype, form.shape, place.framework, order, device=place.device)
        return self._pending.new(self._values(saved, form), form, like)

    def in_place_of(self, saved: Array, current: Any, splitter: Splitter) -> Plan | None:
        """Plan an array as it was saved, but on the devices of the array that it will replace.

        Returns None if `current` is no such array."""
        framework = splitter.framework_for(type(current))
        if framework is None or framework.special(current) or framework.is_abstract(current):
            return None
        place = framework.form(current, attributes=False)
        if place.framework != saved.form.framework:
            return None
        like = current if place.shape == saved.form.shape else None
        return self._pending.new(saved, saved.form._replace(device=place.device), like)

    def scalar(self, saved: Tree, template: Any, path: str) -> Plan:
        if saved is ABSENT:
            return constant(template)
        # A stored array fits a scalar if it is a 0-d array for a number, or a long `bytes`.
        cls = type(template)
        if type(saved) is Array:
            fits = (
                cls is bytes
                if saved.form.framework == "bytes"
                else cls in _NUMBERS and not saved.form.shape
            )
        else:
            fits = type(saved) is not Node and (
                cls in NATIVE or isinstance(template, type) or codec_for(cls) is not None
            )
        if not fits and cls is not Opaque:
            raise TreeMismatch(f"saved {summary(saved)}, template {_shown(template)}")
        return self._rebuilder.rebuild(saved, path)

    def _values(self, saved: Tree, wanted: Form) -> Values:
        dtype = numpy_dtype(wanted.dtype)
        if saved is ABSENT:
            return np.zeros((), dtype)
        if type(saved) is Array and saved.form[:2] == wanted[:2]:
            return saved
        is_computed = type(saved) is Computed
        form = saved.form if is_computed else form_of(saved)
        what = f"transform= gave {form}" if is_computed else f"saved {summary(saved)}"
        misfit = f"{what}, template {wanted}"
        if type(saved) in _NUMBERS and not wanted.shape and wanted.dtype in NUMERIC:
            return self._number(saved, wanted, misfit)
        if form is None or form.shape != wanted.shape:
            can_convert = form is not None and not self._options.transform
            raise TreeMismatch(f"{misfit}; {TRANSFORM_ADVICE}" if can_convert else misfit)
        if form.dtype != wanted.dtype:
            if not _can_cast(form.dtype, wanted.dtype):
                raise TreeMismatch(misfit)
            if not self._options.cast:
                raise TreeMismatch(f"{misfit}; pass cast=True to convert it")
        if is_computed:
            with np.errstate(all="ignore"):
                return saved.values.astype(dtype, copy=False)  # type: ignore[no-any-return]
        return saved if type(saved) is Array else np.zeros((), dtype)

    def _number(self, saved: Any, wanted: Form, misfit: str) -> NDArray:
        try:
            with np.errstate(all="ignore"):
                item = np.array(saved, NUMERIC[wanted.dtype])
        except (OverflowError, TypeError, ValueError):
            raise TreeMismatch(misfit) from None
        if item.item() != saved and saved == saved and not self._options.cast:
            raise TreeMismatch(f"{misfit}; pass cast=True to round it")
        return item


def _owner(template: Any, framework: Framework, form: Form) -> Hashable:
    """Return a key such that only arrays with equal keys may share memory.

    Arrays are shared only where the template's are. An abstract one shows no ties, so it gets the
    saved ones, except in JAX, which cannot donate one buffer twice.
    """
    if framework.is_abstract(template):
        return object() if form.framework == "jax" else None
    return id(template) if form.framework == "jax" else framework.identity(template) or id(template)


def _shown(template: Any) -> str:
    if type(template) in NATIVE:
        return f"{template!r:.80}"
    if is_function(template):
        return "a function"
    hint = "; pass treevault.attrs.track(it)" if hasattr(template, "load_state_dict") else ""
    return type(template).__name__ + hint


def _can_cast(stored: str, wanted: str) -> bool:
    if (
        stored not in NUMERIC
        or wanted not in NUMERIC
        or ("complex" in stored and "complex" not in wanted)
    ):
        return False
    return bool(np.can_cast(NUMERIC[stored], NUMERIC[wanted], "unsafe"))
