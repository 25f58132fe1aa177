"""NumPy's arrays and scalars, for a file that is not trusted.

Given the chance, NumPy takes any bytes for pointers to objects, and reads past the end of its data.
These do not give it one.
"""

from __future__ import annotations

import datetime
import importlib.util
import math
import re
from collections.abc import Iterable, Iterator
from types import NoneType
from typing import Any

import numpy as np
from numpy import empty, ndarray

from .._adapters import derives_from
from .._native import Block, fits
from .arrays import Arrays, check_layout, expect_class, expect_shape, record_name
from .rules import Guard, Maker, Unexpected, expect
from .safe_dtypes import DTypes, expect_dtype, of_code, of_strings
from .unknown import Unknown, name_of

#: The module that a name has today, for those that it has had.
_MOVED = re.compile(r"^numpy\.(_?core\.(records\.|memmap\.)?|rec\.|matrixlib\.defmatrix\.)")
#: An array of these is no more than its elements.
_PLAIN_CLASSES = ndarray, np.matrix, np.recarray
#: NumPy copies a state's data up to this size, and uses longer data where it lies. The machine's
#: count for an object covers a copy of the smaller size.
_COPIED, _FREE_COPY = 1000, 64
_SCALARS = bool, int, float, complex, str, bytes, NoneType
_SCALARS_AND_TIMES = *_SCALARS, datetime.date, datetime.datetime, datetime.timedelta


