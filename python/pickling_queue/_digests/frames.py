"""What pandas' frames, series, indexes and arrays consist of, however they lie in memory.

This is imported only once one of pandas' objects turns up.
"""

from __future__ import annotations

import datetime
import decimal
import hashlib
import importlib
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

# pandas has no type annotations.
pd: Any = importlib.import_module("pandas")

_MASKED = pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray
#: The types that fill large columns of objects and are slow to pickle, with their exact text.
_AS_TEXT: dict[type, Callable[[Any], str]] = {
    str: str,
    datetime.date: datetime.date.isoformat,
    decimal.Decimal: str,
}
_TEXTS_AT_ONCE = 1 << 16


def describe(obj: Any) -> Any:
    """Its parts, or `NotImplemented` if only its own way of pickling knows them."""
    kind = type(obj)
    if isinstance(obj, pd.DataFrame | pd.Series):
        ways = "__getstate__", "__reduce__", "__reduce_ex__"
        if any(getattr(kind, way) is not getattr(pd.Series, way) for way in ways):
            return NotImplemented
        # Here a subclass lists its own attributes, and a series its name.
        listed = {name: _label(getattr(obj, name, None)) for name in sorted(obj._metadata)}
        common = kind, listed, obj.attrs, obj.flags.allows_duplicate_labels, obj.index
        if isinstance(obj, pd.Series):
            return *common, _array(obj.array)
        return *common, obj.columns, [_array(column.array) for _, column in obj.items()]
    if not _is_from_pandas(obj):
        return NotImplemented
    if isinstance(obj, pd.Index):
        return [_label(name) for name in obj.names], _index(obj)
    parts = _array(obj)
    return NotImplemented if parts is obj else (kind.__name__, parts)


def _is_from_pandas(obj: object) -> bool:
    return type(obj).__module__.partition(".")[0] == "pandas"


def _label(name: Any) -> Any:
    """A column's name is a NumPy scalar or Python's, by how the column was picked."""
    if type(name) is tuple:
        return tuple(map(_label, name))
    return name.item() if isinstance(name, np.generic) and name.dtype.kind in "biufU" else name


def _index(index: Any) -> Any:
    if isinstance(index, pd.MultiIndex):
        return "levels", list(map(_level, index.levels, index.codes))
    if index.dtype == np.int64 and (steps := _as_range(index)) is not None:
        return "range", steps
    if isinstance(index, pd.DatetimeIndex):
        return _array(index.array), index.freq
    if isinstance(index, pd.TimedeltaIndex) and index.freq is not None:
        return _array(index.array), index.freq
    return _array(index.array)


def _level(level: Any, codes: Any) -> Any:
    """Its labels are numbered as they first appear, which drops those that no row has."""
    numbers, used = pd.factorize(codes)
    return numbers, used < 0, _array(level.take(used[used >= 0]).array)


def _as_range(index: Any) -> tuple[int, ...] | None:
    """Its length and first two labels, if they say what the rest are."""
    first = [int(it) for it in index[:2]]
    if len(index) > 2 and not isinstance(index, pd.RangeIndex):
        steps, step = np.diff(index.to_numpy()), first[1] - first[0]
        # A difference may have wrapped around, which Python's integers would show at the end.
        if (steps != steps[0]).any() or first[0] + step * len(steps) != int(index[-1]):
            return None
    return len(index), *first


def _array(array: Any) -> Any:
    """The dtype and values of an `ExtensionArray`, or the array itself if it is of another kind."""
    dtype = array.dtype
    if not _is_from_pandas(array):
        return array
    if isinstance(dtype, pd.StringDtype):
        is_arrow = dtype.storage != "python"
        values = _in_arrow(array)[1] if is_arrow else _dense(array.to_numpy(object, na_value=None))
        return "string", dtype.storage, dtype.na_value is pd.NA, values
    if isinstance(dtype, pd.ArrowDtype):
        return "arrow", *_in_arrow(array)
    if isinstance(dtype, pd.CategoricalDtype):
        return "category", _index(dtype.categories), bool(dtype.ordered), array.codes
    if isinstance(dtype, pd.DatetimeTZDtype):
        return "zoned", dtype.unit, _zone(dtype.tz), array.asi8
    if isinstance(dtype, pd.PeriodDtype):
        return dtype.name, array.asi8
    if isinstance(dtype, pd.IntervalDtype):
        return "interval", array.closed, _array(array.left.array), _array(array.right.array)
    if isinstance(dtype, pd.SparseDtype):
        return _sparse(array)
    if isinstance(array, _MASKED):
        zero = dtype.numpy_dtype.type(0)
        return "masked", array.isna(), _dense(array.to_numpy(dtype.numpy_dtype, na_value=zero))
    if isinstance(dtype, np.dtype) or type(array) is pd.arrays.NumpyExtensionArray:
        return _dense(np.asarray(array))
    return array


def _in_arrow(array: Any) -> tuple[Any, ...]:
    from . import arrow

    return arrow.describe(array.__arrow_array__())


def _zone(zone: Any) -> Any:
    """zoneinfo, pytz and datetime each have a class for the same zone."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return name
    offset = zone.utcoffset(None)
    if offset is None or zone.tzname(None) not in (None, datetime.timezone(offset).tzname(None)):
        return zone
    return offset or "UTC"


def _sparse(array: Any) -> Any:
    """A sparse array may or may not store a value that equals its filler."""
    values, filler = array.sp_values, _label(array.fill_value)
    if values.dtype.kind == "O":
        return "sparse", filler, _dense(np.asarray(array))
    if pd.isna(filler):
        kept = ~pd.isna(values)
    else:
        kept = values != filler
        filler = float(filler) if values.dtype.kind == "f" else filler
    return "sparse", filler, len(array), array.sp_index.indices[kept], _dense(values[kept])


def _dense(values: Any) -> Any:
    if values.dtype.kind in "mM":
        native = values.astype(values.dtype.newbyteorder("="), copy=False)
        return values.dtype.name, native.view(np.int64)
    if values.dtype.kind in "fc" and (is_nan := np.isnan(values)).any():
        # All are missing values, but arithmetic makes a NaN of other bits than `np.nan`.
        return np.where(is_nan, values.dtype.type("nan"), values)
    return _objects(values) if values.dtype.kind == "O" else values


def _objects(values: Any) -> Any:
    shape, values = values.shape, values.ravel()
    present, texts = set(map(type, values)), []
    is_left = np.ones(len(values), bool)
    for kind, as_text in _AS_TEXT.items():
        if kind in present:
            matches = map(operator.is_, map(type, values), itertools.repeat(kind))
            rows = np.fromiter(matches, bool, len(values))
            texts.append((kind.__name__, rows, _hash_texts(values[rows], as_text)))
            is_left &= ~rows
    return "objects", shape, texts, values[is_left].tolist()


def _hash_texts(values: Any, as_text: Callable[[Any], str]) -> tuple[bytes, bytes]:
    lengths, letters = hashlib.sha256(), hashlib.sha256()
    for start in range(0, len(values), _TEXTS_AT_ONCE):
        texts = list(map(as_text, values[start : start + _TEXTS_AT_ONCE]))
        lengths.update(np.fromiter(map(len, texts), "<i8", len(texts)).tobytes())
        letters.update("".join(texts).encode(errors="surrogatepass"))
    return lengths.digest(), letters.digest()
