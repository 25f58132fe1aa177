"""Finding the tensors of one message that overlap, so that they still do when they arrive."""

from __future__ import annotations

import itertools
from types import SimpleNamespace
from typing import Any, NamedTuple

#: Among more tensors than this, any whose extents overlap are taken to share elements.
_MOST_COMPARED = 100
#: So are two for which NumPy cannot tell in this many steps.
_MOST_WORK = 10_000


class Extent(NamedTuple):
    """The memory from a tensor's first element to the end of its last."""

    start: int
    end: int
    tensor: Any


def overlapping(extents: list[tuple[int, int, Any]]) -> list[list[Extent]]:
    """The groups of tensors in one storage that share elements, directly or through others."""
    groups, end = list[list[Any]](), 0
    for extent in sorted(extents, key=lambda it: it[0]):
        if extent[0] >= end:
            groups.append([])
        groups[-1].append(extent)
        end = max(end, extent[1])
    by_storage = dict[tuple[int, int], list[Extent]]()
    for number, group in enumerate(groups):
        for extent in map(Extent._make, group if len(group) > 1 else ()):
            key = number, extent.tensor.untyped_storage().data_ptr()
            by_storage.setdefault(key, []).append(extent)
    return list(filter(_has_overlap, by_storage.values()))


def _has_overlap(group: list[Extent]) -> bool:
    """The columns of a matrix lie between each other, and yet share nothing."""
    pairs = itertools.combinations(group, 2)
    return len(group) > _MOST_COMPARED or any(itertools.starmap(_share_elements, pairs))


def _share_elements(first: Extent, second: Extent) -> bool:
    if second.start >= first.end:
        return False
    if first.tensor.is_contiguous() and second.tensor.is_contiguous():
        return True
    try:
        import numpy as np

        arrays = np.asarray(_layout(first)), np.asarray(_layout(second))
        return bool(np.shares_memory(*arrays, _MOST_WORK))  # type: ignore[arg-type, unused-ignore]
    except (ImportError, RuntimeError):  # NumPy is absent, or finds the question too hard.
        return True


def _layout(extent: Extent) -> object:
    tensor, width = extent.tensor, extent.tensor.itemsize
    layout = {"shape": tuple(tensor.shape), "strides": tuple(width * it for it in tensor.stride())}
    layout |= {"version": 3, "typestr": f"|V{width}", "data": (extent.start, True)}  # type: ignore[dict-item]
    return SimpleNamespace(__array_interface__=layout)
