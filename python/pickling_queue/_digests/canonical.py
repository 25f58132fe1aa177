"""Pickles that equal values share."""

from typing import Any

from .._files.storer import Storer
from .._pickling.reducers import Table
from .._stored import stored


@stored
def dumps(
    obj: object, *, canonical: bool = False, keep_order: bool = False, reducers: Table | None = None
) -> bytes:
    """A pickle for `pickle.loads`. If `canonical`, equal values give the same bytes.

    Functions and classes are written by name. `keep_order` is as for `fingerprint`.
    """
    if canonical:
        return CanonicalStorer(reducers).store(obj).canonical(keep_order)
    parts: list[bytes] = []
    Storer(reducers).store(obj).save(parts.append, (None, None), None, None, False)
    return b"".join(parts)


class CanonicalStorer(Storer):
    """Removes what order and layout Rust cannot see."""

    def reduce(self, obj: Any) -> Any:
        kind = type(obj)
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
