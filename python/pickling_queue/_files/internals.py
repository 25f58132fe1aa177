"""What pandas' objects are made of. To allow one of its classes is to allow these."""

from __future__ import annotations

import datetime
import importlib
from typing import Any

from .rules import Rule

#: Functions and constants, by their package.
_NAMED = {
    "pandas": "NA NaT _nat_unpickle __nat_unpickle _new_DatetimeIndex _new_Index _new_IntervalIndex"
    " _new_PeriodIndex _timedelta_unpickle _unpickle_block _unpickle_timestamp new_block"
    " __pyx_unpickle_NDArrayBacked __pyx_unpickle_IntervalMixin __pyx_unpickle_SparseIndex",
    "pyarrow": "_restore_array chunked_array decimal32 decimal64 decimal128 decimal256 dictionary"
    " duration field binary large_list list_ map_ py_buffer struct time32 time64 timestamp"
    " type_for_alias",
    "pytz": "_UTC _p FixedOffset",
    "dateutil": "_ttinfo _unpickle weekday",
}
#: Classes, by the name of one that they derive from.
_BASES = {
    "BaseOffset",
    "Block",
    "BlockManager",
    "BlockPlacement",
    "DataFrame",
    "ExtensionArray",
    "ExtensionDtype",
    "FrozenList",
    "Index",
    "Interval",
    "Period",
    "Series",
    "SingleBlockManager",
    "SparseIndex",
    "Timedelta",
    "Timestamp",
}
#: These classes are gone, and `Index` holds what they did.
_FORMER_INDEXES = "Float64Index", "Int64Index", "NumericIndex", "UInt64Index"


def moved(module: str, name: str) -> tuple[str, str]:
    """Where it is today, if pandas has moved it."""
    if not module.startswith("pandas."):
        return module, name
    if name in _FORMER_INDEXES:
        return "pandas", "Index"
    if name == "FrozenNDArray":
        return "numpy", "ndarray"
    own = getattr(
        importlib.import_module("pandas.compat.pickle_compat"), "_class_locations_map", {}
    )
    place: tuple[str, str] = own.get((module, name), (module, name))
    return place


def may_be_part(module: str, name: str) -> bool:
    """Whether it is worth importing. A library's tests are not."""
    parts = module.split(".")
    return parts[0] in _NAMED and "." not in name and {"tests", "conftest"}.isdisjoint(parts)


def is_part(found: Any, name: str) -> bool:
    package = (getattr(found, "__module__", None) or type(found).__module__).partition(".")[0]
    if name in _NAMED.get(package, "").split():
        return True
    if not isinstance(found, type):
        return False
    is_pandas = package == "pandas" and any(base.__name__ in _BASES for base in found.__mro__)
    return is_pandas or issubclass(found, datetime.tzinfo)


def for_old_files(kind: Any, rule: Rule) -> Rule:
    """The open `rule` for `kind`, which also takes what pandas before 1.3 gave that class."""
    if not isinstance(kind, type) or kind.__module__.partition(".")[0] != "pandas":
        return rule

    def timestamp(*args: Any) -> Any:
        # Old pickles have `(value, frequency, zone)`. Today's class would silently drop the zone.
        if len(args) != 3 or isinstance(args[1], int):
            return rule.call(*args)
        return kind(args[0]) if args[2] is None else kind(args[0], tz=args[2])

    def blank(*defaults: Any) -> Any:
        return lambda args, kwargs: rule.new(args or defaults, kwargs)

    match kind.__name__:
        case "Timestamp":
            return rule._replace(call=timestamp)
        case "PeriodDtype":
            return rule._replace(new=blank("D"), build=lambda _, state: rule.call(state["freq"]))
        case "BlockManager":
            return rule._replace(new=blank((), [], False))
    return rule
