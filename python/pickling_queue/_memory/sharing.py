"""Memory that is shared on purpose."""

from __future__ import annotations

import copy
from collections.abc import MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from .._adapters import derives_from

if TYPE_CHECKING:
    import torch
    from numpy.typing import DTypeLike, NDArray

T = TypeVar("T")


@overload
def empty(shape: int | Sequence[int], dtype: torch.dtype) -> torch.Tensor: ...
@overload
def empty(shape: int | Sequence[int], dtype: DTypeLike = "float64") -> NDArray[Any]: ...
def empty(shape: int | Sequence[int], dtype: Any = "float64") -> Any:
    """Returns an array or a tensor in shared memory, with arbitrary contents.

    It is sent as a handle, and so is any view of it. Every process that gets it sees the writes of
    the others.

    Args:
        shape: A length, or several.
        dtype: NumPy's for an array, or torch's for a tensor.

    Raises:
        SharedMemoryError: The arena has no room for it.
        TypeError: The dtype holds Python objects.

    >>> totals = pq.empty(2, "int64")
    >>> child = pq.get_context("fork").Process(target=totals.fill, args=(7,))
    >>> child.start(), child.join()
    (None, None)
    >>> totals
    array([7, 7])
    """
    if derives_from(type(dtype), "torch", "dtype"):
        from .._adapters import torch as torch_adapter

        return torch_adapter.empty(shape, dtype)
    from .._adapters import numpy as numpy_adapter

    return numpy_adapter.empty(shape, dtype)


def share(obj: T) -> T:
    """Returns an object whose arrays and tensors are in shared memory, like those of `empty`.

    Tied weights stay tied, and tensors that are not on the CPU are left as they are.

    Args:
        obj: An array or a tensor, which is copied unless it is shared already. Or a state dict, or
            any nest of dicts, lists and tuples, which is copied with each of those shared. Or a
            torch module, whose parameters and buffers are moved in place.

    Raises:
        SharedMemoryError: The arena has no room for it.
        TypeError: It is none of those, or is an array of objects or a tensor that is not dense.

    >>> import numpy as np
    >>> weights, queue = pq.share(np.zeros(2)), pq.Queue()
    >>> queue.put(weights)
    >>> queue.get()[0] = 5
    >>> weights
    array([5., 0.])
    """
    shared: T = _share(obj, {})
    if shared is obj and not any(derives_from(type(obj), *name) for name in _SHAREABLE):
        kinds = "an array, a tensor, a state dict or a module"
        raise TypeError(f"cannot share a {type(obj).__name__}; give {kinds}")
    return shared


_SHAREABLE = _ARRAY, _TENSOR, _MODULE, _TUPLE = (
    ("numpy", "ndarray"),
    ("torch", "Tensor"),
    ("torch.nn.modules.module", "Module"),
    ("builtins", "tuple"),
)


def _share(obj: Any, copies: dict[Any, Any]) -> Any:
    kind = type(obj)
    if derives_from(kind, *_ARRAY):
        from .._adapters import numpy as numpy_adapter

        if id(obj) not in copies:
            copies[id(obj)] = numpy_adapter.share(obj)
        return copies[id(obj)]
    if derives_from(kind, *_TENSOR):
        from .._adapters import torch as torch_adapter

        return torch_adapter.share(obj, copies)
    if derives_from(kind, *_MODULE):
        from .._private.torch import apply_to_tensors

        return apply_to_tensors(obj, lambda tensor: _share(tensor.detach(), copies))
    if isinstance(obj, MutableMapping):
        # A copy keeps what a state dict has besides its items.
        mapping = copy.copy(obj)
        for key, value in obj.items():
            mapping[key] = _share(value, copies)
        return mapping
    if isinstance(obj, list | tuple):
        return getattr(kind, "_make", kind)(_share(item, copies) for item in obj)
    return obj
