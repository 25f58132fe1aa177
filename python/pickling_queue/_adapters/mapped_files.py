"""Arrays that lie in an `np.memmap`, sent as their place in its file, as joblib promises."""

from __future__ import annotations

import mmap
import os
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray


def reduce_if_mapped(array: NDArray[Any]) -> Any:
    """`None` if it is to be copied like any array."""
    whole: Any = array
    while whole is not None and not isinstance(getattr(whole, "base", None), mmap.mmap):
        whole = getattr(whole, "base", None)
    # What is written to a copy-on-write mapping is not in the file.
    if not isinstance(whole, np.memmap) or whole.mode == "c" or not array.size:
        return None
    if type(array) not in (np.ndarray, np.memmap):
        return None
    if whole.filename is None or not os.path.exists(whole.filename):
        if array.flags.writeable:
            raise ValueError(
                "a writable np.memmap is shared by the name of its file, and this one's has none; "
                "map a file that has a name, or send np.array(it)"
            )
        return None
    mode = "r+" if array.flags.writeable else "r"
    mapping = os.fspath(whole.filename), mode, whole.offset, whole.nbytes
    layout = array.shape, array.dtype, array.ctypes.data - whole.ctypes.data, array.strides
    return _rebuild, (type(array), mapping, layout)


def _rebuild(kind: type, mapping: tuple[Any, ...], layout: tuple[Any, ...]) -> NDArray[Any]:
    (path, mode, start, size), (shape, dtype, offset, strides) = mapping, layout
    # NumPy would fill a file that has become too short with zeros.
    if os.path.getsize(path) < start + size:
        raise ValueError(f"{path} has been cut short since it was mapped")
    whole = np.memmap(path, "u1", mode, start, size)
    array: NDArray[Any] = np.ndarray.__new__(kind, shape, dtype, whole, offset, strides)
    if kind is np.memmap:
        array.__array_finalize__(whole)
    return array
