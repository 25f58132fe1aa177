"""Tensors of one message that overlap still do when they arrive.

Which do is known only once all have been pickled, each as a copy of its own. So the message ends in
a call of `tie`, which moves them onto one storage again. Rust passes over that.
"""

from __future__ import annotations

import itertools
import mmap
from types import SimpleNamespace
from typing import Any, NamedTuple

#: Among more tensors than this, any whose extents overlap are taken to share elements.
_MOST_COMPARED = 100
#: So are two for which NumPy cannot tell in this many steps.
_MOST_WORK = 10_000
#: From this size, a storage has a mapping of its own.
_MAPPED = 4 << 20


class Extent(NamedTuple):
    """The memory from a tensor's first element to the end of its last."""

    start: int
    end: int
    tensor: Any


def layout_of(group: list[Extent], parameters: dict[int, Any]) -> tuple[int, list[Any]]:
    """What `tie` needs for a group. A parameter is pickled by way of another tensor."""
    base = group[0].tensor.untyped_storage().data_ptr()
    widest = max(it.tensor.itemsize for it in group)
    first = base + (group[0].start - base) // widest * widest
    views = [
        (parameters.get(id(it), it), (start - first) // it.itemsize, tuple(it.shape), it.stride())
        for start, _, it in group
    ]
    return max(it.end for it in group) - first, views


def tie(layouts: list[tuple[int, list[Any]]]) -> None:
    import torch

    from .._private.torch import as_plain_tensors

    with torch.no_grad(), as_plain_tensors():
        for size, views in layouts:
            # What lies between the tensors is never touched, and so takes no memory.
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE) if size >= _MAPPED else bytearray(size)
            storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
            for tensor, offset, shape, strides in views:
                if tensor.is_cpu and tensor.shape == shape:  # Its holder may have changed it.
                    arrived = tensor.detach()
                    once = tuple(slice(None if stride else 1) for stride in strides)
                    tensor.set_(storage, offset, shape, strides)[once].copy_(arrived[once])


def overlapping(extents: list[tuple[int, int, Any]]) -> list[list[Extent]]:
    """The groups of tensors in one storage that share elements, directly or through others."""
    from .._private.torch import identity_of

    groups, end = list[list[Any]](), 0
    for extent in sorted(extents, key=lambda it: it[0]):
        if extent[0] >= end:
            groups.append([])
        groups[-1].append(extent)
        end = max(end, extent[1])
    by_storage = dict[tuple[int, int], list[Extent]]()
    for number, group in enumerate(groups):
        for extent in map(Extent._make, group if len(group) > 1 else ()):
            key = number, identity_of(extent.tensor.untyped_storage())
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
