"""A batch's indices, in whatever container its sampler has given them."""

from __future__ import annotations

from typing import Any

import torch

from .generators import numpy

_UNCHANGING = frozenset([int, str])


def copy_of(indices: Any) -> Any:
    """A sampler may fill its container again, and a dataset may change the one that it is given.

    Any other object stands for itself, since a dataset may know it by its identity.
    """
    kind = type(indices)
    if kind is list or kind is tuple:
        is_flat = _UNCHANGING.issuperset(map(type, indices))
        return kind(indices if is_flat else map(copy_of, indices))
    if kind is dict:
        return {key: copy_of(it) for key, it in indices.items()}
    if isinstance(indices, torch.Tensor):
        return indices.clone()
    return indices.copy("K") if _is_array(indices) else indices


def part_of(indices: Any, places: list[int]) -> Any:
    """A copy of those at `places`. An array, a tensor or a tuple stays one."""
    if isinstance(indices, torch.Tensor) or _is_array(indices):
        return indices[places]
    items = indices if isinstance(indices, list | tuple | range) else list(indices)
    part = [copy_of(items[place]) for place in places]
    return tuple(part) if isinstance(indices, tuple) else part


def _is_array(indices: Any) -> bool:
    return numpy is not None and isinstance(indices, numpy.ndarray)
