"""NumPy's constructors, for a file that is not trusted.

Given the chance, NumPy takes any bytes for pointers to objects. These do not give it one.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from .._native import element_types
from .unknown import name_of

_CLASSES: dict[str | None, type] = {
    "numpy.ndarray": np.ndarray,
    "numpy.memmap": np.ndarray,
    "numpy.matrix": np.matrix,
    "numpy.matrixlib.defmatrix.matrix": np.matrix,
    "numpy.recarray": np.recarray,
    "numpy.rec.recarray": np.recarray,
}
_SIZES = {name: size for name, size, _ in element_types()}


def find(name: str) -> Callable[..., Any] | None:
    return _GUARDED.get(name.replace("numpy._core.", "numpy.core."))


def _without_objects(dtype: Any) -> np.dtype[Any]:
    checked: np.dtype[Any] = np.dtype(dtype)
    if checked.hasobject:
        raise pickle.UnpicklingError("an array of objects cannot be made of raw bytes")
    return checked


def array_on(memory: Any, shape: Any, code: Any, offset: int, strides: Any) -> Any:
    return np.ndarray(shape, _without_objects(code), memory, offset, strides)


def array_of_tensor(memory: Any, shape: Any, dtype: str, offset: int, strides: Any) -> Any:
    """What NumPy has no dtype for, such as bfloat16, is a record with one field of that name."""
    kind = np.dtype(dtype if dtype in np.sctypeDict else [(dtype, f"<u{_SIZES[dtype]}")])
    shape = (len(memory) // kind.itemsize,) if shape is None else shape
    steps = [stride * kind.itemsize for stride in strides]
    return array_on(memory, shape, kind, offset * kind.itemsize, steps)


def _dtype(description: Any, options: Any = None, *_: Any) -> Any:
    """Rust has turned a dtype's state into these arguments, so that NumPy checks all of it."""
    if not isinstance(options, dict):
        return np.dtype(description)
    if options["class"] is not None:
        description = np.record, np.dtype(description)
    metadata = options["metadata"]
    return np.dtype(description, metadata=metadata) if metadata else np.dtype(description)


def _reconstruct(kind: Any, *_: Any) -> Any:
    if name_of(kind) and name_of(kind) not in _CLASSES:
        return kind()
    return np.ndarray.__new__(_CLASSES.get(name_of(kind), kind), (0,), "b")


def _masked(*_: Any) -> Any:
    return np.ma.MaskedArray(np.empty(0, "b"), mask=np.empty(0, bool))  # type: ignore[no-untyped-call, unused-ignore]


def _scalar(dtype: Any, data: bytes) -> Any:
    kind = _without_objects(dtype)
    return np.frombuffer(bytearray(data), kind, 1)[0] if kind.itemsize else kind.type()


def _from_buffer(data: Any, dtype: Any, shape: Any, order: str, axes: Any) -> Any:
    return np.frombuffer(data, _without_objects(dtype)).reshape(shape).transpose(axes)


_GUARDED: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _dtype,
    "numpy.core.multiarray._reconstruct": _reconstruct,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy.ma.core._mareconstruct": _masked,
}
