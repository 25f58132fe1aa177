"""The standard library's plain data, for a file that is not trusted.

Each guard takes only what a pickler gives that class. `bytearray(10**9)` and `list(range(10**18))`
are honest Python, but no honest pickle.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Sequence
from datetime import timedelta, tzinfo
from functools import partial
from types import NoneType
from typing import Any

from .._native import Block
from .rules import Guard, Maker, Step, Unexpected, as_new, expect, expect_each, pairs
from .unknown import Unknown, name_of

#: More than any honest number in a range, or any path.
_LONGEST_NUMBER, _LONGEST_TEXT = 1 << 10, 1 << 16
_ZONE_COST = 16 << 10


def find(name: str, maker: Maker) -> Guard | None:
    if name in _HELPERS:
        return Guard(call=partial(_HELPERS[name], maker))
    module, _, kind = name.replace("pathlib._local.", "pathlib.").rpartition(".")
    if (steps := _CLASSES.get(f"{module}.{kind}")) is None:
        return None
    value = getattr(importlib.import_module(module), kind)
    bound: dict[str, Any] = {step: partial(it, maker, value) for step, it in steps.items()}
    if "call" in bound:
        bound.setdefault("new", as_new(bound["call"]))
    return Guard(value, **bound)


def _empty(maker: Maker, kind: type) -> Any:
    return kind()


def _of_scalars(maker: Maker, kind: type, *args: Any) -> Any:
    """A class that converts numbers or text. Going between the two takes quadratic time."""
    for value in expect_each(args, bool, int, float, str, NoneType):
        if type(value) is int:
            maker.allowance.spend((value.bit_length() // 64) ** 2)
        elif type(value) is str and kind is not str:
            maker.allowance.spend(len(value) + (len(value) // 16) ** 2)
    return kind(*args)


def _range(maker: Maker, kind: type, *args: Any) -> Any:
    if any(it.bit_length() > _LONGEST_NUMBER for it in expect_each(args, int, bool)):
        raise Unexpected(args, f"a number of over {_LONGEST_NUMBER} bits")
    return kind(*args)


def _slice(maker: Maker, kind: type, *args: Any) -> Any:
    if any(type(it) is slice for it in args):
        raise Unexpected(args, "another slice")
    maker.allowance.nest(made := kind(*args), args)
    return made


def _bytes(maker: Maker, kind: type, data: Any = b"", encoding: Any = None) -> Any:
    if encoding is not None:
        if expect(encoding, str) not in ("latin1", "latin-1"):
            raise Unexpected(encoding, "another encoding than Latin-1")
        data = expect(data, str).encode("latin-1")
    if type(data) is Block and maker.is_lent(data):
        return data
    maker.allowance.spend(len(expect(data, bytes, bytearray, Block, list)))
    return kind(expect_each(data, int) if type(data) is list else data)


def _collection(maker: Maker, kind: type, items: Any = ()) -> Any:
    expect(items, list, tuple, set, frozenset)
    if kind in (set, frozenset):
        return kind(maker.allowance.set_of(items))
    maker.allowance.spend_on_copy(items)
    return kind(items)


def _mapping(maker: Maker, kind: type[dict[Any, Any]], entries: Any = ()) -> Any:
    if type(entries) is dict:
        return kind(maker.allowance.dict_of(entries.items()))
    return kind(maker.allowance.dict_of(expect_each(expect(entries, list, tuple), list, tuple)))


def _default_dict(maker: Maker, kind: type, factory: Any = None) -> Any:
    return kind(factory)


def _update(maker: Maker, kind: type[dict[Any, Any]], mapping: Any, items: Any) -> None:
    def add(run: Sequence[Any]) -> None:
        for key, value in pairs(run):
            kind.__setitem__(mapping, key, value)

    maker.allowance.nest(mapping, items)
    maker.allowance.add_keys(items[::2], mapping, add, items)


def _deque(maker: Maker, kind: type, items: Any = (), most: Any = None) -> Any:
    maker.allowance.spend_on_copy(expect(items, list, tuple))
    maker.allowance.spend(1 << 9)
    _extend(maker, kind, made := kind((), expect(most, int, NoneType)), items)
    return made


def _extend(maker: Maker, kind: Any, collection: Any, items: Any) -> None:
    maker.allowance.nest(collection, items)
    kind.extend(collection, items)


def _attributes(maker: Maker, kind: type, obj: Any, state: Any) -> Any:
    vars(obj).update(maker.allowance.dict_of(expect(state, dict).items()))
    return obj


def _moment(maker: Maker, kind: type, *args: Any) -> Any:
    """A date, a time or both, as packed bytes or as numbers, and then its zone if it has one."""
    if args and type(args[0]) is str:  # Python 2's bytes, which happen to be valid text.
        args = args[0].encode(), *args[1:]
    for value in args:
        if not isinstance(value, tzinfo):
            expect(value, bytes, int, NoneType)
    return kind(*args)


def _timezone(maker: Maker, kind: type, offset: Any, *name: Any) -> Any:
    return kind(expect(offset, timedelta), *expect_each(name, str))


def _decimal(maker: Maker, kind: type, text: Any = "0") -> Any:
    import decimal

    maker.allowance.spend(len(expect(text, str)) + (len(text) // 256) ** 2)
    # With the thread's own context, text that is no number would leave a flag set there.
    return kind(text, decimal.Context(traps=[decimal.InvalidOperation]))


def _fraction(maker: Maker, kind: type, *args: Any) -> Any:
    if len(args) != 1 or type(args[0]) is not str:
        expect_each(args, int)
    elif not re.fullmatch(r"-?\d+(/\d+)?", args[0]):
        raise Unexpected(args[0], "text that is no ratio of whole numbers")
    return _of_scalars(maker, kind, *args)


def _path(maker: Maker, kind: type, *parts: Any) -> Any:
    if (length := sum(map(len, expect_each(parts, str)))) > _LONGEST_TEXT:
        raise Unexpected(parts, f"over {_LONGEST_TEXT} characters")
    maker.allowance.spend(8 * length)
    return kind(*parts)


def _blank(maker: Maker, kind: type, args: Any, kwargs: Any) -> Any:
    if args or kwargs:
        raise Unexpected(args, "arguments")
    return object.__new__(kind)


def _uuid(maker: Maker, kind: Any, uuid: Any, state: Any) -> Any:
    if not 0 <= expect(expect(state, dict).get("int"), int) < 1 << 128:
        raise Unexpected(state, "a number that is out of range")
    safety = {"is_safe": expect(state["is_safe"], int, NoneType)} if "is_safe" in state else {}
    kind.__setstate__(uuid, {"int": state["int"], **safety})
    return uuid


def _zone(maker: Maker, key: Any, is_cached: Any) -> Any:
    import zoneinfo

    maker.allowance.spend(_ZONE_COST + len(expect(key, str)))
    try:
        make = zoneinfo.ZoneInfo if expect(is_cached, bool, int) else zoneinfo.ZoneInfo.no_cache
        return make(key)
    except zoneinfo.ZoneInfoNotFoundError:
        raise Unexpected(Unknown) from None


def _getattr(maker: Maker, owner: Any, name: Any) -> Any:
    """How protocols before 4 name a nested class, and how any names a method."""
    return maker.attribute(owner, expect(name, str))


def _old_instance(maker: Maker, kind: Any, base: Any, state: Any) -> Any:
    """How protocols 0 and 1 make an object. `state` is its value as the built-in class `base`."""
    rule = maker.rule_for(kind)
    if name_of(kind) or not maker.is_allowed(kind):
        return maker.run(rule.new, () if base is object else (state,), None)
    if not (isinstance(base, type) and issubclass(kind, base)):
        raise Unexpected(base)
    if base is object:
        return object.__new__(kind)
    value = maker.run(maker.rule_for(base).call, state)
    obj = base.__new__(kind, value)
    if base.__init__ is not object.__init__:  # type: ignore[misc]
        base.__init__(obj, value)  # type: ignore[misc]
    return obj


def _new(maker: Maker, kind: Any, *args: Any) -> Any:
    return maker.run(maker.rule_for(kind).new, args, None)


def _new_with_keywords(maker: Maker, kind: Any, args: Any, kwargs: Any) -> Any:
    maker.allowance.spend_on_copy(expect(args, tuple))
    kwargs = maker.allowance.dict_of(expect(kwargs, dict).items())
    return maker.run(maker.rule_for(kind).new, args, kwargs)


#: These make an object of any class, whose own rule then fills it.
ANY_CLASS: dict[str, Step] = {
    "copyreg._reconstructor": _old_instance,
    "copyreg.__newobj__": _new,
    "copyreg.__newobj_ex__": _new_with_keywords,
}

_HELPERS: dict[str, Step] = {"builtins.getattr": _getattr, "zoneinfo.ZoneInfo._unpickle": _zone}


def _each(module: str, names: str, **steps: Callable[..., Any]) -> dict[str, dict[str, Step]]:
    return {f"{module}.{name}": steps for name in names.split()}


#: For each class, its steps. They take the maker and the class first.
_CLASSES = {
    **_each("argparse", "Namespace", call=_empty, build=_attributes),
    **_each("builtins", "Ellipsis NotImplemented"),
    **_each("builtins", "object", call=_empty),
    **_each("builtins", "bool complex float int str", call=_of_scalars),
    **_each("builtins", "range", call=_range),
    **_each("builtins", "slice", call=_slice),
    **_each("builtins", "bytearray bytes", call=_bytes),
    **_each("builtins", "frozenset list set tuple", call=_collection),
    **_each("builtins", "dict", call=_mapping),
    **_each("collections", "Counter OrderedDict", call=_mapping, update=_update, build=_attributes),
    **_each("collections", "defaultdict", call=_default_dict, update=_update),
    **_each("collections", "deque", call=_deque, extend=_extend),
    **_each("datetime", "date datetime time", call=_moment),
    **_each("datetime", "timedelta", call=_of_scalars),
    **_each("datetime", "timezone", call=_timezone),
    **_each("decimal", "Decimal", call=_decimal),
    **_each("fractions", "Fraction", call=_fraction),
    **_each("pathlib", "Path PosixPath PurePosixPath PureWindowsPath", call=_path),
    **_each("types", "SimpleNamespace", call=_empty, build=_attributes),
    **_each("uuid", "UUID", new=_blank, build=_uuid),
    **_each("zoneinfo", "ZoneInfo"),
}
