"""What pickles call to rebuild NumPy's arrays. Stored ones have this name, so it never changes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray


def rebuild(kind: type[NDArray[Any]], writable: bool, *arguments: Any) -> NDArray[Any]:
    array: NDArray[Any] = np.ndarray.__new__(kind, *arguments)
    array.flags.writeable = writable
    return array
