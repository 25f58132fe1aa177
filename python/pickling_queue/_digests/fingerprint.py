"""Fingerprints.

The name `described`, and what it is given, are part of every digest that covers them.
"""

from __future__ import annotations

import copyreg
import pickle
import sys
from typing import Any

from .._adapters import derives_from
from .._errors import FileError
from .._files.storer import store_plain
from .._pickling.reducers import Table
from . import code
from .behaviour import dict_orders, release_behind
from .canonical import CanonicalStorer
from .libraries import LIBRARY_TYPES, is_mark, unmarked
from .origins import is_own, is_own_module


def fingerprint(obj: object, *, keep_order: bool = False, reducers: Table | None = None) -> str:
    """Returns a digest that equal values share, in any process, as 64 hexadecimal digits.

    It does not depend on the order of dicts and sets, on object identity, or on the layout of an
    array, a pandas frame or an Arrow table. Your own functions, classes and modules count by their
    code and the values that it uses, with the order of those dicts. A library's count by their name
    and its release.

    Args:
        obj: The value.
        keep_order: Whether the order of dicts counts.
        reducers: A dict from types, or their full names, to reducers. See `Queue.register`.

    Raises:
        TypeError: Something in it, such as a lock, cannot be covered. Give that a reducer. Or
            a function in it picks code by a name that is known only when it runs.

    >>> pq.fingerprint({"a": 1, "b": 2}) == pq.fingerprint({"b": 2, "a": 1})
    True
    """
    whole, releases = list[str](), set[str]()
    try:
        pickled = None if reducers else store_plain(obj)
        while pickled is None:
            loaded = len(sys.modules)
            pickled = _Describer(reducers, whole, releases).store(obj)
            if whole and len(sys.modules) > loaded:
                pickled = None  # An import may have added to a package that was already described.
        digest = pickled.fingerprint(keep_order)
        return fingerprint(("releases", digest, sorted(releases))) if releases else digest
    except (TypeError, AttributeError, pickle.PicklingError, RecursionError, FileError) as error:
        message = f"cannot fingerprint this {type(obj).__name__}: {error}"
        if whole:
            message += (
                f"; all of {', '.join(dict.fromkeys(whole))} counts, as a module does unless it is "
                "used only as in `module.name`"
            )
        raise TypeError(message) from error


def described(kind: str) -> None:
    """Stands for something that is known by a description, which is its state."""


class _Describer(CanonicalStorer):
    def __init__(self, reducers: Table | None, whole: list[str], releases: set[str]) -> None:
        """Adds to `whole` the name of each of the user's modules that counts in full, and to
        `releases` that of each library whose code is met."""
        super().__init__(reducers)
        self._whole, self._releases = whole, releases

    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if derives_from(kind, "torch._dynamo.eval_frame", "OptimizedModule"):
            return self._as(obj._orig_mod)
        if (original := code.uncompiled(obj)) is not obj:
            return self._as(original)
        if derives_from(kind, "torch", "Tensor") and any(map(is_mark, vars(obj))):
            from .._private.torch import make_subclass

            twin = make_subclass(kind, obj.detach(), obj.requires_grad)
            vars(twin).update(unmarked(vars(obj)))
            return self._as(twin)
        self._releases.update(release_behind(obj))
        for base in kind.__mro__:
            describe = LIBRARY_TYPES.get((base.__module__.partition(".")[0], base.__name__))
            if describe and (parts := describe(obj)) is not NotImplemented:
                return described, (base.__name__,), parts
        if is_own_module(obj):
            self._whole.append(obj.__name__)
        if (description := code.describe(obj)) is not None:
            return described, description[:1], description[1:]
        if callable(obj) and (orders := dict_orders([obj])):
            return described, ("callable",), (*_listed(obj.__reduce_ex__(5)), *orders)
        reduced = super().reduce(obj)
        return _unless_by_name(obj) if reduced is NotImplemented else reduced

    def _as(self, original: Any) -> Any:
        """Reduces to what `original` does, even if that goes by name."""
        reduced = self.reducer_override(original)
        return original.__reduce_ex__(5) if reduced is NotImplemented else reduced


def _listed(reduced: Any) -> list[Any]:
    """Its fourth and fifth parts are iterators."""
    return [list(it) if place in (3, 4) and it else it for place, it in enumerate(reduced)]


def _unless_by_name(obj: Any) -> Any:
    """An object may pickle as its name alone, which would leave out the user's code in it."""
    kind: Any = type(obj)
    is_plain = kind.__reduce__ is object.__reduce__ and kind.__reduce_ex__ is object.__reduce_ex__
    if is_plain or issubclass(kind, type) or kind in copyreg.dispatch_table:
        return NotImplemented
    # Not through `vars`, which would give a partial a `__dict__`, and so another pickle.
    wrapped = getattr(obj, "__wrapped__", None) if callable(obj) else None
    if not (is_own(kind) or is_own(wrapped)):
        return NotImplemented
    if not isinstance(reduced := obj.__reduce_ex__(5), str):
        return reduced
    state = object.__getstate__(obj) if is_own(kind) else wrapped
    return described, ("named object",), (kind, reduced, state)
