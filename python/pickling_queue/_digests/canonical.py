"""Pickles that equal values share."""

from types import FunctionType
from typing import Any

from .._files.storer import Storer
from .._pickling.reducers import Table
from .renames import released_name


def dumps(
    obj: object, *, canonical: bool = False, keep_order: bool = False, reducers: Table | None = None
) -> bytes:
    """Returns a pickle that `pickle.loads` reads. Functions and classes are written by name.

    Args:
        obj: Anything that can be pickled.
        canonical: Whether equal values must give the same bytes.
        keep_order: Whether the order of dicts then counts.
        reducers: A dict from types, or their full names, to reducers. See `Queue.register`.

    Raises:
        FileError: It nests too deeply, or its canonical form would be too large.

    Whatever pickling raises comes through too.

    >>> pq.dumps({"a": 1, "b": 2}, canonical=True) == pq.dumps({"b": 2, "a": 1}, canonical=True)
    True
    """
    if canonical:
        return CanonicalStorer(reducers).store(obj).canonical(keep_order)
    parts: list[bytes] = []
    Storer(reducers).store(obj).save(parts.append)
    return b"".join(parts)


class CanonicalStorer(Storer):
    """Removes what order and layout Rust cannot see."""

    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
        if (kind is FunctionType or issubclass(kind, type)) and (released := released_name(obj)):
            self._renames[f"{obj.__module__}.{obj.__qualname__}"] = released
        if issubclass(kind, set | frozenset) and kind.__reduce__ in _SET_REDUCERS:
            return kind, (set(obj),), *obj.__reduce__()[2:]
        return super().reduce(obj)

    def reduce_array(self, array: Any) -> Any:
        import numpy as np

        if type(array) in (np.ndarray, np.memmap) and array.dtype.kind in "biufc":
            return super().reduce_array(array.view(np.ndarray))
        if type(array) is not np.ndarray:
            return array.copy(order="C").__reduce_ex__(4)
        # Zeros first, for the padding in a record.
        dense = np.zeros(
            array.shape, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        )
        dense[...] = array
        return dense.__reduce_ex__(4)


_SET_REDUCERS = set.__reduce__, frozenset.__reduce__
