"""NumPy arrays. This module is imported only once one turns up."""

from __future__ import annotations

import math
import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._native import Block, find_shared, has_shared
from .._numpy import rebuild
from . import REBUILDERS, MessageWriter
from .mapped_files import reduce_if_mapped

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


def _is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.num < 24 and dtype.kind in "biufc" and dtype.metadata is None and not dtype.names


def reduce_array(array: NDArray[Any], writer: MessageWriter) -> Any:
    """Writes `numpy.ndarray(shape, dtype, data, offset, strides)`, which Rust reads too."""
    if writer.options.acts_as_joblib and (mapped := reduce_if_mapped(array)):
        return mapped
    kind, dtype = type(array), array.dtype
    if kind is not np.ndarray:
        if _pickles_itself(kind):
            return NotImplemented
        plain = np.ndarray.view(array, np.ndarray)
    else:
        plain = array
    if dtype.hasobject or not dtype.itemsize:
        return NotImplemented

    shape, writable = plain.shape, True
    block = _shared_block(plain) if writer.placement.shares_memory else None
    if block is not None:
        data: object = writer.placement.handle(block)
        offset, strides = plain.ctypes.data - block.address, plain.strides
        writable = plain.flags.writeable
    elif not (dtype.isnative or writer.options.acts_as_joblib):
        # As on a standard queue, the default protocol decides whether its bytes are swapped on the
        # way. Protocol 5 would also keep it read-only, so such an array is copied first.
        source = array if plain.flags.writeable else array.copy("A")
        return source.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    else:
        offset, strides = 0, _dense_strides(plain)
        locate = (lambda: plain.ctypes.data) if plain.flags.forc else None
        data = writer.placement.copy(
            array, plain.nbytes, lambda it: _copy(plain, it, strides), locate
        )

    arguments = shape, dtype.str if _is_number(dtype) else dtype, data, offset, strides
    if kind is np.ndarray and writable:
        return np.ndarray, arguments
    return rebuild, (kind, writable, *arguments)


def _pickles_itself(kind: type) -> bool:
    methods = "__reduce__", "__reduce_ex__", "__setstate__"
    return any(getattr(kind, name) is not getattr(np.ndarray, name) for name in methods)


def _shared_block(array: NDArray[Any]) -> Block | None:
    if array.base is None or not array.size or not has_shared():
        return None
    return find_shared(array.ctypes.data)


def _dense_strides(array: NDArray[Any]) -> tuple[int, ...]:
    """Fortran's if it is in that order alone, and else C's: the choice that pickle makes."""
    # Only an axis of one may have any stride.
    if array.flags.forc and array.size and 1 not in array.shape:
        return array.strides
    shape, is_fortran = [max(length, 1) for length in array.shape], array.flags.fnc
    inner = (shape[:axis] if is_fortran else shape[axis + 1 :] for axis in range(array.ndim))
    return tuple(array.itemsize * math.prod(it) for it in inner)


def _copy(array: NDArray[Any], memory: Any, strides: Sequence[int]) -> None:
    if array.dtype.names is not None:
        # Field by field, the padding would keep what the block held before.
        array = array.view(f"V{array.itemsize}")
    if array.size:
        np.ndarray(array.shape, array.dtype, memory, 0, strides)[...] = array


def empty(shape: int | Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    # NumPy checks and settles both, and an array with no strides takes no memory.
    model = np.empty((), dtype)
    model = np.broadcast_to(model, (*np.broadcast_shapes(shape), *model.shape))
    if model.dtype.hasobject:
        raise TypeError(f"an array of {model.dtype} holds Python objects, and cannot be shared")
    array = rebuild(np.ndarray, True, model.shape, model.dtype, Block.shared(model.nbytes))
    if array.dtype == np.bool_:
        array.fill(False)
    return array


def share(array: NDArray[Any]) -> NDArray[Any]:
    if _shared_block(array) is not None:
        return array
    kind, plain = type(array), np.ndarray.view(array, np.ndarray)
    if array.dtype.hasobject:
        raise TypeError(f"an array of {array.dtype} holds Python objects, and cannot be shared")
    if _pickles_itself(kind):
        raise TypeError(f"a {kind.__name__} pickles itself, and so cannot be shared")
    block, strides = Block.shared(plain.nbytes), _dense_strides(plain)
    _copy(plain, block, strides)
    return rebuild(kind, True, plain.shape, plain.dtype, block, 0, strides)


REBUILDERS.add(np.ndarray)
