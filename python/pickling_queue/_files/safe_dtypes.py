"""NumPy's dtypes, for a file that is not trusted.

A dtype's state can claim that bytes are pointers to objects, or the reverse. So it is never set.
It is turned into a description, which NumPy's constructor checks.
"""

from __future__ import annotations

import re
from types import NoneType
from typing import Any

import numpy as np

from .allowance import Allowance
from .arrays import expect_shape
from .rules import Unexpected, expect, expect_each

_CODE = re.compile(r"[<>|=]?[\w?]{1,24}(\[\w{1,24}\])?", re.ASCII)
_IS_ALIGNED = 128
_DEEPEST = 64
_FIELD_COST = 256


def expect_dtype(dtype: Any) -> np.dtype[Any]:
    if not isinstance(dtype, np.dtype):
        raise Unexpected(dtype)
    return dtype


def of_code(code: Any) -> np.dtype[Any]:
    if not _CODE.fullmatch(expect(code, str)):
        raise Unexpected(code, "a code that is no dtype's")
    dtype: np.dtype[Any] = np.dtype("O" if code in ("O4", "O8") else code)
    return dtype


class DTypes:
    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        # For each that has parts: how many in all, how deep they lie, and itself to keep its id.
        self._measures: dict[int, tuple[int, int, object]] = {}

    def count_fields(self, dtype: np.dtype[Any]) -> int:
        """NumPy goes through a part each time that it occurs."""
        return self._measures.get(id(dtype), (1,))[0]

    def call(self, code: Any, align: Any = False, copy: Any = False) -> np.dtype[Any]:
        is_scalar_type = isinstance(code, type) and issubclass(code, np.generic)
        return np.dtype(code) if is_scalar_type else of_code(code)

    def build(self, blank: np.dtype[Any], state: Any) -> np.dtype[Any]:
        _, order, subarray, names, fields, size, *rest = expect(state, tuple)[:9]
        flags: Any = rest[1] if len(rest) > 1 else 0
        metadata: Any = rest[2] if len(rest) > 2 else None
        if expect(order, str) not in ("<", ">", "|", "="):
            raise Unexpected(order, "an unknown byte order")
        parts: list[Any] = []
        dtype: np.dtype[Any]
        if names is not None:
            description = self._record(names, fields, size, expect(flags, int))
            parts, dtype = description["formats"], np.dtype(description)  # type: ignore[call-overload]
            dtype = np.dtype((np.record, dtype)) if blank.type is np.record else dtype
        elif subarray is not None:
            base, shape = expect(subarray, tuple)
            parts, dtype = [base], np.dtype((expect_dtype(base), expect_shape(shape)))
        elif blank.kind in "Mm" and metadata is not None:
            metadata, time = expect(metadata, tuple)
            unit, multiple = expect(time, tuple)[:2]
            unit = unit.decode() if type(unit) is bytes else expect(unit, str)
            step = "" if unit == "generic" else f"[{expect(multiple, int)}{unit}]"
            dtype = of_code(f"{order}{blank.kind}8{step}")
        else:
            dtype = blank.newbyteorder(order) if order == ">" else blank
        if expect(metadata, dict, NoneType):
            dtype = np.dtype(dtype, metadata=self._allowance.dict_of(metadata.items()))
        if parts:
            self._measure(dtype, parts)
        return dtype

    def _record(self, names: Any, fields: Any, size: Any, flags: int) -> dict[str, Any]:
        self._allowance.spend(len(expect(names, tuple, list)) * _FIELD_COST)
        listed = [expect(expect(fields, dict)[name], tuple) for name in expect_each(names, str)]
        formats = [expect_dtype(field[0]) for field in listed]
        if any(it.hasobject for it in formats):  # Each is checked for overlap with every other.
            self._allowance.spend(len(names) ** 2)
        return {
            "names": names,
            "formats": formats,
            "offsets": [expect(field[1], int) for field in listed],
            "titles": [expect(field[2], str) if len(field) > 2 else None for field in listed],
            "itemsize": expect(size, int),
            "aligned": bool(flags & _IS_ALIGNED),
        }

    def _measure(self, dtype: np.dtype[Any], parts: list[Any]) -> None:
        count = 1 + sum(map(self.count_fields, parts))
        depth = 1 + max(self._measures.get(id(part), (0, 0))[1] for part in parts)
        if depth > _DEEPEST:
            raise Unexpected(None, f"dtypes that nest deeper than {_DEEPEST} levels")
        self._allowance.spend(count * 64)
        self._measures[id(dtype)] = count, depth, dtype


def of_strings(coerce: Any, *missing: Any) -> Any:
    """Strings of any length. `missing` is what stands for none, which NumPy prints and compares."""
    for value in missing:
        if type(value).__name__ != "NAType":
            expect(value, NoneType, float, str)
    options = {"na_object": missing[0]} if missing else {}
    return np.dtypes.StringDType(coerce=bool(expect(coerce, bool, int)), **options)