class Numpy:
    """The guards for one file."""

    def __init__(self, maker: Maker, arrays: Arrays) -> None:
        self._maker, self._spend, self._memory = maker, maker.allowance.spend, arrays.memory
        self._dtypes = DTypes(maker.allowance)
        maker.allowance.count_arrays(ndarray)
        # The dtypes that were found to be native, with no objects and no parts: by their codes with
        # their sizes, and by their ids.
        self._codes: dict[str, tuple[np.dtype[Any], int]] = {}
        self._simple: dict[int, np.dtype[Any]] = {}

    def find(self, name: str) -> Guard | None:
        if name == "scipy.sparse.csc_matrix":  # What Rust makes of MATLAB's sparse matrices.
            return Guard(call=self._sparse) if importlib.util.find_spec("scipy") else None
        match short := _MOVED.sub("numpy.", name).removeprefix("numpy."):
            case "ndarray":
                return Guard(ndarray, self._array, is_always=True)
            case "multiarray._reconstruct" | "_internal._reconstruct":
                return Guard(call=self._blank, build=self._build, is_always=True)
            case "numeric._frombuffer":
                return Guard(call=self._from_buffer, is_always=True)
            case "dtype":
                return Guard(np.dtype, self._dtypes.call, build=self._dtypes.build)
            case "_internal._convert_to_stringdtype_kwargs":
                return Guard(call=of_strings)
            case "multiarray.scalar":
                return Guard(call=self._scalar)
            case "ma.core._mareconstruct":
                return Guard(call=self._blank_masked, build=self._build_masked)
            case "ma.MaskedArray" | "ma.core.MaskedArray":
                return Guard(np.ma.MaskedArray)
            case "matrix" | "recarray" | "memmap":
                return Guard(getattr(np, short))
        kind = vars(np).get(short)
        return Guard(kind) if isinstance(kind, type) and issubclass(kind, np.generic) else None

    def takes_block(self, user: Any, place: int) -> bool:
        """Whether a tuple has an array's data at `place`, if it is for `user` or is its state."""
        if type(user) is ndarray:
            return place == 4
        if user is ndarray:
            return place in (2, 3)  # It may be inside a call of `bytearray`.
        return place == 0 and (name_of(user) or "").endswith("core.numeric._frombuffer")

    def _array(
        self, shape: Any, code: Any = None, data: Any = None, offset: Any = 0, strides: Any = None
    ) -> Any:
        # A file may have millions of these, so what most of them are like comes first.
        if type(code) is str and type(data) is bytearray and code in self._codes:
            dtype, size = self._codes[code]
            if fits(shape, strides, offset, size, len(data)):
                return ndarray(shape, dtype, data, offset, strides)

        if data is None or strides is None:
            raise Unexpected(Unknown)
        code = np.dtype(code) if record_name(code) else code
        dtype = _without_objects(of_code(code) if type(code) is str else expect_dtype(code))
        if dtype.shape:
            raise Unexpected(None, "a dtype that has a shape")
        if dtype.isnative and type(code) is str:
            self._codes[code] = dtype, dtype.itemsize
        check_layout(memory := self._memory(data), shape, strides, offset, dtype.itemsize)
        return self._little_endian(ndarray(shape, dtype, memory, offset, strides))  # type: ignore[arg-type, unused-ignore]

    def _from_buffer(self, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
        if type(data) is not bytearray:
            data = self._memory(data)
        if not isinstance(dtype, np.dtype) or dtype.hasobject or type(shape) is not tuple:
            _without_objects(expect_dtype(dtype))
            raise Unexpected(shape)
        # With no strides and no offset, NumPy does check that the data is long enough.
        array = ndarray(shape, dtype, data, 0, None, order if axes is None else "C")
        if array.nbytes != len(data):
            raise Unexpected(None, f"{len(data)} bytes for an array of {array.nbytes}")
        if axes is not None:
            array = array.transpose(expect_shape(axes))
        return array if dtype.isnative else self._little_endian(array)

    def _little_endian(self, array: Any) -> Any:
        if array.dtype.isnative or array.dtype.kind not in "iufc":
            return array
        self._spend(array.nbytes)
        return array.astype(array.dtype.newbyteorder("="))

    def _blank(self, kind: Any, shape: Any = None, code: Any = None) -> Any:
        if kind is ndarray or kind is np.memmap:
            return empty(0)
        if name_of(kind):
            return kind()
        is_known = expect_class(kind) in _PLAIN_CLASSES or self._maker.is_allowed(kind)
        if not (is_known and issubclass(kind, ndarray)):
            raise Unexpected(Unknown)
        return ndarray.__new__(kind, (0,), "b")

    def _build(self, array: Any, state: Any) -> Any:
        # As above, the usual case comes first.
        if type(state) is tuple and len(state) == 5 and type(array) is ndarray:
            _, shape, dtype, _, data = state
            if id(dtype) in self._simple and type(shape) is tuple and type(data) is bytes:
                if _FREE_COPY < len(data) <= _COPIED:
                    self._spend(len(data))
                array.__setstate__(state)  # It checks the length.
                return array
        return self._build_any(array, state)

    def _build_any(self, array: Any, state: Any) -> Any:
        if type(array) not in _PLAIN_CLASSES:
            return self._maker.rule_for(type(array)).build(array, state)
        if len(expect(state, tuple)) == 4:  # NumPy before 1.0 wrote no version.
            state = 1, *state
        _, shape, dtype, is_fortran, data = state
        if type(data) is Block:
            order = "F" if expect(is_fortran, bool, int) else "C"
            return self._from_buffer(data, dtype, shape, order)
        self._check(shape, dtype, data)
        if dtype.hasobject:
            self._maker.allowance.nest(
                array, data if dtype.kind == "O" else _in_fields(data, dtype)
            )
        array.__setstate__(state)
        if dtype.isnative and not dtype.hasobject and self._dtypes.count_fields(dtype) == 1:
            self._simple[id(dtype)] = dtype
        return array

    def _check(self, shape: Any, dtype: Any, data: Any) -> None:
        """Checks the parts of a state, and spends what NumPy will on them."""
        count = math.prod(expect_shape(shape))
        if expect_dtype(dtype).shape:
            raise Unexpected(None, "a dtype that has a shape")
        self._spend(64 * (self._dtypes.count_fields(dtype) - 1))
        if not dtype.hasobject:
            is_copied = len(expect(data, bytes)) <= _COPIED or not dtype.isnative
            self._spend(len(data) * is_copied)
            return
        if len(expect(data, list)) != count:
            raise Unexpected(None, f"{len(data)} items for an array of {count}")
        self._spend(count * (dtype.itemsize + 8 * (self._dtypes.count_fields(dtype) - 1)))
        if dtype.kind != "O":
            for item in data:
                self._check_element(item, dtype)

    def _check_element(self, value: Any, dtype: np.dtype[Any]) -> None:
        """NumPy converts whatever it a field is given, and would print a tuple to fill a string."""
        if dtype.names is not None:
            for part, name in zip(expect(value, tuple), dtype.names, strict=True):
                self._check_element(part, dtype[name])
        elif dtype.shape:
            if expect(value, ndarray).shape != dtype.shape or value.dtype != dtype.base:
                raise Unexpected(None, "a field of another shape or dtype")
        elif dtype.kind == "T":
            if value is not getattr(dtype, "na_object", None):
                self._spend(len(value) if type(expect(value, str, float)) is str else 0)
        elif dtype.kind != "O" and not isinstance(value, np.number):
            expect(value, *_SCALARS_AND_TIMES)

    def _blank_masked(self, kind: Any, base: Any, *_: Any) -> Any:
        data = self._blank(base)
        if not (kind is np.ma.MaskedArray or self._maker.is_allowed(kind)) or name_of(base):
            raise Unexpected(Unknown)
        return kind.__new__(kind, data, mask=empty(0, bool))

    def _build_masked(self, array: Any, state: Any) -> Any:
        _, shape, dtype, _, data, mask, fill_value = expect(state, tuple)
        self._check(shape, dtype, data)
        self._spend(len(data) + len(expect(mask, bytes)) + 2 * dtype.itemsize)
        if type(fill_value) is ndarray:
            if fill_value.shape or fill_value.dtype.hasobject:
                raise Unexpected(None, "a fill value that is no scalar")
        elif not isinstance(fill_value, np.generic):
            expect(fill_value, *_SCALARS)
        array.__setstate__(state)
        return array

    def _scalar(self, dtype: Any, data: Any) -> Any:
        if expect_dtype(dtype).hasobject:
            raise Unexpected(Unknown)
        self._spend(len(expect(data, bytes, bytearray)))
        if not dtype.itemsize and not dtype.names:
            return dtype.type(b"") if dtype.kind == "V" else dtype.type()
        return np.frombuffer(bytearray(data), dtype, 1)[0]

    def _sparse(self, parts: Any, shape: Any) -> Any:
        from scipy.sparse import csc_matrix

        data, rows, starts = (
            np.asarray(it if derives_from(type(it), "torch", "Tensor") else expect(it, ndarray))
            for it in expect(parts, tuple)
        )
        if {rows.dtype.kind, starts.dtype.kind} != {"i"} or data.dtype.kind not in "biufc":
            raise Unexpected(None, "arrays of the wrong dtypes")
        self._spend(4 * (data.size + rows.size + starts.size))
        matrix = csc_matrix((data, rows, starts), expect_shape(shape))
        matrix.check_format()
        return matrix


def _in_fields(items: Iterable[Any], dtype: np.dtype[Any]) -> Iterator[Any]:
    """What an array of records that has these items holds directly."""
    for item in items:
        if dtype.names is not None:
            for part, name in zip(item, dtype.names, strict=True):
                yield from _in_fields([part], dtype[name])
        else:
            yield item  # A subarray stands for what it holds, and counts for a little more.


def _without_objects(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.hasobject:
        raise Unexpected(None, "raw bytes for an array of objects")
    return dtype
