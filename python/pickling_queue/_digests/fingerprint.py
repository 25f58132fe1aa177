"""Fingerprints.

The name `described`, and what it is given, are part of every digest that covers them.
"""

from __future__ import annotations

import pickle
from typing import Any

from .._adapters import derives_from
from .._errors import FileError
from .._files.storer import store_plain
from .._pickling.reducers import Table
from .._stored import stored
from . import code
from .canonical import CanonicalStorer
from .libraries import LIBRARY_TYPES, is_mark, unmarked


@stored
def fingerprint(obj: object, *, keep_order: bool = False, reducers: Table | None = None) -> str:
    """Returns a digest that equal values share, in any process, as 64 hexadecimal digits.

    It does not depend on the order of dicts and sets, on object identity, or on an array's layout.
    Your own functions and classes count by their code and the values that it uses.

    Args:
        obj: The value.
        keep_order: Whether the order of dicts counts.
        reducers: A dict from types, or their full names, to reducers. See `Queue.register`.

    Raises:
        TypeError: Something in it, such as a lock, cannot be covered. Give that a reducer.

    >>> pq.fingerprint({"a": 1, "b": 2}) == pq.fingerprint({"b": 2, "a": 1})
    True
    """
    try:
        pickled = None if reducers else store_plain(obj)
        return (pickled or _Describer(reducers).store(obj)).fingerprint(keep_order)
    except (TypeError, AttributeError, pickle.PicklingError, RecursionError, FileError) as error:
        raise TypeError(f"cannot fingerprint this {type(obj).__name__}: {error}") from error


@stored
def described(kind: str) -> None:
    """Stands for something that is known by a description, which is its state."""


class _Describer(CanonicalStorer):
    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if derives_from(kind, "torch._dynamo.eval_frame", "OptimizedModule"):
            return self._as(obj._orig_mod)
        if (original := code.uncompiled(obj)) is not obj:
            return self._as(original)
        if derives_from(kind, "torch", "Tensor") and any(map(is_mark, vars(obj))):
            twin = kind._make_subclass(kind, obj.detach(), obj.requires_grad)
            vars(twin).update(unmarked(vars(obj)))
            return self._as(twin)
        for base in kind.__mro__:
            describe = LIBRARY_TYPES.get((base.__module__.partition(".")[0], base.__name__))
            if describe:
                return described, (base.__name__,), describe(obj)
        if (description := code.describe(obj)) is not None:
            return described, description[:1], description[1:]
        return super().reduce(obj)

    def _as(self, original: Any) -> Any:
        """Reduces to what `original` does, even if that goes by name."""
        reduced = self.reducer_override(original)
        return original.__reduce_ex__(5) if reduced is NotImplemented else reduced
