"""What a pickle makes after its value, and then drops.

A pickle does not name the values of a named tuple, or the fields of a frozen dataclass with slots.
Rust needs those names to fill a struct, so they follow in a *note*. Python passes over it.
docs/pickle.md has the form.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

_NOTE = "pickling_queue.fields"
_PROTOCOL = pickle.PROTO + b"\5"
_REDUCING = "__reduce__", "__reduce_ex__", "__getnewargs_ex__"
_WRAPPERS = collections.UserDict, collections.UserList, collections.ChainMap
#: Making any other default again could fail, or have effects.
_PLAIN = type(None), bool, int, float, str


class _Missing(NamedTuple):
    """What a class's pickles do not say."""

    #: Of the values that go by position. `None` if what is pickled is not its fields at all.
    names: tuple[str, ...] | None
    #: The fields that an instance may leave to its class.
    inherited: tuple[str, ...] = ()


@functools.lru_cache(maxsize=1024)
def _missing_for(kind: Any) -> _Missing | None:
    if any(getattr(kind, it, None) is not getattr(object, it, None) for it in _REDUCING):
        return None
    if any(it in _WRAPPERS for it in kind.__mro__):
        return _Missing(None)
    if issubclass(kind, tuple):
        maker = next(vars(it) for it in kind.__mro__ if "__getnewargs__" in vars(it))
        is_named = getattr(maker["__getnewargs__"], "__module__", None) == "collections"
        return _Missing(maker.get("_fields") if is_named else None)
    if not hasattr(kind, "__dataclass_fields__"):
        return None
    fields = dataclasses.fields(kind)
    if getattr(kind.__getstate__, "__module__", None) == "dataclasses":
        return _Missing(tuple(field.name for field in fields))
    inherited = tuple(field.name for field in fields if not field.init)
    return _Missing((), inherited) if inherited else None


def is_needed(kind: Any) -> bool:
    return _missing_for(kind) is not None


def of_fields(kinds: Iterable[Any]) -> tuple[object, ...]:
    """Each of these classes that needs a note, followed by that."""
    pairs: list[object] = []
    for kind in kinds:
        if (missing := _missing_for(kind)) is not None:
            defaults = {}
            for name in missing.inherited:
                if type(value := getattr(kind, name, ...)) in _PLAIN:
                    defaults[name] = value
            pairs += kind, (_NOTE, missing.names, defaults)
    return tuple(pairs)


def join(parts: list[bytes], count: int) -> None:
    """Makes one pickle of two from one pickler. The second, from `parts[count]` on, is dropped."""
    # Each STOP is replaced and not cut, since a frame may have counted it.
    parts[count - 1] = parts[count - 1][:-1] + pickle.MARK
    parts[count] = parts[count].removeprefix(_PROTOCOL)
    parts[-1] = parts[-1][:-1] + pickle.POP_MARK + pickle.STOP
